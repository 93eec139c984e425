"""Identities that steer XLA. None changes a result.

tests/numerics/test_xla.py pins what they save on a CPU, and `make audit ROWS=--tricks` on a GPU.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import ArrayLike

from gradtx.numerics import placement
from gradtx.trees import PyTree, size_of

_FILLS_A_GPU = 2**21


def _tied[T](barrier: Callable[[PyTree], PyTree], x: T) -> T:
    """`barrier(x)`. To be cut into layers, though, each array needs a barrier of its own."""
    return jax.tree.map(barrier, x) if placement.by_layer.value else barrier(x)  # type: ignore[no-any-return]


def _on_cpu(x: PyTree) -> PyTree:
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def _off_cpu(x: PyTree) -> PyTree:
    return lax.platform_dependent(x, cpu=lambda x: x, default=lax.optimization_barrier)


def stored[T](x: T) -> T:
    """`x`, which a CPU writes to memory once, so that its readers do not compute it again.

    Use it on a new buffer that the update is made from. A reader that computed it again would need
    the old buffer, which then could not be overwritten in place.
    """
    return _tied(_on_cpu, x)


@jax.jit
def entry(vector: jax.Array, position: jax.Array) -> jax.Array:
    """`vector[position]`. A CPU kernel takes the position as an argument, so leaves share it."""
    position = _on_cpu(position.astype(jnp.uint32))  # a signed one would be checked for < 0
    if position.ndim:
        return vector.at[position].get(mode="promise_in_bounds")
    return lax.dynamic_index_in_dim(vector, position, keepdims=False)  # type: ignore[no-any-return]


def split(flat: jax.Array, sizes: list[int]) -> list[jax.Array]:
    """`lax.split`. A CPU kernel takes its offset as an argument, so equal parts share one."""
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.uint32)

    def by_offsets(flat: jax.Array) -> list[jax.Array]:
        pairs = zip(lax.optimization_barrier(list(starts)), sizes, strict=True)
        return [lax.dynamic_slice(flat, [start], [size]) for start, size in pairs]

    return lax.platform_dependent(flat, cpu=by_offsets, default=lambda x: list(lax.split(x, sizes)))  # type: ignore[no-any-return]


def repeated(vector: jax.Array, counts: list[int]) -> jax.Array:
    """`jnp.repeat`. A CPU looks each element up, which an accelerator does slowly."""

    def by_lookup(vector: jax.Array) -> jax.Array:
        return entry(vector, np.repeat(np.arange(len(counts), dtype=np.int32), counts))  # type: ignore[no-any-return]

    def by_slices(vector: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.full(n, vector[at]) for at, n in enumerate(counts)])

    return lax.platform_dependent(vector, cpu=by_lookup, default=by_slices)  # type: ignore[no-any-return]


def unfused[T](x: T) -> T:
    """`x`, computed by a kernel of its own on any device, so that no reader repeats the work."""
    return _tied(lax.optimization_barrier, x)


def ahead(tree: PyTree) -> PyTree:
    """`tree`, whose arrays an accelerator computes first, so that their sources can be reused."""
    leaves, structure = jax.tree.flatten(tree)
    if not (arrays := {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array)}):
        return tree
    arrays = _tied(_off_cpu, arrays)
    return jax.tree.unflatten(structure, [arrays.get(at, x) for at, x in enumerate(leaves)])


def distinct(x: jax.Array, step: jax.Array) -> jax.Array:
    """`x` times a 1 that XLA cannot see through.

    XLA merges equal computations, and then stores a result that two kernels read. Computing it
    twice is cheaper, and what is computed from a distinct `x` does not get merged.
    """
    return x * (step >= 0).astype(x.dtype)


def computed(x: ArrayLike, old: jax.Array, next_step: jax.Array) -> jax.Array:
    """`x`, written over `old`. For a bare constant, every step would allocate a new array.

    On a GPU, the kernel that counts the step then writes it too.
    """
    return jnp.where(next_step > 0, x, old)


def cast_at_home(x: jax.Array, like: jax.Array, step: jax.Array) -> jax.Array:
    """`x` in the dtype of `like`.

    Under Auto mesh axes, a later change of layout would spread back to the float32 arrays that `x`
    is made from, and those would be sent. Seeming to depend on `like` stops that.
    """
    x, mesh = x.astype(like.dtype), jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or not mesh.auto_axes or placement.by_layer.value or x.shape != like.shape:
        return x
    return unfused(jnp.where(step >= 0, x, like))


def border(x: jax.Array) -> jax.Array:
    """`x`, whose layout under Auto mesh axes does not spread to what is computed from it.

    XLA passes a layout through a broadcast only after all else. The empty constraint keeps that
    broadcast until the layouts are settled.
    """
    if (mesh := jax.typeof(x).sharding.mesh).size <= 1 or not mesh.are_all_axes_auto:
        return x
    home = jax.NamedSharding(mesh, jax.P(*[jax.P.UNCONSTRAINED] * (x.ndim + 1)))
    return lax.with_sharding_constraint(lax.broadcast(x, (2,)), home)[0]  # type: ignore[no-any-return]


def together(arrays: list[jax.Array], step: jax.Array) -> list[jax.Array]:
    """`arrays`, each of which seems to depend on all others of its shape.

    A GPU merges small kernels only if they read the same array.
    """

    def tied(x: jax.Array) -> jax.Array:
        for other in arrays:
            if other is not x and jax.typeof(other) == jax.typeof(x):
                x = jnp.where(step >= 0, x, other)
        return x

    if len(arrays) < 2:
        return arrays
    return lax.platform_dependent(cpu=lambda: arrays, default=lambda: [*map(tied, arrays)])  # type: ignore[no-any-return]


def row_maximum(x: jax.Array) -> jax.Array:
    """`x.max(-1)` of integers from 0 up, with no temporary for `x`.

    A CPU fuses the work on `x` only into a reduction with several results. A small array has too
    few rows to fill a GPU, so XLA would compute all of it in a kernel of its own, and store it.
    Short stretches of the rows are many enough.
    """
    devices = max(jax.typeof(x).sharding.mesh.size, 1)
    stretch = next((n for n in (128, 64, 32) if x.shape[-1] % (n * devices) == 0), None)

    def plain(x: jax.Array) -> jax.Array:
        return x.max(-1)

    def in_two_steps(x: jax.Array) -> jax.Array:
        return plain(unfused(plain(x.reshape(*x.shape[:-1], -1, stretch))))

    def in_one_loop(x: jax.Array) -> jax.Array:
        zeros, both = (x.dtype.type(0),) * 2, lambda a, b: tuple(map(lax.max, a, b, strict=False))
        return lax.max(*lax.reduce((x, x), zeros, both, (x.ndim - 1,)))

    is_small = (
        stretch
        and size_of(x.shape) < _FILLS_A_GPU * devices
        and not any(jax.typeof(x).sharding.spec)
    )
    ways = {
        "cpu": in_one_loop if devices == 1 else plain,
        "cuda": in_two_steps if is_small else plain,
    }
    return lax.platform_dependent(x, **ways, default=plain)  # type: ignore[no-any-return]


def row_major(x: jax.Array) -> jax.Array:
    """`x`, in the order in which a GPU keeps a step's arguments.

    A loop that writes transposed layers would otherwise work on a transposed copy of their stack.
    """
    if placement.is_on_host(x) or x.ndim < 2:
        return x
    order = Layout(major_to_minor=tuple(range(x.ndim)))
    ways = {"cuda": lambda x: with_layout_constraint(x, order), "default": lambda x: x}
    return lax.platform_dependent(x, **ways)  # type: ignore[no-any-return]


def after[A, B](earlier: A, x: B) -> tuple[A, B]:
    """Both, such that an accelerator reads `x` only once `earlier` has been written.

    XLA merges the kernels of equal leaves, whose results are then all in memory at once. The order
    holds only if the caller goes on with both results.
    """
    return _off_cpu((earlier, x))  # type: ignore[no-any-return]


def in_turn(earlier: jax.Array, x: PyTree) -> PyTree:
    """The tree `x`, which a CPU reads only once `earlier` has been written.

    With more than eight kernels ready to run, XLA wakes its other threads. That takes longer than
    the whole update of a small model.
    """
    first = lax.slice(unfused(lax.stop_gradient(earlier)), (0,) * earlier.ndim, (1,) * earlier.ndim)
    always = jax.jit(_truth_after)(lax.reshape(first, ()))
    return jax.tree.map(lambda x: lax.select(always, x, lax.full_like(x, 0)), x)


@jax.custom_batching.custom_vmap
def _truth_after(x: jax.Array) -> PyTree:
    # Always true. XLA cannot prove that, so it waits for `x`. LLVM can, so it costs no time.
    return lax.platform_dependent(x, cpu=lambda x: (x == 0) | (x != 0), default=lambda _: np.True_)


@_truth_after.def_vmap
def _no_waiting(size: int, is_batched: object, x: jax.Array) -> tuple[jax.Array, bool]:
    """A leaf that waited for a batched one would become batched too."""
    return jnp.array(True), False
