"""Adding noise to a gradient, and taking its mean out."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradtx import GradientTransformation, RandomKey, leafwise, piece
from gradtx.extend import NonNegative, Number


@piece
def add_noise(
    eta: NonNegative, gamma: NonNegative, key: ArrayLike | None = None
) -> GradientTransformation:
    """Adds Gaussian noise that fades as training goes on (Neelakantan et al., 2015).

        variance = eta / (1 + t)^gamma

    Args:
        eta: The variance at the first step.
        gamma: How fast the variance falls.
        key: A PRNG key or a seed, 0 by default. A leaf's noise depends on it, t and the path.

    Examples:
        >>> tx = gradtx.add_noise(4.0, 0.55, key=0)
        >>> zeros = jnp.zeros(10_000)
        >>> round(float(tx.update(zeros, tx.init(zeros))[0].std()), 1)
        2.0
    """

    def noise(g: Array, count: Array, key: Array, eta: Number, gamma: Number) -> Array:
        deviation = jnp.sqrt(eta / (count.astype(g.real.dtype) + 1) ** gamma)
        return g + deviation * jax.random.normal(key, g.shape, g.dtype)

    seed = RandomKey(0 if key is None else key)
    return leafwise(noise, makes_step=False, key=seed, eta=eta, gamma=gamma)


@piece
def centralize() -> GradientTransformation:
    """Subtracts the mean over all axes but the first, at rank 2 and up (Yong et al., 2020).

    Examples:
        >>> gradtx.centralize().update(jnp.array([[1.0, 3.0]]), None)[0].tolist()
        [[-1.0, 1.0]]
    """

    def rule(g: Array) -> Array:
        return g - g.mean(range(1, g.ndim), keepdims=True) if g.ndim > 1 else g

    return leafwise(rule, makes_step=False)
