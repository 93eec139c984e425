"""Keeping a bad gradient from reaching the parameters and the state."""

import functools
from collections.abc import Iterable, Mapping
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.arguments.checks import Count, Divisor, Positive, Range
from gradtx.core.context import Context, next_step
from gradtx.core.declarations import Scalar
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.stage import Scope
from gradtx.core.wrapper import Runner, Wrapper
from gradtx.numerics import placement
from gradtx.numerics.norms import norm
from gradtx.storage.leaves import hold
from gradtx.storage.store import State
from gradtx.trees import Leaves

type Ratio = Annotated[float, Range("(1, inf)", scheduled=False)]


class Guard(Wrapper):
    """Takes a step only if `allows` says so, and counts the others."""

    counter = "skipped_steps"

    def __init__(
        self,
        inner: GradientTransformation,
        scalars: Mapping[str, object],
        keywords: Iterable[str] = (),
    ) -> None:
        scalars = {self.counter: Scalar(0, metric=True), **scalars}
        super().__init__(inner, scalars=scalars, keywords=keywords, gates=True)

    def allows(self, size: Array, runner: Runner) -> Array:
        return jnp.isfinite(size)

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        # The norm is finite only if every element is, and XLA shares it with a clip that follows.
        ok = self.allows(runner.measure("norm", updates), runner)
        skipped = runner.load(self.counter)
        runner.store(self.counter, jnp.where(ok, skipped, next_step(skipped)))
        return runner.run(0, updates, when=ok)


@piece
def skip_nonfinite(tx: GradientTransformation) -> Wrapper:
    """Skips any step whose gradient has a NaN or an infinity. It never gives up.

    Parameters and state stay exactly as they were, and `metrics` counts it in "skipped_steps".

    Examples:
        >>> tx = gradtx.skip_nonfinite(gradtx.adam(0.1))
        >>> update, state = tx.update(jnp.nan, tx.init(1.0))
        >>> float(update), int(gradtx.metrics(state)["skipped_steps"])
        (0.0, 1)
    """
    return Guard(tx, {})


class SpikeGuard(Guard):
    counter = "skipped_spikes"

    def __init__(self, inner: GradientTransformation, window: int, deviations: Positive) -> None:
        recent = {"values": np.zeros(window), "seen": 0}
        super().__init__(inner, {"recent_norms": recent, "recent_losses": recent}, ["value"])
        self.window, self.deviations = window, deviations

    def allows(self, size: Array, runner: Runner) -> Array:
        ok, loss = self._is_usual("recent_norms", size, runner), runner.keyword("value", None)
        return ok if loss is None else ok & self._is_usual("recent_losses", loss, runner)

    def _is_usual(self, name: str, x: Array, runner: Runner) -> Array:
        recent = runner.load(name)
        values, seen = recent["values"], recent["seen"]
        known, count = jnp.arange(self.window) < seen, jnp.clip(seen, 1, self.window)
        mean = jnp.sum(values / count, where=known)
        spread = norm(jnp.where(known, values - mean, 0)) / jnp.sqrt(count)
        # The floor keeps rounding errors in a level series from counting as spikes.
        limit = mean + runner.value(self.deviations) * jnp.maximum(spread, 1e-4 * jnp.abs(mean))
        limit = jnp.where((seen > 1) & (2 * seen >= self.window), limit, jnp.inf)
        # A spike is remembered at little over the limit. One does not hide the next, and a lasting
        # rise soon becomes the new level.
        kept = jnp.minimum(x, limit + jnp.where(limit == 0, jnp.inf, jnp.abs(limit) / 10))
        new = {"values": values.at[seen % self.window].set(kept), "seen": next_step(seen)}
        runner.store(name, hold(jnp.isfinite(x), new, recent))
        return jnp.isfinite(x) & (x <= limit)


@piece
def skip_spikes(
    tx: GradientTransformation, window: Count = 128, deviations: Positive = 6.0
) -> Wrapper:
    """Skips a step whose gradient norm or loss jumps far above its recent range, or is not finite.

    One bad batch can undo many steps of a large run. `metrics` counts these in "skipped_spikes".
    The loss is judged only if you give it to `update` as `value=`.

    Args:
        window: How many of the latest calls make the range. Judging starts after half as many.
        deviations: How many standard deviations above their mean a value may be.

    Examples:
        >>> tx = gradtx.skip_spikes(gradtx.sgd(1.0), window=8)
        >>> grads = jnp.array([1.0, 2.0, 1.0, 2.0, 50.0, 1.0])
        >>> jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), grads)[1].tolist()
        [-1.0, -2.0, -1.0, -2.0, 0.0, -1.0]
    """
    return SpikeGuard(tx, window, deviations)


class LossScale(Guard):
    def __init__(
        self,
        inner: GradientTransformation,
        initial: Divisor,
        period: int,
        factor: float,
        least: Divisor,
    ) -> None:
        super().__init__(
            inner, {"loss_scale": Scalar(initial, metric=True), "loss_scale_streak": 0}
        )
        self.period, self.factor, self.least = period, factor, least

    def receive(self, gradients: Leaves, ctx: Context) -> Leaves:
        # Here, and not in `update`: a clip before this stage must see the true gradient, and a
        # guard around it would keep the overflow from it.
        scale, own = ctx.load("loss_scale"), (p for p in ctx.scope.leaves if p in gradients)
        wide = {path: placement.widen(gradients[path]) for path in own}
        unscaled = {path: x * (1 / scale).astype(x.real.dtype) for path, x in wide.items()}
        ok = jnp.isfinite(ctx.measure("norm", {path: gradients[path] for path in unscaled}))
        ctx.store("loss_scale", jnp.where(ok, scale, jnp.maximum(scale / self.factor, self.least)))
        ctx.store("loss_scale_streak", jnp.where(ok, ctx.load("loss_scale_streak"), 0))
        return unscaled

    def allows(self, size: Array, runner: Runner) -> Array:
        ok, scale = jnp.isfinite(size), runner.load("loss_scale")
        streak = jnp.where(ok, runner.load("loss_scale_streak") + 1, 0)
        grows = streak >= self.period
        runner.store(
            "loss_scale", jnp.where(grows, jnp.minimum(scale * self.factor, 2.0**100), scale)
        )
        runner.store("loss_scale_streak", jnp.where(grows, 0, streak))
        return ok


@piece
def dynamic_loss_scale(
    tx: GradientTransformation,
    initial_scale: Divisor = 2.0**15,
    period: Count = 2000,
    factor: Ratio = 2.0,
    min_scale: Divisor = 1.0,
) -> Wrapper:
    """Keeps float16 gradients from underflowing or overflowing (Micikevicius et al., 2018).

    Differentiate `loss * metrics(state)["loss_scale"]`. The scale is divided out again in float32,
    before any stage sees the gradient, wherever in the composition this stands. A step whose
    gradient overflows is skipped.

    Args:
        initial_scale: The first scale.
        period: After this many good steps in a row, the scale is multiplied by `factor`.
        factor: An overflow divides the scale by this.
        min_scale: The scale goes no lower.

    Examples:
        >>> tx = gradtx.dynamic_loss_scale(gradtx.sgd(1.0), initial_scale=8.0)
        >>> _, state = tx.update(jnp.inf, tx.init(0.0))
        >>> float(gradtx.metrics(state)["loss_scale"]), float(tx.update(12.0, state)[0])
        (4.0, -3.0)
    """
    return LossScale(tx, initial_scale, period, factor, min_scale)


class LossScaling:
    """For a loop that differentiates the loss itself: what a composition expects of it."""

    def __init__(self, root: Scope, state: State) -> None:
        scalers = [each for each in root.walk() if isinstance(each.stage, LossScale)]
        scales = [state[each.key("loss_scale")] for each in scalers]
        self.scale = functools.reduce(jnp.minimum, scales) if scales else 1.0  # of the one loss
        self._own = {
            path: x for each, x in zip(scalers, scales, strict=True) for path in each.leaves
        }
        self._is_mixed = len(scalers) > 1 or 0 < len(self._own) < len(root.leaves)

    def expected(self, gradients: Leaves) -> Leaves:
        """The gradients of the scaled loss, each at the scale that its own stages divide out."""
        if not self._is_mixed:
            return gradients
        return {
            p: placement.widen(x) * (self._own.get(p, 1.0) / self.scale)
            for p, x in gradients.items()
        }
