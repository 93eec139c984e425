"""Keeping the parameters inside a set. These go last, after the learning rate."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import Bound, Limit, is_concrete
from gradtx.core.norms import global_norm
from gradtx.core.pair import piece
from gradtx.core.rules import Rule
from gradtx.core.stage import Context, Stage, State, one_tree
from gradtx.transforms.clipping import shrinkage
from gradtx.transforms.rescale import times


@piece
def project_onto_box(lower: Bound = -jnp.inf, upper: Bound = jnp.inf) -> Stage:
    """Changes the step so that every element lands in [lower, upper].

    >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.project_onto_box(lower=0.0))
    >>> params = jnp.array([1.0, 5.0])
    >>> tx.update(jnp.array([3.0, 3.0]), tx.init(params), params)[0]
    Array([-1., -3.], dtype=float32)
    """
    if is_concrete(lower, upper) and lower > upper:  # type: ignore[operator]
        raise ValueError(f"lower={lower} exceeds upper={upper}.")

    def rule(u: Array, param: Array, lower: Any, upper: Any) -> Array:
        return jnp.clip(u, lower - param, upper - param)

    return Rule(rule, {}, {"lower": lower, "upper": upper})


class Ball(Stage):
    def __init__(self, radius: Any) -> None:
        super().__init__()
        self.radius = radius

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        params = ctx.need_params(self)
        landed = {path: params[path] + u for path, u in one_tree(updates, self).items()}
        excess = 1 - shrinkage(global_norm(landed), ctx.value(self.radius))
        return {path: u - times(landed[path], excess) for path, u in updates.items()}, {}


@piece
def project_onto_ball(radius: Limit = 1.0) -> Stage:
    """Changes the step so that the parameters, all together, land at a norm of at most `radius`."""
    return Ball(radius)
