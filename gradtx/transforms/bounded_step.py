"""L-BFGS-B's step (Byrd, Lu, Nocedal and Zhu, 1995): downhill in a quadratic model, inside a box.

The model's Hessian is B = θ·I - Wᵀ K⁻¹ W, where the rows of W are the turns and θ times the moves.
The first part of the step follows the gradient, bending at the bounds, to the Cauchy point. The
second minimizes the model over the parameters that are not at a bound there.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import GradientTransformation, Runner, Wrapper, piece
from gradtx.extend import Leaves, quotient
from gradtx.transforms.quasi_newton import History, Memory, Secant
from gradtx.transforms.vectors import joined, matmul, parted, whole_and_real

_CAUCHY_STEPS = 4


class _Model(NamedTuple):
    theta: Array
    turns: Array
    moves: Array
    weights: Array  # W's rows are those of `turns` and `moves`, times these
    middle: Array  # K

    def times(self, vectors: Array) -> Array:
        """W v, for each row v."""
        products = [matmul(vectors, each.T) for each in (self.turns, self.moves)]
        return jnp.concatenate(products, -1) * self.weights[None]


class _Stretch(NamedTuple):
    """A straight part of the bent path: the one that holds `time`."""

    time: Array
    lowest: Array  # the time at which the model is lowest, were the path to stay straight
    products: Array  # W times the path's direction, and W times the part that has stopped
    earliest: Array
    latest: Array
    looks: Array


def _cauchy(model: _Model, inverse: Array, g: Array, stops: Array, ends: Array) -> _Stretch:
    """Newton's method along the path. The paper walks from bend to bend, which takes a sort."""

    def next_time(s: _Stretch) -> Array:
        is_inside = (s.lowest > s.earliest) & (s.lowest < s.latest)
        return jnp.where(
            s.looks == 0, 0, jnp.where(is_inside, s.lowest, (s.earliest + s.latest) / 2)
        )

    def look(s: _Stretch) -> _Stretch:
        time = next_time(s)
        free = jnp.where(stops > time, -g, 0)
        p, c = products = model.times(jnp.stack([free, jnp.where(stops > time, 0, ends)]))
        squares, solved = jnp.sum(free * free), jnp.sum(inverse * p[None], -1)
        lowest = quotient(
            squares + jnp.sum(solved * c), model.theta * squares - jnp.sum(solved * p)
        )
        earliest, latest = jnp.where(
            lowest > time, jnp.array([time, s.latest]), jnp.array([s.earliest, time])
        )
        return _Stretch(time, lowest, products, earliest, latest, s.looks + 1)

    def goes_on(s: _Stretch) -> Array:
        bends = jnp.any((stops > s.time) != (stops > s.lowest)) & (s.latest > 0)
        return (s.looks == 0) | (bends & (s.looks < _CAUCHY_STEPS))

    zero, none = jnp.zeros_like(model.theta), jnp.zeros((2, len(inverse)), g.dtype)
    return lax.while_loop(
        goes_on, look, _Stretch(zero, zero, none, zero, zero + jnp.inf, jnp.int32(0))
    )


def _step(model: _Model, g: Array, below: Array, above: Array) -> Array:
    """`below` and `above` are the steps that reach the bounds."""
    theta, inverse = model.theta, jnp.linalg.inv(model.middle)
    ends = jnp.where(g > 0, below, jnp.where(g < 0, above, 0))
    stops = jnp.where(below == above, 0, quotient(ends, -g, jnp.inf))
    path = _cauchy(model, inverse, g, stops, ends)
    is_free, (p, c) = stops > path.time, path.products

    rows = jnp.where(is_free[None], jnp.concatenate([model.turns, model.moves]), 0)
    gram = matmul(rows, rows.T) * jnp.outer(model.weights, model.weights)
    pull = jnp.sum(inverse * c[None], -1)
    residual = p + jnp.sum(gram * pull[None], -1)
    mix = pull + jnp.linalg.solve(model.middle - gram / theta, residual / theta)
    newton = jnp.where(is_free, (matmul(mix * model.weights, rows) - g) / theta, ends)

    # Projected, as by Morales and Nocedal (2011). If that goes uphill, the Cauchy point does not.
    newton = jnp.clip(newton, below, above)
    time = jnp.maximum(path.time, path.lowest)
    time = jnp.where((time > 0) & jnp.isfinite(time), time, 1 / theta)
    slope = jnp.sum(g * newton)
    return jnp.where((slope < 0) & jnp.isfinite(slope), newton, jnp.clip(-time * g, below, above))


class InBox(Memory):
    def __init__(
        self, size: int, scales: bool, box: GradientTransformation, rate: GradientTransformation
    ) -> None:
        # Row i has the products of move i with all turns, and then with all moves.
        super().__init__(
            size, scales, box, whole_and_real(), rate, products=np.zeros((size, 2 * size))
        )

    def direction(self, gradients: Leaves, known: History, last: Secant, runner: Runner) -> Leaves:
        def vector(leaves: Leaves, *rows: int) -> Array:
            return joined(leaves, gradients, rows).astype(runner.dtype)

        def room(side: float) -> Array:
            return vector(runner.run(4, {p: jnp.full_like(x, side) for p, x in gradients.items()}))

        size, theta, is_used = self.size, 1 / known.scale, known.inverses > 0
        turns, moves = (vector(each, size) for each in (known.turns, known.moves))
        row = jnp.concatenate([matmul(each, vector(last.move)) for each in (turns, moves)])
        ages = (known.newest - jnp.arange(size, dtype=jnp.int32)) % size
        products = jnp.where(
            ages[:, None] == 0, jnp.where(last.is_usable, row, 0)[None], runner.load("products")
        )
        runner.store("products", products)

        # Each pair is scaled to a curvature of 1. Only its products with older pairs are current.
        units, eye = jnp.sqrt(known.inverses), jnp.eye(size, dtype=theta.dtype)
        older = jnp.where(ages[:, None] < ages[None], jnp.outer(units, units), 0)
        lower, squares = older * products[:, :size], products[:, size:]
        own = jnp.where(is_used, theta * known.inverses * jnp.diag(squares), 1)
        squares = theta * older * squares
        middle = jnp.block([[-eye, lower.T], [lower, squares + squares.T + eye * own[None]]])
        model = _Model(theta, turns, moves, jnp.concatenate([units, theta * units]), middle)
        g = vector(runner.run(5, gradients))
        return runner.run(6, parted(-_step(model, g, room(-jnp.inf), room(jnp.inf)), gradients))


@piece
def scale_by_lbfgsb(
    memory_size: int,
    scale_init_precond: bool,
    box: GradientTransformation,
    rate: GradientTransformation,
) -> Wrapper:
    """`rate` of the direction of L-BFGS-B, for the bounds of `box`, a `project_onto_box`."""
    return InBox(memory_size, scale_init_precond, box, rate)
