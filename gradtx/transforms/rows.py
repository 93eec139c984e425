"""Rules with one decision or one statistic per output neuron, which the papers call a row."""

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import Buffer, GradientTransformation, MatrixAxes, leafwise, piece
from gradtx.extend import (
    Axes,
    AxesBySelector,
    Decay,
    Number,
    bounded,
    largest_rows,
    quotient,
    root,
    square,
    stored,
)
from gradtx.transforms.moments import Pair, average
from gradtx.transforms.orthogonal import Portion
from gradtx.transforms.shorthand import GRADIENTS


def _per_row(param: Array, axes: Axes) -> Array:
    shape = [1 if a - param.ndim in axes.inputs else n for a, n in enumerate(param.shape)]
    return jnp.zeros(shape, jnp.finfo(param.dtype).dtype)


@piece
def normalize_rows(decay: Decay = 0.95, axes: AxesBySelector = None) -> GradientTransformation:
    """Evens out the sizes of the neurons' updates, as NorMuon does (Li et al., 2025).

    Each neuron is divided by the root of its own second moment, and the matrix keeps its norm.
    A neuron whose update is zero keeps its moment as it is.

    Examples:
        >>> tx = gradtx.normalize_rows()
        >>> g = jnp.array([[1.0, 7.0]])
        >>> tx.update(g, tx.init(g))[0].round(4).tolist()
        [[5.0, 5.0]]
    """

    def rule(u: Array, v: Array, axes: Axes, decay: Number) -> Pair:
        u = bounded(u, 2**32)
        size = jnp.mean(square(u), axes.inputs, keepdims=True)
        v = jnp.where(size == 0, v, average(v, size, decay))
        before, after = (jnp.sum(x, axes.outputs, keepdims=True) for x in (size, quotient(size, v)))
        return u * (quotient(1, root(v)) * root(quotient(before, after))), v

    buffers = {"row_moment": Buffer(_per_row, "other")}
    return leafwise(rule, buffers, makes_step=False, axes=MatrixAxes(axes), decay=decay)


@piece
def drain_largest_rows(
    decay: Decay, fraction: Portion, axes: AxesBySelector
) -> GradientTransformation:
    """Dion's error feedback: M ← M + g, of which only the rows that take a step then decay.

    The decay waits until the next call, so the output is the stored M and needs no temporary.
    """

    def rule(
        g: Array, m: Array, drain: Array, axes: Axes, decay: Number
    ) -> tuple[Array, Array, Array]:
        m = stored(m * (1 - drain) + g)
        rows, nothing = largest_rows(axes.fold(m), fraction), axes.fold(jnp.zeros_like(drain))
        marked = jax.vmap(lambda each, at: each.at[0, at].set(1 - decay))(nothing, rows)
        return m, m, axes.unfold(marked, drain)

    buffers = {"trace": GRADIENTS, "row_drain": Buffer(_per_row, "other")}
    return leafwise(rule, buffers, makes_step=False, axes=MatrixAxes(axes), decay=decay)
