"""Optimizers that use only the sign of their direction."""

from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import (
    Decay,
    Divisor,
    Fraction,
    Limit,
    NonNegative,
    Range,
    Scalar,
    is_concrete,
)
from gradtx.core.combinators import chain, fork, identity
from gradtx.core.pair import GradientTransformation, composition
from gradtx.core.rules import join, leafwise
from gradtx.core.selectors import Selector
from gradtx.transforms.adaptive import ema
from gradtx.transforms.scaling import (
    add_decayed_weights,
    scale,
    scale_by_learning_rate,
    scale_by_sign,
)

Memory = Annotated[Scalar, Range("a number in (0, 1)", lambda x: 0 < x < 1)]
Growth = Annotated[Scalar, Range("a finite number, 1 or more", lambda x: 1 <= x < jnp.inf)]


@composition
def sign_sgd(learning_rate: NonNegative) -> GradientTransformation:
    """signSGD (Bernstein et al., 2018): the step is sign(g)."""
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


@composition
def signum(
    learning_rate: NonNegative, beta: Decay = 0.9, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Signum (Bernstein et al., 2018): the step is the sign of the momentum."""
    return chain(ema(beta, False, accumulator_dtype), sign_sgd(learning_rate))


def _blend(m: Array, g: Array, b1: Any, b2: Any) -> Array:
    """b1 · (m before g went in) + (1 - b1) · g. Reading the old m would cost a copy of it."""
    return b1 / b2 * m + (1 - b1 / b2) * g  # type: ignore[no-any-return]


@composition
def lion(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Memory = 0.99,
    mu_dtype: Any = None,
    weight_decay: NonNegative = 1e-3,
    mask: Selector = None,
) -> GradientTransformation:
    """Lion (Chen et al., 2023): the step is sign(b1 · m + (1 - b1) · g); then m moves, by b2."""
    return chain(
        fork(m=ema(b2, False, mu_dtype), g=identity()),
        join(_blend, elementwise=True, b1=b1, b2=b2),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def _resilient(
    sign: Array, size: Array, last: Array, down: Any, up: Any, least: Any, most: Any
) -> tuple[Array, Array, Array]:
    agreement = (sign * last.conj()).real
    adapted = jnp.clip(size.real * jnp.where(agreement > 0, up, down), least, most)
    size = jnp.where(agreement == 0, size.real, adapted)
    sign = jnp.where(agreement < 0, 0, sign)
    return size * sign, size, sign


@composition
def rprop(
    learning_rate: Divisor,
    eta_minus: Fraction = 0.5,
    eta_plus: Growth = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Limit = 50.0,
) -> GradientTransformation:
    """iRprop⁻ (Igel and Hüsken, 2000): a step size per element, which grows while the sign holds.

    `learning_rate` is the first step size. Optax applies each step one call late; this does not.
    """
    if is_concrete(min_step_size, max_step_size) and min_step_size > max_step_size:  # type: ignore[operator]
        raise ValueError(f"min_step_size={min_step_size} exceeds max_step_size={max_step_size}.")
    buffers = {"step_size": learning_rate, "last_sign": 0.0}
    limits = dict(down=eta_minus, up=eta_plus, least=min_step_size, most=max_step_size)
    return chain(
        scale_by_sign(), leafwise(_resilient, buffers, elementwise=True, **limits), scale(-1.0)
    )
