"""SGD, AdaGrad, RMSProp and Adam."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import Decay, Factor, NonNegative, is_zero
from gradtx.core.combinators import chain, fork, identity
from gradtx.core.norms import square
from gradtx.core.pair import GradientTransformation, composition
from gradtx.core.rules import join
from gradtx.core.selectors import Selector
from gradtx.transforms.adaptive import (
    corrected,
    divide,
    ema,
    scale_by_adam,
    scale_by_rms,
    scale_by_rss,
)
from gradtx.transforms.moments import divide_by_root, running_maximum, second_moment, trace
from gradtx.transforms.scaling import add_decayed_weights, scale_by_learning_rate


def heavy_ball(momentum: Any, nesterov: bool, dtype: Any = None) -> GradientTransformation:
    if nesterov and (momentum is None or is_zero(momentum)):
        raise ValueError(f"nesterov=True needs momentum, such as 0.9, but got momentum={momentum}.")
    return identity() if momentum is None else trace(momentum, nesterov, dtype)


@composition
def sgd(
    learning_rate: NonNegative,
    momentum: Decay | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent, p ← p - learning_rate · g, with heavy-ball or Nesterov momentum if asked.

    >>> gradtx.sgd(0.1, momentum=0.9)
    chain(trace(0.9), scale_by_learning_rate(learning_rate=0.1))
    """
    return chain(
        heavy_ball(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate)
    )


@composition
def adagrad(
    learning_rate: NonNegative,
    initial_accumulator_value: Factor = 0.1,
    eps: NonNegative = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> GradientTransformation:
    """AdaGrad (Duchi et al., 2011): the step is g / √(Σg² + eps).

    `eps_in_sqrt=False` adds `eps` after the root, as PyTorch does.
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
    )


def _variance(v: Array, mean: Array) -> Array:
    return jnp.maximum(v - square(mean), 0)  # rounding can take it under 0


@composition
def rmsprop(
    learning_rate: NonNegative,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: Factor = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Decay | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    momentum_before_rate: bool = False,
) -> GradientTransformation:
    """RMSProp (Tieleman and Hinton, 2012): the step is g / √(v + eps), with v the second moment.

    `centered` divides by the root of the variance (Graves, 2013). Momentum sums steps, as in
    Optax; `momentum_before_rate` sums directions, as in PyTorch. They differ under a schedule.
    """
    scaling = scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    if centered:
        v = corrected(second_moment(decay, initial_scale), decay, bias_correction)
        scaling = chain(
            fork(m=identity(), mean=ema(decay, bias_correction), v=v),
            join(_variance, into="v", elementwise=True),
            divide(eps, eps_in_sqrt),
        )
    rate, ball = scale_by_learning_rate(learning_rate), heavy_ball(momentum, nesterov)
    return chain(scaling, ball, rate) if momentum_before_rate else chain(scaling, rate, ball)


@composition
def adam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam (Kingma and Ba, 2015): the step is m / (√v + eps), with both moments bias-corrected.

    >>> tx = gradtx.adam(0.5)
    >>> tx.update(jnp.array([300.0, -0.01]), tx.init(jnp.ones(2)))[0].round(4)
    Array([-0.5,  0.5], dtype=float32)
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@composition
def adamw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019): the step is m / (√v + eps) + weight_decay · p.

    The learning rate multiplies the decay too, as in Optax and PyTorch but not in the paper.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@composition
def nadam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """Adam with Nesterov momentum (Dozat, 2016), at a constant `b1`."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@composition
def nadamw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """NAdam with decoupled weight decay."""
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )


@composition
def amsgrad(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    max_before_correction: bool = False,
) -> GradientTransformation:
    """AMSGrad (Reddi et al., 2018): Adam with the largest second moment so far.

    The maximum is of corrected moments, as in Optax. With `max_before_correction` it is of raw
    ones, as in PyTorch.
    """
    v = chain(corrected(second_moment(b2), b2, bias_correction_nu), running_maximum())
    if max_before_correction:
        v = corrected(chain(second_moment(b2), running_maximum()), b2, bias_correction_nu)
    return chain(
        fork(m=ema(b1, bias_correction_mu, mu_dtype), v=v),
        divide_by_root(eps, eps_root),
        scale_by_learning_rate(learning_rate),
    )
