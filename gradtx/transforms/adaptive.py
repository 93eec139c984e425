"""The classic scalings, each composed from the moments."""

from jax.typing import DTypeLike

from gradtx import GradientTransformation, chain, fork, identity
from gradtx.extend import Decay, Factor, NonNegative, composition
from gradtx.transforms import corrections
from gradtx.transforms.moments import divide_by_root, momentum, second_moment, sum_of_squares
from gradtx.transforms.shorthand import stored_as


def corrected(
    tx: GradientTransformation, decay: Decay, wanted: bool = True
) -> GradientTransformation:
    return chain(tx, corrections.bias_correction(decay)) if wanted else tx


def divide(eps: NonNegative, in_sqrt: bool) -> GradientTransformation:
    return divide_by_root(0.0, eps) if in_sqrt else divide_by_root(eps)


def adam_moments(
    b1: Decay, b2: Decay, mu_dtype: DTypeLike | None = None, nesterov: bool = False
) -> GradientTransformation:
    """A record of the two bias-corrected moments, `m` and `v`."""
    m, v = stored_as(mu_dtype, momentum(b1)), corrected(second_moment(b2), b2)
    if nesterov:
        return chain(fork(m=m, g=identity(), v=v), corrections.nesterov_correction(b1))
    return fork(m=corrected(m, b1), v=v)


@composition
def ema(
    decay: Decay, debias: bool = True, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformation:
    """A moving average of the input: `momentum`, and then `bias_correction`.

    Args:
        debias: False leaves out the bias correction.

    Examples:
        >>> gradtx.ema(0.9)
        chain(momentum(0.9), bias_correction(0.9))
    """
    return corrected(stored_as(accumulator_dtype, momentum(decay)), decay, debias)


@composition
def scale_by_rss(
    initial_accumulator_value: Factor = 0.1, eps: NonNegative = 1e-7, *, eps_in_sqrt: bool = True
) -> GradientTransformation:
    """AdaGrad without the learning rate, for a chain of your own.

        u = g / √(Σg² + eps)

    Args:
        initial_accumulator_value: The sum before the first step.

    Examples:
        >>> tx = gradtx.scale_by_rss(9.0, eps=0.0)
        >>> round(float(tx.update(4.0, tx.init(0.0))[0]), 5)
        0.8
    """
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
    """RMSProp without the learning rate, for a chain of your own.

        v ← decay · v + (1 - decay) · g²
        u = g / √(v + eps)

    Args:
        initial_scale: v before the first step.
        bias_correction: Divides v by 1 - decayᵗ, as Adam does.

    Examples:
        >>> tx = gradtx.scale_by_rms(0.75)
        >>> round(float(tx.update(4.0, tx.init(0.0))[0]), 5)
        2.0
    """
    v = corrected(second_moment(decay, initial_scale), decay, bias_correction)
    return chain(fork(m=identity(), v=v), divide(eps, eps_in_sqrt))


@composition
def scale_by_adam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam without the learning rate, for a chain of your own.

        u = m / (√(v + eps_root) + eps)

    m and v are the bias-corrected moving averages of g and of g².

    Examples:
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
