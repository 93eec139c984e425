"""Optimizers that change one thing about Adam."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import GradientTransformation, Schedule, along, chain, compress, fork, identity, piece
from gradtx.extend import Decay, Finite, NonNegative, Number, Selector, composition, quotient
from gradtx.transforms.adaptive import adam_moments, corrected, ema, scale_by_rms
from gradtx.transforms.corrections import bias_correction, nesterov_correction
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.denominators import (
    Threshold,
    additive_second_moment,
    divide_by_earlier_root,
    divide_when_tractable,
)
from gradtx.transforms.moments import (
    difference,
    divide_by_root,
    momentum,
    running_maximum,
    second_moment,
)
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.shorthand import join_per_element, stored_as


def _ratio(m: Array, v: Array) -> Array:
    return quotient(m, v)


def _surprise(g: Array, m: Array) -> Array:
    return g - m


def _plus_extra(m: Array, extra: Array, weight: Number) -> Array:
    return m + weight * extra


def _fourth_root(count: Array) -> Array:
    return jnp.sqrt(jnp.sqrt(count))


@piece
def adamaxw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-4,
    mask: Selector = None,
) -> GradientTransformation:
    """Adamax (Kingma and Ba, 2015) with the weight decay of AdamW.

        w ← max(b2 · w, |g| + eps)
        p ← p - learning_rate · (m / w + weight_decay · p)

    Args:
        b2: How much of the maximum is kept at each step.

    Examples:
        >>> tx = gradtx.adamaxw(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        fork(m=ema(b1), v=running_maximum(b2, eps)),
        join_per_element(_ratio),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@piece
def adamax(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """Adamax (Kingma and Ba, 2015): Adam that divides by the largest recent gradient.

        w ← max(b2 · w, |g| + eps)
        p ← p - learning_rate · m / w

    Args:
        b2: How much of the maximum is kept at each step.

    Examples:
        >>> tx = gradtx.adamax(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return adamaxw(learning_rate, b1, b2, eps, weight_decay=0.0)


@piece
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
    """AdaBelief (Zhuang et al., 2020): Adam that takes larger steps where the gradient is steady.

        v ← b2 · v + (1 - b2) · (g - m)² + eps_root
        p ← p - learning_rate · m / (√v + eps)

    Args:
        eps_root: Added to v at every step.

    Examples:
        >>> tx = gradtx.adabelief(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        # g - m is often far smaller than m, and so than the error of a compressed m.
        fork(m=compress(momentum(b1), "float32"), g=identity()),
        join_per_element(_surprise, into="v"),
        along(v=corrected(second_moment(b2, offset=eps_root), b2)),
        nesterov_correction(b1) if nesterov else along(m=bias_correction(b1)),
        divide_by_root(eps),
        add_decayed_weights(0.0 if weight_decay is None else weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


@piece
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
    """RAdam (Liu et al., 2020): Adam with a warmup built in.

    It steps by the momentum alone until v has seen enough samples. Then it takes Adam's step, times
    a factor r that rises to 1:

        p ← p - learning_rate · r · m / (√v + eps)

    Args:
        threshold: How many samples v must average before it is used.

    Examples:
        >>> tx = gradtx.radam(0.3)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        adam_moments(b1, b2, nesterov=nesterov),
        divide_when_tractable(b2, eps, eps_root, threshold),
        scale_by_learning_rate(learning_rate),
    )


@piece
def yogi(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Yogi (Zaheer et al., 2018): Adam with steadier steps, since its v forgets slowly.

        v ← v - (1 - b2) · sign(v - g²) · g²
        p ← p - learning_rate · m / (√v + eps)

    Examples:
        >>> tx = gradtx.yogi(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        fork(m=ema(b1), v=corrected(additive_second_moment(b2), b2)),
        divide_by_root(eps),
        scale_by_learning_rate(learning_rate),
    )


@piece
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
    """Adan (Xie et al., 2022): Adam on a guess at the next gradient.

        v ← b3 · v + (1 - b3) · (g + b2 · d)²
        p ← p - learning_rate · (m + b2 · n) / (√v + eps)

    d is the change in g since the last step, and m and n are the moving averages of g and of d.
    Weight decay is AdamW's, as in Optax, and not the paper's proximal step.

    Args:
        b2: How much of n is kept at each step.
        b3: How much of v is kept at each step.
        difference_weight: The weight of d and n, in place of b2. `1 - b2` gives Optax's numbers.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, gradtx.adan(0.1), steps=600)
        >>> round(float(run.params), 1)
        3.0
    """
    weight = b2 if difference_weight is None else difference_weight
    return chain(
        fork(m=identity(), extra=difference()),
        join_per_element(_plus_extra, into="v", weight=weight),
        along(m=ema(b1), extra=ema(b2), v=corrected(second_moment(b3), b3)),
        join_per_element(_plus_extra, into="m", weight=weight),
        divide_by_root(eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@piece
def ademamix(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: Decay = 0.9999,
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
) -> GradientTransformation:
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow momentum s, for long runs.

        s ← b3 · s + (1 - b3) · g
        p ← p - learning_rate · ((m + alpha · s) / (√v + eps) + weight_decay · p)

    Args:
        b3: How much of s is kept at each step.
        alpha: The weight of s. The paper warms up both this and `b3`; give schedules for that.
        mu_dtype: A 16-bit dtype stores all three moments in bfloat16, rounded stochastically.

    Examples:
        >>> tx = gradtx.ademamix(0.1, alpha=1.0)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    moments = fork(m=ema(b1), extra=momentum(b3), v=corrected(second_moment(b2), b2))
    return chain(
        stored_as(mu_dtype, moments),
        join_per_element(_plus_extra, into="m", weight=alpha),
        divide_by_root(eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@piece
def adopt(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.9999,
    eps: NonNegative = 1e-6,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule | None = None,
) -> GradientTransformation:
    """ADOPT (Taniguchi et al., 2024): a reordered Adam that converges with any `b2`.

        m ← b1 · m + (1 - b1) · clip(g / max(√v, eps))
        p ← p - learning_rate · m

    v is from before this step's g, so the first step only measures it.

    Args:
        eps: The least denominator.
        use_clipping: False leaves out the clip.
        clip_value_fn: A function from the step count to the clip's limit, by default the fourth
            root.

    Examples:
        >>> tx = gradtx.adopt(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        divide_by_earlier_root(b2, eps, (clip_value_fn or _fourth_root) if use_clipping else None),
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
    """LaProp (Ziyin et al., 2020): Adam with the momentum taken after the division.

        m ← b1 · m + (1 - b1) · g / (√v + eps)
        p ← p - learning_rate · (m + weight_decay · p)

    m and v are bias-corrected. The decay is AdamW's: the authors' code shrinks each weight by
    `weight_decay` itself, whatever the learning rate.

    Examples:
        >>> tx = gradtx.laprop(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        ema(b1),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
