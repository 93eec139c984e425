"""Continuing a run that Optax began, and handing a transformation to code that wants Optax's."""

import collections
from collections.abc import Mapping
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.arguments.checks import STEPS, is_concrete
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.foreign import Foreign
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope
from gradtx.selectors import Tree
from gradtx.state.transfer import carry_over, on_host
from gradtx.storage.store import State, entries_of
from gradtx.transforms.corrections import log_decay
from gradtx.trees import Leaves, PyTree
from gradtx.wrappers.hyperparameters import named_arguments

_BUFFERS = {"mu": "momentum", "ema": "momentum", "nu": "second_moment", "nu_max": "maximum"}
_BUFFERS |= {"trace": "trace", "sum_of_squares": "sum_of_squares", "acc_grads": "mean_gradient"}
_BOOKKEEPING = ("notfinite_count", "last_finite", "skip_state")


class _Reading:
    """An Optax state, as it was made or as it was restored with no target, in gradtx's words."""

    def __init__(self, state: Any, foreign: dict[str, Any]) -> None:
        self.foreign, self.taken = foreign, dict[str, Any]()
        self.buffers: dict[str, Leaves] = collections.defaultdict(dict)
        self.scalars: dict[str, dict[str, Any]] = collections.defaultdict(dict)  # by name and group
        self.counts: dict[str, list[int]] = collections.defaultdict(list)  # by group
        self._visit(state, "", "")

    def _visit(self, node: Any, group: str, name: str) -> None:
        if trees.is_array(node):
            raise ValueError(f"from_optax does not know the Optax state's {name!r}.")
        fields = _fields(node)
        if "best_value" in fields:
            self._plateau(fields, group)
        for count in {"count", "gradient_step"} & fields.keys():
            self.counts[group].append(int(on_host(fields.pop(count))))
        if self._is_foreign(node):
            if "best_value" in _fields(node):
                del self.scalars["plateau"][group], self.scalars["plateau_scale"][group]
            return
        if "mini_step" in fields:
            seen = on_host(fields.pop("mini_step"))
            self.scalars["window"][group] = {"seen": seen, "weight": seen}
        if "total_notfinite" in fields:
            self.scalars["skipped_steps"][group] = fields.pop("total_notfinite")
        if "hyperparams" in fields:
            scheduled = fields.pop("hyperparams_states", None) or {}
            values = fields.pop("hyperparams").items()
            self.scalars["hyperparams"][group] = {n: x for n, x in values if n not in scheduled}
        for own, child in (fields.pop("inner_states", None) or {}).items():
            self._visit(child, f"{group}{own}/", f"{name}/{own}")
        for field, value in fields.items():
            if field in _BUFFERS:
                known, arrays = self.buffers[_BUFFERS[field]], trees.present(value)
                if known.keys() & arrays.keys():
                    raise ValueError(f"The Optax state has {field!r} twice for one parameter.")
                known |= arrays
            elif field not in _BOOKKEEPING:
                self._visit(value, group, f"{name}/{field}".lstrip("/"))

    def _is_foreign(self, node: Any) -> bool:
        """Whether `node` is the state of an Optax stage in `tx`, which then takes it."""
        for key, like in self.foreign.items():
            same_arrays = trees.present(like).keys() == trees.present(node).keys() != set()
            if key not in self.taken and same_arrays:
                self.taken[key] = node
                return True
        return False

    def _plateau(self, fields: dict[str, Any], group: str) -> None:
        seen = on_host(fields.pop("count"))
        self.scalars["plateau_scale"][group] = fields.pop("scale")
        self.scalars["plateau"][group] = {
            "seen": seen,
            "sum": seen * on_host(fields.pop("avg_value")),
            "best": fields.pop("best_value"),
            "waited": fields.pop("plateau_count"),
            "cooling": fields.pop("cooldown_count"),
        }

    def steps(self, key: str) -> int | None:
        """The count of the group that a key is in, or else the highest."""
        groups = [group for group in self.counts if group and key.startswith(group)]
        counts = self.counts[max(groups, key=len)] if groups else chain(*self.counts.values())
        return max(counts, default=None)


def _fields(node: Any) -> dict[str, Any]:
    if hasattr(node, "_asdict") or isinstance(node, Mapping):
        return {str(name): x for name, x in getattr(node, "_asdict", lambda: node)().items()}
    return {str(index): x for index, x in enumerate(node or ())}


@documented
def from_optax(
    optax_state: Any, tx: GradientTransformation, params: PyTree, step: int | None = None
) -> State:
    """Continues a run that Optax began: returns the state for `tx` that matches Optax's.

    It knows Adam and its relatives, SGD, RMSProp and AdaGrad, also inside `partition`,
    `inject_hyperparams`, `MultiSteps` and `apply_if_finite`, and `reduce_on_plateau`. Whatever it
    cannot place is named in an error.

    Args:
        optax_state: The state, as Optax made it or as a checkpoint restored it with no target.
        tx: The same optimizer, built from gradtx.
        step: The number of steps so far. It is needed if the Optax state has no count, as with SGD
            at a constant learning rate, and `tx` has a schedule.

    Examples:
        >>> import optax
        >>> _, state = optax.adam(1e-3).update(2.0, optax.adam(1e-3).init(jnp.ones(())))
        >>> round(float(gradtx.from_optax(state, gradtx.adam(1e-3), 1.0)["m/momentum"]), 4)
        0.2
    """
    root = driver.root_scope(stage_of(tx), Tree(trees.arrays_only(params)))
    scopes, fresh = list(root.walk()), jax.eval_shape(lambda: entries_of(tx.init(params)))
    keys = [each.key(each.stage.name) for each in scopes if isinstance(each.stage, Foreign)]
    reading = _Reading(optax_state, {key: fresh[key] for key in keys})
    given = None if step is None else STEPS.check("step", step)
    rules = (each.stage for each in scopes if isinstance(each.stage, Rule))
    is_scheduled = any(callable(x) for rule in rules for x in rule.hyperparameters.values())
    if given is None and reading.steps("") is None and is_scheduled:
        raise ValueError("The Optax state has no count, but tx has a schedule. Give step=.")

    def steps(key: str) -> int:
        return (reading.steps(key) or 0) if given is None else given

    state: State = {key: np.int32(steps(key)) for key in fresh if key.rpartition("/")[2] == "step"}
    state |= {"master": None} | reading.taken
    for key in set(keys) - reading.taken.keys():
        if jax.tree.leaves(fresh[key]):
            raise ValueError(
                f"tx has the Optax stage {key!r}, but the Optax state has none like it."
            )
    for scope in scopes:
        state |= _entries(scope, reading, steps)
    state |= _scalars(reading, fresh, scopes)
    if unused := [name for name, left in reading.buffers.items() if left]:
        names = [field for field, name in _BUFFERS.items() if name in unused]
        raise ValueError(f"The Optax state has {' or '.join(names)}, which tx would drop.")
    return carry_over(state, tx, params, hyperparams="saved")


def _entries(scope: Scope, reading: _Reading, steps: Any) -> State:
    """One stage's buffers, which are taken out of `reading`, and their counts."""
    state, stage = State(), scope.stage
    for name in stage.buffers:
        if name == "mean_gradient" and name not in reading.buffers:
            continue  # the accumulation is new
        if missing := sorted(scope.leaves.keys() - reading.buffers[name].keys()):
            raise ValueError(f"tx needs a {name} for {missing[0]!r}; Optax's state has none.")
        state[scope.key(name)] = {path: reading.buffers[name].pop(path) for path in scope.leaves}
    for name, scalar in stage.scalars.items():
        key = scope.scalar_key(name)
        if name.endswith("bias_correction") and isinstance(stage, Rule):
            decay, count = stage.hyperparameters["decay"], steps(key)
            past = jax.vmap(decay)(jnp.arange(count)) if callable(decay) else decay
            state[key] = jnp.sum(log_decay(past)) * (1 if callable(decay) else count)
        elif not scalar.shared and isinstance(scalar.initial, int):
            state[key] = np.int32(steps(key))
    return state


def _scalars(reading: _Reading, fresh: State, scopes: list[Scope]) -> State:
    state: State = {}
    for name, by_group in reading.scalars.items():
        homes = [key for key in fresh if key.rpartition("/")[2] == name]
        for group, value in by_group.items():
            key = homes[0] if len(homes) == 1 == len(by_group) else group + name
            if name == "hyperparams":
                known = fresh.get(key, {})
                _check_constants({n: x for n, x in value.items() if n not in known}, scopes)
                value = {n: x for n, x in value.items() if n in known}
            elif key not in fresh and name != "window":
                raise ValueError(f"The Optax state has a {name}, which tx would drop.")
            state |= {key: value} if key in fresh else {}
    return state


def _check_constants(values: Mapping[str, Any], scopes: list[Scope]) -> None:
    """A hyperparameter that has no place in the state must be what `tx` was built with."""
    calls = [each.stage.call for each in scopes if hasattr(each.stage, "call")]
    given = [(name, x) for call in calls for name, (x, _) in named_arguments(call).items()]
    for name, value in values.items():
        saved = on_host(value)
        if not any(
            n == name and is_concrete(x) and np.isclose(x, saved, 1e-6, 0) for n, x in given
        ):
            raise ValueError(
                f"The Optax run has {name}={saved:g}, and tx does not. Build tx with that value, "
                "or with gradtx.inject_hyperparams, which takes it over."
            )


@documented
def to_optax(tx: GradientTransformation) -> Any:
    """Returns `tx` as Optax's own class, for code that checks the type, as NumPyro does.

    Optax's wrappers also forward keywords such as `value=` only to that class.

    Args:
        tx: Any gradtx transformation.

    Examples:
        >>> import optax
        >>> isinstance(gradtx.to_optax(gradtx.adam(1e-3)), optax.GradientTransformation)
        True
    """
    import optax

    return optax.GradientTransformationExtraArgs(*tx)
