"""Preconditioners built from the two Gram matrices of the gradient, G Gᵀ and Gᵀ G."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, MatrixAxes, in_basis, join, piece
from gradtx.extend import (
    Axes,
    AxesBySelector,
    Count,
    Decay,
    Number,
    Positive,
    bounded,
    norm,
    quotient,
    root,
    without_derivative,
)
from gradtx.transforms.moments import Pair, average

# Per side: the moving average "gram", and the "factor" that was last derived from it.
type Sides = dict[str, dict[str, Array]]
type Derive = Callable[[Array, Array], Array]  # the next factor, from the Gram matrix and the last
_GRAMS = {"inputs": "bik,bjk->bij", "outputs": "bki,bkj->bij"}
_FLOOR = 1e-6  # the share of the mean eigenvalue under which float32 knows nothing
_FRESH_STEPS, _USUAL_PERIOD = 50, 10  # SOAP's default: a basis goes stale fastest at the start

# An accelerator's default, TF32 or bfloat16, loses the small eigenvalues that these divide by.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _start(max_dim: int, param: Array, axes: Axes) -> Sides:
    inputs, outputs = axes.sizes(param.shape)
    count = param.size // (inputs * outputs)
    return {
        side: {
            "gram": jnp.zeros((count, n, n), param.dtype),
            "factor": jnp.tile(jnp.eye(n, dtype=param.dtype), (count, 1, 1)),
        }
        for side, n in zip(_GRAMS, (inputs, outputs), strict=True)
        if 1 < n <= max_dim
    }


def _whitened(g: Array, sides: Sides, side: str) -> Array:
    """`g` times the inverse root of one side's average, as its basis shows that, over √size."""
    gram, basis = sides[side]["gram"], sides[side]["factor"]
    values = jnp.sum(basis.conj() * _matmul(gram, basis), -2).real
    values = jnp.maximum(values, _FLOOR * values.mean(-1, keepdims=True))
    factor = basis * quotient(1, root(values * values.shape[-1]))[:, None].astype(g.dtype)
    return _multiply(g, {side: {"factor": factor}}, adjoint=True)


def _with_first_guess(sides: Sides, g: Array) -> Sides:
    """Where an average is still 0, the one that white noise of the size of `g` would leave."""
    size = norm(g, (-2, -1)) / math.sqrt(g[0].size)

    def guessed(gram: Array) -> Array:
        is_empty = jnp.trace(gram, axis1=-2, axis2=-1)[:, None, None] == 0
        return jnp.where(
            is_empty,
            (size * jnp.eye(gram.shape[-1], dtype=size.dtype)[None]).astype(gram.dtype),
            gram,
        )

    return {side: old | {"gram": guessed(old["gram"])} for side, old in sides.items()}


def _tracked(
    sides: Sides, g: Array, decay: Number, phase: Array, derive: list[Derive], kl: bool = False
) -> Sides:
    """Averages the Gram matrices. Phase 0 keeps the factors, and phase n uses `derive[n - 1]`."""
    g, new, kl = bounded(g, 2**32), {}, kl and len(sides) == 2
    sides = _with_first_guess(sides, g) if kl else sides
    for (side, old), other in zip(sides.items(), reversed(sides), strict=True):
        x = bounded(_whitened(g, sides, other), 2**32) if kl else g
        gram = average(old["gram"], _einsum(_GRAMS[side], x, x.conj()), decay)
        new[side] = {"gram": gram, "factor": _refreshed(phase, gram, old["factor"], derive)}
    return new


def _refreshed(phase: Array, gram: Array, factor: Array, derive: list[Derive]) -> Array:
    def from_unit_trace(function: Derive) -> Array:
        size = jnp.trace(gram, axis1=-2, axis2=-1).real[:, None, None]
        return function(gram * quotient(1, size), factor)

    branches = [functools.partial(from_unit_trace, function) for function in derive]
    return lax.switch(phase, [lambda: factor, *branches])  # type: ignore[no-any-return]


def _kronecker(max_dim: int) -> dict[str, Buffer]:
    return {"kronecker": Buffer(functools.partial(_start, max_dim), "other", sharded=True)}


def _multiply(x: Array, sides: Sides, adjoint: bool) -> Array:
    """F₁ X F₂ᵀ for the factors that exist, or the same with their adjoints."""
    specs = {"inputs": "bij,bjk->bik", "outputs": "bkj,bij->bik"}
    for side, entry in sides.items():
        x = _einsum(specs[side], entry["factor"].mT.conj() if adjoint else entry["factor"], x)
    return x


def _spectrum(gram: Array, eps: Array) -> tuple[Array, Array, Array]:
    """The eigenvectors, the largest eigenvalue, and the eigenvalues with `eps` of that added."""
    values, vectors = jnp.linalg.eigh(gram)
    shifted = jnp.maximum(values, 0) + eps * values[:, -1:]
    return vectors, values[:, -1:], jnp.where(shifted > 0, shifted, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _power(gram: Array, eps: Array, exponent: float) -> Array:
    vectors, _, values = _spectrum(gram, eps)
    half = vectors * values[:, None] ** (exponent / 2)
    return _matmul(half, half.mT.conj())


@_power.defjvp
def _power_jvp(exponent: float, primals: Pair, tangents: Pair) -> Pair:
    """Daleckii and Krein's formula. Unlike that of `eigh`, it holds for equal eigenvalues too."""
    (gram, eps), (vectors, top, values) = primals, _spectrum(*primals)
    change = _matmul(vectors.mT.conj(), _matmul(tangents[0], vectors))
    shift = eps * change[:, -1, -1:].real + tangents[1] * top
    change += (shift[:, None] * jnp.eye(gram.shape[-1], dtype=top.dtype)).astype(change.dtype)
    # The slope of the power between each pair of eigenvalues.
    gaps = jnp.log(values[:, :, None] / values[:, None])
    slopes = quotient(jnp.expm1(exponent * gaps), jnp.expm1(gaps), exponent)
    change *= (slopes * values[:, None] ** (exponent - 1)).astype(change.dtype)
    return _power(gram, eps, exponent), _matmul(vectors, _matmul(change, vectors.mT.conj()))


@piece
def scale_by_shampoo(
    decay: Decay = 0.95,
    refresh_every: Count = 10,
    max_dim: Count = 4096,
    eps: Positive = 1e-6,
    axes: AxesBySelector = None,
) -> GradientTransformation:
    """Shampoo's direction (Gupta et al., 2018), from the branches `m` and `g` of a `fork`.

        u = L^(-1/4) m R^(-1/4)

    L and R are moving averages of G Gᵀ and Gᵀ G, each scaled to a mean eigenvalue of 1, so the
    result is a direction for `graft`. If one side is left out, the other takes the power -1/2.

    Args:
        eps: This share of the largest eigenvalue is added to all of them.

    Examples:
        >>> branches = gradtx.fork(m=gradtx.momentum(0.9), g=gradtx.identity())
        >>> tx = gradtx.chain(branches, gradtx.scale_by_shampoo())
    """

    def rule(
        m: Array, g: Array, sides: Sides, *, count: Array, axes: Axes, decay: Number, eps: Number
    ) -> tuple[Array, Sides]:
        def inverse_root(gram: Array, factor: Array) -> Array:
            return _power(
                gram * gram.shape[-1], jnp.asarray(eps, gram.real.dtype), -0.5 / len(sides)
            )

        # Every step at first: a few gradients span too little to precondition the next ones.
        phase = ((count < refresh_every) | (count % refresh_every == 0)).astype(jnp.int32)
        sides = _tracked(sides, axes.fold(g), decay, phase, [inverse_root])
        return axes.unfold(_multiply(axes.fold(m), sides, adjoint=False), m), sides

    buffers, read = _kronecker(max_dim), MatrixAxes(axes)
    return join(rule, buffers, makes_step=False, costly=True, axes=read, decay=decay, eps=eps)


_NO_DERIVATIVE = (
    "SOAP's step has no derivative by its gradients: where two eigenvalues are equal, its basis "
    "jumps. Shampoo's has one. To ignore that path, apply jax.lax.stop_gradient to the gradients."
)


def _eigenvectors(gram: Array, basis: Array) -> Array:
    gram = without_derivative(gram, _NO_DERIVATIVE)
    return jnp.linalg.eigh(gram)[1][..., ::-1]  # type: ignore[no-any-return]


def _power_step(gram: Array, basis: Array) -> Array:
    # The shift keeps the directions in which there has been no gradient where they are.
    moved = _matmul(gram, basis) + 1e-7 * basis
    # QR favours its first columns, so the largest go first. Each then returns to its own place,
    # which is where the state in that basis expects it.
    order = jnp.argsort(-jnp.sum(basis.conj() * moved, -2, keepdims=True).real)
    q = jnp.linalg.qr(jnp.take_along_axis(moved, order, -1))[0]
    return jnp.take_along_axis(q, jnp.argsort(order), -1)


def _rotate(x: Array, sides: Sides, axes: Axes) -> Array:
    return axes.unfold(_multiply(axes.fold(x), sides, adjoint=True), x)


def _rotate_back(x: Array, sides: Sides, g: Array, axes: Axes) -> Array:
    return axes.unfold(_multiply(axes.fold(x), sides, adjoint=False), x)


@piece
def in_eigenbasis(
    tx: GradientTransformation,
    decay: Decay = 0.95,
    refresh_every: Count | None = None,
    max_dim: Count = 4096,
    axes: AxesBySelector = None,
    kl: bool = False,
) -> GradientTransformation:
    """Runs a transformation in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2025).

    The input is the record of a `fork`, whose branch `v` must be the gradient. A step of power
    iteration refreshes the basis.

    Args:
        tx: It gets the rotated branches and joins them. Its result is rotated back.
        refresh_every: The number of steps between two refreshes of the basis. By default that is 1
            for the first 50 steps, where an old basis makes the loss jump, and then 10.

    Examples:
        >>> adam = gradtx.chain(gradtx.along(v=gradtx.second_moment(0.95)), gradtx.divide_by_root())
        >>> branches = gradtx.fork(m=gradtx.momentum(0.95), v=gradtx.identity())
        >>> soap = gradtx.chain(branches, gradtx.in_eigenbasis(adam))
    """

    def track(
        g: Array, sides: Sides, count: Array, axes: Axes, decay: Number
    ) -> tuple[Array, Sides]:
        is_due = count % (refresh_every or _USUAL_PERIOD) == 0
        is_due |= count < (0 if refresh_every else _FRESH_STEPS)
        phase = jnp.where(count == 0, 1, jnp.where(is_due, 2, 0))
        return g, _tracked(sides, axes.fold(g), decay, phase, [_eigenvectors, _power_step], kl)

    # A gradient is diagonal in its own eigenbasis, and an adaptive rule would blow the rounding
    # noise around that up. So the basis is always from before it: at first, the identity.
    basis = _kronecker(max_dim), track, _rotate, _rotate_back
    return in_basis(tx, *basis, by="v", lag=True, axes=MatrixAxes(axes), decay=decay)
