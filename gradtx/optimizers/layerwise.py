"""Optimizers that measure whole layers, or their rows and columns."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import Count, Decay, Limit, NonNegative, Positive, Steps
from gradtx.core.combinators import chain, identity, on
from gradtx.core.pair import GradientTransformation, composition
from gradtx.core.rules import leafwise
from gradtx.core.selectors import Selector
from gradtx.optimizers.classic import heavy_ball
from gradtx.transforms.adaptive import ema, scale_by_adam
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.factored import (
    scale_by_average_norm,
    scale_by_axis_maxima,
    scale_by_factored_rms,
)
from gradtx.transforms.moments import trace
from gradtx.transforms.scaling import (
    add_decayed_weights,
    scale,
    scale_by_learning_rate,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)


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
    """LAMB (You et al., 2020): AdamW, with each layer's step scaled to the norm of its weights."""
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
    """LARS (You et al., 2017): SGD, with each layer's step scaled to the norm of its weights."""
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        on(trust_ratio_mask, scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)),
        scale_by_learning_rate(learning_rate),
        heavy_ball(momentum, nesterov),
    )


def _step_and_shrink(u: Array, param: Array, learning_rate: Any) -> Array:
    """(p - rate · u) / √(1 + rate²) - p, without the cancellation."""
    growth = (1 + learning_rate**2) ** 0.5
    return -learning_rate / growth * (u + learning_rate / (1 + growth) * param)  # type: ignore[no-any-return]


@composition
def fromage(learning_rate: NonNegative, min_norm: NonNegative = 1e-6) -> GradientTransformation:
    """Fromage (Bernstein et al., 2020): p ← (p - rate · g · ‖p‖ / ‖g‖) / √(1 + rate²)."""
    return chain(
        scale_by_trust_ratio(min_norm),
        leafwise(_step_and_shrink, elementwise=True, learning_rate=learning_rate),
    )


@composition
def novograd(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.25,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
) -> GradientTransformation:
    """NovoGrad (Ginsburg et al., 2019): heavy-ball momentum on gradients normalized by layer."""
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
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: NonNegative | None = None,
    eps: NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: Selector = None,
) -> GradientTransformation:
    """Adafactor (Shazeer and Stern, 2018): RMSProp with row and column means in place of v.

    As in Optax, the learning rate does not multiply `weight_decay_rate`.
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


@composition
def sm3(
    learning_rate: NonNegative, momentum: Decay = 0.9, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """SM3 (Anil et al., 2019): AdaGrad with one accumulator per row and per column."""
    return chain(
        scale_by_axis_maxima(eps),
        ema(momentum, debias=False),
        scale_by_learning_rate(learning_rate),
    )
