"""L-BFGS's estimate of the inverse Hessian, applied to the gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Keyword, Runner, Wrapper, piece
from gradtx.extend import Leaves, filled, next_step, quotient, widen
from gradtx.transforms.shorthand import per_element


@jax.jit
def times(x: Array, factor: Array) -> Array:
    return x * factor.astype(jnp.finfo(x.dtype).dtype)


def dot(left: Leaves, right: Leaves, runner: Runner) -> Array:
    """The real inner product of two trees."""
    products = {path: (x.conj() * right[path]).real for path, x in left.items()}
    return runner.measure("sum", products).astype(runner.dtype)


def _moved(g: Array, last: Array, param: Array) -> tuple[Array, Array]:
    return param - last, param


def _plus(x: Leaves, factor: Array, y: Leaves) -> Leaves:
    return {path: x[path] + times(y[path], factor) for path in x}


def _recorded(x: Array, history: Array, row: Array, is_usable: Array) -> tuple[Array, Array]:
    return x, lax.dynamic_update_index_in_dim(history, jnp.where(is_usable, x, 0), row, 0)


class Secant(NamedTuple):
    """What the last step showed of the Hessian: it takes the `move` to the gradient's `turn`."""

    move: Leaves
    turn: Leaves
    curvature: Array  # their inner product
    scale: Array  # the inverse Hessian along the move, as one number
    is_usable: Array
    starts_again: Array  # the last search found no step, so the estimate has led nowhere
    first_scale: Array  # for when nothing is known


class QuasiNewton(Wrapper):
    """Learns the Hessian from the steps. Children 0 and 1 are its own."""

    def __init__(self, *children: GradientTransformation, scalars: dict[str, Any]) -> None:
        last = Buffer(holds="other")
        super().__init__(
            per_element(_moved, {"last_param": last}),
            per_element(lambda g, last: (g - last, g), {"last_gradient": last}),
            *children,
            scalars=scalars,
            costly=True,
            needs_tree=True,
        )

    def secant(self, gradients: Leaves, runner: Runner, calls: Array) -> Secant:
        move, turn = runner.run(0, gradients), runner.run(1, gradients)
        curvature, length = dot(move, turn, runner), runner.measure("norm", turn)
        inverse, scale = quotient(1, curvature), quotient(quotient(curvature, length), length)
        # A pair without positive curvature would make the estimate indefinite.
        is_usable = (calls > 0) & (scale > 0) & (inverse > 0) & jnp.isfinite(inverse * scale)
        stood_still = dot(move, move, runner) == 0
        first_scale = jnp.minimum(1, quotient(1, runner.measure("norm", gradients)))
        return Secant(move, turn, curvature, scale, is_usable, stood_still, first_scale)


class History(NamedTuple):
    """The latest moves and turns, along axis 0. One with an inverse curvature of 0 is not used."""

    moves: Leaves
    turns: Leaves
    inverses: Array
    newest: Array  # its row
    scale: Array


class Memory(QuasiNewton):
    def __init__(
        self, size: int, scales: bool, *children: GradientTransformation, **scalars: object
    ) -> None:
        history = Buffer(lambda p: jnp.stack([filled(p, 0.0, p.dtype)] * size), "other")
        where = {"row": Keyword("lbfgs_row"), "is_usable": Keyword("lbfgs_is_usable")}
        known = {"inverses": np.zeros(size), "scale": 0.0, "calls": 0}
        super().__init__(
            per_element(_recorded, {"moves": history}, **where),
            per_element(_recorded, {"turns": history}, **where),
            *children,
            scalars={"curvatures": known, **scalars},
        )
        self.size, self.scales = size, scales

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        updates, known = jax.tree.map(widen, updates), runner.load("curvatures")
        last, slot = self.secant(updates, runner, known["calls"]), known["calls"] % self.size
        for child, new in ((2, last.move), (3, last.turn)):
            runner.run(child, new, keywords={"lbfgs_row": slot, "lbfgs_is_usable": last.is_usable})
        inverse = jnp.where(last.is_usable, quotient(1, last.curvature), 0)
        inverses = jnp.where(last.starts_again, 0, known["inverses"])
        inverses = jnp.where(jnp.arange(self.size, dtype=slot.dtype) == slot, inverse, inverses)
        scale = jnp.where(
            last.is_usable, last.scale, jnp.where(last.starts_again, 0, known["scale"])
        )
        known = {"inverses": inverses, "scale": scale, "calls": next_step(known["calls"])}
        runner.store("curvatures", known)
        scale = (
            jnp.where(scale > 0, scale, last.first_scale) if self.scales else jnp.ones_like(scale)
        )
        kept = runner.buffer(2, "moves"), runner.buffer(3, "turns")
        return self.direction(updates, History(*kept, inverses, slot, scale), last, runner)

    def direction(self, gradients: Leaves, known: History, last: Secant, runner: Runner) -> Leaves:
        """The two-loop recursion (Nocedal, 1980)."""

        def pair(index: Array) -> tuple[Leaves, Leaves]:
            moves, turns = ({p: each[p][index] for p in gradients} for each in known[:2])
            return moves, turns

        def newest_first(q: Leaves, index: Array) -> tuple[Leaves, Array]:
            s, y = pair(index)
            alpha = known.inverses[index] * dot(s, q, runner)
            return _plus(q, -alpha, y), alpha

        def oldest_first(r: Leaves, item: tuple[Array, Array]) -> tuple[Leaves, None]:
            s, y = pair(item[0])
            return _plus(r, item[1] - known.inverses[item[0]] * dot(y, r, runner), s), None

        order = (known.newest + 1 + jnp.arange(self.size, dtype=jnp.int32)) % self.size
        q, alphas = lax.scan(newest_first, gradients, order, reverse=True)
        q = {path: times(x, known.scale) for path, x in q.items()}
        return lax.scan(oldest_first, q, (order, alphas))[0]


@piece
def scale_by_lbfgs(memory_size: int, scale_init_precond: bool) -> Wrapper:
    """The gradient times the inverse Hessian that the last `memory_size` steps suggest."""
    return Memory(memory_size, scale_init_precond)
