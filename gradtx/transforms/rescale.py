"""The base of stages that multiply every leaf by one number which they work out first."""

from typing import Any

import jax

from gradtx.core import placement
from gradtx.core.stage import Context, Stage, State, one_tree
from gradtx.core.trees import Leaves


@jax.jit
def times(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x * factor.astype(placement.real(x.dtype))


class Rescale(Stage):
    def factor(self, updates: Leaves, state: State, ctx: Context) -> tuple[jax.Array, State]:
        raise NotImplementedError

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        factor, changes = self.factor(one_tree(updates, self), state, ctx)
        return {path: times(x, factor) for path, x in updates.items()}, changes
