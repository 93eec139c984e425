"""L-BFGS-B's step (Byrd, Lu, Nocedal and Zhu, 1995): downhill in a quadratic model, inside a box.

The first part of the step follows the gradient, bending at the bounds, to the Cauchy point. The
second minimizes the model over the parameters that are not at a bound there.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Runner, Wrapper, piece
from gradtx.extend import Leaves, quotient
from gradtx.transforms.quadratic_models import Compact, Dense, Products
from gradtx.transforms.quasi_newton import History, Memory, Secant
from gradtx.transforms.shorthand import per_element
from gradtx.transforms.vectors import joined, length, parted, whole

_CAUCHY_STEPS = 4
_FEW_PARAMETERS = 16  # up to this many get a dense model


class _Stretch(NamedTuple):
    """A straight part of the bent path: the one that holds `time`."""

    time: Array
    lowest: Array  # the time at which the model is lowest, were the path to stay straight
    images: tuple[Array, Array]  # of the path's direction, and of the part that has stopped
    earliest: Array  # the Cauchy point lies between these two times
    latest: Array
    looks: Array


def _cauchy(model: Compact | Dense, g: Array, stops: Array, ends: Array) -> _Stretch:
    """Newton's method along the path. The paper walks from bend to bend, which takes a sort."""

    def look(time: Array, stopped: Array | None, last: _Stretch) -> _Stretch:
        d = jnp.where(stops > time, -g, 0)
        image = model.image(d)
        images = image, jnp.zeros_like(image) if stopped is None else model.image(stopped)
        curvature, cross = model.curvatures(d, images)
        lowest = quotient(jnp.sum(d * d) - cross, curvature)
        earliest = jnp.where(lowest > time, time, last.earliest)
        latest = jnp.where(lowest > time, last.latest, time)
        return _Stretch(time, lowest, images, earliest, latest, last.looks + 1)

    def look_again(s: _Stretch) -> _Stretch:
        is_inside = (s.lowest > s.earliest) & (s.lowest < s.latest)
        time = jnp.where(is_inside, s.lowest, (s.earliest + s.latest) / 2)
        return look(time, jnp.where(stops > time, 0, ends), s)

    def bends(s: _Stretch) -> Array:
        is_elsewhere = jnp.any((stops > s.time) != (stops > s.lowest)) & (s.latest > 0)
        return is_elsewhere & (s.looks < _CAUCHY_STEPS)

    zero = jnp.zeros_like(model.theta)
    first = look(zero, None, _Stretch(zero, zero, (zero, zero), zero, zero + jnp.inf, jnp.int32(0)))
    return lax.while_loop(bends, look_again, first)


def _step[M: (Compact, Dense)](model: M, g: Array, below: Array, above: Array) -> tuple[Array, M]:
    """The step, and the model over the free parameters. `below` and `above` reach the bounds."""
    ends = jnp.where(g > 0, below, jnp.where(g < 0, above, 0))
    stops = jnp.where(below == above, 0, quotient(ends, -g, jnp.inf))
    path = _cauchy(model, g, stops, ends)
    is_free = stops > path.time
    model = model.over(is_free)
    newton = jnp.where(is_free, model.newton(g, path.images), ends)
    projected = jnp.clip(newton, below, above)

    def is_downhill(step: Array) -> Array:
        return jnp.isfinite(slope := jnp.sum(g * step)) & (slope < 0)

    def shortened() -> Array:
        time = jnp.maximum(path.time, path.lowest)
        time = jnp.where((time > 0) & jnp.isfinite(time), time, 1 / model.theta)
        cauchy = jnp.clip(-time * g, below, above)
        share = jnp.min(quotient(projected - cauchy, newton - cauchy, 1))
        step = jnp.clip(cauchy + share * (newton - cauchy), below, above)
        return jnp.where(is_downhill(step), step, cauchy)

    # As by Morales and Nocedal (2011): projected, or else from the Cauchy point to the first bound.
    return lax.cond(is_downhill(projected), lambda: projected, shortened), model


class InBox(Memory):
    def __init__(
        self, size: int, scales: bool, box: GradientTransformation, rate: GradientTransformation
    ) -> None:
        products = {"whole": np.zeros((size, 2 * size)), "free": np.zeros((2 * size, 2 * size))}
        free = per_element(lambda x, _: (x, x), {"is_free": Buffer(1.0, "other")})
        super().__init__(size, scales, box, whole(), rate, free, products=products)

    def direction(self, gradients: Leaves, known: History, last: Secant, runner: Runner) -> Leaves:
        def vector(leaves: Leaves, *rows: int) -> Array:
            return joined(leaves, gradients, rows).astype(runner.dtype)

        def room(side: float) -> Array:
            return vector(runner.run(4, {p: jnp.full_like(x, side) for p, x in gradients.items()}))

        if not gradients:
            return {}
        g, pairs = vector(runner.run(5, gradients)), (known.turns, known.moves)
        turns, moves = (vector(each, self.size) for each in pairs)
        ages = (known.newest - jnp.arange(self.size, dtype=jnp.int32)) % self.size
        parts = 1 / known.scale, turns, moves, known.inverses, ages
        rooms = room(-jnp.inf), room(jnp.inf)
        if length(runner.params()) <= _FEW_PARAMETERS:
            step = _step(Dense.of(*parts), g, *rooms)[0]
        else:
            turn, move = (jnp.where(last.is_usable, vector(x), 0) for x in (last.turn, last.move))
            was_free = vector(runner.buffer(7, "is_free")) > 0
            products = Products(**runner.load("products"), is_free=was_free)
            products = products.with_pair(known.newest, (turn, move), (turns, moves))
            step, model = _step(Compact.of(*parts, products), g, *rooms)
            runner.store("products", {"whole": products.whole, "free": model.products.free})
            runner.run(7, parted(model.products.is_free.astype(g.dtype), gradients))
        return runner.run(6, parted(-step, gradients))


@piece
def scale_by_lbfgsb(
    memory_size: int,
    scale_init_precond: bool,
    box: GradientTransformation,
    rate: GradientTransformation,
) -> Wrapper:
    """`rate` of the direction of L-BFGS-B, for the bounds of `box`, a `project_onto_box`."""
    return InBox(memory_size, scale_init_precond, box, rate)
