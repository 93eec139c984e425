"""Norms and roots that neither overflow nor underflow, with finite derivatives at zero."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from gradtx import trees
from gradtx.numerics import placement, xla
from gradtx.trees import PyTree, size_of

_SMALL_LEAF = 4096
_LEAVES_PER_BATCH = 32
_LONGEST_RUN = 2**14  # a plain float32 loop over more terms than this loses digits
_BAND_HEIGHTS = (8, 7, 6, 5)  # LLVM unrolls no more rows, and fewer leave too many partial sums

type Sums = tuple[jax.Array, ...]


def square(x: jax.Array) -> jax.Array:
    """The squared magnitude, which is real also for complex `x`."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """The square root of the real part of `x`, with derivative 0 at 0."""
    return jnp.sqrt(x.real)


@root.defjvp
def _root_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    y = root(*primals)
    return y, tangents[0].real * quotient(0.5, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def largest(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The maximum of numbers from 0 up, along `axes`."""
    return jnp.max(x, axes)


@largest.defjvp
def _largest_jvp(
    axes: tuple[int, ...], primals: PyTree, tangents: PyTree
) -> tuple[jax.Array, jax.Array]:
    # JAX looks for an equal element. XLA may compute it again with other rounding, which gives NaN.
    top = largest(*primals, axes)
    is_top = primals[0] >= jnp.expand_dims(top, axes) * (1 - 8 * jnp.finfo(top.dtype).eps.item())
    return top, jnp.mean(tangents[0], axes, where=is_top)


@jax.custom_jvp
def largest_magnitude(x: jax.Array) -> jax.Array:
    """Of all of `x`. A CPU compares the bits, which order as the numbers do, far faster."""

    def by_bits(size: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(size.ravel(), f"int{8 * size.dtype.itemsize}")
        return lax.bitcast_convert_type(xla.row_maximum(bits), size.dtype)

    size = jnp.abs(placement.widen(x))
    if placement.may_be_split(x):
        return size.max()
    return lax.platform_dependent(size, cpu=by_bits, default=jnp.max)  # type: ignore[no-any-return]


largest_magnitude.defjvp(
    functools.partial(jax.jvp, lambda x: largest(jnp.abs(placement.widen(x)), (*range(x.ndim),)))
)


def one_if_zero(x: jax.Array) -> jax.Array:
    return lax.select(x == 0, lax.full_like(x, 1), x)


def quotient(x: ArrayLike, y: jax.Array, otherwise: ArrayLike = 0) -> jax.Array:
    """`x / y`, or `otherwise` where `y` is 0."""
    return jnp.where(y == 0, otherwise, x / one_if_zero(y))


@functools.partial(jax.jit, static_argnums=1)
def bounded(x: jax.Array, terms: int = 256) -> jax.Array:
    """`x`, limited so that a sum of `terms` squares is finite.

    An infinity becomes NaN, not a number that would pass unnoticed.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(bounded(x.real, terms), bounded(x.imag, terms))
    limit = x.dtype.type(2.0 ** (jnp.finfo(x.dtype).maxexp // 2) / math.sqrt(terms))
    # Not clip: its care for NaN takes several instructions on a CPU.
    raised = lax.select(lax.lt(x, -limit), lax.full_like(x, -limit), x)
    limited = lax.select(lax.gt(x, limit), lax.full_like(x, limit), raised)
    # 0 * x is NaN for an infinity. With +0, XLA would read the zero from the large array that a
    # scan's gradient starts as, and keep that array in memory.
    return lax.add(limited, lax.mul(x.dtype.type(-0.0), x))


def _shift(dtype: DTypeLike) -> float:
    """2**80 in float32: it brings any number too large or too small to square into range."""
    return float(2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8))


def _is_safe(total: jax.Array) -> jax.Array:
    return jnp.isfinite(total) & (total > 1024 / _shift(total.dtype))


def _three_squares(x: jax.Array) -> Sums:
    """The squares of x, of x scaled down and of x scaled up (Blue, 1978)."""
    x = placement.widen(x)
    shift = _shift(x.dtype)
    # The limits change no result. They stop XLA from folding the two factors of (x * shift)².
    down = jnp.maximum(jnp.abs(x) * (1 / shift), 1 / shift)
    up = jnp.minimum(jnp.abs(x) * shift, shift)
    return square(x), square(down), square(up)


def _added(left: Sums, right: Sums) -> Sums:
    return tuple(map(lax.add, left, right, strict=True))


def _in_one_loop(terms: Sums, axes: tuple[int, ...]) -> Sums:
    """The sums of several arrays, with no temporaries. Over devices it would take an all-gather."""
    zeros = (jnp.zeros((), terms[0].dtype),) * len(terms)
    return lax.reduce(terms, zeros, _added, axes)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=1)
def _three_sums(x: jax.Array, axes: tuple[int, ...]) -> Sums:
    terms = _three_squares(x)
    if placement.may_be_split(x) or any(
        size_of([x.shape[axis]]) > _LONGEST_RUN for axis in axes[-1:]
    ):
        return tuple(jnp.sum(term, axes) for term in terms)
    while axes:
        run = axes if size_of(terms[0].shape) <= _LONGEST_RUN else axes[-1:]
        terms, axes = _in_one_loop(terms, run), axes[: -len(run)]
    return terms


def _three_sums_by_bands(x: jax.Array, rows: int) -> Sums:
    """Of all of `x`, adding a few rows at a time: the one such loop that a CPU vectorizes."""
    bands = _three_squares(x.reshape(-1, rows, *x.shape[1:]))
    return tuple(map(jnp.sum, _in_one_loop(bands, (1,))))


def _best_root(sums: Sums) -> jax.Array:
    plain, scaled_down, scaled_up = sums
    shift = _shift(plain.dtype)
    is_safe, is_huge = _is_safe(plain), plain > 1
    # Chosen before the root is taken: each root would be a kernel.
    best = jnp.where(is_safe, plain, jnp.where(is_huge, scaled_down, scaled_up))
    undo = jnp.where(is_safe, 1, jnp.where(is_huge, shift, 1 / shift))
    return jnp.sqrt(best) * undo.astype(best.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _norm(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if len(axes) == x.ndim and placement.may_be_split(x):
        return _careful([x])
    sums = functools.partial(_three_sums, axes=axes)
    is_large = len(axes) == x.ndim and size_of(x.shape) > _LONGEST_RUN
    if is_large and (rows := next((n for n in _BAND_HEIGHTS if x.shape[0] % n == 0), None)):
        by_bands = functools.partial(_three_sums_by_bands, rows=rows)
        return _best_root(lax.platform_dependent(x, cpu=by_bands, default=sums))
    return _best_root(sums(x))


@_norm.defjvp
def _norm_jvp(
    axes: tuple[int, ...], primals: PyTree, tangents: PyTree
) -> tuple[jax.Array, jax.Array]:
    length = _norm(*primals, axes)
    direction = quotient(primals[0], jnp.expand_dims(length, axes))
    return length, jnp.sum((direction.conj() * tangents[0]).real, axes)


def norm(x: jax.Array, axis: int | Sequence[int] | None = None) -> jax.Array:
    """The Euclidean norm of all of `x`, or along `axis` with its dimensions kept."""
    if axis is None:
        return _norm(x, tuple(range(x.ndim)))
    axes = tuple(sorted(a % x.ndim for a in ([axis] if isinstance(axis, int) else axis)))
    return jnp.expand_dims(_norm(x, axes), axes)


def stored_norm(x: jax.Array) -> jax.Array:
    """`norm(x)`, faster on a CPU if `x` is in memory already, as a parameter is."""
    return _global_norm([x])


def tree_norm(updates: PyTree) -> jax.Array:
    """The Euclidean norm of all real and complex leaves together, as this device holds them."""
    leaves = [x for x in jax.tree.leaves(updates) if trees.is_trainable(x)]
    return _compiled_global_norm(leaves) if leaves else jnp.zeros(())


def norm_in_a_loop(updates: PyTree) -> jax.Array:
    """`tree_norm`, with no derivative. In a compiled loop a branch pays even for a small tree."""
    leaves = [x for x in jax.tree.leaves(updates) if trees.is_trainable(x)]
    if not leaves or len(leaves) > _LEAVES_PER_BATCH or not _is_small(leaves):
        return tree_norm(leaves)
    return lax.platform_dependent(leaves, cpu=_hopeful, default=tree_norm)  # type: ignore[no-any-return]


def _is_small(leaves: list[jax.Array]) -> bool:
    return sum(size_of(x.shape) for x in leaves) <= _LONGEST_RUN


@jax.jit
def _in_one_vector(x: jax.Array) -> jax.Array:
    """The three sums as one vector. They then share their kernels, and one all-reduce."""
    rows = jnp.stack([jnp.sum(term, -1) for term in _three_squares(jnp.atleast_1d(x))])
    return jnp.sum(rows, range(1, rows.ndim))


def _careful(leaves: list[jax.Array]) -> jax.Array:
    if any(map(placement.may_be_split, leaves)):
        return _best_root(
            tuple(xla.unfused(functools.reduce(operator.add, map(_in_one_vector, leaves))))
        )
    sums = [_three_sums(x, tuple(range(x.ndim))) for x in leaves]
    return _best_root(tuple(add_up(each) for each in zip(*sums, strict=True)))


def _hopeful(leaves: list[jax.Array]) -> jax.Array:
    """One sum, and three only if that fails. On a CPU the three cost four times as much."""
    plain = add_up([_sum_of_squares(x) for x in leaves])
    return lax.cond(_is_safe(plain), lambda: jnp.sqrt(plain), lambda: _careful(leaves))  # type: ignore[no-any-return]


@jax.custom_jvp
def _global_norm(leaves: list[jax.Array]) -> jax.Array:
    # A branch would cost more than the sums of a small tree, and it cannot be cut into layers.
    if _is_small(leaves) or placement.by_layer.value:
        return _careful(leaves)
    return lax.platform_dependent(leaves, cpu=_hopeful, default=_careful)  # type: ignore[no-any-return]


@_global_norm.defjvp
def _global_norm_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    length = _global_norm(*primals)
    directions = [quotient(placement.widen(x), length) for x in primals[0]]
    return length, dot(directions, [placement.widen(t) for t in tangents[0]])


@jax.jit
def _compiled_global_norm(leaves: list[jax.Array]) -> jax.Array:
    # Small leaves are measured together: a thousand reductions take seconds to compile.
    batches: dict[DTypeLike, list[jax.Array]] = {}
    parts = []
    for x in leaves:
        if size_of(x.shape) <= _SMALL_LEAF and not placement.may_be_split(x):
            batches.setdefault(x.dtype, []).append(x)
        else:
            parts.append(x)
    for batch in batches.values():
        for start in range(0, len(batch), _LEAVES_PER_BATCH):
            parts.append(_joined(batch[start : start + _LEAVES_PER_BATCH]))
    return _global_norm(parts)


@jax.jit
def _joined(leaves: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in leaves])


@jax.jit
def _sum_of_squares(x: jax.Array) -> jax.Array:
    # The barrier keeps the cast apart from the step's own, which XLA would otherwise store.
    return jnp.sum(square(placement.widen(xla.stored(x) if x.dtype.itemsize < 4 else x)))


def add_up(scalars: Sequence[jax.Array]) -> jax.Array:
    return scalars[0] if len(scalars) == 1 else jnp.sum(jnp.stack([*scalars] or [0.0]))


def dot(left: PyTree, right: PyTree) -> jax.Array:
    """The real inner product of two trees."""
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return add_up([jnp.sum((a.conj() * b).real) for a, b in pairs])
