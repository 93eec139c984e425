"""The classic scalings, each composed from the moments."""

from typing import Any

from gradtx.core.checks import Decay, Factor, NonNegative
from gradtx.core.combinators import chain, fork, identity
from gradtx.core.pair import GradientTransformation, composition
from gradtx.transforms import moments
from gradtx.transforms.moments import (
    divide_by_root,
    momentum,
    nesterov_correction,
    second_moment,
    sum_of_squares,
)
from gradtx.transforms.storage import stored_as


def corrected(
    tx: GradientTransformation, decay: Any, wanted: bool = True
) -> GradientTransformation:
    return chain(tx, moments.bias_correction(decay)) if wanted else tx


def divide(eps: Any, in_sqrt: bool) -> GradientTransformation:
    return divide_by_root(0.0, eps) if in_sqrt else divide_by_root(eps)


def adam_moments(
    b1: Any, b2: Any, mu_dtype: Any = None, nesterov: bool = False
) -> GradientTransformation:
    """A record of the two bias-corrected moments, `m` and `v`."""
    m, v = stored_as(mu_dtype, momentum(b1)), corrected(second_moment(b2), b2)
    if nesterov:
        return chain(fork(m=m, g=identity(), v=v), nesterov_correction(b1))
    return fork(m=corrected(m, b1), v=v)


@composition
def ema(decay: Decay, debias: bool = True, accumulator_dtype: Any = None) -> GradientTransformation:
    """`momentum`, then `bias_correction` if `debias`."""
    return corrected(stored_as(accumulator_dtype, momentum(decay)), decay, debias)


@composition
def scale_by_rss(
    initial_accumulator_value: Factor = 0.1, eps: NonNegative = 1e-7, *, eps_in_sqrt: bool = True
) -> GradientTransformation:
    """g / √(Σg² + eps): AdaGrad without the learning rate."""
    squares = sum_of_squares(initial_accumulator_value)
    return chain(fork(m=identity(), v=squares), divide(eps, eps_in_sqrt))


@composition
def scale_by_rms(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: Factor = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """g / √(v + eps), with v the second moment: RMSProp without the learning rate."""
    v = corrected(second_moment(decay, initial_scale), decay, bias_correction)
    return chain(fork(m=identity(), v=v), divide(eps, eps_in_sqrt))


@composition
def scale_by_adam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """m / (√v + eps), with both moments bias-corrected: Adam without the learning rate.

    >>> gradtx.scale_by_adam()
    chain(
        fork(
            m=chain(momentum(0.9), bias_correction(0.9)),
            v=chain(second_moment(0.999), bias_correction(0.999)),
        ),
        divide_by_root(),
    )
    """
    return chain(adam_moments(b1, b2, mu_dtype, nesterov), divide_by_root(eps, eps_root))
