"""L-BFGS's estimate of the inverse Hessian, applied to the gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core import buffers, placement
from gradtx.core.checks import Count
from gradtx.core.norms import dot, global_norm, quotient
from gradtx.core.pair import piece
from gradtx.core.rules import Rule
from gradtx.core.stage import Context, Stage, State, Trait, next_step, one_tree
from gradtx.core.trees import Leaves
from gradtx.transforms.rescale import times


def _moved(g: Array, last: Array, param: Array) -> tuple[Array, Array]:
    return param - last, param


def _plus(x: Leaves, factor: Array, y: Leaves) -> Leaves:
    return {path: x[path] + times(y[path], factor) for path in x}


class Memory(Stage):
    def __init__(self, size: int, scales: bool) -> None:
        moved = Rule(_moved, {"last_param": 0.0})
        turned = Rule(lambda g, last: (g - last, g), {"last_gradient": 0.0})
        entries = ["moves", "turns", "curvatures"]
        super().__init__(moved, turned, entries=entries, traits=Trait.OPAQUE | Trait.COSTLY)
        self.size, self.scales = size, scales

    def init(self, ctx: Context) -> State:
        params = ctx.need_params(self)
        state = super().init(ctx)
        for name in ("moves", "turns"):
            empty = {
                path: jnp.stack([placement.filled(params[path], 0.0)] * self.size)
                for path in ctx.leaves
            }
            state |= buffers.by_path(ctx, self.key(ctx, name), empty)
        curvatures = {
            "inverses": jnp.zeros(self.size, ctx.dtype),
            "scale": ctx.scalar(0),
            "calls": jnp.zeros((), jnp.int32),
        }
        return state | {self.key(ctx, "curvatures"): curvatures}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        keys = [self.key(ctx, name) for name in ("moves", "turns", "curvatures")]
        moves, turns, known = (jax.tree.map(jnp.asarray, state[key]) for key in keys)
        move, changes = self.run(0, one_tree(updates, self), state, ctx)
        turn, more = self.run(1, updates, state, ctx)

        # A pair without positive curvature would make the estimate indefinite, so it gets weight 0.
        curvature, length = ctx.scalar(dot(move, turn)), ctx.scalar(global_norm(turn))
        inverse, scale = quotient(1, curvature), quotient(quotient(curvature, length), length)
        usable = (known["calls"] > 0) & (scale > 0) & (inverse > 0) & jnp.isfinite(inverse * scale)
        slot = known["calls"] % self.size
        moves, turns = (
            old | {path: old[path].at[slot].set(jnp.where(usable, x, 0)) for path, x in new.items()}
            for old, new in ((moves, move), (turns, turn))
        )
        inverses = known["inverses"].at[slot].set(jnp.where(usable, inverse, 0))
        scale = jnp.where(usable, scale, known["scale"])
        first_scale = jnp.minimum(1, quotient(1, global_norm(updates)))

        def pair(index: Array) -> tuple[Leaves, Leaves]:
            return {p: moves[p][index] for p in updates}, {p: turns[p][index] for p in updates}

        def newest_first(q: Leaves, index: Array) -> tuple[Leaves, Array]:
            s, y = pair(index)
            alpha = inverses[index] * dot(s, q)
            return _plus(q, -alpha, y), alpha

        def oldest_first(r: Leaves, item: tuple[Array, Array]) -> tuple[Leaves, None]:
            s, y = pair(item[0])
            return _plus(r, item[1] - inverses[item[0]] * dot(y, r), s), None

        order = (slot + 1 + jnp.arange(self.size)) % self.size
        q, alphas = lax.scan(newest_first, updates, order, reverse=True)
        if self.scales:
            q = {path: times(x, jnp.where(scale > 0, scale, first_scale)) for path, x in q.items()}
        result, _ = lax.scan(oldest_first, q, (order, alphas))
        known = {"inverses": inverses, "scale": scale, "calls": next_step(known["calls"])}
        return result, changes | more | dict(zip(keys, (moves, turns, known), strict=True))


@piece
def scale_by_lbfgs(memory_size: Count = 10, scale_init_precond: bool = True) -> Stage:
    """The two-loop recursion (Nocedal, 1980) over the last `memory_size` steps."""
    return Memory(memory_size, scale_init_precond)
