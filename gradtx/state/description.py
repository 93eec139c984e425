"""A table of what a transformation does to each parameter."""

import collections
import dataclasses
import html
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core import driver, layouts, trees
from gradtx.core.checks import is_concrete
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.stage import Context, Stage, State, Tree
from gradtx.core.trees import PyTree
from gradtx.wrappers.groups import Partition


class Row(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    rule: str
    decay: float | str
    multiplier: float | str
    state_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """Rows by path, and the size of the whole state. It prints as a table."""

    rows: dict[str, Row]
    state_bytes: int

    def _cells(self) -> list[list[str]]:
        def text(value: Any) -> str:
            return f"{value:g}" if isinstance(value, float) else str(value)

        return [list(Row._fields), *([*map(text, row)] for row in self.rows.values())]

    def _summary(self) -> str:
        size = sum(math.prod(row.shape) for row in self.rows.values())
        each = self.state_bytes / max(size, 1)
        return f"{size:,} parameters, {self.state_bytes:,} bytes of state ({each:.2f} each)"

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, self._summary()])

    def _repr_html_(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in row) + "</tr>"

        head, *body = self._cells()
        rows = line("th", head) + "".join(line("td", row) for row in body)
        return f"<table><caption>{self._summary()}</caption>{rows}</table>"


_PLUMBING = {"chain", "masked", "named", "partition", "route", "freeze", "injected"}
_UNNAMED = {"identity", "scale_by_path", "Rule"}


def _names(stage: Stage, ctx: Context) -> Iterator[tuple[str, Context]]:
    """The stages by the names that the user called them, each with the leaves that it gets."""
    call = getattr(stage, "call", None)
    name = call.function.__name__ if call else repr(stage)
    wraps = name in _PLUMBING or (call and any(hasattr(x, "init") for x in call.args))
    # An optimizer such as `muon`, which sends leaves different ways, is shown by its parts.
    routes = not wraps and any(isinstance(each, Partition) for each, _ in stage.walk(ctx))
    if name not in _PLUMBING | _UNNAMED and not routes:
        yield name, ctx
    for index, child in enumerate(stage.children if wraps or routes else ()):
        its_ctx = stage.context(index, ctx)
        if isinstance(stage, Partition):
            yield f"[{stage.groups[index]}]", its_ctx
        yield from _names(child, its_ctx)


def _combined(values: list[Any], combine: Any) -> Any:
    return float(combine(values)) if is_concrete(*values) else "scheduled"


def _bytes_by_path(state: State, sizes: dict[str, int]) -> dict[str, float]:
    packs, spent = layouts.packs_in(state), collections.defaultdict[str, float](float)
    for entry in state.values():
        for path, x in trees.present(entry).items():
            owner = next((p for p in trees.ancestors(path) if p in sizes or p in packs), None)
            members = packs.get(owner, [owner]) if owner and (x.ndim or path != trees.ROOT) else []
            for member in members:
                share = sizes[member] / max(sum(sizes[each] for each in members), 1)
                spent[member] += x.size * x.dtype.itemsize * share
    return spent


def describe(tx: GradientTransformation, params: PyTree) -> Description:
    """Which rule, decay and multiplier each leaf gets, and the bytes of its state.

    Nothing is allocated, and `params` may be abstract, as from `jax.eval_shape`.

    >>> params = {"kernel": jnp.ones((4, 8)), "bias": jnp.ones(8)}
    >>> gradtx.describe(gradtx.adamw(1e-3, weight_decay=0.1, mask="kernel"), params)
    path    shape   dtype    rule   decay  multiplier  state_bytes
    bias    (8,)    float32  adamw  0      1           64
    kernel  (4, 8)  float32  adamw  0.1    1           256
    40 parameters, 336 bytes of state (8.40 each)
    """
    described = []

    def look(params: PyTree) -> None:
        described.append(_describe(stage_of(tx), Tree(params), tx.init(params)))

    def keep(x: Any) -> Any:
        return x if trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct) else None

    jax.eval_shape(look, jax.tree.map(keep, params))
    return described[0]


def _describe(stage: Stage, tree: Tree, state: State) -> Description:
    ctx = driver.root_context(stage, tree, 0, {})
    names, decays, multipliers = (collections.defaultdict[str, list[Any]](list) for _ in range(3))
    for name, its_ctx in _names(stage, ctx):
        for path in its_ctx.leaves:
            names[path].append(name)
    for each, its_ctx in stage.walk(ctx):
        values = getattr(each, "hyperparameters", {})
        for name, found in (("weight_decay", decays), ("multiplier", multipliers)):
            for path in its_ctx.leaves if name in values else ():
                found[path].append(values[name])

    arrays = {path: x for path, x in tree.leaves.items() if x is not None}
    spent, rows = _bytes_by_path(state, {path: jnp.size(x) for path, x in arrays.items()}), {}
    for path, x in arrays.items():
        rule = " ".join(names[path])
        if path not in ctx.leaves:
            rule = "frozen" if trees.is_trainable(x) else "left alone"
        elif start := ctx.leaves[path].start:
            rule += f" (from step {start})"
        decay = _combined(decays[path], sum)
        multiplier = _combined(multipliers[path], lambda values: abs(math.prod(values)))
        rows[path] = Row(path, x.shape, str(x.dtype), rule, decay, multiplier, round(spent[path]))
    return Description(rows, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)))
