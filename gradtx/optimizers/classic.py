"""SGD, AdaGrad, RMSProp and Adam."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import GradientTransformation, chain, compress, fork, identity, piece
from gradtx.extend import Decay, Factor, NonNegative, Selector, composition, is_zero, square
from gradtx.transforms.adaptive import (
    corrected,
    divide,
    ema,
    scale_by_adam,
    scale_by_rms,
    scale_by_rss,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.moments import divide_by_root, running_maximum, second_moment, trace
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.shorthand import join_per_element


def heavy_ball(
    momentum: Decay | None, nesterov: bool, dtype: DTypeLike | None = None
) -> GradientTransformation:
    if nesterov and (momentum is None or is_zero(momentum)):
        raise ValueError(f"nesterov=True needs momentum, such as 0.9, but got momentum={momentum}.")
    return identity() if momentum is None else trace(momentum, nesterov, dtype)


@composition
def sgd(
    learning_rate: NonNegative,
    momentum: Decay | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> GradientTransformation:
    """Gradient descent, with optional momentum. It suits convolutional nets trained for long.

        v ← momentum · v + g
        p ← p - learning_rate · v

    Args:
        momentum: How much of v is kept at each step, such as 0.9. With `None` there is no v.

    Examples:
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
    """AdaGrad (Duchi et al., 2011): larger steps for features that are seldom seen.

        p ← p - learning_rate · g / √(Σg² + eps)

    Args:
        initial_accumulator_value: The sum before the first step.

    Examples:
        >>> tx = gradtx.adagrad(1.0)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
    )


def _variance(v: Array, mean: Array) -> Array:
    return jnp.maximum(v - square(mean), 0)  # rounding can take it under 0


@piece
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
    """RMSProp (Tieleman and Hinton, 2012): divides each gradient by its recent size.

        v ← decay · v + (1 - decay) · g²
        p ← p - learning_rate · g / √(v + eps)

    Args:
        initial_scale: v before the first step.
        centered: Subtracts the squared mean gradient from v, which makes it a variance
            (Graves, 2013). `compress` then leaves both in float32.
        momentum: Adds heavy-ball momentum with this decay.
        bias_correction: Divides v by 1 - decayᵗ, as Adam does.
        momentum_before_rate: The momentum sums directions, as in PyTorch, and not steps, as in
            Optax. The two differ under a schedule.

    Examples:
        >>> tx = gradtx.rmsprop(0.02)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    scaling = scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    if centered:
        v = corrected(second_moment(decay, initial_scale), decay, bias_correction)
        scaling = chain(
            # The variance is their difference, which their rounding errors would swamp.
            compress(fork(m=identity(), mean=ema(decay, bias_correction), v=v), "float32"),
            join_per_element(_variance, into="v"),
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
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam (Kingma and Ba, 2015): a good first choice. Its steps are about `learning_rate` long.

        m ← b1 · m + (1 - b1) · g
        v ← b2 · v + (1 - b2) · g²
        p ← p - learning_rate · (m / (1 - b1ᵗ)) / (√(v / (1 - b2ᵗ)) + eps)

    Examples:
        >>> tx = gradtx.adam(0.5)
        >>> tx.update(jnp.array([300.0, -0.01]), tx.init(jnp.ones(2)))[0].round(4).tolist()
        [-0.5, 0.5]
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
    mu_dtype: DTypeLike | None = None,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019): Adam with weight decay, the standard for transformers.

        p ← p - learning_rate · (m / (√v + eps) + weight_decay · p)

    m and v are the bias-corrected moving averages of g and of g². The learning rate multiplies the
    decay too, as in Optax and PyTorch but not in the paper.

    Examples:
        >>> tx = gradtx.adamw(0.5, weight_decay=0.25, mask="kernel")
        >>> params, grads = {"kernel": 8.0, "bias": 8.0}, {"kernel": 0.0, "bias": 0.0}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> jax.tree.map(float, gradtx.apply_updates(params, updates))
        {'bias': 8.0, 'kernel': 7.0}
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
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """NAdam (Dozat, 2016): Adam with Nesterov momentum, at a constant `b1`.

        p ← p - learning_rate · (b1 · m + (1 - b1) · g) / (√v + eps)

    m, g and v are each bias-corrected, m for the next step.

    Examples:
        >>> tx = gradtx.nadam(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@composition
def nadamw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """NAdam (Dozat, 2016) with the weight decay of AdamW.

        p ← p - learning_rate · ((b1 · m + (1 - b1) · g) / (√v + eps) + weight_decay · p)

    Examples:
        >>> tx = gradtx.nadamw(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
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
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    max_before_correction: bool = False,
) -> GradientTransformation:
    """AMSGrad (Reddi et al., 2018): Adam whose denominator never shrinks.

        w ← max(w, v)
        p ← p - learning_rate · m / (√w + eps)

    Args:
        bias_correction_mu: Whether m is bias-corrected.
        bias_correction_nu: Whether v is.
        max_before_correction: Takes the maximum of the raw v, as PyTorch does, and not of the
            corrected one, as Optax does.

    Examples:
        >>> tx = gradtx.amsgrad(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    squares = compress(second_moment(b2), "float32")  # the maximum would keep every error upwards
    v = chain(corrected(squares, b2, bias_correction_nu), running_maximum())
    if max_before_correction:
        v = corrected(chain(squares, running_maximum()), b2, bias_correction_nu)
    return chain(
        fork(m=ema(b1, bias_correction_mu, mu_dtype), v=v),
        divide_by_root(eps, eps_root),
        scale_by_learning_rate(learning_rate),
    )
