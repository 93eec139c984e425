"""Adding noise to a gradient, and taking its mean out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import NonNegative
from gradtx.core.pair import piece
from gradtx.core.rules import Rule
from gradtx.core.stage import Stage


@piece
def add_noise(eta: NonNegative, gamma: NonNegative, key: Any = None) -> Stage:
    """Adds Gaussian noise of variance eta / (1 + t)^gamma (Neelakantan et al., 2015).

    `key` is a PRNG key or a seed, 0 by default. A leaf's noise depends on it, t and the path.
    """

    def noise(g: Array, count: Array, leaf_id: Array, eta: Any, gamma: Any) -> Array:
        seed = 0 if key is None else key
        base = (
            jax.random.key(seed)
            if jnp.issubdtype(jax.typeof(seed).dtype, jnp.signedinteger)
            else seed
        )
        own = jax.random.fold_in(jax.random.fold_in(base, count), leaf_id)
        deviation = jnp.sqrt(eta / (count.astype(g.real.dtype) + 1) ** gamma)
        return g + deviation * jax.random.normal(own, g.shape, g.dtype)

    return Rule(noise, {}, {"eta": eta, "gamma": gamma}, by_axis=True)


@piece
def centralize() -> Stage:
    """Subtracts the mean over all axes but the first, at rank 2 and up (Yong et al., 2020)."""

    def rule(g: Array) -> Array:
        return g - g.mean(range(1, g.ndim), keepdims=True) if g.ndim > 1 else g

    return Rule(rule, by_axis=True)
