"""Optimizers that use only the sign of their direction."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import Buffer, GradientTransformation, ScalarOrSchedule, chain, fork, identity, piece
from gradtx.extend import (
    Decay,
    Divisor,
    Fraction,
    Limit,
    NonNegative,
    Number,
    Range,
    Selector,
    composition,
    is_concrete,
)
from gradtx.transforms.adaptive import ema
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scaling import scale, scale_by_learning_rate, scale_by_sign
from gradtx.transforms.shorthand import join_per_element, per_element

type Memory = Annotated[ScalarOrSchedule, Range("(0, 1)")]
type Growth = Annotated[ScalarOrSchedule, Range("[1, inf)")]


@composition
def sign_sgd(learning_rate: NonNegative) -> GradientTransformation:
    """signSGD (Bernstein et al., 2018): all elements move by the same amount. It has no buffers.

        p ← p - learning_rate · sign(g)

    Examples:
        >>> tx = gradtx.sign_sgd(0.02)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


@composition
def signum(
    learning_rate: NonNegative, beta: Decay = 0.9, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformation:
    """Signum (Bernstein et al., 2018): all elements move equally far, against their momentum.

        m ← beta · m + (1 - beta) · g
        p ← p - learning_rate · sign(m)

    Args:
        beta: How much of the momentum is kept at each step.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, gradtx.signum(0.005), steps=1000)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(ema(beta, False, accumulator_dtype), sign_sgd(learning_rate))


def _blend(m: Array, g: Array, b1: Number, b2: Number) -> Array:
    """b1 · (m before g went in) + (1 - b1) · g. Reading the old m would cost a copy of it."""
    return b1 / b2 * m + (1 - b1 / b2) * g


@piece
def lion(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Memory = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: NonNegative = 1e-3,
    mask: Selector = None,
) -> GradientTransformation:
    """Lion (Chen et al., 2023): a rival to AdamW with half its state.

        p ← p - learning_rate · (sign(b1 · m + (1 - b1) · g) + weight_decay · p)
        m ← b2 · m + (1 - b2) · g

    It wants a learning rate 3 to 10 times smaller than AdamW's, and a decay as much larger.

    Args:
        b1: The share of the momentum in the direction.
        b2: How much of the momentum is kept at each step.

    Examples:
        >>> tx = gradtx.lion(0.5, weight_decay=0.0)
        >>> tx.update(jnp.array([300.0, -0.01]), tx.init(jnp.ones(2)))[0].tolist()
        [-0.5, 0.5]
    """
    return chain(
        fork(m=ema(b2, False, mu_dtype), g=identity()),
        join_per_element(_blend, b1=b1, b2=b2),
        scale_by_sign(),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def _resilient(
    sign: Array, size: Array, last: Array, down: Number, up: Number, least: Number, most: Number
) -> tuple[Array, Array, Array]:
    agreement = (sign * last.conj()).real
    adapted = jnp.clip(size.real * jnp.where(agreement > 0, up, down), least, most)
    size = jnp.where(agreement == 0, size.real, adapted)
    sign = jnp.where(agreement < 0, 0, sign)
    return size * sign, size, sign


@piece
def rprop(
    learning_rate: Divisor,
    eta_minus: Fraction = 0.5,
    eta_plus: Growth = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Limit = 50.0,
) -> GradientTransformation:
    """iRprop⁻ (Igel and Hüsken, 2000), for full batches: each element has its own step size.

    It grows while the gradient's sign holds. When the sign flips it shrinks, and that step is left
    out. Optax applies each step one call late; this does not.

    Args:
        learning_rate: The first step size. It cannot be a schedule.
        eta_minus: What a step size is multiplied by when the sign flips.
        eta_plus: What it is multiplied by when the sign holds.
        min_step_size: The least step size.
        max_step_size: The greatest.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, gradtx.rprop(0.1), steps=50)
        >>> round(float(run.params), 1)
        3.0
    """
    if is_concrete(min_step_size, max_step_size) and min_step_size > max_step_size:  # type: ignore[operator]
        raise ValueError(f"min_step_size={min_step_size} exceeds max_step_size={max_step_size}.")
    sizes = Buffer(learning_rate, "other", narrowest="bfloat16")
    buffers = {"step_size": sizes, "last_sign": Buffer(holds="other")}
    limits = dict(down=eta_minus, up=eta_plus, least=min_step_size, most=max_step_size)
    return chain(scale_by_sign(), per_element(_resilient, buffers, **limits), scale(-1.0))
