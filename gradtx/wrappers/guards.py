"""Keeping a bad gradient from reaching the parameters and the state."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import trees
from gradtx.arguments.checks import Count, Divisor, Number, Positive, Range
from gradtx.core.context import Context, next_step
from gradtx.core.declarations import Scalar
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.wrapper import Runner, Wrapper
from gradtx.numerics.norms import norm, quotient, tree_norm
from gradtx.storage.leaves import hold
from gradtx.trees import Leaves

type Ratio = Annotated[float, Range("(1, inf)", scheduled=False)]

_LASTING = 5  # this many high values in a row are no longer spikes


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
        size = runner.measure("norm", updates)
        for is_sound in _soundness_of_keywords(runner):
            size = jnp.where(is_sound, size, jnp.nan)
        ok = self.allows(size, runner)
        skipped = runner.load(self.counter)
        runner.store(self.counter, jnp.where(ok, skipped, next_step(skipped)))
        return runner.run(0, updates, when=ok)


def _soundness_of_keywords(runner: Runner) -> Iterator[Array]:
    """Whether each keyword that the composition reads is finite. A gate holds later stages too."""
    for name, each in runner.scope.root().stage.inputs.items():
        given = runner.keyword(name, None)
        leaves = {} if callable(given) and not each.per_leaf else trees.present(given)
        arrays = {path: jnp.asarray(x) for path, x in leaves.items() if trees.is_trainable(x)}
        if each.per_leaf:
            own = runner.scope.leaves.items()
            whole = {n: leaf.gather(arrays) for n, leaf in own if arrays.keys() & leaf.members}
        if arrays:
            size = runner.measure("norm", whole) if each.per_leaf else tree_norm(arrays)
            is_given = runner.keyword(each.only_if, True) if each.only_if else True
            yield jnp.isfinite(size) | jnp.logical_not(is_given)


@piece
def skip_nonfinite(tx: GradientTransformation) -> Wrapper:
    """Skips any step whose gradient has a NaN or an infinity. It never gives up.

    Parameters and state stay exactly as they were, and `metrics` counts it in "skipped_steps". The
    same goes for a keyword that a stage reads, such as `value=` or `hessian=`.

    Examples:
        >>> tx = gradtx.skip_nonfinite(gradtx.adam(0.1))
        >>> update, state = tx.update(jnp.nan, tx.init(1.0))
        >>> float(update), int(gradtx.metrics(state)["skipped_steps"])
        (0.0, 1)
    """
    return Guard(tx, {})


def _limit(values: Array, seen: Array, deviations: Number) -> Array:
    """The most that the next value may be. `values` is a ring, into which `seen` were written."""
    age = (seen - 1 - jnp.arange(len(values), dtype=seen.dtype)) % len(values)
    count = jnp.clip(seen, 1, len(values))
    ordered = jnp.sort(jnp.where(age < seen, values, jnp.inf))
    low, middle, high = ordered[(count - 1) * jnp.arange(1, 4, dtype=count.dtype) // 4]
    # The floors keep rounding errors in a level series from counting as spikes. The earlier spikes
    # are left out of the mean and the deviation, or one would hide the next.
    usual = (age < seen) & (values <= middle + 2 * deviations * (high - low) + 1e-4 * abs(middle))
    shares = usual.astype(values.dtype) / jnp.sum(usual, dtype=values.dtype)
    mean = jnp.sum(shares * values)
    margin = deviations * jnp.maximum(norm(jnp.sqrt(shares) * (values - mean)), 1e-4 * abs(mean))

    # If the latest values were all too high, that is the new level, and the margin grows with it.
    latest = age < _LASTING
    least, most = values.min(where=latest, initial=jnp.inf), values.max(where=latest, initial=0)
    growth = jnp.where(mean > 0, quotient(least, mean), 1)
    risen = least + jnp.maximum(margin * growth, jnp.minimum(most - least, abs(least)))
    limit = jnp.where(least > mean + margin, risen, mean + margin)
    return jnp.where((seen > 1) & (2 * seen >= len(values)), limit, jnp.inf)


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
        x = jnp.asarray(x, values.dtype)
        limit = _limit(values, seen, runner.value(self.deviations))
        new = {"values": values.at[seen % self.window].set(x), "seen": next_step(seen)}
        runner.store(name, hold(jnp.isfinite(x), new, recent))
        return jnp.isfinite(x) & (x <= limit)


@piece
def skip_spikes(
    tx: GradientTransformation, window: Count = 128, deviations: Positive = 6.0
) -> Wrapper:
    """Skips a step whose gradient norm or loss jumps far above its recent range, or is not finite.

    One bad batch can undo many steps of a large run. `metrics` counts these in "skipped_spikes".
    The loss is judged only if you give it to `update` as `value=`. After five high values in a row,
    their level counts as the usual one, so a lasting rise does not stop the run.

    Args:
        window: How many of the latest calls make the range. Judging starts after half as many.
        deviations: How many standard deviations above their mean a value may be. Earlier spikes
            count in neither.

    Examples:
        >>> tx = gradtx.skip_spikes(gradtx.sgd(1.0), window=8)
        >>> grads = jnp.array([1.0, 2.0, 1.0, 2.0, 50.0, 1.0])
        >>> jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), grads)[1].tolist()
        [-1.0, -2.0, -1.0, -2.0, 0.0, -1.0]
    """
    return SpikeGuard(tx, window, deviations)


class LossScale(Guard):
    loss_scale = "loss_scale"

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
        # Here, and not in `update`: a guard around this stage would keep the overflow from it.
        own = {path: x for path, x in gradients.items() if path in ctx.scope.leaves}
        scale, ok = ctx.load("loss_scale"), jnp.isfinite(ctx.measure("norm", own))
        ctx.store("loss_scale", jnp.where(ok, scale, jnp.maximum(scale / self.factor, self.least)))
        ctx.store("loss_scale_streak", jnp.where(ok, ctx.load("loss_scale_streak"), 0))
        return {}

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
