"""Undoing the start of a moving average at zero."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import GradientTransformation, piece
from gradtx.extend import Decay, Leaves, Number, is_concrete, stored
from gradtx.transforms.moments import average
from gradtx.transforms.shorthand import join_per_element, per_element

_LOG_OF_ZERO = -1000.0  # finite, and its exponential is 0 even in float64


def log_decay(decay: Number) -> Number:
    if is_concrete(decay):
        return math.log(decay) if decay else _LOG_OF_ZERO
    # A decay of 0 counts as a tiny one, so that the product of the decays has its derivative there.
    is_high = decay > 0.5
    return jnp.where(
        is_high, jnp.log1p(jnp.where(is_high, decay - 1, 0)), jnp.log(decay + 2.0**-60)
    )


@jax.custom_jvp
def expm1(x: Array) -> Array:
    """JAX takes the derivative as the result plus 1, which rounds to 0 far below zero."""
    return jnp.expm1(x)


expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def correction(log_product: Array, decay: Number) -> tuple[Leaves, Array]:
    """Keeps the logarithm of the product of all decays so far: t · log(decay), if it is constant.

    The rule gets `now` = 1 / (1 - that product).
    """
    # From the stored value, so that the corrections of all moments share one kernel.
    log_product = stored(log_product + log_decay(decay))
    return {"now": -1 / expm1(log_product)}, log_product


@piece
def bias_correction(decay: Decay) -> GradientTransformation:
    """Scales up a moving average that started at zero (Kingma and Ba, 2015).

        u = x / (1 - decayᵗ)

    Each parameter counts its own t, so one that starts to train late is corrected properly.

    Args:
        decay: The decay of that average. Under a schedule, the product of the decays so far takes
            the place of decayᵗ.

    Examples:
        >>> tx = gradtx.chain(gradtx.momentum(0.75), gradtx.bias_correction(0.75))
        >>> round(float(tx.update(4.0, tx.init(0.0))[0]), 5)
        4.0
    """
    scalars = {"bias_correction": 0.0}
    return per_element(lambda x, now: x * now, scalars=scalars, prepare=correction, decay=decay)


@piece
def nesterov_correction(decay: Decay) -> GradientTransformation:
    """NAdam's bias correction (Dozat, 2016), which looks one step ahead.

    It reads the branches `m`, a momentum, and `g`, the gradient, and replaces `m`:

        m = decay · m / (1 - decayᵗ⁺¹) + (1 - decay) · g / (1 - decayᵗ)

    Args:
        decay: The decay of that momentum.

    Examples:
        >>> nesterov = gradtx.chain(
        ...     gradtx.fork(m=gradtx.momentum(0.9), g=gradtx.identity()),
        ...     gradtx.nesterov_correction(0.9),
        ...     gradtx.join(lambda m: m),
        ... )
    """

    def prepare(log_product: Array, decay: Number) -> tuple[Leaves, Array]:
        values, log_product = correction(log_product, decay)
        return values | {"ahead": correction(log_product, decay)[0]["now"]}, log_product

    def rule(m: Array, g: Array, *, decay: Number, now: Array, ahead: Array) -> Array:
        return average(m * ahead, g * now, decay)

    scalars = {"m/bias_correction": 0.0}  # Adam's key, so that a run can switch between the two
    return join_per_element(rule, into="m", scalars=scalars, prepare=prepare, decay=decay)
