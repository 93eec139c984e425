"""Rules with one decision or one statistic per output neuron, which the papers call a row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core import placement
from gradtx.core.checks import Decay
from gradtx.core.norms import bounded, quotient, root, square
from gradtx.core.pair import piece
from gradtx.core.rules import Rule
from gradtx.core.stage import Stage
from gradtx.transforms.matrix.axes import Axes, AxesBySelector, axes_from
from gradtx.transforms.matrix.orthogonal import Portion, largest_rows
from gradtx.transforms.moments import Pair, average


@piece
def normalize_rows(decay: Decay = 0.95, axes: AxesBySelector = None) -> Stage:
    """NorMuon's step (Li et al., 2025): evens out the sizes of the neurons' updates.

    Each neuron is divided by the root of its own second moment, and the matrix keeps its norm.
    A neuron whose update is zero keeps its moment as it is.
    """

    def initial(param: Array, setting: Axes) -> Array:
        shape = [1 if a - param.ndim in setting.inputs else n for a, n in enumerate(param.shape)]
        return jnp.zeros(shape, placement.real(param.dtype))

    def rule(u: Array, v: Array, setting: Axes, decay: Any) -> Pair:
        u = bounded(u, 2**32)
        size = jnp.mean(square(u), setting.inputs, keepdims=True)
        v = jnp.where(size == 0, v, average(v, size, decay))
        before, after = (
            jnp.sum(x, setting.outputs, keepdims=True) for x in (size, quotient(size, v))
        )
        return u * (quotient(1, root(v)) * root(quotient(before, after))), v

    values = {"decay": decay}
    return Rule(rule, {"row_moment": initial}, values, by_axis=True, setting=axes_from(axes))


@piece
def drain_largest_rows(decay: Decay, fraction: Portion, axes: AxesBySelector) -> Stage:
    """Dion's error feedback: M ← M + g, of which only the rows that take a step then decay.

    The output is M with those rows as they were before the decay, so they are still the largest.
    """

    def rule(g: Array, m: Array, setting: Axes, decay: Any) -> Pair:
        m = m + g
        matrices = setting.fold(m)
        ones = jnp.ones(matrices.shape[::2], placement.real(m.dtype))
        rows = largest_rows(matrices, fraction)
        kept = jax.vmap(lambda each, at: each.at[at].set(decay))(ones, rows)[:, None]
        return m, setting.unfold(matrices * kept, m)

    return Rule(rule, {"trace": 0.0}, {"decay": decay}, by_axis=True, setting=axes_from(axes))
