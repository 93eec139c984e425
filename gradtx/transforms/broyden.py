"""A dense estimate of the inverse Hessian, from the self-scaled Broyden family."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import Runner, Scalar, Wrapper, piece
from gradtx.extend import Leaves, next_step, quotient, root, widen
from gradtx.transforms.quasi_newton import QuasiNewton
from gradtx.transforms.vectors import joined, length, matmul, parted, whole

METHODS = ("ssbroyden", "ssbfgs", "bfgs")


def _identity(most: int, params: Leaves) -> Array:
    size = length(params)
    if size > most:
        gigabytes = size**2 * max(widen(x).real.dtype.itemsize for x in params.values()) / 1e9
        raise ValueError(
            f"ssbroyden keeps a dense matrix, and for {size:,} parameters that takes "
            f"{gigabytes:,.1f} GB. Use lbfgs, or raise max_size from {most:,}."
        )
    return jnp.eye(max(size, 1))


def _weights(method: str, b: Array, h: Array, size: int) -> tuple[Array, Array]:
    """The scaling τ, and the family's member φ, as Al-Baali and Khalfan (2005) choose them."""
    shrinks, one = jnp.minimum(1, 1 / b), jnp.ones_like(b)
    if method != "ssbroyden" or size == 1:
        return (one if method == "bfgs" else shrinks), one
    a = jnp.maximum(h * b - 1, 0)  # it is negative only by rounding
    least = jnp.minimum(1, h / (1 + a) / (1 + root(a / (1 + a))))
    theta = jnp.maximum(quotient(least - 1, a, -1), jnp.minimum(1 / least, 1 / b - 1))
    sigma = 1 + a * theta
    mean = sigma ** (1 / (1 - size))
    tau = jnp.where(
        theta > 0,
        shrinks * jnp.minimum(mean, quotient(1, theta)),
        jnp.minimum(shrinks * mean, sigma),
    )
    return tau, (1 - theta) / sigma


class Broyden(QuasiNewton):
    def __init__(self, method: str, max_size: int) -> None:
        matrix = Scalar(functools.partial(_identity, max_size), from_params=True)
        scalars = {"inverse_hessian": matrix, "secants": {"calls": 0, "used": 0}}
        super().__init__(whole(), scalars=scalars)
        self.method = method

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        updates, params = runner.run(2, jax.tree.map(widen, updates)), runner.params()
        if not updates:
            return {}
        matrix, known = runner.load("inverse_hessian"), runner.load("secants")
        last = self.secant(updates, runner, known["calls"])
        g, s, y = (joined(x, params).astype(runner.dtype) for x in (updates, last.move, last.turn))

        hy, hg = matmul(jnp.stack([y, g]), matrix)
        yhy, before = jnp.sum(y * hy), g - y
        # The move was a multiple of H times the gradient before it. That gives sᵀ H⁻¹ s.
        slope = jnp.sum(s * before)
        sbs = slope * quotient(slope, jnp.sum(before * (hg - hy)))
        is_known = last.is_usable & (yhy > 0) & (sbs > 0)
        b, h = (jnp.where(is_known, quotient(x, last.curvature), 1) for x in (sbs, yhy))
        tau, phi = _weights(self.method, b, h, len(g))
        v = quotient(s, last.curvature) - quotient(hy, yhy)
        factors = jnp.stack([-quotient(1, tau * yhy), phi * yhy / tau, quotient(1, last.curvature)])
        learns = is_known & (tau > 0) & jnp.isfinite(factors.sum() / tau)
        forgets = last.starts_again | ~(jnp.sum(g * hg) >= 0)

        keeps, learns = jnp.where(learns, 1 / tau, 1), learns & ~forgets
        factors, vectors = (jnp.where(learns, x, 0) for x in (factors, jnp.stack([hy, v, s])))
        matrix = jnp.where(forgets, jnp.eye(len(g), dtype=g.dtype), keeps * matrix)
        direction = jnp.where(forgets, g, keeps * hg)
        for factor, x in zip(factors, vectors, strict=True):
            matrix += factor * jnp.outer(x, x)
            direction += factor * jnp.sum(x * g) * x
        used = jnp.where(learns, next_step(known["used"]), jnp.where(forgets, 0, known["used"]))
        runner.store("inverse_hessian", matrix)
        runner.store("secants", {"calls": next_step(known["calls"]), "used": used})
        steps = parted(direction * jnp.where(used == 0, last.first_scale, 1), params)
        return {path: steps[path] for path in updates}


@piece
def scale_by_broyden(method: str, max_size: int) -> Wrapper:
    """The gradient times the inverse Hessian that all steps so far suggest."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, but got {method!r}.")
    return Broyden(method, max_size)
