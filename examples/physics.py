"""Differential equations, each as the loss of a small network and the error that it leaves."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Equation(NamedTuple):
    loss: Callable  # of the network's parameters
    solution: Callable  # of those, and of two coordinates
    error: Callable  # relative to the exact solution, on a grid


def init(seed, widths=(2, 20, 20, 20, 1)):
    random = np.random.default_rng(seed)
    return [
        {"kernel": jnp.array(random.normal(0, (2 / (a + b)) ** 0.5, (a, b))), "bias": jnp.zeros(b)}
        for a, b in itertools.pairwise(widths)
    ]


def network(params, a, b):
    x = jnp.stack([a, b], -1)
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return (x @ params[-1]["kernel"] + params[-1]["bias"])[..., 0]


def derivative(function):
    """Of a function that works element by element."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def _relative_error(solution, exact, *grid):
    return jax.jit(lambda p: jnp.linalg.norm(solution(p, *grid) - exact) / np.linalg.norm(exact))


def burgers(points=3000, viscosity=0.01 / np.pi):
    """u_t + u u_x = viscosity u_xx, from u = -sin(πx), with u = 0 at x = ±1. A shock forms at 0."""
    random = np.random.default_rng(0)
    t, x = random.uniform(0, 1, points), random.uniform(-1, 1, points)
    x[::3] *= 0.1  # more points near the shock

    def solution(params, t, x):  # it meets the initial and boundary values by its form
        return -jnp.sin(np.pi * x) + t * (1 - x * x) * network(params, t, x)

    def loss(params):
        def along_x(x):
            return jax.jvp(lambda x: solution(params, t, x), (x,), (np.ones(points),))

        (u, u_x), (_, u_xx) = jax.jvp(along_x, (x,), (np.ones(points),))
        u_t = derivative(lambda t: solution(params, t, x))(t)
        return jnp.mean((u_t + u * u_x - viscosity * u_xx) ** 2)

    # The exact solution, by Cole and Hopf's formula and Gauss-Hermite quadrature.
    grid = np.meshgrid(np.linspace(0.01, 1, 100), np.linspace(-1, 1, 256))
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = grid[1][..., None] - 2 * np.sqrt(viscosity * grid[0][..., None]) * nodes
    weights = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * viscosity))
    exact = -np.sum(weights * np.sin(np.pi * y), -1) / weights.sum(-1)
    return Equation(loss, solution, _relative_error(solution, exact, *grid))


def _on_a_square(term, exact, points):
    """Δu + term(u) = f on [-1, 1]², with u = 0 on the edge, and f such that u is `exact`."""
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, points))

    def left_side(u):
        u_xx = derivative(derivative(lambda x: u(x, y)))(x)
        u_yy = derivative(derivative(lambda y: u(x, y)))(y)
        return u_xx + u_yy + term(u(x, y))

    def solution(params, x, y):
        return (1 - x * x) * (1 - y * y) * network(params, x, y)

    def loss(params):
        return jnp.mean((left_side(lambda x, y: solution(params, x, y)) - source) ** 2)

    source, grid = left_side(exact), np.meshgrid(*[np.linspace(-1, 1, 128)] * 2)
    return Equation(loss, solution, _relative_error(solution, exact(*grid), *grid))


def helmholtz(points=2000):
    """Δu + u = f, for u = sin(πx) sin(4πy)."""

    def exact(x, y):
        return jnp.sin(np.pi * x) * jnp.sin(4 * np.pi * y)

    return _on_a_square(lambda u: u, exact, points)


def liouville(points=2000):
    """Δu - exp(u) = f, for u = exp(x) sin(2πx) sin(3πy)."""

    def exact(x, y):
        return jnp.exp(x) * jnp.sin(2 * np.pi * x) * jnp.sin(3 * np.pi * y)

    return _on_a_square(lambda u: -jnp.exp(u), exact, points)
