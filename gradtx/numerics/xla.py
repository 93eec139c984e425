"""Identities that steer XLA. None changes a result.

tests/numerics/test_xla.py pins what they save on a CPU, and `make audit ROWS=--tricks` on a GPU.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_FILLS_A_GPU = 2**21


def _on_cpu(x: Any) -> Any:
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def _opaque_truth(x: jax.Array) -> jax.Array:
    """XLA cannot see that this is true, so it needs `x`. LLVM can, so it takes no time."""
    return (x == 0) | (x != 0)


def stored(x: Any) -> Any:
    """`x`, which a CPU writes to memory once and then reads, where it would compute it again.

    The CPU has no kernels with several outputs. A reader that recomputed a new state value would
    need the old one, which then could not be overwritten in place.
    """
    return _on_cpu(x)


@jax.jit
def entry(vector: jax.Array, position: Any) -> jax.Array:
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


def unfused(x: Any) -> Any:
    """`x`, computed by a kernel of its own, so that no reader's kernel repeats the work."""
    return lax.optimization_barrier(x)


def ahead(tree: Any) -> Any:
    """`tree`, whose arrays an accelerator computes first, so that their sources can be reused."""
    leaves, structure = jax.tree.flatten(tree)
    if not (arrays := {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array)}):
        return tree
    arrays = lax.platform_dependent(arrays, cpu=lambda x: x, default=lax.optimization_barrier)
    return jax.tree.unflatten(structure, [arrays.get(at, x) for at, x in enumerate(leaves)])


def distinct(x: jax.Array, step: jax.Array) -> jax.Array:
    """`x` times a 1 that XLA cannot see through.

    XLA merges equal computations, and then stores a result that two kernels read. Computing it
    twice is cheaper, and what is computed from a distinct `x` does not get merged.
    """
    return x * (step >= 0).astype(x.dtype)


def computed(x: Any, old: jax.Array, next_step: jax.Array) -> jax.Array:
    """`x`, written over `old`. For a bare constant, every step would allocate a new array.

    On a GPU, the kernel that counts the step then writes it too.
    """
    return jnp.where(next_step > 0, x, old)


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
        zeros, both = (np.int32(0),) * 2, lambda a, b: tuple(map(lax.max, a, b))
        return lax.max(*lax.reduce((x, x), zeros, both, (x.ndim - 1,)))

    is_small = stretch and x.size < _FILLS_A_GPU * devices and not any(jax.typeof(x).sharding.spec)
    ways = {
        "cpu": in_one_loop if devices == 1 else plain,
        "cuda": in_two_steps if is_small else plain,
    }
    return lax.platform_dependent(x, **ways, default=plain)  # type: ignore[no-any-return]


def after(earlier: Any, x: Any) -> Any:
    """`x`, which an accelerator reads only once `earlier` has been written.

    XLA merges the kernels of equal leaves, whose results are then all in memory at once.
    """
    later = lambda x, earlier: lax.optimization_barrier((x, earlier))[0]  # noqa: E731
    return lax.platform_dependent(x, earlier, cpu=lambda x, _: x, default=later)


def in_turn(earlier: jax.Array, x: Any) -> Any:
    """The tree `x`, which a CPU reads only once `earlier` has been written.

    With more than eight kernels ready to run, XLA wakes its other threads. That takes longer than
    the whole update of a small model.
    """
    first = lax.slice(unfused(lax.stop_gradient(earlier)), (0,) * earlier.ndim, (1,) * earlier.ndim)
    always = jax.jit(_truth_after)(lax.reshape(first, ()))
    return jax.tree.map(lambda x: lax.select(always, x, lax.full_like(x, 0)), x)


@jax.custom_batching.custom_vmap
def _truth_after(x: jax.Array) -> Any:
    return lax.platform_dependent(x, cpu=_opaque_truth, default=lambda _: np.True_)


@_truth_after.def_vmap
def _no_waiting(size: int, is_batched: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    """A leaf that waited for a batched one would become batched too."""
    return jnp.array(True), False


def copied_out(read: Callable[[], Any], index: jax.Array) -> Any:
    """`read()`, which a CPU has finished before anything that follows from it begins.

    A kernel that read a slice of a stack while another wrote to it would cost a copy of the whole
    stack. Older compilers see through a barrier, but not through a loop that runs once.
    """

    def in_a_loop() -> Any:
        blank = jax.tree.map(jnp.zeros_like, read())
        return lax.fori_loop(0, (index >= 0).astype(int), lambda *_: read(), blank)

    return lax.platform_dependent(cpu=in_a_loop, default=read)
