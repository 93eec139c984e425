"""The learning-rate range test (Smith, 2017)."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.core.checks import COUNT, Decay, Divisor, checked
from gradtx.core.pair import GradientTransformation
from gradtx.core.trees import PyTree
from gradtx.schedules import exponential_decay
from gradtx.training.batching import Order, as_arrays, is_stream
from gradtx.training.problem import Loss, Problem, key_at, own


@dataclasses.dataclass(frozen=True)
class RateCurve:
    """The loss at each rate that was tried, the rate at which it turns up, and a tenth of that."""

    suggestion: float
    turning_point: float
    rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    smoothed: np.ndarray = dataclasses.field(repr=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _climb(
    problem: Problem, steps: int, params: Any, data: Any, rows: Any, key: Any, decay: Any
) -> Any:
    def body(loop: Any) -> Any:
        step, carry, losses, smoothed, _ = loop
        carry, record = problem.step(
            carry, data, None if rows is None else rows[step], key_at(key, step)
        )
        previous = jnp.where(step == 0, 0, smoothed[step - 1])
        mean = previous + (1 - decay) / (1 - decay ** (step + 1)) * (record["loss"] - previous)
        smoothed = smoothed.at[step].set(mean)
        start = smoothed[jnp.minimum(step, steps // 10)]  # by then the average has settled
        # Diverged: far above the start, or back at it after a real fall, as when all units die.
        fall = start - jnp.min(smoothed)
        has_fallen = (fall > jnp.abs(start) / 2) & (step > steps // 10)
        going = mean <= start + jnp.where(has_fallen, 0, 3 * jnp.abs(start))
        return step + 1, carry, losses.at[step].set(record["loss"]), smoothed, going

    empty = jnp.full(steps, jnp.inf, float)
    start = (0, (params, problem.tx.init(params)), empty, empty, True)
    taken, _, losses, smoothed, _ = lax.while_loop(lambda s: s[-1] & (s[0] < steps), body, start)
    return taken, losses, smoothed


def find_learning_rate(
    loss_fn: Callable[..., Any],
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
    """Trains at a rate that rises exponentially until the loss diverges, and suggests a rate.

    `optimizer` is a function from a learning rate to a transformation, such as `gradtx.adam`.
    Batches are drawn with replacement, and `params` stays as it is.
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
    problem = Problem(loss, own(optimizer(exponential_decay(low, steps - 1, high / low))))
    decay = checked("smoothing", Decay, smoothing)
    taken, losses, smoothed = jax.device_get(_climb(problem, steps, arrays, data, rows, key, decay))
    rates, losses, smoothed = (
        np.geomspace(low, high, steps)[:taken],
        losses[:taken],
        smoothed[:taken],
    )

    settled = steps // 10
    if (
        taken <= settled + 1
        or not (best := settled + int(np.nanargmin(smoothed[settled:]))) > settled
    ):
        raise ValueError(
            f"The loss did not fall at any rate from {low:g} up. Try a lower min_rate."
        )
    if best == steps - 1:
        warnings.warn(
            f"The loss was still falling at max_rate={high:g}.", RuntimeWarning, stacklevel=2
        )
    return RateCurve(float(rates[best] / 10), float(rates[best]), rates, losses, smoothed)
