"""What the gradients say about a run."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import COUNT, Divisor, checked
from gradtx.arguments.glossary import documented
from gradtx.numerics.norms import tree_norm
from gradtx.training.batching import Order, as_arrays
from gradtx.training.losses import Loss, mean_over
from gradtx.trees import PyTree

_FEWEST_FOR_A_MEDIAN = 5


@documented
def find_spikes(norms: jax.typing.ArrayLike, window: int = 50, factor: float = 5.0) -> np.ndarray:
    """Finds the steps of a finished run at which the gradient norm jumped, or was not finite.

    To skip such steps as they come, use `skip_spikes`.

    Args:
        norms: One number for each step, such as `run.history["grad_norm"]`.
        window: How many earlier steps a norm is compared with.
        factor: How many times their median a spike is.

    Examples:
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
    """The result of `gradient_noise`."""

    batch_sizes: np.ndarray
    variances: np.ndarray
    noise_scale: float


def _full_gradient(loss: Loss, size: int, params: PyTree, data: PyTree) -> PyTree:
    return mean_over(lambda batch: loss.gradient(params, batch, None)[2], data, size)


def _variance(loss: Loss, params: PyTree, data: PyTree, full: PyTree, draws: PyTree) -> jax.Array:
    def error(rows: jax.Array) -> jax.Array:
        grads = loss.gradient(params, jax.tree.map(lambda x: x[rows], data), None)[2]
        return tree_norm(jax.tree.map(jnp.subtract, grads, full))

    return jnp.mean(lax.map(error, draws) ** 2)


@documented
def gradient_noise(
    loss_fn: Function,
    params: PyTree,
    data: PyTree,
    batch_sizes: Sequence[int] = (1, 8, 64),
    *,
    samples: int = 200,
    seed: int = 0,
) -> GradientNoise:
    """Measures how noisy the gradient is, to choose a batch size (McCandlish et al., 2018).

    The result has `variances`, E‖g - G‖² at each batch size, for a batch's gradient g and the full
    one G. Its `noise_scale` is the batch size at which that equals ‖G‖². Well under it, a larger
    batch saves steps in proportion. Well over it, a larger batch saves none.

    Args:
        batch_sizes: The batch sizes at which to measure.
        samples: How many batches of each size to draw, with replacement.

    Examples:
        >>> data = jnp.array([-1.0, 3.0])
        >>> noise = gradtx.gradient_noise(lambda w, x: w * x.mean(), 0.0, data, batch_sizes=[1])
        >>> round(noise.noise_scale)
        4
    """
    data = as_arrays(data)
    orders = [Order.of(data, size, True, seed) for size in batch_sizes]
    if not orders:
        raise ValueError("batch_sizes is empty.")
    loss, arrays = Loss.of(loss_fn, params)
    sizes, data = np.array([order.size for order in orders]), jax.tree.map(jnp.asarray, data)
    full = jax.jit(functools.partial(_full_gradient, loss, int(sizes.max())))(arrays, data)
    variance = jax.jit(functools.partial(_variance, loss))
    draws = (order.indices(0, COUNT.check("samples", samples)) for order in orders)
    variances = np.array([variance(arrays, data, full, rows) for rows in draws], float)
    per_example = np.average(variances * sizes, weights=sizes)
    return GradientNoise(sizes, variances, float(per_example / tree_norm(full) ** 2))
