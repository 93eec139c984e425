"""Optimizers that measure whole layers, or their rows and columns."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import GradientTransformation, Hyperparameter, chain, identity, leafwise, piece
from gradtx.extend import (
    Count,
    Decay,
    Limit,
    NonNegative,
    Number,
    Positive,
    Selector,
    Steps,
    composition,
)
from gradtx.optimizers.classic import heavy_ball
from gradtx.transforms.adaptive import ema, scale_by_adam
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.factored import (
    scale_by_average_norm,
    scale_by_axis_maxima,
    scale_by_factored_rms,
)
from gradtx.transforms.moments import trace
from gradtx.transforms.scaling import (
    scale,
    scale_by_learning_rate,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx.transforms.shorthand import on


@composition
def lamb(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
) -> GradientTransformation:
    """LAMB (You et al., 2020): AdamW for huge batches. A layer's step is sized by its weights.

        u = m / (√v + eps) + weight_decay · p
        p ← p - learning_rate · u · ‖p‖ / ‖u‖

    Args:
        weight_decay: The weight of p in u.

    Examples:
        >>> tx = gradtx.lamb(0.5)
        >>> round(float(tx.update(0.01, tx.init(8.0), 8.0)[0]), 4)
        -4.0
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


@composition
def lars(
    learning_rate: NonNegative,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Selector = True,
    trust_coefficient: Positive = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Selector = True,
    momentum: Decay = 0.9,
    nesterov: bool = False,
) -> GradientTransformation:
    """LARS (You et al., 2017): SGD for huge batches. A layer's step is sized by its weights.

        u = g + weight_decay · p
        v ← momentum · v - learning_rate · trust_coefficient · u · ‖p‖ / (‖u‖ + eps)
        p ← p + v

    Args:
        weight_decay: The weight of p in u.
        trust_coefficient: A layer's step as a share of its weights, before the learning rate.
        trust_ratio_mask: A selector of the parameters whose steps are sized so, by default all.
        momentum: How much of v is kept at each step.

    Examples:
        >>> tx = gradtx.lars(1.0, trust_coefficient=0.5)
        >>> float(tx.update(0.25, tx.init(8.0), 8.0)[0])
        -4.0
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        on(trust_ratio_mask, scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)),
        scale_by_learning_rate(learning_rate),
        heavy_ball(momentum, nesterov),
    )


def _step_and_shrink(u: Array, param: Array, rate: Number) -> Array:
    """(p - rate · u) / √(1 + rate²) - p, without the cancellation."""
    growth = (1 + rate**2) ** 0.5
    return -rate / growth * (u + rate / (1 + growth) * param)


@piece
def fromage(learning_rate: NonNegative, min_norm: NonNegative = 1e-6) -> GradientTransformation:
    """Fromage (Bernstein et al., 2020): all layers change by one share, and no norm grows.

        p ← (p - learning_rate · g · ‖p‖ / ‖g‖) / √(1 + learning_rate²)

    Args:
        min_norm: Smaller norms count as this.

    Examples:
        >>> tx = gradtx.fromage(0.75)
        >>> round(float(tx.update(1.0, tx.init(5.0), 5.0)[0]), 4)
        -4.0
    """
    return chain(
        scale_by_trust_ratio(min_norm),
        leafwise(
            _step_and_shrink, elementwise=True, rate=Hyperparameter(learning_rate, "learning_rate")
        ),
    )


@piece
def novograd(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.25,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
) -> GradientTransformation:
    """NovoGrad (Ginsburg et al., 2019): Adam in half the memory, with one v for each layer.

        v ← b2 · v + (1 - b2) · ‖g‖²
        m ← b1 · m + g / (√v + eps) + weight_decay · p
        p ← p - learning_rate · m

    Args:
        weight_decay: The weight of p in m.

    Examples:
        >>> tx = gradtx.novograd(0.5)
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.ones(2)))[0].round(3)
        Array([-0.3, -0.4], dtype=float32)
    """
    return chain(
        scale_by_average_norm(b2, eps, eps_root),
        add_decayed_weights(weight_decay),
        trace(b1),
        scale_by_learning_rate(learning_rate),
    )


@composition
def adafactor(
    learning_rate: NonNegative | None = None,
    min_dim_size_to_factor: Count = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: Steps = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Limit | None = 1.0,
    momentum: Decay | None = None,
    dtype_momentum: DTypeLike = jnp.float32,
    weight_decay_rate: NonNegative | None = None,
    eps: NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: Selector = None,
) -> GradientTransformation:
    """Adafactor (Shazeer and Stern, 2018): an adaptive optimizer that keeps almost no state.

    A matrix keeps only the row and column means of its second moment v.

        u = g / √v
        p ← p - learning_rate · rms(p) · u / max(1, rms(u) / clipping_threshold)

    Args:
        learning_rate: A number or a schedule. `None` means 1.
        min_dim_size_to_factor: A parameter is factored if two of its axes are at least this long.
        decay_rate: The averages keep 1 - t^(-decay_rate) of themselves at step t.
        decay_offset: Subtracted from t, to start the decay afresh when fine-tuning.
        multiply_by_parameter_scale: False leaves out rms(p).
        clipping_threshold: The largest root mean square that u keeps, or `None` for no limit.
        momentum: Adds a moving average of the steps with this decay, at the price of one buffer.
        dtype_momentum: A 16-bit dtype stores that buffer in bfloat16, rounded stochastically.
        weight_decay_rate: Each weight shrinks by this share per step. As in Optax, the learning
            rate does not multiply it.
        eps: Added to each squared gradient.
        factored: False keeps all of v for every parameter.

    Examples:
        >>> print(gradtx.describe(gradtx.adafactor(0.01), jnp.ones((512, 512))).summary)
        262,144 parameters, 4,108 bytes of state (0.02 each)
    """
    decay = 0.0 if weight_decay_rate is None else weight_decay_rate
    return chain(
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps),
        identity() if clipping_threshold is None else clip_by_block_rms(clipping_threshold),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_param_block_rms() if multiply_by_parameter_scale else identity(),
        identity() if momentum is None else ema(momentum, False, dtype_momentum),
        add_decayed_weights(decay, weight_decay_mask),
        scale(-1.0),
    )


@piece
def sm3(
    learning_rate: NonNegative, momentum: Decay = 0.9, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """SM3 (Anil et al., 2019): AdaGrad with one accumulator for each row and each column.

        s = min(its row's accumulator, its column's) + g²
        p ← p - learning_rate · (the moving average of g / √(s + eps))

    Each accumulator then becomes the largest s in its row or column.

    Args:
        momentum: How much of that moving average is kept at each step.

    Examples:
        >>> tx = gradtx.sm3(1.0)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        scale_by_axis_maxima(eps),
        ema(momentum, debias=False),
        scale_by_learning_rate(learning_rate),
    )
