"""The polar factor U Vᵀ of a matrix U S Vᵀ, without a singular value decomposition.

Each step multiplies X by a function Z of its Gram matrix R, which moves the singular values and
keeps U and V. On accelerators Z is a polynomial, so all the work is half-precision products. A CPU
has no fast half precision but factorizes well, so there the first Z is rational.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx.matrices.coefficients import (
    POLAR_SWITCH,
    Coefficients,
    Rational,
    polar_express,
    with_rational_start,
)
from gradtx.matrices.dealing import by_rows, devices_of, in_rounds
from gradtx.numerics import placement
from gradtx.numerics.norms import norm, one_if_zero, square

_UNIT = 64.0  # what 1 is stored as in half precision: a large matrix's entries would be subnormal
_HEADROOM = 1.01  # for what rounding adds to the largest eigenvalue
_SWITCH_SIDE = 2048
_GRAM_ASPECT = 1.5  # the aspect ratio above which the Gram form takes fewer operations


def _rational_step(r: Array, eye: Array, a: float, b: float, c: float) -> tuple[Array, Array]:
    """Z = a + b · (1 + c·R)⁻¹, and the next Gram matrix, Z R Z."""
    lower = lax.linalg.cholesky(eye + c * r, symmetrize_input=False)
    half = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)
    w = half.mT.conj() @ half
    # Expanded by c·R W = 1 - W. As a product, its rounding errors would grow by b².
    return a * eye + b * w, a * a * r + 2 * a * b / c * (eye - w) + b * b / c * (w - w @ w)


def _normalized(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`, at a size at which its Gram matrix neither overflows nor loses digits."""
    if dtype == x.dtype:
        return x / one_if_zero(lax.stop_gradient(jnp.max(jnp.abs(x), (-2, -1), keepdims=True)))
    return (x / one_if_zero(norm(x, (-2, -1))) * _UNIT).astype(dtype)


def _shared_out(x: Array) -> Array:
    """Where several devices share a matrix, they divide its longer side."""
    return by_rows(x.mT).mT if x.shape[-2] < x.shape[-1] else by_rows(x)


def _product(a: Array, b: Array, dtype: DTypeLike, result: DTypeLike) -> Array:
    product = jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=result)
    return _shared_out(product)


def _shrinkage(r2: Array) -> Array:
    """1 / ‖R²‖^(1/2), which bounds R's largest eigenvalue far better than its trace does."""
    return one_if_zero(jnp.sum(square(r2), (-2, -1), keepdims=True)) ** -0.25


def _switched(x: Array) -> Array:
    """Polar Switch, for a normalized float16 matrix or stack. Each P is rounded only once."""
    is_wide = x.shape[-2] <= x.shape[-1]
    eye = jnp.expand_dims(jnp.eye(min(x.shape[-2:]), dtype=jnp.float32), range(x.ndim - 2))
    times = functools.partial(_product, dtype=x.dtype, result=jnp.float32)

    def gram(x: Array) -> Array:
        return times(x, x.mT, result=x.dtype) if is_wide else times(x.mT, x, result=x.dtype)

    for steps in POLAR_SWITCH:
        squared = times(r := gram(x), r)
        # The first round also divides X by a bound on its largest singular value.
        is_first, unit = steps is POLAR_SWITCH[0], jnp.float32(1)
        if is_first:
            unit = _shrinkage(squared * _UNIT**-4) * _UNIT**-2 / _HEADROOM
        earlier = now = unit * r.astype(jnp.float32)
        for at, (a, b, c, is_same) in enumerate(steps):
            squared = times(now, now) if at else unit * unit * squared
            exact = a * squared + b * (now if is_same else earlier) + c * eye
            earlier, now = now, exact.astype(x.dtype).astype(jnp.float32)
        p = exact * (jnp.sqrt(unit) if is_first else _UNIT)
        x = times(p, x, result=x.dtype) if is_wide else times(x, p, result=x.dtype)
    return x


def _iterate(x: Array, coefficients: Coefficients, tight: bool, exact: DTypeLike) -> Array:
    """Works on the shorter side of a normalized matrix or stack, with products in its dtype."""
    wide = x.shape[-2] <= x.shape[-1]
    short, long = sorted(x.shape[-2:])
    dtype = x.dtype

    def times(a: Array, b: Array, result: DTypeLike = dtype) -> Array:
        return _product(a, b, dtype, result)

    def gram(x: Array) -> Array:
        return times(x, x.mT.conj()) if wide else times(x.mT.conj(), x)

    unit = 1 if dtype == exact else _UNIT**-2  # what 1 in a Gram matrix stands for
    if isinstance(coefficients[0], Rational) and long > _GRAM_ASPECT * short:
        # The rational step multiplies R's rounding error by 60,000, and the next step reuses that
        # R. Shorter sums round less.
        r = functools.reduce(jnp.add, map(gram, jnp.array_split(x, 4, -1 if wide else -2)))
    else:
        r = gram(x)
    size: Array | float = 1.0
    if dtype == exact and not tight:
        size = one_if_zero(jnp.trace(r, axis1=-2, axis2=-1)[..., None, None].real)
        r = r / size
    r, r2 = r.astype(exact) * unit, times(r, r, exact) * unit**2
    if tight:
        shrink = _shrinkage(r2)
        r, r2, size = r * shrink, r2 * square(shrink), size / shrink
    scale = size**-0.5

    # Gram form: steps compose into one small matrix Q, and X is touched twice in all. In half
    # precision R gains negative eigenvalues, which grow, so it starts again from X after two steps.
    length = 1 if long <= _GRAM_ASPECT * short else 2 if dtype != exact else 5
    q = eye = jnp.broadcast_to(jnp.eye(short, dtype=exact), r.shape)
    for start in range(0, len(coefficients), length):
        stretch = coefficients[start : start + length]
        r = gram(x) * unit if start else r
        for step, (a, b, c) in enumerate(stretch):
            if isinstance(stretch[step], Rational):
                z, r = _rational_step(r, eye, a, b, c)
            else:
                r2 = times(r, r) if start + step else r2
                z = a * eye + b * r.astype(exact) + c * r2.astype(exact)
                r = times(z, times(r, z)) if step < len(stretch) - 1 else r
            q = times(q, z) if step else z
        q = q if start else q.astype(exact) * scale
        x = times(q, x) if wide else times(x, q)
    return x


def _in_batches(function: Callable[[Array], Array], stack: Array) -> Array:
    """`function` of a few matrices at a time, in place."""
    if placement.by_layer.value:
        return lax.map(function, stack)  # type: ignore[no-any-return]
    return function(stack) if devices_of(stack) > 1 else in_rounds(function, stack)


def _polar(x: Array, coefficients: Coefficients, tight: bool, dtype: DTypeLike) -> Array:
    """With products in `dtype`, if the arithmetic is float32."""
    wide = placement.widen(x)
    dtype = dtype if wide.dtype == jnp.float32 else wide.dtype
    start = _shared_out(_normalized(wide, dtype))
    # Polar Switch has the reach of five steps, and needs float16's digits. It moves more bytes,
    # which the saved products make up for only in a large, oblong matrix.
    short, long = sorted(x.shape[-2:])
    is_switched = tight and dtype == jnp.float16 and len(coefficients) == 5
    is_switched &= short >= _SWITCH_SIDE and long > _GRAM_ASPECT * short
    result = _switched(start) if is_switched else _iterate(start, coefficients, tight, wide.dtype)
    return (result if dtype == wide.dtype else result.astype(wide.dtype) / _UNIT).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def polar_factors(matrices: Array, steps: int, coefficients: Coefficients | None) -> Array:
    """The approximate polar factor of each matrix in a stack."""

    def using(
        dtype: DTypeLike, derive: Callable[[int], Coefficients] = polar_express
    ) -> Callable[[Array], Array]:
        sequence, tight = coefficients or derive(steps), coefficients is None
        return functools.partial(_polar, coefficients=sequence, tight=tight, dtype=dtype)

    return lax.platform_dependent(  # type: ignore[no-any-return]
        matrices,
        # One at a time stays in the cache.
        cpu=functools.partial(lax.map, using(jnp.float32, with_rational_start)),
        tpu=functools.partial(_in_batches, using(jnp.bfloat16)),
        default=functools.partial(_in_batches, using(jnp.float16)),
    )
