"""Hyperparameters that live in the state, where they can change without recompiling."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.calls import Call, Function, signature
from gradtx.arguments.checks import Number, Range, range_of
from gradtx.arguments.glossary import documented
from gradtx.core.context import at_step
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.storage.keys import HYPERPARAMS, RANGES, Key, companion
from gradtx.storage.store import State, checked_state
from gradtx.trees import Leaves, listed, nearest

type Values = dict[str, Any]  # numbers or schedules, by argument


class Injected(Stage):
    """Builds its child again at each update, from the state's values and the schedules'."""

    def __init__(self, factory: Call, values: Values) -> None:
        self.factory, self.values = factory, values
        self.settable = {name: x for name, x in values.items() if not callable(x)}
        with jax.ensure_compile_time_eval():
            first = self.built({n: at_step(x, jnp.int32(0), float) for n, x in values.items()})
        found: list[tuple[Trait, dict[str, dict[str, None]]]] = []

        def look(unknown: Values) -> None:
            child = self.built(unknown)
            found.append((child.traits, {n: _ranges(unknown[n], child) for n in self.settable}))

        jax.eval_shape(look, dict.fromkeys(values, 0.0))
        ((traits, self.ranges),) = found  # with other values it may step where the first does not
        super().__init__(first, entries=[HYPERPARAMS], traits=traits & Trait.MAY_STEP)

    def built(self, values: Values) -> Stage:
        given = signature(self.factory.function).bind(*self.factory.args, **self.factory.kwargs)
        for name, value in values.items():
            variadic = (x for x in given.arguments.values() if isinstance(x, dict) and name in x)
            home = given.arguments if name in given.arguments else next(variadic)
            home[name] = value
        return stage_of(self.factory.function(*given.args, **given.kwargs))

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        key = scope.key(HYPERPARAMS)
        arrays = {name: jnp.array(x, scope.dtype) for name, x in self.settable.items()}
        ranges = {name: dict(each) for name, each in self.ranges.items() if each}
        return {key: arrays} | ({companion(key, RANGES): ranges} if ranges else {})

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        if (store := scope.store) is None:
            return scope

        def build() -> Stage:
            step, stored = store.load(scope.clock), store.load(own.key(HYPERPARAMS))
            if unknown := stored.keys() - self.values.keys():
                raise ValueError(f"The state has {listed(unknown)}, which {self} does not inject.")
            scheduled = {n: x for n, x in self.values.items() if n not in self.settable}
            now = {name: at_step(x, step, scope.dtype) for name, x in scheduled.items()}
            return self.built({n: x for n, x in stored.items() if n in self.settable} | now)

        child = scope.tree.once(own.key(HYPERPARAMS), build)
        names = dict(zip(child.names, scope.state_keys.values(), strict=True))
        return scope.replace(stage=child, state_keys=names)

    def __repr__(self) -> str:
        name, _, arguments = repr(self.factory).partition("(")
        return f"inject_hyperparams({name})({arguments}"


def _ranges(value: object, stage: Stage) -> dict[str, None]:
    """The intervals that constructors under `stage` declare for the arguments that got `value`."""
    calls = [each.call for each in stage.descendants() if hasattr(each, "call")]
    got = (kind for call in calls for x, kind in named_arguments(call).values() if x is value)
    return dict.fromkeys(each.interval for each in map(range_of, got) if each)


def _is_schedule(value: Function) -> bool:
    """Whether a function takes a step count to one number. A mask function does not."""
    try:
        result = jax.eval_shape(lambda step: value(step), jnp.int32(0))
    except TypeError, AttributeError, ValueError, KeyError, IndexError:
        return False
    return getattr(result, "shape", None) == () and jnp.issubdtype(result.dtype, jnp.floating)


def _is_hyperparameter(value: object, annotation: object) -> bool:
    if allowed := range_of(annotation):  # gradtx's own constructors take schedules as they are
        return value is not None and not callable(value) and not (allowed.whole or allowed.static)
    if callable(value):
        return not isinstance(value, type) and _is_schedule(value)
    if not isinstance(value, float | np.floating | np.ndarray | jax.Array) or np.ndim(value):
        return False
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


def named_arguments(call: Call) -> dict[str, tuple[Any, object]]:
    """Each argument's value and annotation, those under a `**` included."""
    found: dict[str, tuple[object, object]] = {}
    for name, parameter in signature(call.function).parameters.items():
        given = call.arguments[name]
        given = given if parameter.kind is parameter.VAR_KEYWORD else {name: given}
        found |= {key: (value, parameter.annotation) for key, value in given.items()}
    return found


@piece
def injected(
    factory: Function,
    static_args: tuple[str, ...],
    args: Iterable[object],
    kwargs: Mapping[str, object],
) -> Stage:
    call = Call(factory, args, kwargs)
    given = {name: x for name, x in named_arguments(call).items() if name not in static_args}
    values = {name: x for name, (x, kind) in given.items() if _is_hyperparameter(x, kind)}
    return Injected(call, values)


@documented
def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation], static_args: str | Iterable[str] = ()
) -> Callable[..., GradientTransformation]:
    """Lets you change hyperparameters in the middle of a run, without compiling again.

    It returns a constructor like `inner_factory` that keeps its real-valued arguments in the
    state, where `set_hyperparams` changes them. For an argument that is a schedule, your own
    factory gets this step's value.

    Args:
        inner_factory: A function that makes a transformation, such as `gradtx.adamw`.
        static_args: The names of arguments to pass on as they are.

    Examples:
        >>> tx = gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=0.5)
        >>> state = gradtx.set_hyperparams(tx.init(0.0), learning_rate=0.25)
        >>> float(tx.update(1.0, state)[0])
        -0.25
    """
    static = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    if unknown := set(static) - set(signature(inner_factory).parameters):
        raise ValueError(f"static_args names {sorted(unknown)}, which the function does not take.")

    @functools.wraps(inner_factory)
    def construct(*args: object, **kwargs: object) -> GradientTransformation:
        return injected(inner_factory, static, args, kwargs)

    return construct


@documented
def set_hyperparams(state: State, **values: Number) -> State:
    """Returns the state with new values for what `inject_hyperparams` put in it.

    Args:
        **values: The new values by name. Inside a group, a name starts with the group's:
            `**{"head/learning_rate": 1e-4}`.

    Examples:
        >>> state = gradtx.inject_hyperparams(gradtx.sgd)(0.5).init(0.0)
        >>> float(gradtx.set_hyperparams(state, learning_rate=0.25)["hyperparams"]["learning_rate"])
        0.25
    """
    state = checked_state(state)
    own = [key for key in map(Key.of, state) if (key.name, key.suffix) == (HYPERPARAMS, "")]
    homes = {key.folder + name: (str(key), name) for key in own for name in state[str(key)]}
    for full_name, value in values.items():
        if full_name not in homes:
            raise ValueError(
                f"The state has no hyperparameter {full_name!r}. "
                f"Those from inject_hyperparams are: {nearest(full_name, homes) or 'none'}. "
                "One that follows a schedule cannot be set."
            )
        key, name = homes[full_name]
        for interval in state.get(companion(key, RANGES), {}).get(name) or ["[-inf, inf]"]:
            value = Range(interval, scheduled=False).check(full_name, value)
        # Mapped, so that the box in which Flax NNX keeps the array stays.
        new = jax.tree.map(functools.partial(jnp.full_like, fill_value=value), state[key][name])
        state[key] = state[key] | {name: new}
    return state
