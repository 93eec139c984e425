"""The polar step for many leaves: equal matrices share a batch, which the devices divide."""

import functools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gradtx.arguments.glossary import documented
from gradtx.matrices.axes import Axes
from gradtx.matrices.dealing import ELEMENTS_PER_BATCH, dealt, devices_of, home_of, spread
from gradtx.matrices.polar import polar_factors
from gradtx.numerics import placement, xla
from gradtx.trees import Leaves


def largest_rows(matrices: Array, fraction: float) -> Array:
    """The indices of the output neurons whose weights have the largest L1 norms."""
    sizes = jnp.sum(jnp.abs(lax.stop_gradient(matrices)), axis=-2)
    return lax.top_k(sizes, math.ceil(fraction * sizes.shape[-1]))[1]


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


def _batches(stacks: Leaves, alone: Collection[str]) -> Iterator[list[str]]:
    """The paths of the stacks that are to be joined. Each device's part of a batch is bounded."""
    alike: dict[Hashable, list[str]] = {}
    for path, x in stacks.items():
        alike.setdefault(path if path in alone else (x.shape[1:], x.dtype), []).append(path)
    for group in sorted(alike.values(), key=lambda paths: stacks[paths[0]].size):
        first, batch, count = stacks[group[0]], list[str](), 0
        most = devices_of(first) * max(ELEMENTS_PER_BATCH // first[0].size, 1)
        # Batches of equal length share their compiled code.
        rounds = math.ceil(sum(len(stacks[path]) for path in group) / most)
        most = devices_of(first) * math.ceil(
            sum(len(stacks[p]) for p in group) / rounds / devices_of(first)
        )
        for path in group:
            if batch and count + len(stacks[path]) > most:
                yield batch
                batch, count = [], 0
            batch, count = [*batch, path], count + len(stacks[path])
        yield batch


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

    stack_axes = {path: _stack_axes(x, axes[path]) for path, x in arrays.items()}
    # Asked here, where Explicit axes still show.
    homes = {
        p: home
        for p, x in arrays.items()
        if not placement.by_layer.value and (home := home_of(x, stack_axes[p]))
    }

    def of_batch(paths: list[str], stack: Array) -> Array:
        if (path := paths[0]) not in homes:
            return spread(iterate, stack)
        shape = [arrays[path].shape[axis] for axis in stack_axes[path]]
        unmerged = stack.reshape(*shape, -1, *stack.shape[1:])
        return dealt(iterate, unmerged, (*homes[path], ())).reshape(stack.shape)

    def run(arrays: Leaves) -> Leaves:
        taken = {path: _take(x, axes[path], fraction) for path, x in arrays.items()}
        stacks = {path: stack for path, (stack, _) in taken.items()}
        batches = list(_batches(stacks, stacks if placement.by_layer.value else homes))
        done, earlier = list[Array](), None
        for paths in batches:
            stack = jnp.concatenate([stacks[path] for path in paths])
            takes_turns = stack.size >= ELEMENTS_PER_BATCH and not placement.by_layer.value
            if takes_turns and earlier is not None:  # or all would need their memory at once
                done[earlier], stack = xla.after(done[earlier], stack)
            earlier = len(done) if takes_turns else earlier
            done.append(of_batch(paths, xla.border(stack)))
        result = {}
        for paths, stack in zip(batches, done, strict=True):
            pieces = lax.split(stack, [len(stacks[path]) for path in paths])
            for path, factors in zip(paths, pieces, strict=True):
                result[path] = _put(factors, taken[path][1], arrays[path], axes[path])
        return result

    return placement.auto_sharded(run, arrays, like=arrays)  # type: ignore[no-any-return]


def _stack_axes(x: Array, axes: Axes) -> list[int]:
    return [axis for axis in range(-x.ndim, 0) if axis not in axes.inputs + axes.outputs]
