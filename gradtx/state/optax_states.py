"""A whole Optax state as a gradtx state, and the other way round."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.arguments.checks import is_concrete
from gradtx.core.foreign import Foreign
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope
from gradtx.numerics.placement import on_host
from gradtx.state.optax_fields import COUNTS, Links, Node, Place, children, nodes, replaced
from gradtx.storage import keys
from gradtx.storage.keys import HYPERPARAMS, MASTER, STEP, Key
from gradtx.storage.store import State
from gradtx.trees import PyTree
from gradtx.wrappers.accumulation import Accumulate
from gradtx.wrappers.hyperparameters import named_arguments

# From one of Optax's scalars to the name of a gradtx entry, and its key inside that entry.
_SCALARS: dict[str, tuple[str, str | None]] = {
    "mini_step": ("window", "seen"),
    "total_notfinite": ("skipped_steps", None),
    "notfinite_count": ("notfinite_count", None),
    "scale": ("plateau_scale", None),
    "best_value": ("plateau", "best"),
    "plateau_count": ("plateau", "waited"),
    "cooldown_count": ("plateau", "cooling"),
    "estim_lr": ("distance", None),
    "numerator_weighted": ("progress", None),
    "weight_sum": ("iterate_weights", "weight_sum"),
    "max_lr": ("iterate_weights", "peak_rate"),
    "b1": ("iterate_weights", "b1"),
    HYPERPARAMS: (HYPERPARAMS, None),
}
_DERIVED = {*COUNTS, "step_count", "is_initial_step", "last_finite", "avg_value", "ns_coeffs"}
_DISPENSABLE = ("window", "notfinite_count", HYPERPARAMS)


class Pairing:
    """The parts of an Optax state, each with the entries of a composition that mean the same."""

    def __init__(self, root: Scope, fresh: State, optax_state: PyTree) -> None:
        """`fresh` is the composition's first state, or its shapes."""
        self.root, self.fresh, self.optax_state = root, fresh, optax_state
        self.all = list(nodes(optax_state))
        self.foreign: dict[str, Node] = {}  # the states of the composition's own Optax stages
        for scope in (each for each in root.walk() if isinstance(each.stage, Foreign)):
            self._find_foreign(scope.key(scope.stage.entries[0]))
        self.links = Links(root, [node for node in self.all if not self._is_foreign(node)])

    def _is_foreign(self, node: Node) -> bool:
        return any(node.place[: len(x.place)] == x.place for x in self.foreign.values())

    def _find_foreign(self, key: str) -> None:
        if paths := trees.present(self.fresh[key]).keys():
            alike = (x for x in self.all if trees.present(x.fields).keys() == paths)
            if not (node := next((x for x in alike if not self._is_foreign(x)), None)):
                raise ValueError(
                    f"tx has the Optax stage {key!r}, but the Optax state has none like it."
                )
            self.foreign[key] = node

    def _homes(self) -> list[tuple[Node, str, str | None, str | None]]:
        """Each of Optax's scalars, with its entry's key, if it has one, and its part of that."""
        found, used = [], dict[tuple[Node, str], str | None]()
        for node in self.links.nodes:
            for field in node.fields.keys() & _SCALARS.keys():
                name, part = _SCALARS[field]
                if name != HYPERPARAMS and not trees.is_array(node.fields[field]):
                    continue  # a stage of `named_chain` that happens to be called so
                if (node, name) not in used:
                    free = [
                        k
                        for k in self.fresh
                        if Key.of(k)[1::2] == (name, "") and k not in used.values()
                    ]
                    near = [key for key in free if node.group and node.group in Key.of(key).folder]
                    used[node, name] = next(iter(near or free), None)
                found.append((node, field, used[node, name], part))
        return found

    def _steps(self, key: str) -> int | None:
        """The count of the group that a key is in, or else the highest."""
        counted = [(x.group, int(on_host(x.count))) for x in self.all if x.count is not None]
        inside = [each for each in counted if each[0] and key.startswith(each[0])]
        return max((count for _, count in inside or counted), default=None)

    def as_gradtx(self, step: int | None) -> State:
        """A state from which `carry_over` can make the composition's."""
        rules = (each for each in self.root.stage.descendants() if isinstance(each, Rule))
        is_scheduled = any(callable(x) for rule in rules for x in rule.hyperparameters.values())
        if step is None and self._steps("") is None and is_scheduled:
            raise ValueError("The Optax state has no count, but tx has a schedule. Give step=.")
        self._refuse_gaps()
        clocks = (key for key in self.fresh if Key.of(key).name == STEP)
        state: State = {k: np.int32(self._steps(k) or 0 if step is None else step) for k in clocks}
        state |= {MASTER: None} | self.links.entries(state[STEP])
        state |= {key: node.fields for key, node in self.foreign.items()}
        for node, field, key, part in self._homes():
            value, name = node.fields[field], _SCALARS[field][0]
            if name == HYPERPARAMS:
                value = self._settable(node, self.fresh[key] if key else {})
            if key:
                state |= _entry(key, part, value, node, state)
            elif name not in _DISPENSABLE:
                raise ValueError(f"The Optax state has a {name}, which tx would drop.")
        return self._with_sums(state, lambda total, seen: total / jnp.maximum(seen, 1))

    def _with_sums(self, state: State, convert: Function) -> State:
        """Converts between a window's mean and its sum, wherever Optax keeps the sum."""
        for scope in self.links.scopes:
            if isinstance(scope.stage, Accumulate) and scope.stage.stands_for_a_sum:
                key, seen = scope.child(1).key("mean_gradient"), state[scope.key("window")]["seen"]
                state = state | {
                    key: jax.tree.map(lambda x, seen=seen: convert(x, seen), state[key])
                }
        return state

    def _refuse_gaps(self) -> None:
        for node in self.links.nodes:
            known = {*node.buffers, *_SCALARS, *_DERIVED}
            for field in (
                n for n, x in node.fields.items() if trees.is_array(x) and n not in known
            ):
                raise ValueError(f"from_optax does not know the Optax state's {field!r}.")
        for name, path in self.links.missing():
            if name != "mean_gradient":  # the accumulation may be new
                raise ValueError(f"tx needs a {name} for {path!r}; Optax's state has none.")
        if unused := self.links.unused():
            raise ValueError(f"The Optax state has {trees.listed(unused)}, which tx would drop.")

    def _settable(self, node: Node, known: Mapping[str, object]) -> dict[str, PyTree]:
        """A hyperparameter that has no place in the state must be what `tx` was built with."""
        scheduled = children(node.fields.get("hyperparams_states"))
        values = {n: x for n, x in node.fields[HYPERPARAMS].items() if n not in scheduled}
        calls = [each.call for each in self.root.stage.descendants() if hasattr(each, "call")]
        given = [(name, x) for call in calls for name, (x, _) in named_arguments(call).items()]
        for name in values.keys() - known.keys():
            saved = float(on_host(values[name]))
            if not any(
                n == name and is_concrete(x) and np.isclose(x, saved, 1e-6, 0) for n, x in given
            ):
                raise ValueError(
                    f"The Optax run has {name}={saved:g}, and tx does not. Build tx with that "
                    "value, or with gradtx.inject_hyperparams, which takes it over."
                )
        return {name: x for name, x in values.items() if name in known}

    def without_schedules(self, state: State) -> State:
        """`state`, less the schedules' values, which format 3 had in a switched `hyperparams`."""
        homes = (
            (node, key)
            for node, field, key, _ in self._homes()
            if field == HYPERPARAMS and key in state
        )
        return state | {
            key: {n: x for n, x in state[key].items() if n not in node.fields["hyperparams_states"]}
            for node, key in homes
            if key
        }

    def as_optax(self, state: State) -> PyTree:
        """The Optax state, holding the values of the composition's `state`."""
        changes: dict[Place, PyTree] = self.links.changes(self._with_sums(state, jnp.multiply))
        for node in self.links.nodes:
            step = state[node.group + STEP if node.group + STEP in state else STEP]
            counts = dict.fromkeys(COUNTS, step) | {
                "step_count": step + 1,
                "is_initial_step": step == 0,
            }
            own = (name for name in counts if trees.is_array(node.fields.get(name)))
            changes |= {(*node.place, name): counts[name] for name in own}
            if schedules := node.fields.get("hyperparams_states"):
                changes[*node.place, "hyperparams_states"] = jax.tree.map(
                    lambda _, x=step: x, schedules
                )
        for node, field, key, part in self._homes():
            if key:
                changes |= _fields(node, field, state[key], part, changes)
        changes |= {node.place: state[key] for key, node in self.foreign.items()}
        new = replaced(self.optax_state, changes)
        return jax.tree.map(_stored_like, new, self.optax_state)


def _stored_like(new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.array(new, jax.typeof(old).dtype)  # a copy, since both may be donated


def _entry(key: str, part: str | None, value: PyTree, node: Node, state: State) -> State:
    """The entries that follow from one of Optax's scalars."""
    if part is None:
        return {key: value}
    found, more = state.get(key, {}) | {part: value}, {}
    if part == "seen":
        found["weight"] = value
    elif part == "best":
        found |= {
            "seen": node.fields["count"],
            "sum": node.fields["count"] * node.fields["avg_value"],
        }
    elif part == "b1":
        weight = jnp.where(node.fields["weight_sum"] == 0, 0, 1 - 1 / value)
        more = {keys.evaluation(keys.changed(key, name="iterate"), 1): weight}
    return {key: found} | more


def _fields(
    node: Node, field: str, entry: PyTree, part: str | None, changes: Mapping[Place, PyTree]
) -> dict[Place, PyTree]:
    """The inverse of `_entry`. Of a number for each parameter, the furthest along is taken."""
    if field == HYPERPARAMS:
        return {(*node.place, field): node.fields[field] | entry}
    found = {field: jnp.max(entry if part is None else entry[part])}
    if (
        field == "mini_step"
    ):  # Optax clears the mean when a window closes, and gradtx when one opens
        found["acc_grads"] = jax.tree.map(
            lambda x: jnp.where(entry["seen"] == 0, 0, x), changes[*node.place, "acc_grads"]
        )
    elif field == "best_value":
        found |= {"count": entry["seen"], "avg_value": entry["sum"] / jnp.maximum(entry["seen"], 1)}
    elif field == "notfinite_count":
        found["last_finite"] = entry == 0
    return {(*node.place, name): x for name, x in found.items()}
