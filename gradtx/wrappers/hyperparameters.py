"""Hyperparameters that live in the state, where they can change without recompiling."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.calls import Call, signature
from gradtx.arguments.checks import Decay, Factor, Value, checked, range_of
from gradtx.arguments.glossary import documented
from gradtx.core.context import at_step
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.storage.store import State, entries_of, like
from gradtx.trees import listed, nearest

# The state does not say which function a value is for. These are the names in gradtx's own.
_RANGES = dict.fromkeys(["b1", "b2", "b3"], Decay) | dict.fromkeys(
    ["learning_rate", "weight_decay", "eps", "eps_root", "max_norm"], Factor
)


class Injected(Stage):
    """Builds its child again at each update, from the state's values and the schedules'."""

    def __init__(self, factory: Call, values: dict[str, Any], shown: dict[str, Any]) -> None:
        """`shown` are schedules whose latest values the state holds too, only to be read."""
        self.factory, self.values, self.shown_schedules = factory, values, shown
        self.settable = {name: x for name, x in values.items() if not callable(x)}
        with jax.ensure_compile_time_eval():
            first = self.built(
                {name: at_step(x, jnp.int32(0), float) for name, x in values.items()}
            )
        traits = []  # of a child whose values are not known, which may differ from the first's
        jax.eval_shape(lambda x: traits.append(self.built(x).traits), dict.fromkeys(values, 0.0))
        super().__init__(first, entries=["hyperparams"], traits=traits[0] & Trait.MAY_STEP)

    def built(self, values: dict[str, Any]) -> Stage:
        arguments = signature(self.factory.function).bind(*self.factory.args, **self.factory.kwargs)
        for name, value in values.items():
            variadic = (
                x for x in arguments.arguments.values() if isinstance(x, dict) and name in x
            )
            home = arguments.arguments if name in arguments.arguments else next(variadic)
            home[name] = value
        return stage_of(self.factory.function(*arguments.args, **arguments.kwargs))

    def extra_state(self, scope: Scope, params: Any) -> State:
        values = self.settable | {n: x(jnp.int32(0)) for n, x in self.shown_schedules.items()}
        return {scope.key("hyperparams"): {n: jnp.array(x, scope.dtype) for n, x in values.items()}}

    def receive(self, gradients: Any, ctx: Any) -> Any:
        key = ctx.scope.key("hyperparams")
        now = {name: ctx.value(schedule) for name, schedule in self.shown_schedules.items()}
        ctx.state.save(key, ctx.state.load(key) | now)
        return {}

    def enter(self, index: int, scope: Scope) -> Scope:
        if (store := scope.store) is None:
            return scope

        def build() -> Stage:
            step, stored = store.load(scope.clock), store.load(scope.above.key("hyperparams"))
            if unknown := stored.keys() - self.values.keys() - self.shown_schedules.keys():
                raise ValueError(f"The state has {listed(unknown)}, which {self} does not inject.")
            scheduled = {n: x for n, x in self.values.items() if n not in self.settable}
            now = {name: at_step(x, step, scope.dtype) for name, x in scheduled.items()}
            return self.built({n: x for n, x in stored.items() if n in self.settable} | now)

        child = scope.tree.once(scope.above.key("hyperparams"), build)
        return scope.replace(
            stage=child, keys=dict(zip(child.names, scope.keys.values(), strict=True))
        )

    def __repr__(self) -> str:
        name, _, arguments = repr(self.factory).partition("(")
        return f"inject_hyperparams({name})({arguments}"


def _is_schedule(value: Any) -> bool:
    """Whether a function takes a step count to one number. A mask function does not."""
    try:
        result = jax.eval_shape(lambda step: value(step), jnp.int32(0))
    except (TypeError, AttributeError, ValueError, KeyError, IndexError):
        return False
    return getattr(result, "shape", None) == () and jnp.issubdtype(result.dtype, jnp.floating)


def _is_hyperparameter(value: Any, annotation: Any) -> bool:
    if allowed := range_of(annotation):  # gradtx's own constructors take schedules as they are
        return value is not None and not callable(value) and not (allowed.whole or allowed.static)
    if callable(value):
        return not isinstance(value, type) and _is_schedule(value)
    is_number = isinstance(value, float | np.floating | np.ndarray | jax.Array) and not np.ndim(
        value
    )
    return is_number and jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


def named_arguments(call: Call) -> dict[str, tuple[Any, Any]]:
    """Each argument's value and annotation, those under a `**` included."""
    found: dict[str, tuple[Any, Any]] = {}
    for name, parameter in signature(call.function).parameters.items():
        given = call.arguments[name]
        given = given if parameter.kind is parameter.VAR_KEYWORD else {name: given}
        found |= {key: (value, parameter.annotation) for key, value in given.items()}
    return found


@piece
def injected(
    factory: Callable[..., Any],
    static_args: Any,
    args: Any,
    kwargs: Any,
    shows_schedules: bool = False,
) -> Stage:
    call = Call(factory, args, kwargs)
    given = {name: x for name, x in named_arguments(call).items() if name not in static_args}
    values = {
        name: x for name, (x, annotation) in given.items() if _is_hyperparameter(x, annotation)
    }
    schedules = {name: x for name, (x, _) in given.items() if shows_schedules and callable(x)}
    return Injected(
        call, values, {n: x for n, x in schedules.items() if _is_hyperparameter(x, None)}
    )


def static_names(factory: Callable[..., Any], static_args: str | Iterable[str]) -> tuple[str, ...]:
    static = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    if unknown := set(static) - set(signature(factory).parameters):
        raise ValueError(f"static_args names {sorted(unknown)}, which the function does not take.")
    return static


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
    static = static_names(inner_factory, static_args)

    @functools.wraps(inner_factory)
    def construct(*args: Any, **kwargs: Any) -> GradientTransformation:
        return injected(inner_factory, static, args, kwargs)

    return construct


@documented
def set_hyperparams(state: State, **values: Any) -> State:
    """Returns the state with new values for what `inject_hyperparams` put in it.

    Args:
        **values: The new values by name. Inside a group, a name starts with the group's:
            `**{"head/learning_rate": 1e-4}`.

    Examples:
        >>> state = gradtx.inject_hyperparams(gradtx.sgd)(0.5).init(0.0)
        >>> float(gradtx.set_hyperparams(state, learning_rate=0.25)["hyperparams"]["learning_rate"])
        0.25
    """
    given, state = state, copy.copy(entries_of(state))
    homes = {
        key.removesuffix("hyperparams") + name: (key, name)
        for key in state
        if key.rpartition("/")[2] == "hyperparams"
        for name in state[key]
    }
    for name in getattr(given, "scheduled", ()):  # which a state of `gradtx.optax` holds too
        homes.pop(name, None)
    for full_name, value in values.items():
        if full_name not in homes:
            raise ValueError(
                f"The state has no hyperparameter {full_name!r}. "
                f"Those from inject_hyperparams are: {nearest(full_name, homes) or 'none'}. "
                "One that follows a schedule cannot be set."
            )
        key, name = homes[full_name]
        value = checked(full_name, _RANGES.get(name, Value), value)
        # Mapped, so that the box in which Flax NNX keeps the array stays.
        new = jax.tree.map(functools.partial(jnp.full_like, fill_value=value), state[key][name])
        state[key] = state[key] | {name: new}
    return like(given, state)  # type: ignore[no-any-return]
