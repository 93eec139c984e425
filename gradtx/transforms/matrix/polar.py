"""The polar factor U Vᵀ of a matrix U S Vᵀ, by matrix products alone.

A Newton-Schulz step X ← a·X + b·(X Xᵀ) X + c·(X Xᵀ)² X applies the odd polynomial
p(s) = a·s + b·s³ + c·s⁵ to each singular value. Polar Express (Amsel et al., 2025) takes at each
step the p that is closest to 1, in the worst case, on the interval that holds the singular values.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.norms import quotient, root, square

Coefficients: TypeAlias = tuple[tuple[float, float, float], ...]

_TOLERANCE = 0.25  # how far from 1 the last step may leave a singular value
_SMALLEST = 1e-3  # more steps buy accuracy, not reach, once they cover this
_HEADROOM = 1.02  # rounding may push a singular value this far past its interval
_GRAM_ASPECT = 1.5  # the aspect ratio above which the Gram form takes fewer operations


def _closest_to_one(low: float, high: float) -> tuple[np.ndarray, float]:
    """The minimax odd quintic on [low, high] and its error, by Remez's exchange.

    The best error alternates in sign at both ends and at the two turning points between them.
    Given those four points it is a linear system, and its solution gives better turning points.
    """
    if high - low < 1e-2:  # the system is nearly singular, and this is its limit
        return np.array([15, -10, 3]) / 8, 2.5 * ((high - low) / 2) ** 3
    points = np.linspace(low, high, 4)
    for _ in range(10):
        system = np.stack([points, points**3, points**5, np.array([1, -1, 1, -1])], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c]), float(error)


def _greedy(low: float, steps: int) -> tuple[Coefficients, float]:
    """One best polynomial after another, from [low, 1], and the error that they leave."""
    high, sequence = 1.0, []
    for step in range(steps):
        # Fitted down to 2% at most: a deeper fit sends mid-sized values almost to zero, where
        # rounding would lose them. The interval is centred on 1 again afterwards.
        top = high * (_HEADROOM if step < steps - 1 or high > 1.01 else 1)
        (a, b, c), error = _closest_to_one(max(low, 0.02 * top), top)
        low, high = min(a * low + b * low**3 + c * low**5, 1 - error), 1 + error
        centre = (low + high) / 2
        low, high = low / centre, high / centre
        sequence.append((float(a / centre), float(b / centre), float(c / centre)))
    return tuple(sequence), high - 1


@functools.cache
def polar_express(steps: int) -> Coefficients:
    """The coefficients that reach the smallest singular values and still meet the tolerance."""
    lows = np.geomspace(_SMALLEST, 0.5, 64)
    return next(
        sequence for low in lows for sequence, error in [_greedy(low, steps)] if error <= _TOLERANCE
    )


def _newton_schulz(x: Array, coefficients: Coefficients, tight: bool, dtype: Any) -> Array:
    """Works on the shorter side of `x`, a matrix or a stack, with products in `dtype`."""
    wide = x.shape[-2] <= x.shape[-1]
    short, long = sorted(x.shape[-2:])
    exact = x.dtype

    def times(a: Array, b: Array, result: Any = dtype) -> Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=result)

    def gram(x: Array, result: Any = dtype) -> Array:
        return times(x, x.mT.conj(), result) if wide else times(x.mT.conj(), x, result)

    x = x * quotient(1, jnp.max(jnp.abs(x), (-2, -1), keepdims=True))
    r = gram(x, exact)
    size = jnp.trace(r, axis1=-2, axis2=-1)[..., None, None].real
    r = r * quotient(1, size)
    r2 = times(r, r, exact)
    if tight:  # ‖R²‖^(1/4) bounds the largest singular value far better than the Frobenius norm
        largest = root(root(jnp.sum(square(r2), (-2, -1), keepdims=True)))
        r, r2, size = r * quotient(1, largest), r2 * quotient(1, largest**2), size * largest
    scale = quotient(1, root(size))

    # Gram form: steps compose into one small matrix Q, and X is touched twice in all. In half
    # precision R gains negative eigenvalues, which grow, so it starts again from X after two steps.
    length = 1 if long <= _GRAM_ASPECT * short else 2 if dtype != exact else 5
    q = eye = jnp.broadcast_to(jnp.eye(short, dtype=exact), r.shape)
    for start in range(0, len(coefficients), length):
        stretch = coefficients[start : start + length]
        r = gram(x) if start else r
        for step, (a, b, c) in enumerate(stretch):
            r2 = times(r, r) if start + step else r2
            z = a * eye + b * r.astype(exact) + c * r2.astype(exact)
            q = times(q, z) if step else z
            if step < len(stretch) - 1:
                r = times(z, times(r, z))
        q = q if start else q.astype(exact) * scale
        x = times(q, x) if wide else times(x, q)
    return x.astype(exact)


@functools.partial(jax.jit, static_argnums=(1, 2))
def polar_factors(matrices: Array, coefficients: Coefficients, tight: bool) -> Array:
    """The approximate polar factor of each matrix in a stack."""

    def using(dtype: Any) -> Any:
        dtype = dtype if matrices.dtype == jnp.float32 else matrices.dtype
        return functools.partial(
            _newton_schulz, coefficients=coefficients, tight=tight, dtype=dtype
        )

    return lax.platform_dependent(  # type: ignore[no-any-return]
        matrices,
        cpu=functools.partial(lax.map, using(jnp.float32)),  # one at a time stays in the cache
        tpu=using(jnp.bfloat16),
        default=using(jnp.float16),
    )
