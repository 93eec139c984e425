"""Limiting the size of an update."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import Buffer, GradientTransformation, Scalar, Statistic, leafwise, partition, piece
from gradtx.extend import Decay, Limit, NonNegative, Number, Positive, Selector, norm
from gradtx.transforms.moments import Pair
from gradtx.transforms.shorthand import per_element


def shrinkage(size: Array, limit: Number) -> Array:
    """min(1, limit / size): 1 for 0 / 0, and NaN for a NaN size."""
    within = size <= limit
    return jnp.where(within, 1, jnp.where(within, 0, limit) / jnp.where(within, 1, size))


def clipped(g: Array, limit: Number) -> Array:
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

    def rule(g: Array, size: Array, limit: Number) -> Array:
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

    def rule(g: Array, param: Array, clipping: Number, eps: Number) -> Array:
        axes = axis
        if axis is None and g.squeeze().ndim > 1:
            axes = 0 if g.ndim < 4 else range(g.ndim - 1)
        return g * shrinkage(norm(g, axes), clipping * jnp.maximum(norm(param, axes), eps))

    return leafwise(rule, makes_step=False, clipping=clipping, eps=eps)


@piece
def clip_by_recent_norm(
    ratio: Positive = 2.0, decay: Decay = 0.99, stacked: Selector = None, axis: int = 0
) -> GradientTransformation:
    """Limits each layer's gradient to a multiple of its own recent norm, so that no spike gets in.

        u = g · min(1, ratio · r / ‖g‖)
        r ← decay · r + (1 - decay) · ‖u‖

    It needs no norm of the whole model, so `update_in_backward` runs it in one backward pass. Until
    there have been 1 / (1 - decay) steps, r is the plain mean of their norms.

    Args:
        ratio: How many times its recent norm a gradient may be.
        stacked: A selector of the parameters that hold a stack of layers. Each of their layers is
            measured alone. Any other parameter counts as one layer.
        axis: The axis of those stacks that runs over the layers.

    Examples:
        >>> tx = gradtx.clip_by_recent_norm(stacked="layers")
        >>> _, state = tx.update({"layers": jnp.ones(2)}, tx.init({"layers": jnp.ones(2)}))
        >>> tx.update({"layers": jnp.array([1.5, 100.0])}, state)[0]["layers"].tolist()
        [1.5, 2.0]
    """

    def clipping(is_stack: bool) -> GradientTransformation:
        def measured(x: Array) -> Array:
            if is_stack and not -x.ndim <= axis < x.ndim:
                raise ValueError(f"A stacked parameter of shape {x.shape} has no axis {axis}.")
            return norm(x, [a for a in range(x.ndim) if not (is_stack and a == axis % x.ndim)])

        def rule(g: Array, recent: Array, count: Array, ratio: Number, decay: Number) -> Pair:
            size = measured(g)
            factor = jnp.where(recent == 0, 1, shrinkage(size, ratio * recent))
            share = jnp.where(recent == 0, 1, jnp.maximum(1 - decay, 1 / (count + 1)))
            # A gradient of zeros or NaNs says nothing about the usual size.
            counts = (size > 0) & jnp.isfinite(size)
            return g * factor, jnp.where(counts, recent + share * (size * factor - recent), recent)

        buffers = {
            "recent_norm": Buffer(lambda p: jnp.zeros_like(jax.eval_shape(measured, p)), "other")
        }
        return leafwise(rule, buffers, makes_step=False, ratio=ratio, decay=decay)

    if stacked is None:
        return clipping(False)
    return partition(
        {"stacked": clipping(True), "rest": clipping(False)}, where={"stacked": stacked}
    )
