"""Optimizers that change one thing about Adam."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import Decay, Finite, NonNegative
from gradtx.core.combinators import along, chain, fork, identity
from gradtx.core.norms import quotient
from gradtx.core.pair import GradientTransformation, composition
from gradtx.core.rules import join
from gradtx.core.selectors import Selector
from gradtx.transforms.adaptive import adam_moments, corrected, ema, scale_by_rms
from gradtx.transforms.denominators import (
    Threshold,
    additive_second_moment,
    divide_by_earlier_root,
    divide_when_tractable,
)
from gradtx.transforms.moments import (
    bias_correction,
    difference,
    divide_by_root,
    momentum,
    nesterov_correction,
    running_maximum,
    second_moment,
)
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate
from gradtx.transforms.storage import stored_as


def _ratio(m: Array, v: Array) -> Array:
    return quotient(m, v)


def _surprise(g: Array, m: Array) -> Array:
    return g - m


def _plus_extra(m: Array, extra: Array, weight: Any) -> Array:
    return m + weight * extra  # type: ignore[no-any-return]


def _fourth_root(count: Array) -> Array:
    return jnp.sqrt(jnp.sqrt(count))


@composition
def adamaxw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
) -> GradientTransformation:
    """Adamax with decoupled weight decay."""
    return chain(
        fork(m=ema(b1), v=running_maximum(b2, eps)),
        join(_ratio, elementwise=True),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@composition
def adamax(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """Adamax (Kingma and Ba, 2015): the step is m / u, with u ← max(b2 · u, |g| + eps)."""
    return adamaxw(learning_rate, b1, b2, eps, weight_decay=0.0)


@composition
def adabelief(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative | None = None,
    weight_decay_mask: Selector = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdaBelief (Zhuang et al., 2020): Adam with the second moment of g - m."""
    return chain(
        fork(m=momentum(b1), g=identity()),
        join(_surprise, into="v", elementwise=True),
        along(v=corrected(second_moment(b2, offset=eps_root), b2)),
        nesterov_correction(b1) if nesterov else along(m=bias_correction(b1)),
        divide_by_root(eps),
        add_decayed_weights(0.0 if weight_decay is None else weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


@composition
def radam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Threshold = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """RAdam (Liu et al., 2020): momentum until v has seen enough samples, then damped Adam."""
    return chain(
        adam_moments(b1, b2, nesterov=nesterov),
        divide_when_tractable(b2, eps, eps_root, threshold),
        scale_by_learning_rate(learning_rate),
    )


@composition
def yogi(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Yogi (Zaheer et al., 2018): Adam with v ← v - (1 - b2) · sign(v - g²) · g²."""
    return chain(
        fork(m=ema(b1), v=corrected(additive_second_moment(b2), b2)),
        divide_by_root(eps),
        scale_by_learning_rate(learning_rate),
    )


@composition
def adan(
    learning_rate: NonNegative,
    b1: Decay = 0.98,
    b2: Decay = 0.92,
    b3: Decay = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
    *,
    difference_weight: Finite | None = None,
) -> GradientTransformation:
    """Adan (Xie et al., 2022): Adam on g + b2 · d, where d is the change in g since the last step.

    Optax weights d by 1 - b2; `difference_weight=1 - b2` gives its numbers. Weight decay is
    AdamW's, as in Optax, not the paper's proximal step.
    """
    weight = b2 if difference_weight is None else difference_weight
    return chain(
        fork(m=identity(), extra=difference()),
        join(_plus_extra, into="v", elementwise=True, weight=weight),
        along(m=ema(b1), extra=ema(b2), v=corrected(second_moment(b3), b3)),
        join(_plus_extra, into="m", elementwise=True, weight=weight),
        divide_by_root(eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@composition
def ademamix(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: Decay = 0.9999,
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
) -> GradientTransformation:
    """AdEMAMix (Pagliardini et al., 2024): AdamW, plus `alpha` times a second, slow momentum."""
    moments = fork(m=ema(b1), extra=momentum(b3), v=corrected(second_moment(b2), b2))
    return chain(
        stored_as(mu_dtype, moments),
        join(_plus_extra, into="m", elementwise=True, weight=alpha),
        divide_by_root(eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@composition
def adopt(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.9999,
    eps: NonNegative = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Array], Any] = _fourth_root,
) -> GradientTransformation:
    """ADOPT (Taniguchi et al., 2024): divide by the last step's √v, clip, then take the momentum.

    The first step only measures v.
    """
    return chain(
        divide_by_earlier_root(b2, eps, clip_value_fn if use_clipping else None),
        stored_as(mu_dtype, momentum(b1, nesterov)),
        scale_by_learning_rate(learning_rate),
    )


@composition
def laprop(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-15,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
) -> GradientTransformation:
    """LaProp (Ziyin et al., 2020): Adam with the momentum taken after the division."""
    return chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        ema(b1),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
