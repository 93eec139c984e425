"""Hyperparameters that live in the state, where they can change without recompiling."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.calls import Call, signature
from gradtx.core.checks import Decay, Factor, Value, checked, range_of
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Context, Stage, State
from gradtx.core.trees import nearest

# The state does not say which function a value is for, so the usual names carry their ranges.
_RANGES = dict.fromkeys(["b1", "b2", "b3", "beta", "momentum", "rho"], Decay) | dict.fromkeys(
    ["learning_rate", "weight_decay", "eps", "eps_root", "max_norm"], Factor
)


class Injected(Stage):
    def __init__(self, build: Callable[..., Any], values: dict[str, Any]) -> None:
        super().__init__(stage_of(build(**values)), entries=["hyperparams"])
        self.build, self.values = build, values

    def init(self, ctx: Context) -> State:
        fixed = {name: ctx.scalar(x) for name, x in self.values.items()}
        return super().init(ctx) | {self.key(ctx, "hyperparams"): fixed}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        current = jax.tree.map(jnp.asarray, state[self.key(ctx, "hyperparams")])
        return stage_of(self.build(**current)).update(updates, state, self.context(0, ctx))


def _is_hyperparameter(value: Any, annotation: Any) -> bool:
    if allowed := range_of(annotation):
        return value is not None and not callable(value) and not (allowed.whole or allowed.static)
    return isinstance(value, float | jax.Array) and jnp.ndim(value) == 0


@piece
def injected(factory: Callable[..., Any], static_args: tuple[str, ...], **arguments: Any) -> Stage:
    parameters = signature(factory).parameters
    values = {
        name: value
        for name, value in arguments.items()
        if name not in static_args and _is_hyperparameter(value, parameters[name].annotation)
    }
    return Injected(functools.partial(factory, **arguments), values)


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation], static_args: str | Iterable[str] = ()
) -> Callable[..., GradientTransformation]:
    """Makes a constructor keep its real-valued arguments in the state, for `set_hyperparams`.

    >>> tx = gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=0.5)
    >>> state = gradtx.set_hyperparams(tx.init(0.0), learning_rate=0.25)
    >>> float(tx.update(1.0, state)[0])
    -0.25
    """
    static = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    if unknown := set(static) - set(signature(inner_factory).parameters):
        raise ValueError(f"static_args names {sorted(unknown)}, which the function does not take.")

    @functools.wraps(inner_factory)
    def construct(*args: Any, **kwargs: Any) -> GradientTransformation:
        return injected(inner_factory, static, **Call(inner_factory, args, kwargs).arguments)

    return construct


def set_hyperparams(state: State, **values: Any) -> State:
    """A state with new values for what `inject_hyperparams` put in it.

    Inside a group, a name starts with the group's: `**{"head/learning_rate": 1e-4}`.
    """
    homes = {
        key.removesuffix("hyperparams") + name: (key, name)
        for key in state
        if key.endswith("hyperparams")
        for name in state[key]
    }
    state = dict(state)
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
    return state
