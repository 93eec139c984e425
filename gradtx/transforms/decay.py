"""Pulling the weights towards zero."""

import jax.numpy as jnp
from jax import Array

from gradtx import GradientTransformation, Hyperparameter, identity, piece
from gradtx.extend import NonNegative, Number, Selector, is_zero
from gradtx.transforms.shorthand import on, per_element


@piece
def add_decayed_weights(
    weight_decay: NonNegative = 0.0, mask: Selector = None, *, cautious: bool = False
) -> GradientTransformation:
    """Adds weight decay to a direction. It must come before the learning rate.

        u = g + weight_decay · p

    First in a chain, it is L2 regularization. After the adaptive scaling, it is decoupled weight
    decay, as in AdamW (Loshchilov and Hutter, 2019).

    Args:
        cautious: Decays only the elements that the step moves towards zero anyway, which are those
            with g · p ≥ 0. The decay then never works against the step.

    Examples:
        >>> tx = gradtx.add_decayed_weights(0.5, cautious=True)
        >>> params = jnp.array([4.0, -4.0])
        >>> tx.update(jnp.ones(2), tx.init(params), params)[0].tolist()
        [3.0, 1.0]
    """

    def rule(g: Array, param: Array, rate: Number) -> Array:
        if cautious:
            param = jnp.where((jnp.sign(g).conj() * param).real >= 0, param, 0)
        return g + rate * param

    decay = per_element(rule, rate=Hyperparameter(weight_decay, "weight_decay"))
    return on(mask, identity() if is_zero(weight_decay) else decay)
