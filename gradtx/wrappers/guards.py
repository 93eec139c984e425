"""Keeping non-finite gradients away from the parameters and the state."""

from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from gradtx.core import gates
from gradtx.core.checks import Count, Divisor, Range
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Context, Stage, State, Trait, next_step, one_tree
from gradtx.transforms.rescale import times

Ratio = Annotated[
    float, Range("a finite number above 1", lambda x: 1 < x < jnp.inf, scheduled=False)
]
_LOSS_SCALE = ("loss_scale", "loss_scale_streak")


class Guard(Stage):
    def __init__(self, inner: Stage, *entries: str) -> None:
        super().__init__(inner, entries=["skipped_steps", *entries], traits=Trait.GATES)

    def init(self, ctx: Context) -> State:
        return super().init(ctx) | {self.key(ctx, "skipped_steps"): jnp.zeros((), jnp.int32)}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        # The norm is finite only if every element is, and XLA shares it with a clip that follows.
        return self.guarded(jnp.isfinite(ctx.norm(one_tree(updates, self))), updates, state, ctx)

    def guarded(self, ok: Array, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        exempt: State = {}

        def step(ctx: Context) -> tuple[Any, State]:
            result, changes = self.run(0, updates, state, ctx)
            # A loss scale further in has to learn of the overflow, or it would never come down.
            exempt.update({key: x for key, x in changes.items() if key.endswith(_LOSS_SCALE)})
            return result, changes

        result, changes = gates.only_if(ok, gates.counted(step), state, ctx)
        key = self.key(ctx, "skipped_steps")
        return result, changes | exempt | {key: jnp.where(ok, state[key], next_step(state[key]))}


@piece
def skip_nonfinite(tx: GradientTransformation) -> Stage:
    """Skips a step whose gradient has a NaN or an infinity. It never gives up.

    Parameters and state stay exactly as they were, but for the count "skipped_steps".

    >>> tx = gradtx.skip_nonfinite(gradtx.adam(0.1))
    >>> update, state = tx.update(jnp.nan, tx.init(1.0))
    >>> float(update), int(gradtx.metrics(state)["skipped_steps"])
    (0.0, 1)
    """
    return Guard(stage_of(tx))


class LossScale(Guard):
    def __init__(self, inner: Stage, initial: Any, period: int, factor: Any, least: Any) -> None:
        super().__init__(inner, *_LOSS_SCALE)
        self.initial, self.period, self.factor, self.least = initial, period, factor, least

    def init(self, ctx: Context) -> State:
        scale, streak = (self.key(ctx, name) for name in _LOSS_SCALE)
        return super().init(ctx) | {
            scale: ctx.scalar(self.initial),
            streak: jnp.zeros((), jnp.int32),
        }

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        keys = [self.key(ctx, name) for name in _LOSS_SCALE]
        scale, streak = (jnp.asarray(state[key]) for key in keys)
        unscaled = {path: times(g, 1 / scale) for path, g in one_tree(updates, self).items()}
        ok = jnp.isfinite(ctx.norm(updates))
        result, changes = self.guarded(ok, unscaled, state, ctx)
        grows = ok & (streak + 1 >= self.period)
        grown = jnp.where(grows, jnp.minimum(scale * self.factor, 2.0**100), scale)
        scale = jnp.where(ok, grown, jnp.maximum(scale / self.factor, self.least))
        streak = jnp.where(ok & ~grows, streak + 1, 0)
        return result, changes | dict(zip(keys, (scale, streak), strict=True))


@piece
def dynamic_loss_scale(
    tx: GradientTransformation,
    initial_scale: Divisor = 2.0**15,
    period: Count = 2000,
    factor: Ratio = 2.0,
    min_scale: Divisor = 1.0,
) -> Stage:
    """Keeps float16 gradients in range (Micikevicius et al., 2018).

    Differentiate `loss * metrics(state)["loss_scale"]`; this divides the scale out again, in
    float32. An overflow skips the step and divides the scale by `factor`. After `period` good
    steps in a row, the scale is multiplied by it.
    """
    return LossScale(stage_of(tx), initial_scale, period, factor, min_scale)
