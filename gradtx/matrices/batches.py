"""The polar step for many leaves: equal matrices share a batch, which the devices divide."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from gradtx.arguments.glossary import documented
from gradtx.matrices.axes import Axes
from gradtx.matrices.polar import ELEMENTS_PER_BATCH, polar_factors
from gradtx.numerics import placement, xla
from gradtx.trees import Leaves


def largest_rows(matrices: Array, fraction: float) -> Array:
    """The indices of the output neurons whose weights have the largest L1 norms."""
    sizes = jnp.sum(jnp.abs(lax.stop_gradient(matrices)), axis=-2)
    return lax.top_k(sizes, math.ceil(fraction * sizes.shape[-1]))[1]


def _spread(function: Callable[[Array], Array], stack: Array) -> Array:
    """`function` of a stack, with whole matrices dealt out to the devices of its mesh."""
    mesh = jax.typeof(stack).sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes or placement.by_layer.value:
        return function(stack)
    padded = jnp.pad(stack, [(0, -len(stack) % mesh.size), (0, 0), (0, 0)])
    # One mesh axis at a time, which XLA does by all-to-all. In one go it would gather the stack.
    free = PartitionSpec.UNCONSTRAINED
    stops = [PartitionSpec(mesh.axis_names[:n], free, free) for n in range(1, len(mesh.shape))]
    dealt = PartitionSpec(mesh.axis_names)

    def via(specs: list[PartitionSpec], x: Array) -> Array:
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


def _batches(stacks: Leaves) -> Iterator[list[str]]:
    """The paths of the stacks that are to be joined."""
    alike: dict[Hashable, list[str]] = {}
    for path, x in stacks.items():
        # A stack that may be sharded already, as experts are, is best left where it is.
        devices = jax.typeof(x).sharding.mesh.size
        is_alone = x.size >= ELEMENTS_PER_BATCH or (devices > 1 and len(x) % devices == 0)
        is_alone |= placement.by_layer.value
        alike.setdefault(path if is_alone else (x.shape[1:], x.dtype), []).append(path)
    for group in sorted(alike.values(), key=lambda paths: stacks[paths[0]].size):
        count = math.ceil(sum(stacks[path].size for path in group) / ELEMENTS_PER_BATCH)
        yield from filter(None, (group[start::count] for start in range(count)))


@documented
def polar(
    arrays: Leaves,
    axes: Mapping[str, Axes],
    steps: int = 5,
    coefficients: ArrayLike | None = None,
    fraction: float = 1.0,
) -> Leaves:
    """Replaces each matrix U S Vᵀ by about U Vᵀ, for a `Wrapper` like `orthogonalize`.

    Args:
        arrays: A dict from paths to arrays. Each result has the dtype of its array.
        axes: Each array's `Axes`, as in `Runner.axes`.
        steps: How many Newton-Schulz steps to take.

    Examples:
        >>> axes = {"w": gradtx.extend.Axes(inputs=(-2,), outputs=(-1,))}
        >>> gradtx.extend.polar({"w": 9 * jnp.eye(2)}, axes, steps=8)["w"].round(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    rows = None if coefficients is None else np.broadcast_to(coefficients, (steps, 3)).tolist()
    sequence = rows and tuple(map(tuple, rows))
    iterate = functools.partial(polar_factors, steps=steps, coefficients=sequence)

    def run(arrays: Leaves) -> Leaves:
        taken = {path: _take(x, axes[path], fraction) for path, x in arrays.items()}
        batches = list(_batches({path: stack for path, (stack, _) in taken.items()}))
        done, earlier = list[Array](), None
        for paths in batches:
            stack = jnp.concatenate([taken[path][0] for path in paths])
            takes_turns = stack.size >= ELEMENTS_PER_BATCH and not placement.by_layer.value
            if takes_turns and earlier is not None:  # or all would need their memory at once
                done[earlier], stack = xla.after(done[earlier], stack)
            earlier = len(done) if takes_turns else earlier
            done.append(_spread(iterate, stack))
        result = {}
        for paths, stack in zip(batches, done, strict=True):
            pieces = lax.split(stack, [len(taken[path][0]) for path in paths])
            for path, factors in zip(paths, pieces, strict=True):
                result[path] = _put(factors, taken[path][1], arrays[path], axes[path])
        return result

    return placement.auto_sharded(run, arrays, like=arrays)  # type: ignore[no-any-return]
