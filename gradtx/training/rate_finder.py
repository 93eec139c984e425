"""The learning-rate range test (Smith, 2017)."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import COUNT, Decay, Divisor, checked
from gradtx.arguments.glossary import documented
from gradtx.core.pair import GradientTransformation
from gradtx.state.metrics import metrics
from gradtx.storage.keys import STEP, Key
from gradtx.training.batching import Order, as_arrays, is_stream
from gradtx.training.losses import Loss
from gradtx.training.problem import Carry, Problem, key_at, own
from gradtx.trees import PyTree

_MOST_CALLS_PER_STEP = 4096  # a guard may skip steps for ever


@dataclasses.dataclass(frozen=True)
class RateCurve:
    """The loss at each rate that was tried, the rate at which it turns up, and a tenth of that."""

    suggestion: float
    turning_point: float
    rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    smoothed: np.ndarray = dataclasses.field(repr=False)


class _Climb(NamedTuple):
    step: jax.Array  # of the optimizer, which may take several calls for one
    calls: jax.Array | int
    carry: Carry
    window: jax.Array  # the sum of the losses in this step's calls so far, and their number
    losses: jax.Array
    smoothed: jax.Array
    going: jax.Array | bool


def _climb(
    loss: Loss,
    optimizer: Function,
    params: PyTree,
    data: PyTree,
    rows: PyTree,
    key: PyTree,
    rates: jax.Array,
    decay: float,
) -> tuple[jax.Array, ...]:
    steps, settled = len(rates), len(rates) // 10  # by then the average has settled

    def body(now: _Climb) -> _Climb:
        step, batch = now.step, None if rows is None else rows[now.calls % steps]
        problem = Problem(loss, own(optimizer(rates[step])))
        carry, record = problem.step(now.carry, data, batch, key_at(key, now.calls))
        window = now.window + jnp.array([record["loss"], 1])
        value, previous = window[0] / window[1], jnp.where(step == 0, 0, now.smoothed[step - 1])
        mean = previous + (1 - decay) / (1 - decay ** (step + 1)) * (value - previous)
        losses, smoothed = now.losses.at[step].set(value), now.smoothed.at[step].set(mean)

        # Diverged: far above the start, or back at it after a real fall, as when all units die.
        # Both are measured in the loss's own noise, so that its offset does not matter.
        start = smoothed[jnp.minimum(step, settled)]
        noise = jnp.std(losses, where=jnp.arange(steps) <= jnp.minimum(step, settled))
        noise = jnp.maximum(noise, 1e-4 * jnp.abs(start))
        has_fallen = start - jnp.min(smoothed) > 5 * noise
        is_low = (step <= settled) | (mean <= start + jnp.where(has_fallen, 0, 20 * noise))
        clocks = [x for name, x in metrics(carry[1]).items() if Key.of(name).name == STEP]
        reached = functools.reduce(jnp.minimum, clocks)
        going = is_low & jnp.isfinite(mean) & (window[1] < _MOST_CALLS_PER_STEP)
        window, reached = jnp.where(reached > step, 0, window), jnp.where(going, reached, step + 1)
        return _Climb(reached, now.calls + 1, carry, window, losses, smoothed, going)

    empty, carry = jnp.full(steps, jnp.inf, float), (params, own(optimizer(rates[0])).init(params))
    first = _Climb(jnp.int32(0), 0, carry, jnp.zeros(2), empty, empty, True)
    last = lax.while_loop(lambda now: now.going & (now.step < steps), body, first)
    return last.step, last.losses, last.smoothed


@documented
def find_learning_rate(
    loss_fn: Function,
    params: PyTree,
    optimizer: Callable[[Any], GradientTransformation],
    data: PyTree,
    *,
    batch_size: int | None = None,
    min_rate: float = 1e-6,
    max_rate: float = 100.0,
    steps: int = 300,
    smoothing: float = 0.9,
    seed: int = 0,
    key: jax.Array | None = None,
) -> RateCurve:
    """Suggests a learning rate, by raising one until the loss diverges (Smith, 2017).

    The result has the `turning_point`, at which the smoothed loss was lowest, and the `suggestion`,
    a tenth of that. `plots.rate_curve` draws it.

    Args:
        params: The start. It stays as it is.
        optimizer: A function from a learning rate to an optimizer, such as `gradtx.adam`.
        batch_size: The number of examples in a batch, drawn with replacement. `None` takes all.
        min_rate: The first learning rate.
        max_rate: The last.
        steps: The number of steps from one to the other.
        smoothing: How much of the loss's moving average is kept at each step.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.mean((w - x) ** 2)
        >>> curve = gradtx.find_learning_rate(loss, -9.0, gradtx.sgd, jnp.arange(8.0), batch_size=2)
        >>> 0.003 < curve.suggestion < 1
        True
    """
    low, high = checked("min_rate", Divisor, min_rate), checked("max_rate", Divisor, max_rate)
    if low >= high or COUNT.check("steps", steps) < 10:
        raise ValueError(
            f"It needs min_rate < max_rate and 10 steps, but got {low}, {high}, {steps}."
        )
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the rate: gradtx.adam, not gradtx.adam(0.1)."
        )
    if is_stream(data):
        raise TypeError("find_learning_rate needs arrays, not an iterator. A sample will do.")
    order = Order.of(data := as_arrays(data), batch_size, batch_size is not None, seed)
    rows = None if order.is_full_batch else order.indices(0, steps)
    loss, arrays = Loss.of(loss_fn, params)
    rates, decay = np.geomspace(low, high, steps), checked("smoothing", Decay, smoothing)
    climb = jax.jit(functools.partial(_climb, loss, optimizer))
    taken, losses, smoothed = jax.device_get(climb(arrays, data, rows, key, rates, decay))
    rates, losses, smoothed = rates[:taken], losses[:taken], smoothed[:taken]

    settled = steps // 10
    if (
        taken <= settled + 1
        or not (best := settled + int(np.nanargmin(smoothed[settled:]))) > settled
    ):
        raise ValueError(
            f"The loss did not fall at any rate from {low:g} up. Try a lower min_rate."
        )
    # With no noise the loss reaches its floor, and the average then falls for ever from memory.
    above = (losses - np.nanmin(losses)) / (losses[0] - np.nanmin(losses))
    if np.sum(above <= 1e-6) >= 3:
        best = min(best, int(np.argmax(above <= 1e-12)) + round(1 / (1 - decay)))
    if best == steps - 1:
        warnings.warn(
            f"The loss was still falling at max_rate={high:g}.", RuntimeWarning, stacklevel=2
        )
    return RateCurve(float(rates[best] / 10), float(rates[best]), rates, losses, smoothed)
