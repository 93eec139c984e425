"""Replacing each matrix by its polar factor."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.arguments.checks import Count, Range
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.pieces import leafwise
from gradtx.core.runner import Runner
from gradtx.core.wrapper import Wrapper
from gradtx.numerics import placement
from gradtx.transforms.matrix.axes import Axes, AxesBySelector, MatrixAxes
from gradtx.transforms.matrix.polar import ELEMENTS_PER_BATCH, polar_factors
from gradtx.trees import Leaves

Portion = Annotated[
    float, Range("a number in (0, 1]", lambda x: 0 < x <= 1, scheduled=False, static=True)
]


def largest_rows(matrices: Array, fraction: float) -> Array:
    """The indices of the output neurons whose weights have the largest L1 norms."""
    sizes = jnp.sum(jnp.abs(lax.stop_gradient(matrices)), axis=-2)
    return lax.top_k(sizes, math.ceil(fraction * sizes.shape[-1]))[1]


def _spread(function: Any, stack: Array) -> Any:
    """`function` of a stack, with whole matrices dealt out to the devices of its mesh."""
    if not placement.on_mesh(stack) or jax.typeof(stack).sharding.mesh.manual_axes:
        return function(stack)
    mesh = jax.typeof(stack).sharding.mesh
    padded = jnp.pad(stack, [(0, -len(stack) % mesh.size), (0, 0), (0, 0)])
    # One mesh axis at a time, which XLA does by all-to-all. In one go it would gather the stack.
    free = PartitionSpec.UNCONSTRAINED
    stops = [PartitionSpec(mesh.axis_names[:n], free, free) for n in range(1, len(mesh.shape))]
    dealt = PartitionSpec(mesh.axis_names)

    def via(specs: Any, x: Array) -> Array:
        for spec in specs:
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return x

    result = jax.shard_map(function, mesh=mesh, in_specs=dealt, out_specs=dealt)(via(stops, padded))
    return via(stops[::-1], result)[: len(stack)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _take(x: Array, axes: Axes, fraction: float) -> tuple[Array, Array | None]:
    matrices = axes.fold(x)
    if fraction == 1:
        return matrices, None
    rows = largest_rows(matrices, fraction)
    return jnp.take_along_axis(matrices, rows[:, None], axis=-1, mode="promise_in_bounds"), rows


@functools.partial(jax.jit, static_argnums=3)
def _put(factors: Array, rows: Array | None, like: Array, axes: Axes) -> Array:
    if rows is not None:
        nowhere = jnp.full((len(rows), axes.sizes(like.shape)[1]), -1)
        source = jax.vmap(lambda to, at: to.at[at].set(jnp.arange(len(at))))(nowhere, rows)[:, None]
        taken = jnp.take_along_axis(factors, source.clip(0), axis=-1, mode="promise_in_bounds")
        factors = jnp.where(source < 0, 0, taken)
    return axes.unfold(factors, like)


class Orthogonalize(Wrapper):
    """Not a rule, so that equal matrices of many leaves share one batch of products."""

    def __init__(self, iterate: Any, fraction: float, axes: AxesBySelector) -> None:
        super().__init__(costly=True, axes=MatrixAxes(axes), whitens=True)
        self.iterate, self.fraction = iterate, fraction

    def update(self, updates: Leaves, runner: Runner) -> Any:
        def typed(path: str, x: Array) -> Array:
            # A float32 copy of a large stack would be the peak of the whole step. Its gradient
            # had no more digits than this.
            is_large = x.size > ELEMENTS_PER_BATCH and runner.param_dtype(path) == jnp.bfloat16
            return x.astype(jnp.bfloat16) if is_large else placement.widen(x)

        updates = {path: typed(path, x) for path, x in updates.items()}
        return placement.auto_sharded(
            functools.partial(self._run, runner.axes), updates, like=updates
        )

    def _run(self, axes: Mapping[str, Axes], updates: Leaves) -> Leaves:
        taken = {path: _take(x, axes[path], self.fraction) for path, x in updates.items()}
        alike: dict[Hashable, list[str]] = {}
        for path, (matrices, _) in taken.items():
            # A stack that may be sharded already, as experts are, is best left where it is.
            devices = jax.typeof(matrices).sharding.mesh.size
            is_alone = matrices.size >= ELEMENTS_PER_BATCH or (
                devices > 1 and len(matrices) % devices == 0
            )
            alike.setdefault(path if is_alone else (matrices.shape[1:], matrices.dtype), []).append(
                path
            )
        result = {}
        for group in alike.values():
            batches = math.ceil(sum(taken[path][0].size for path in group) / ELEMENTS_PER_BATCH)
            for paths in filter(None, (group[start::batches] for start in range(batches))):
                stack = _spread(self.iterate, jnp.concatenate([taken[path][0] for path in paths]))
                pieces = lax.split(stack, [len(taken[path][0]) for path in paths])
                for path, factors in zip(paths, pieces, strict=True):
                    result[path] = _put(factors, taken[path][1], updates[path], axes[path])
        return result


@piece
def orthogonalize(
    steps: Count = 5, coefficients: Any = None, fraction: Portion = 1.0, axes: AxesBySelector = None
) -> Wrapper:
    """Gives every direction of a matrix the same size. This is the heart of Muon.

    Each matrix U S Vᵀ becomes about U Vᵀ, by Newton-Schulz steps with the coefficients of Polar
    Express (Amsel et al., 2025). Products are half precision on accelerators.

    Five steps bring every singular value above 0.1% of the largest to within 15% of 1, and six to
    within 0.3%. Four reach down to 0.3%, within 25%. On a CPU, one Cholesky factorization does the
    work of the first four of five or more steps. The values then land elsewhere in that band, which
    is 16% wide on either side for five steps.

    Args:
        steps: How many Newton-Schulz steps to take.
        coefficients: One `(a, b, c)` for all steps, or one for each, in place of Polar Express. The
            matrix is then first divided by its Frobenius norm, as in the original Muon.
        fraction: Only this share of the output neurons, the largest, takes part. The rest get 0.

    Examples:
        >>> tx = gradtx.orthogonalize(steps=8)
        >>> g = jnp.diag(jnp.array([100.0, -3.0]))
        >>> tx.update(g, tx.init(g))[0].round(2).tolist()
        [[1.0, 0.0], [0.0, -1.0]]
    """
    sequence = None
    if coefficients is not None:
        if np.shape(coefficients) not in ((3,), (steps, 3)):
            raise ValueError(
                f"coefficients must have shape (3,) or ({steps}, 3), not {coefficients}."
            )
        sequence = tuple(map(tuple, np.broadcast_to(coefficients, (steps, 3)).tolist()))
    iterate = functools.partial(polar_factors, steps=steps, coefficients=sequence)
    return Orthogonalize(iterate, fraction, axes)


@piece
def scale_by_shape(rms: Any, fraction: Portion, axes: AxesBySelector) -> GradientTransformation:
    """Gives a polar factor a root mean square of `rms` (Liu et al., 2025).

    With `None` the factor is the original Muon's, √max(1, outputs / inputs).
    """

    def rule(u: Array, axes: Axes, rms: Any = None) -> Any:
        inputs, outputs = axes.sizes(u.shape)
        if rms is None:
            return u * math.sqrt(max(1, outputs / inputs))
        rank = min(inputs, math.ceil(fraction * outputs))
        return u * (rms * math.sqrt(inputs * outputs / rank))

    values = {} if rms is None else {"rms": rms}
    return leafwise(rule, makes_step=False, axes=MatrixAxes(axes), **values)
