"""L-BFGS's estimate of the inverse Hessian, applied to the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import Buffer, Keyword, Runner, Wrapper, piece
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
    return x, history.at[row].set(jnp.where(is_usable, x, 0))


class Memory(Wrapper):
    def __init__(self, size: int, scales: bool) -> None:
        last = Buffer(holds="other")
        history = Buffer(lambda p: jnp.stack([filled(p, 0.0, p.dtype)] * size), "other")
        where = {"row": Keyword("lbfgs_row"), "is_usable": Keyword("lbfgs_is_usable")}
        super().__init__(
            per_element(_moved, {"last_param": last}),
            per_element(lambda g, last: (g - last, g), {"last_gradient": last}),
            per_element(_recorded, {"moves": history}, **where),
            per_element(_recorded, {"turns": history}, **where),
            scalars={"curvatures": {"inverses": np.zeros(size), "scale": 0.0, "calls": 0}},
            costly=True,
            needs_tree=True,
        )
        self.size, self.scales = size, scales

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        updates, known = jax.tree.map(widen, updates), runner.load("curvatures")
        move, turn = runner.run(0, updates), runner.run(1, updates)

        # A pair without positive curvature would make the estimate indefinite, so it gets weight 0.
        curvature, length = dot(move, turn, runner), runner.measure("norm", turn)
        inverse, scale = quotient(1, curvature), quotient(quotient(curvature, length), length)
        usable = (known["calls"] > 0) & (scale > 0) & (inverse > 0) & jnp.isfinite(inverse * scale)
        slot = known["calls"] % self.size
        for child, new in ((2, move), (3, turn)):
            runner.run(child, new, keywords={"lbfgs_row": slot, "lbfgs_is_usable": usable})
        moves, turns = runner.buffer(2, "moves"), runner.buffer(3, "turns")
        inverses = known["inverses"].at[slot].set(jnp.where(usable, inverse, 0))
        scale = jnp.where(usable, scale, known["scale"])
        first_scale = jnp.minimum(1, quotient(1, runner.measure("norm", updates)))

        def pair(index: Array) -> tuple[Leaves, Leaves]:
            return {p: moves[p][index] for p in updates}, {p: turns[p][index] for p in updates}

        def newest_first(q: Leaves, index: Array) -> tuple[Leaves, Array]:
            s, y = pair(index)
            alpha = inverses[index] * dot(s, q, runner)
            return _plus(q, -alpha, y), alpha

        def oldest_first(r: Leaves, item: tuple[Array, Array]) -> tuple[Leaves, None]:
            s, y = pair(item[0])
            return _plus(r, item[1] - inverses[item[0]] * dot(y, r, runner), s), None

        order = (slot + 1 + jnp.arange(self.size)) % self.size
        q, alphas = lax.scan(newest_first, updates, order, reverse=True)
        if self.scales:
            q = {path: times(x, jnp.where(scale > 0, scale, first_scale)) for path, x in q.items()}
        result, _ = lax.scan(oldest_first, q, (order, alphas))
        known = {"inverses": inverses, "scale": scale, "calls": next_step(known["calls"])}
        runner.store("curvatures", known)
        return result


@piece
def scale_by_lbfgs(memory_size: int, scale_init_precond: bool) -> Wrapper:
    """The two-loop recursion (Nocedal, 1980) over the last `memory_size` steps."""
    return Memory(memory_size, scale_init_precond)
