"""Which field of an Optax state holds which entry of a gradtx state.

Fields go by Optax's names for them, so a checkpoint that was restored as dicts reads the same.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope
from gradtx.storage import keys, layouts, vectors
from gradtx.storage.codecs import Slot, format_with_scales
from gradtx.storage.store import State, new_buffer
from gradtx.transforms.corrections import log_decay
from gradtx.trees import Leaves, PyTree

type Place = tuple[Hashable, ...]  # the fields, keys and indices that lead to a part of the state

# The fields that may hold each buffer. "nu/maxima" is `nu`, where the same state gave `maxima`.
_FIELDS = {
    "momentum": ("nu/maxima", "mu", "ema", "m", "v/momentum", "m1", "m2", "exp_avg"),
    "second_moment": ("nu", "e_g", "n", "exp_avg_sq"),
    "maximum": ("nu_max", "nu"),
    "trace": ("mu/squared_norm", "trace", "grad_sum"),
    "sum_of_squares": ("sum_of_squares",),
    "squared_steps": ("e_x",),
    "squared_norm": ("nu",),
    "maxima": ("mu",),
    "previous": ("g", "previous_gradient"),
    "factored": ("v_row",),
    "mean_gradient": ("acc_grads",),
    "iterate": ("z",),
    "origin": ("params0",),
}
_FACTORS = {"rows": "v_row", "columns": "v_col", "full": "v"}
_TREES = {field.partition("/")[0] for fields in _FIELDS.values() for field in fields} | {"v_col"}
_WITH_SHORT_NAMES = {"t", "v_row", "max_lr"}  # only beside one of these is a letter a field
COUNTS: tuple[str, ...] = ("count", "t", "count_m2", "gradient_step")


def children(node: PyTree) -> dict[Any, PyTree]:
    if isinstance(node, Mapping) or hasattr(node, "_asdict"):
        return dict(node if isinstance(node, Mapping) else node._asdict())
    return dict(enumerate(node)) if isinstance(node, list | tuple) else {}


def replaced(node: PyTree, changes: Mapping[Place, PyTree]) -> PyTree:
    """`node`, with new values at some places in it."""
    if () in changes or not changes:
        return changes.get((), node)
    inside = {
        name: {p[1:]: x for p, x in changes.items() if p[0] == name} for name in children(node)
    }
    new = {name: replaced(x, inside[name]) for name, x in children(node).items()}
    if hasattr(node, "_asdict"):
        return type(node)(**new)
    return type(node)(new if isinstance(node, Mapping) else new.values())


@dataclasses.dataclass(eq=False)
class Node:
    """One of Optax's state classes."""

    place: Place
    group: str  # the folder that `partition` gives its entries in a gradtx state
    kind: str  # the class's name, unless it was restored as a dict
    fields: dict[str, PyTree]
    buffers: list[str]  # the fields that mirror the parameters

    @property
    def count(self) -> jax.Array | None:
        """How many steps it has taken. Optimistic descent knows only whether it has taken any."""
        if "is_initial_step" in self.fields:
            return 1 - jnp.asarray(self.fields["is_initial_step"], jnp.int32)
        if "step_count" in self.fields:
            return jnp.asarray(self.fields["step_count"]) - 1
        names = (name for name in COUNTS if trees.is_array(self.fields.get(name)))
        return None if "best_value" in self.fields else next((self.fields[n] for n in names), None)


def nodes(state: PyTree, place: Place = (), group: str = "") -> Iterator[Node]:
    """All parts of an Optax state, in the order in which their stages run."""
    fields = children(state)
    is_groups = place[-1:] == ("inner_states",)
    has_letters = not _WITH_SHORT_NAMES.isdisjoint(fields)
    buffers = [n for n in fields if n in _TREES and (len(n) > 1 or has_letters) and not is_groups]
    for name, x in fields.items():
        if name not in (*buffers, "hyperparams", "hyperparams_states", "skip_state"):
            yield from nodes(
                x, (*place, name), keys.under(group + str(name), "") if is_groups else group
            )
    if fields:
        yield Node(place, group, type(state).__name__, fields, buffers)


class Links:
    """Pairs each buffer of a composition with a field, parameter by parameter and in order."""

    def __init__(self, root: Scope, found: list[Node]) -> None:
        self.root, self.nodes = root, found
        self.arrays = {
            (x, name): self._by_param(x.fields[name]) for x in found for name in x.buffers
        }
        self.taken: dict[tuple[Node, str, str], str] = {}  # by field and path, the buffer's name
        self.sources: dict[tuple[Scope, str], dict[str, tuple[Node, str]]] = {}
        self.scopes = list(root.walk())
        for scope in self.scopes:
            for name in scope.stage.buffers:
                pairs = ((path, self._take(name, path)) for path in scope.leaves)
                self.sources[scope, name] = {path: source for path, source in pairs if source}

    def _by_param(self, field: PyTree) -> dict[str, Leaves]:
        """A field's arrays by parameter, and then by their own paths. SM3 has several for each."""
        found: dict[str, Leaves] = {}
        for path, x in trees.present(field).items():
            found.setdefault(layouts.owner(path, self.root.tree.leaves) or path, {})[path] = x
        return found

    def _take(self, buffer: str, path: str) -> tuple[Node, str] | None:
        for node in self.nodes:
            earlier = {self.taken.get((node, field, path)) for field in node.buffers} | {""}
            for field, _, after in (x.partition("/") for x in _FIELDS.get(buffer, ())):
                is_free = (
                    path in self.arrays.get((node, field), ())
                    and (node, field, path) not in self.taken
                )
                if is_free and after in earlier:
                    fields = _FACTORS.values() if buffer == "factored" else [field]
                    self.taken |= {(node, each, path): buffer for each in fields}
                    return node, field
        return None

    def missing(self) -> Iterator[tuple[str, str]]:
        """Each buffer, with a parameter, for which the Optax state has no field."""
        for (scope, name), sources in self.sources.items():
            yield from ((name, path) for path in scope.leaves if path not in sources)

    def unused(self) -> set[str]:
        """The fields for which the composition has no buffer."""
        pairs = (
            (node, field, path) for (node, field), paths in self.arrays.items() for path in paths
        )
        return {each[1] for each in pairs if each not in self.taken}

    def _slot(self, name: str, path: str, node: Node, field: str) -> Slot:
        arrays = list(self.arrays[node, field][path].values())
        if name == "factored":  # Optax fills the fields that it does not need with shape (1,)
            parts = {own: self.arrays[node, each][path][path] for own, each in _FACTORS.items()}
            is_full = jnp.shape(parts["full"]) == self.root.leaves[path].shape
            return Slot({own: x for own, x in parts.items() if (own == "full") == is_full})
        if name == "maxima":
            return Slot(arrays)
        values_first = sorted(arrays, key=lambda x: not format_with_scales(x))
        return Slot(*values_first)

    def entries(self, step: jax.Array | int, late: Leaves | None = None) -> State:
        """The buffers, and each parameter's counts: from `late`, from Optax, or else `step`."""
        state: State = {}
        counts: dict[str, jax.Array | None] = {}
        for scope in self.scopes:
            for name in scope.stage.buffers:
                if not (sources := self.sources[scope, name]) and scope.leaves:
                    continue
                slots = {path: self._slot(name, path, *source) for path, source in sources.items()}
                state |= new_buffer(scope.key(name), slots, scope.tree, scope.mirrors(name))
                by_node = {node: node.count for node in {node for node, _ in sources.values()}}
                counts |= {path: by_node[node] for path, (node, _) in sources.items()}
            for name in (name for name, x in scope.stage.scalars.items() if not x.shared):
                own = {p: step if (x := counts.get(p)) is None else x for p in scope.leaves}
                state |= _counted(scope, name, vectors.of(scope.tree, own | (late or {})))
        return state

    def changes(self, state: State) -> dict[Place, PyTree]:
        """The fields that hold the buffers of a gradtx state, in that state's dtypes."""
        new: dict[tuple[Node, str], dict[str, PyTree]] = {}
        for (scope, name), sources in self.sources.items():
            stored = layouts.stored(state, scope.key(name))
            for path, (node, field) in sources.items():
                if name == "factored":
                    for own, each in _FACTORS.items():
                        if slot := stored.get(f"{path}/{own}"):
                            new.setdefault((node, each), {})[path] = slot.values
                elif name == "maxima":
                    pairs = enumerate(self.arrays[node, field][path])
                    new.setdefault((node, field), {}).update(
                        {n: stored[f"{path}/{at}"].values for at, n in pairs}
                    )
                else:
                    slot, names = stored[path], self.arrays[node, field][path]
                    values = (
                        [slot.values if slot.scales is None else slot] if len(names) == 1 else slot
                    )
                    new.setdefault((node, field), {}).update(zip(names, values, strict=True))
        return {(*x.place, n): trees.replace(x.fields[n], values) for (x, n), values in new.items()}


def _counted(scope: Scope, name: str, counts: jax.Array) -> State:
    """One of a rule's scalars, if it follows from the number of steps."""
    stage, key = scope.stage, scope.scalar_key(name)
    if isinstance(stage.scalars[name].initial, int):
        return {key: counts}
    if not isinstance(stage, Rule) or keys.Key.of(name).name != "bias_correction":
        return {}
    if not callable(decay := stage.hyperparameters["decay"]):
        return {key: counts.astype(scope.dtype) * log_decay(decay)}
    logs = jnp.cumulative_sum(
        jnp.asarray(log_decay(jax.vmap(decay)(jnp.arange(counts.max())))), include_initial=True
    )
    return {key: logs[counts]}
