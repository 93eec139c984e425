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


def _per_row(param: Array, setting: Axes) -> Array:
    shape = [1 if a - param.ndim in setting.inputs else n for a, n in enumerate(param.shape)]
    return jnp.zeros(shape, placement.real(param.dtype))


@piece
def normalize_rows(decay: Decay = 0.95, axes: AxesBySelector = None) -> Stage:
    """NorMuon's step (Li et al., 2025): evens out the sizes of the neurons' updates.

    Each neuron is divided by the root of its own second moment, and the matrix keeps its norm.
    A neuron whose update is zero keeps its moment as it is.
    """

    def rule(u: Array, v: Array, setting: Axes, decay: Any) -> Pair:
        u = bounded(u, 2**32)
        size = jnp.mean(square(u), setting.inputs, keepdims=True)
        v = jnp.where(size == 0, v, average(v, size, decay))
        before, after = (
            jnp.sum(x, setting.outputs, keepdims=True) for x in (size, quotient(size, v))
        )
        return u * (quotient(1, root(v)) * root(quotient(before, after))), v

    values = {"decay": decay}
    return Rule(rule, {"row_moment": _per_row}, values, by_axis=True, setting=axes_from(axes))


@piece
def drain_largest_rows(decay: Decay, fraction: Portion, axes: AxesBySelector) -> Stage:
    """Dion's error feedback: M ← M + g, of which only the rows that take a step then decay.

    The decay waits until the next call, so the output is the stored M and needs no temporary.
    """

    def rule(g: Array, m: Array, drain: Array, setting: Axes, decay: Any) -> Any:
        m = placement.settled(m * (1 - drain) + g)
        rows, nothing = largest_rows(setting.fold(m), fraction), setting.fold(jnp.zeros_like(drain))
        marked = jax.vmap(lambda each, at: each.at[0, at].set(1 - decay))(nothing, rows)
        return m, m, setting.unfold(marked, drain)

    initial = {"trace": 0.0, "row_drain": _per_row}
    return Rule(rule, initial, {"decay": decay}, by_axis=True, setting=axes_from(axes))
