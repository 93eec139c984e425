"""Running a stage on a condition that is known only on the device.

`where`, not `cond`, for all but costly stages: XLA copies the whole state into and out of a
branch. Buffers are held back where they are computed, by `hold`, so that the rest of the step
reads the stored values and needs no temporary.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from gradtx.core import placement
from gradtx.core.stage import Context, State, conform, next_step

Step: TypeAlias = Callable[[Context], tuple[Any, State]]

_where = jax.jit(lambda go, new, old: jnp.where(go, new, jnp.asarray(old, new.dtype)))


def hold(go: Any, new: Any, old: Any) -> Any:
    """The tree `new` where `go`, else `old`."""
    if go is None:
        return new
    return jax.tree.map(lambda x, y: _where(go, placement.conform(x, y), y), new, old)


def only_if(go: jax.Array, step: Step, state: State, ctx: Context) -> tuple[Any, State]:
    """The result of `step` if `go`, else no update and no change."""
    updates, changes = step(ctx.replace(go=go if ctx.go is None else go & ctx.go))
    changes = {k: x if k in ctx.held else hold(go, x, state[k]) for k, x in changes.items()}
    return jax.tree.map(lambda u: _where(go, u, 0), updates), changes


def counted(step: Step) -> Step:
    """`step`, with the step count among its changes, so that a gate holds the count back too."""

    def run(ctx: Context) -> tuple[Any, State]:
        updates, changes = step(ctx)
        return updates, {ctx.clock: next_step(ctx.step)} | changes

    return run


def branch(go: jax.Array, step: Step, like: Any, state: State, ctx: Context) -> Any:
    """Like `only_if`, but does not run `step` unless `go`."""

    @jax.jit
    def run() -> tuple[Any, State]:
        updates, changes = step(ctx)
        return jax.tree.map(placement.conform, updates, like), conform(changes, state)

    unchanged = {key: state[key] for key in run.eval_shape()[1]}
    return lax.cond(go, run, lambda: (jax.tree.map(jnp.zeros_like, like), unchanged))
