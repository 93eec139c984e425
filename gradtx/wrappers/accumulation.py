"""Several micro-batches as one step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core import buffers, placement
from gradtx.core.checks import Count, Factor, checked
from gradtx.core.norms import quotient
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Context, Stage, State, Trait, conform, gate, next_step, one_tree
from gradtx.transforms.rescale import times


@jax.jit
def _add(total: Array, x: Array, weight: Array, fresh: Array) -> Array:
    # Cleared when a window opens, not when it closes: the step then reads the stored sum, and
    # XLA needs no temporary. `where`, since 0 * NaN would carry a bad window into the next.
    return jnp.where(fresh, 0, total) + jnp.where(weight == 0, 0, times(x, weight))


class Accumulate(Stage):
    extras = frozenset({"weight"})

    def __init__(self, inner: Stage, every: int) -> None:
        super().__init__(inner, entries=["gradient_sum", "window"], traits=Trait.GATES)
        self.every = every
        self.averages_loss = "value" in inner.extras

    def init(self, ctx: Context) -> State:
        params = ctx.need_params(self)
        sums = {path: placement.filled(params[path], 0.0) for path in ctx.leaves}
        window = {"seen": jnp.zeros((), jnp.int32), "weight": ctx.scalar(0)}
        window |= {"value": ctx.scalar(0)} if self.averages_loss else {}
        own = buffers.mirrored(ctx, self.key(ctx, "gradient_sum"), sums)
        return super().init(ctx) | own | {self.key(ctx, "window"): window}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        key, window = self.key(ctx, "gradient_sum"), state[self.key(ctx, "window")]
        weight = ctx.scalar(checked("weight", Factor, ctx.extras.get("weight", 1.0)))
        fresh, closes = window["seen"] == 0, window["seen"] + 1 >= self.every
        old = buffers.read(state, key, ctx)
        # A leaf with no gradient in a window's first call must lose its old sum all the same.
        sums = {path: jnp.where(fresh, 0, x) for path, x in old.items() if path not in updates}
        sums |= {p: _add(old[p], g, weight, fresh) for p, g in one_tree(updates, self).items()}
        total = _add(window["weight"], ctx.scalar(1), weight, fresh)
        new = {"seen": jnp.where(closes, 0, window["seen"] + 1), "weight": total}
        share, extras = quotient(1, total), {**ctx.extras, "weight": total}
        if self.averages_loss:
            value = ctx.scalar(ctx.need_extra("value", self))
            new["value"] = _add(window["value"], value, weight, fresh)
            extras["value"] = new["value"] * share

        def step() -> tuple[Any, State]:
            mean = {path: times(sums[path], share) for path in updates}
            return Stage.update(self, mean, state, ctx.replace(extras=extras))

        go = closes & (total != 0)
        if Trait.COSTLY in self.traits:
            result, changes = _branch(go, step, updates, state, ctx)
        else:
            result, changes = gate(go, *step(), state, ctx)
        return result, changes | buffers.write(state, key, sums) | {self.key(ctx, "window"): new}


def _branch(go: Array, step: Any, updates: Any, state: State, ctx: Context) -> Any:
    """Like `gate`, but does not run `step` unless `go`."""
    changed: list[str] = []

    def run() -> tuple[Any, State]:
        result, changes = step()
        changes = conform({ctx.clock: next_step(ctx.step)} | changes, state)
        changed.extend(changes)
        return jax.tree.map(placement.conform, result, updates), changes

    traced = jax.jit(run)
    traced.eval_shape()  # learns which entries change; the branch reuses this trace
    unchanged = {key: state[key] for key in changed}
    return lax.cond(go, traced, lambda: (jax.tree.map(jnp.zeros_like, updates), unchanged))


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
