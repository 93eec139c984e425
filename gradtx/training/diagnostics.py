"""What the gradients say about a run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.core.checks import COUNT, Divisor, checked
from gradtx.core.norms import global_norm
from gradtx.core.trees import PyTree
from gradtx.training.batching import Order, as_arrays
from gradtx.training.problem import Loss, mean_over

_FEWEST_FOR_A_MEDIAN = 5


def find_spikes(norms: Any, window: int = 50, factor: float = 5.0) -> np.ndarray:
    """The steps whose norm is not finite, or is `factor` times the median of the `window` before.

    >>> gradtx.find_spikes([1.0, 1.2, 0.9, 1.1, 1.0, 40.0, 1.0])
    array([5])
    """
    norms = np.asarray(norms, float)
    window, factor = COUNT.check("window", window), checked("factor", Divisor, factor)
    if norms.ndim != 1:
        raise ValueError(f"norms must have one number per step, but has shape {norms.shape}.")
    spikes, (finite,) = ~np.isfinite(norms), np.nonzero(np.isfinite(norms))
    values = norms[finite]
    for at in range(min(window, _FEWEST_FOR_A_MEDIAN), len(values)):
        spikes[finite[at]] = values[at] > factor * np.median(values[max(at - window, 0) : at])
    return np.flatnonzero(spikes)


@dataclasses.dataclass(frozen=True)
class GradientNoise:
    """`variances` is E‖g - G‖² at each batch size, for a batch's gradient g and the full one G.

    `noise_scale` is the batch size at which that equals ‖G‖² (McCandlish et al., 2018). Well under
    it, a larger batch saves steps in proportion. Well over it, a larger batch saves none.
    """

    batch_sizes: np.ndarray
    variances: np.ndarray
    noise_scale: float


@functools.partial(jax.jit, static_argnums=(0, 1))
def _full_gradient(loss: Loss, size: int, params: PyTree, data: PyTree) -> PyTree:
    return mean_over(lambda batch: loss.gradient(params, batch, None)[2], data, size)


@functools.partial(jax.jit, static_argnums=0)
def _variance(loss: Loss, params: PyTree, data: PyTree, full: PyTree, draws: Any) -> Any:
    def error(rows: jax.Array) -> jax.Array:
        grads = loss.gradient(params, jax.tree.map(lambda x: x[rows], data), None)[2]
        return global_norm(jax.tree.map(jnp.subtract, grads, full))

    return jnp.mean(lax.map(error, draws) ** 2)


def gradient_noise(
    loss_fn: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    batch_sizes: Sequence[int] = (1, 8, 64),
    *,
    samples: int = 200,
    seed: int = 0,
) -> GradientNoise:
    """Measures the gradient's variance over `samples` batches of each size, with replacement."""
    data = as_arrays(data)
    orders = [Order.of(data, size, True, seed) for size in batch_sizes]
    if not orders:
        raise ValueError("batch_sizes is empty.")
    loss, arrays = Loss.of(loss_fn, params)
    sizes, data = np.array([order.size for order in orders]), jax.tree.map(jnp.asarray, data)
    full = _full_gradient(loss, int(sizes.max()), arrays, data)
    draws = (order.indices(0, COUNT.check("samples", samples)) for order in orders)
    variances = np.array([_variance(loss, arrays, data, full, rows) for rows in draws], float)
    per_example = np.average(variances * sizes, weights=sizes)
    return GradientNoise(sizes, variances, float(per_example / global_norm(full) ** 2))
