"""Several micro-batches as one step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core import buffers, gates, placement
from gradtx.core.checks import Count, Factor, checked
from gradtx.core.norms import quotient
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Context, Stage, State, Trait, one_tree
from gradtx.transforms.rescale import times


@jax.jit
def _blend(mean: Array, x: Array, share: Array, fresh: Array, go: Any) -> Any:
    """The running mean with `x` in it. `where`, since 0 * NaN would carry a bad window on."""
    # Cleared when a window opens, not when it closes: the step then reads the stored mean.
    start = jnp.where(fresh, 0, mean)
    new = jnp.where(share == 0, start, times(start, 1 - share) + times(x, share))
    return placement.settled(gates.hold(go, new, mean))


class Accumulate(Stage):
    extras = frozenset({"weight"})

    def __init__(self, inner: Stage, every: int) -> None:
        super().__init__(inner, entries=["mean_gradient", "window"], traits=Trait.GATES)
        self.every = every
        self.averages_loss = "value" in inner.extras

    def init(self, ctx: Context) -> State:
        params = ctx.need_params(self)
        means = {path: placement.filled(params[path], 0.0) for path in ctx.leaves}
        window = {"seen": jnp.zeros((), jnp.int32), "weight": ctx.scalar(0)}
        window |= {"value": ctx.scalar(0)} if self.averages_loss else {}
        own = buffers.mirrored(ctx, self.key(ctx, "mean_gradient"), means)
        return super().init(ctx) | own | {self.key(ctx, "window"): window}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        key, window = self.key(ctx, "mean_gradient"), state[self.key(ctx, "window")]
        weight = ctx.scalar(checked("weight", Factor, ctx.extras.get("weight", 1.0)))
        fresh, closes = window["seen"] == 0, window["seen"] + 1 >= self.every
        total = jnp.where(fresh, 0, window["weight"]) + weight
        blend = functools.partial(_blend, share=quotient(weight, total), fresh=fresh, go=ctx.go)

        updates = one_tree(updates, self)
        # A leaf with no gradient in this call counts as zeros.
        means = {
            path: blend(mean, updates[path] if path in updates else jnp.zeros_like(mean))
            for path, mean in buffers.read(state, key, ctx).items()
        }
        new = {"seen": jnp.where(closes, 0, window["seen"] + 1), "weight": total}
        extras = {**ctx.extras, "weight": total}
        if self.averages_loss:
            value = ctx.scalar(ctx.need_extra("value", self))
            new["value"] = extras["value"] = blend(window["value"], value)

        inputs = {path: means[path] for path in updates}
        step = gates.counted(functools.partial(super().update, inputs, state))
        go, inner = closes & (total != 0), ctx.replace(extras=extras)
        if Trait.COSTLY in self.traits:
            result, changes = gates.branch(go, step, updates, state, inner)
        else:
            result, changes = gates.only_if(go, step, state, inner)
        written = buffers.write(state, key, means)
        ctx.held.update(written)
        return result, changes | written | {self.key(ctx, "window"): new}


@piece
def accumulate(tx: GradientTransformation, every: Count) -> Stage:
    """Runs `tx` on the mean gradient of each `every` calls. In between, updates are zero.

    For unequal micro-batches, give `update` each one's size as `weight=`. Schedules and "step"
    count the steps of `tx`, not the calls.

    >>> tx = gradtx.accumulate(gradtx.sgd(1.0), every=2)
    >>> _, state = tx.update(1.0, tx.init(0.0), weight=3)
    >>> float(tx.update(5.0, state, weight=1)[0])
    -2.0
    """
    inner = stage_of(tx)
    if "value_fn" in inner.extras:
        raise ValueError(
            "A line search needs the loss of the whole batch, so it cannot accumulate."
        )
    return Accumulate(inner, every)
