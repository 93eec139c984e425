"""Running averages and sums of the gradient and of its square."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import Buffer, GradientTransformation, piece
from gradtx.extend import (
    Decay,
    Factor,
    Fraction,
    NonNegative,
    Number,
    is_concrete,
    is_zero,
    quotient,
    root,
    square,
    stored,
)
from gradtx.transforms.shorthand import GRADIENTS, join_per_element, per_element, stored_as

type Pair = tuple[Array, Array]


def plus(x: Array, offset: Number) -> Array:
    return x if is_zero(offset) else x + offset


def average(old: Array, new: Array, decay: Number) -> Array:
    if is_concrete(decay) and decay <= 0.9999:
        return decay * old + (1 - decay) * new
    # Rounded to float32 apart, 0.9999999 and 1e-7 would not add up to 1.
    return old - (1 - decay) * old + (1 - decay) * new


@piece
def momentum(decay: Decay, nesterov: bool = False) -> GradientTransformation:
    """Smooths the gradient with a moving average. This is Adam's first moment.

        m ← decay · m + (1 - decay) · g

    Args:
        nesterov: Returns decay · m + (1 - decay) · g, with the new m, in place of m.

    Examples:
        >>> tx = gradtx.momentum(0.75)
        >>> float(tx.update(4.0, tx.init(0.0))[0])
        1.0
    """

    def rule(g: Array, m: Array, decay: Number) -> Pair:
        m = average(m, g, decay)
        return (average(m, g, decay) if nesterov else m), m

    return per_element(rule, {"momentum": GRADIENTS}, decay=decay)


@piece
def trace(
    decay: Fraction, nesterov: bool = False, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformation:
    """Heavy-ball momentum (Polyak, 1964), as SGD uses it: a decaying sum, not an average.

        v ← decay · v + g

    Args:
        decay: How much of the sum is kept at each step.
        nesterov: Returns decay · v + g, with the new v, in place of v (Sutskever et al., 2013).

    Examples:
        >>> tx = gradtx.trace(0.5)
        >>> _, state = tx.update(4.0, tx.init(0.0))
        >>> float(tx.update(4.0, state)[0])
        6.0
    """

    def rule(g: Array, v: Array, decay: Number) -> Pair:
        v = decay * v + g
        return (decay * v + g if nesterov else v), v

    return stored_as(accumulator_dtype, per_element(rule, {"trace": GRADIENTS}, decay=decay))


@piece
def second_moment(
    decay: Decay, initial_value: Factor = 0.0, offset: NonNegative = 0.0
) -> GradientTransformation:
    """Measures the size of each element's gradient, with a moving average of its square.

        v ← decay · v + (1 - decay) · |g|² + offset

    Args:
        initial_value: v before the first step.
        offset: Added at every step, as AdaBelief does.

    Examples:
        >>> tx = gradtx.second_moment(0.75)
        >>> float(tx.update(4.0, tx.init(0.0))[0])
        4.0
    """

    def rule(g: Array, v: Array, decay: Number, offset: Number) -> Pair:
        v = plus(average(v.real, square(g), decay), offset)
        return v, v

    buffers = {"second_moment": Buffer(initial_value, "squares")}
    return per_element(rule, buffers, decay=decay, offset=offset)


@piece
def sum_of_squares(initial_value: Factor = 0.0) -> GradientTransformation:
    """Adds up the squares of all gradients so far, as AdaGrad does.

        s ← s + |g|²

    Args:
        initial_value: s before the first step.

    Examples:
        >>> tx = gradtx.sum_of_squares(1.0)
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        10.0
    """

    def rule(g: Array, s: Array) -> Pair:
        s = stored(jnp.minimum(s.real + square(g), jnp.finfo(s.dtype).max))
        return s, s

    return per_element(rule, {"sum_of_squares": Buffer(initial_value, "squares")})


@piece
def running_maximum(decay: Fraction = 1.0, offset: NonNegative = 0.0) -> GradientTransformation:
    """Keeps the largest magnitude so far, as AMSGrad does, or a fading one, as Adamax does.

        u ← max(decay · u, |g| + offset)

    Args:
        decay: How much of the maximum is kept at each step.
        offset: Added to the magnitude, so that the maximum is never 0.

    Examples:
        >>> tx = gradtx.running_maximum()
        >>> _, state = tx.update(-4.0, tx.init(0.0))
        >>> float(tx.update(1.0, state)[0])
        4.0
    """

    def rule(x: Array, u: Array, decay: Number, offset: Number) -> Pair:
        u = jnp.maximum(decay * u.real, jnp.abs(x) + offset)
        return u, u

    return per_element(rule, {"maximum": Buffer(holds="other")}, decay=decay, offset=offset)


@piece
def difference() -> GradientTransformation:
    """Returns the change in its input since the last step, and 0 at the first.

    Examples:
        >>> tx = gradtx.difference()
        >>> _, state = tx.update(4.0, tx.init(0.0))
        >>> float(tx.update(7.0, state)[0])
        3.0
    """

    def rule(g: Array, previous: Array, count: Array) -> Pair:
        return jnp.where(count == 0, 0, g - previous), g

    # A difference is often far smaller than int8's error in its terms.
    return per_element(rule, {"previous": Buffer(holds="other", narrowest="bfloat16")})


def over_root(m: Array, v: Array, eps: Number, eps_root: Number = 0.0) -> Array:
    """m / (√(v + eps_root) + eps), and 0 where that is 0 / 0."""
    denominator = plus(root(plus(v, eps_root)), eps)
    cannot_vanish = is_concrete(eps, eps_root) and eps + eps_root > 1e-37
    return m / denominator if cannot_vanish else quotient(m, denominator)


@piece
def divide_by_root(eps: NonNegative = 1e-8, eps_root: NonNegative = 0.0) -> GradientTransformation:
    """Joins the branches `m` and `v` of a `fork` into Adam's ratio.

        u = m / (√(v + eps_root) + eps)

    Examples:
        >>> branches = gradtx.fork(m=gradtx.identity(), v=gradtx.sum_of_squares())
        >>> tx = gradtx.chain(branches, gradtx.divide_by_root())
        >>> float(tx.update(-4.0, tx.init(0.0))[0])
        -1.0
    """
    return join_per_element(over_root, eps=eps, eps_root=eps_root)
