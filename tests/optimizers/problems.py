"""Standard test problems, most from Moré, Garbow and Hillstrom (1981) and Hock and Schittkowski."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    function: object
    start: object
    lower: object = None
    upper: object = None


def squares(*residuals):
    return sum(jnp.sum(jnp.square(each)) for each in residuals)


def rosenbrock(x):
    return squares(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def beale(x):
    return squares(np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** np.arange(1, 4)))


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + (x[0] < 0) / 2
    return squares(10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2])


def wood(x):
    a, b, c, d = x
    return squares(
        10 * (b - a * a),
        1 - a,
        90**0.5 * (d - c * c),
        1 - c,
        10**0.5 * (b + d - 2),
        (b - d) / 10**0.5,
    )


def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return squares(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def box(x):
    t = 0.1 * np.arange(1, 11)
    return squares(jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t)))


def brown_badly_scaled(x):
    return squares(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def variably_dimensioned(x):
    total = jnp.sum(np.arange(1, len(x) + 1) * (x - 1))
    return squares(x - 1, total, total**2)


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return squares((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1)


def torsion(x):
    """The elastic-plastic torsion of a square bar, on a grid."""
    side = round(x.size**0.5)
    grid = jnp.pad(x.reshape(side, side), 1)
    return (
        squares(jnp.diff(grid, axis=0), jnp.diff(grid, axis=1)) / 2 - 5 * x.sum() / (side + 1) ** 2
    )


def to_the_edge(side):
    steps = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)) / (side + 1)
    return np.minimum.outer(steps, steps).ravel()


RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.standard_normal((300, 20)) * np.geomspace(0.2, 5, 20)
LABELS = np.sign(FEATURES @ RANDOM.standard_normal(20) + 3 * RANDOM.standard_normal(300))
TIMES = np.linspace(0, 4, 40)
DECAYING = 2.5 * np.exp(-1.3 * TIMES) + 0.5 + 0.05 * RANDOM.standard_normal(40)
COUPLING, CENTRE = np.array([[1, 0.9], [0.9, 1]]), np.array([2.0, -1.0])


def logistic(w, batch=(FEATURES, LABELS)):
    return jnp.mean(jax.nn.softplus(-batch[1] * (batch[0] @ w))) + 1e-3 * w @ w


def decay_fit(p, observed=DECAYING):
    return squares(p[0] * jnp.exp(-p[1] * TIMES) + p[2] - observed)


def coupled(x):
    return (x - CENTRE) @ COUPLING @ (x - CENTRE)


def hs5(x):
    return jnp.sin(x[0] + x[1]) + (x[0] - x[1]) ** 2 - 1.5 * x[0] + 2.5 * x[1] + 1


def hs110(x):
    return squares(jnp.log(x - 2), jnp.log(10 - x)) - jnp.prod(x) ** 0.2


def entropy(x):
    return jnp.sum(x * jnp.log(x) + np.linspace(-2, 6, len(x)) * x)


INF = np.inf
PROBLEMS = {
    "Rosenbrock": Problem(rosenbrock, [-1.2, 1]),
    "Rosenbrock 20": Problem(rosenbrock, np.zeros(20)),
    "Beale": Problem(beale, [1, 1]),
    "helical valley": Problem(helical_valley, [-1, 0, 0]),
    "Wood": Problem(wood, [-3, -1, -3, -1]),
    "Powell singular": Problem(powell_singular, [3, -1, 0, 1] * 3),
    "Box": Problem(box, [0, 10, 20]),
    "Brown badly scaled": Problem(brown_badly_scaled, [1, 1]),
    "variably dimensioned": Problem(variably_dimensioned, 1 - np.arange(1, 11) / 10),
    "Broyden tridiagonal": Problem(broyden_tridiagonal, -np.ones(30)),
    "logistic": Problem(logistic, np.zeros(20)),
    "flat directions": Problem(lambda x: squares(x[:3].sum() - 1, x[3] - x[0]), np.arange(6)),
    "HS1": Problem(rosenbrock, [-2, 1], [-INF, -1.5]),
    "HS3": Problem(lambda x: x[1] + 1e-5 * (x[1] - x[0]) ** 2, [10, 1], [-INF, 0]),
    "HS4": Problem(lambda x: (x[0] + 1) ** 3 / 3 + x[1], [1.125, 0.125], [1, 0]),
    "HS5": Problem(hs5, [0, 0], [-1.5, -3], [4, 3]),
    "HS38": Problem(wood, [-3, -1, -3, -1], -10.0, 10.0),
    "HS45, from outside": Problem(lambda x: 2 - x.prod() / 120, [2] * 5, 0.0, np.arange(1.0, 6)),
    "HS110": Problem(hs110, [9] * 10, 2.001, 9.999),
    "bounded Rosenbrock": Problem(rosenbrock, [3] * 25, np.resize([1.0, -100], 25), 100.0),
    "Rosenbrock, one held": Problem(
        rosenbrock, np.zeros(5), [-2, -2, 0.5, -2, -2], [2, 2, 0.5, 2, 2]
    ),
    "coupled, from a corner": Problem(coupled, [0, 0], 0.0),
    "torsion": Problem(torsion, np.zeros(400), -to_the_edge(20), to_the_edge(20)),
    "nonnegative logistic": Problem(logistic, np.ones(20), 0.0),
    "curve fit": Problem(decay_fit, [1, 0.1, 0], 0.0, [3, 1, 0.5]),
    "entropy, NaN below the bound": Problem(entropy, np.ones(8), 0.01),
}
