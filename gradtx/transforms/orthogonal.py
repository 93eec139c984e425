"""Replacing each matrix by its polar factor."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx import GradientTransformation, MatrixAxes, Runner, Wrapper, leafwise, piece
from gradtx.extend import (
    Axes,
    AxesBySelector,
    Count,
    Leaves,
    NonNegative,
    Number,
    Range,
    polar,
    widen,
)

type Coefficients = ArrayLike | Sequence[float] | Sequence[Sequence[float]]
type Portion = Annotated[float, Range("(0, 1]", scheduled=False, static=True)]

_LARGE = 2**26


class Orthogonalize(Wrapper):
    """Not a rule, so that equal matrices of many leaves share one batch of products."""

    def __init__(self, axes: AxesBySelector, *settings: Any) -> None:
        super().__init__(costly=True, axes=MatrixAxes(axes), whitens=True)
        self.settings = settings

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        def typed(path: str, x: Array) -> Array:
            # A float32 copy of a large stack would be the peak of the whole step. Its gradient
            # had no more digits than this.
            is_large = x.size > _LARGE and runner.param_dtype(path) == jnp.bfloat16
            return runner.like_param(path, x) if is_large else widen(x)

        return polar({p: typed(p, x) for p, x in updates.items()}, runner.axes, *self.settings)


@piece
def orthogonalize(
    steps: Count = 5,
    coefficients: Coefficients | None = None,
    fraction: Portion = 1.0,
    axes: AxesBySelector = None,
) -> Wrapper:
    """Gives every direction of a matrix the same size. This is the heart of Muon.

    Each matrix U S Vᵀ becomes about U Vᵀ, by Newton-Schulz steps with the coefficients of Polar
    Express (Amsel et al., 2025). Products are half precision on accelerators.

    Five steps bring every singular value above 0.1% of a bound to within 16% of 1, and six to
    within 0.3%. Four reach down to 0.3%, within 25%. That bound is (Σ sᵢ⁸)^(1/8): about the largest
    value if one stands out, and twice that if 256 are equal.

    Two shortcuts land elsewhere in the same band. On a CPU, one Cholesky factorization does the
    work of the first four steps. On a GPU, a large oblong matrix gets Polar Switch (Du and Su,
    2026) in place of five steps.

    Args:
        steps: How many Newton-Schulz steps to take.

    Examples:
        >>> tx = gradtx.orthogonalize(steps=8)
        >>> g = jnp.diag(jnp.array([100.0, -3.0]))
        >>> tx.update(g, tx.init(g))[0].round(2).tolist()
        [[1.0, 0.0], [0.0, -1.0]]
    """
    if coefficients is not None and np.shape(coefficients) not in ((3,), (steps, 3)):
        raise ValueError(f"coefficients must have shape (3,) or ({steps}, 3), not {coefficients}.")
    return Orthogonalize(axes, steps, coefficients, fraction)


@piece
def scale_by_shape(
    rms: NonNegative | None, fraction: Portion, axes: AxesBySelector
) -> GradientTransformation:
    """Gives a polar factor a root mean square of `rms` (Liu et al., 2025).

    With `None` the factor is the original Muon's, √max(1, outputs / inputs).
    """

    def rule(u: Array, axes: Axes, rms: Number | None) -> Array:
        inputs, outputs = axes.sizes(u.shape)
        if rms is None:
            return u * math.sqrt(max(1, outputs / inputs))
        rank = min(inputs, math.ceil(fraction * outputs))
        return u * (rms * math.sqrt(inputs * outputs / rank))

    return leafwise(rule, makes_step=False, axes=MatrixAxes(axes), rms=rms)
