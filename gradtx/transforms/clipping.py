"""Limiting the size of an update."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.arguments.checks import Limit, NonNegative
from gradtx.core.declarations import Scalar, Statistic
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.pieces import leafwise
from gradtx.numerics.norms import norm
from gradtx.transforms.shorthand import per_element


def shrinkage(size: Array, limit: Any) -> Array:
    """min(1, limit / size): 1 for 0 / 0, and NaN for a NaN size."""
    within = size <= limit
    return jnp.where(within, 1, jnp.where(within, 0, limit) / jnp.where(within, 1, size))


def clipped(g: Array, limit: Any) -> Array:
    return g * shrinkage(jnp.abs(g), limit) if jnp.iscomplexobj(g) else jnp.clip(g, -limit, limit)


def times_factor(g: Array, factor: Array) -> Array:
    return g * factor


@piece
def clip(max_delta: Limit) -> GradientTransformation:
    """Limits each element on its own, which can change the update's direction.

    Args:
        max_delta: The largest magnitude that an element keeps.

    Examples:
        >>> gradtx.clip(1.0).update(jnp.array([3.0, -0.5]), None)[0].tolist()
        [1.0, -0.5]
    """
    return per_element(clipped, limit=max_delta)


@piece
def clip_by_global_norm(max_norm: Limit) -> GradientTransformation:
    """Scales all leaves down together when their norm is too large (Pascanu et al., 2013).

        u = g · min(1, max_norm / ‖g‖)

    `metrics` reports the norm before clipping as "grad_norm".

    Args:
        max_norm: The largest norm that the whole tree keeps.

    Examples:
        >>> tx = gradtx.clip_by_global_norm(1.0)
        >>> g = jnp.array([3e19, 4e19])
        >>> [round(x, 4) for x in tx.update(g, tx.init(g))[0].tolist()]
        [0.6, 0.8]
    """
    return per_element(
        times_factor,
        scalars={"grad_norm": Scalar(shared=True, report=True)},
        prepare=lambda _, size, limit: ({"factor": shrinkage(size, limit)}, size),
        size=Statistic("norm"),
        limit=max_norm,
    )


@piece
def clip_by_block_rms(threshold: Limit) -> GradientTransformation:
    """Scales each leaf down on its own when its root mean square is too large, as Adafactor does.

    Args:
        threshold: The largest root mean square that a leaf keeps.

    Examples:
        >>> gradtx.clip_by_block_rms(1.0).update(jnp.array([4.0, -4.0]), None)[0].round(5).tolist()
        [1.0, -1.0]
    """

    def rule(g: Array, size: Array, limit: Any) -> Array:
        return g * shrinkage(size, limit)

    return per_element(rule, size=Statistic("rms", over="leaf"), limit=threshold)


@piece
def adaptive_grad_clip(
    clipping: Limit, eps: NonNegative = 1e-3, axis: int | Sequence[int] | None = None
) -> GradientTransformation:
    """Limits each neuron's gradient in proportion to its weights (Brock et al., 2021).

        ‖u‖ ≤ clipping · max(‖p‖, eps)

    Args:
        clipping: The largest ratio of a neuron's gradient norm to its weight norm.
        eps: Smaller weight norms count as this, so that weights at zero can move.
        axis: The axes that a neuron's norm runs along. By default they are all of a vector, axis 0
            at ranks 2 and 3, and all but the last axis at higher ranks.

    Examples:
        >>> tx = gradtx.adaptive_grad_clip(0.5)
        >>> float(tx.update(10.0, tx.init(4.0), 4.0)[0])
        2.0
    """

    def rule(g: Array, param: Array, clipping: Any, eps: Any) -> Array:
        axes = axis
        if axis is None and g.squeeze().ndim > 1:
            axes = 0 if g.ndim < 4 else range(g.ndim - 1)
        return g * shrinkage(norm(g, axes), clipping * jnp.maximum(norm(param, axes), eps))

    return leafwise(rule, makes_step=False, clipping=clipping, eps=eps)
