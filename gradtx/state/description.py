"""A table of what a transformation does to each parameter."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.arguments.checks import is_concrete
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.combinators import chain, identity, masked, named
from gradtx.core.foreign import Foreign
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope, Stage
from gradtx.matrices.axes import Axes
from gradtx.matrices.routing import Route
from gradtx.selectors import Tree
from gradtx.state.table import Description, Row
from gradtx.storage import layouts
from gradtx.storage.codecs import CODECS
from gradtx.storage.foreign import owners_in
from gradtx.storage.keys import MASTER
from gradtx.storage.store import State
from gradtx.transforms.scaling import scale_by_path
from gradtx.trees import PyTree
from gradtx.wrappers.groups import Partition, freeze, partition
from gradtx.wrappers.hyperparameters import injected

_PLUMBING = (chain, masked, named, partition, freeze, injected)
_UNNAMED = (identity, scale_by_path)  # the second shows as a multiplier


def _names(scope: Scope) -> Iterator[tuple[str, Iterable[str]]]:
    """The stages by the names that the user called them, each with the parameters that it gets."""
    stage, call = scope.stage, getattr(scope.stage, "call", None)
    if isinstance(stage, Foreign):
        yield repr(stage), scope.leaves
    elif call is None or call.function in _PLUMBING:
        for index in range(len(stage.children)):
            if isinstance(stage, Partition):
                yield f"[{stage.groups[index]}]", scope.child(index).leaves
            yield from _names(scope.child(index))
    elif call.function not in _UNNAMED:
        wrapped = [
            stage_of(x)
            for x in call.arguments.values()
            if hasattr(x, "init") and hasattr(x, "update")
        ]
        inner = [
            each for each in scope.walk() if each is not scope and _is_among(each.stage, wrapped)
        ]
        routes = [] if wrapped else [each for each in scope.walk() if isinstance(each.stage, Route)]
        others = {path for route in routes for path in route.child(1).leaves}
        yield call.function.__name__, scope.leaves.keys() - others
        yield "adamw", others
        for each in inner:
            yield from _names(each)


def _is_among(stage: Stage, wrapped: list[Stage]) -> bool:
    pairs = (each.tx for each in wrapped if isinstance(each, Foreign))
    return stage in wrapped or (isinstance(stage, Foreign) and stage.tx in pairs)


def _combined(values: list[Any], combine: Callable[[list[float]], float]) -> float | str:
    return float(combine(values)) if is_concrete(*values) else "scheduled"


def _bytes_by_path(state: State, root: Scope) -> dict[str, float]:
    params, packs = root.tree.leaves, layouts.packs_in(state)
    spent, owners = collections.defaultdict[str, float](float), packs | params
    for key in [MASTER, *(key for key, buffer in root.stage.names.items() if buffer)]:
        for path, slot in layouts.stored(state, key).items():
            owner = layouts.owner(path, owners) or ""
            sizes = {member: jnp.size(params[member]) for member in packs.get(owner, [owner])}
            for member, size in sizes.items():
                spent[member] += _bytes(slot) * size / sum(sizes.values())
    for scope in root.walk():
        if isinstance(scope.stage, Foreign):
            arrays = trees.present(inner := state[scope.key(scope.stage.name)])
            for name, path in owners_in(inner, scope.leaves).items():
                spent[path] += _bytes(arrays[name])
    return spent


def _formats_by_path(state: State, root: Scope) -> dict[str, str]:
    """The formats of each parameter's buffers, if any of them is compressed."""
    packs, found = layouts.packs_in(state), collections.defaultdict[str, set[str]](set)
    for key in (key for key, buffer in root.stage.names.items() if buffer):
        for name, slot in layouts.stored(state, key).items():
            for path in packs.get(name, [name]):
                found[path].add(slot.codec.name if slot.codec else str(slot.values.dtype))
    return {path: ", ".join(sorted(each)) for path, each in found.items() if each & CODECS.keys()}


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _words(axes: Axes, rank: int) -> str:
    stack = [axis for axis in range(-rank, 0) if axis not in axes.inputs + axes.outputs]
    kinds = {"stack": stack, "in": axes.inputs, "out": axes.outputs}
    parts = (
        f"{kind} {','.join(str(a + rank) for a in each)}" for kind, each in kinds.items() if each
    )
    return " ".join(parts) + f" in {axes.blocks} blocks" * (axes.blocks > 1)


@documented
def describe(tx: GradientTransformation, params: PyTree) -> Description:
    """Shows what a transformation does to each parameter, and how much memory its state takes.

    Use it to check a mask, a group or Muon's choice of matrices before you train. The result
    prints as a table, in which repeated layers share a row. Its `rows` has each parameter by path.

    Args:
        tx: Any transformation.
        params: The parameters. Nothing is allocated, so they may be the shapes from
            `jax.eval_shape`.

    Examples:
        >>> layer = {"kernel": jnp.ones((4, 8)), "bias": jnp.ones(8)}
        >>> tx = gradtx.adamw(1e-3, weight_decay=0.1, mask="*/kernel")
        >>> gradtx.describe(tx, {"layers": [layer] * 3})
        path             count  shape   dtype    rule   decay  state bytes
        layers/*/bias    3      (8,)    float32  adamw  0      192
        layers/*/kernel  3      (4, 8)  float32  adamw  0.1    768
        120 parameters, 1,016 bytes of state (8.47 each)
    """
    described, stage = [], stage_of(tx)

    def look(params: PyTree) -> None:
        described.append(
            _describe(driver.root_scope(stage, Tree(params)), driver.init(stage, params))
        )

    def keep(x: object) -> object:
        return x if trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct) else None

    jax.eval_shape(look, jax.tree.map(keep, params))
    return described[0]


def _describe(root: Scope, state: State) -> Description:
    names, decays, multipliers = (collections.defaultdict[str, list[Any]](list) for _ in range(3))
    axes: dict[str, Axes] = {}
    for name, paths in _names(root):
        for path in paths:
            names[path].append(name)
    for scope in root.walk():
        for said in scope.facts().values():
            axes |= {path: each for path, each in said.items() if isinstance(each, Axes)}
        if isinstance(rule := scope.stage, Rule):
            for role, found in (("weight_decay", decays), ("multiplier", multipliers)):
                for path in scope.leaves if (own := rule.with_role(role)) else ():
                    found[path] += [rule.hyperparameters[name] for name in own]

    spent, formats, rows = _bytes_by_path(state, root), _formats_by_path(state, root), {}
    for path, x in root.tree.leaves.items():
        if x is None:
            continue
        what = " ".join(names[path])
        if path not in root.leaves:
            what = "frozen" if trees.is_trainable(x) else "left alone"
        elif start := root.leaves[path].start:
            what += f" (from step {start})"
        decay = _combined(decays[path], sum)
        multiplier = _combined(multipliers[path], lambda values: abs(math.prod(values)))
        words = _words(axes[path], x.ndim) if path in axes else ""
        size, stored = round(spent[path]), formats.get(path, "")
        rows[path] = Row(path, x.shape, str(x.dtype), what, decay, multiplier, size, words, stored)
    return Description(rows, _bytes(state))
