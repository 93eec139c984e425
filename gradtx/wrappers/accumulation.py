"""Several micro-batches as one step."""

import copy

import jax.numpy as jnp
from jax import Array

from gradtx import trees
from gradtx.arguments.checks import Factor, ScheduledCount, checked
from gradtx.core.context import Context
from gradtx.core.declarations import Buffer, Keyword, Scalar
from gradtx.core.execution import WholeTreeStage, execute_child
from gradtx.core.gate import Gate
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.pieces import leafwise
from gradtx.core.stage import Stage, Trait
from gradtx.numerics import placement, xla
from gradtx.numerics.norms import quotient
from gradtx.trees import Leaves, PyTree


def _blend(x: Array, mean: Array, share: Array, is_fresh: Array) -> tuple[Array, Array]:
    """The running mean with `x` in it. `where`, since 0 * NaN would carry a bad window on."""
    # Cleared when a window opens, not when it closes: the step then reads the stored mean.
    start = jnp.where(is_fresh, 0, mean)
    mean = xla.stored(jnp.where(share == 0, start, start * (1 - share) + x * share))
    return mean, mean


def _running_mean(name: str) -> Stage:
    buffers = {f"mean_{name}": Buffer(holds="other", narrowest="bfloat16")}
    share, is_fresh = Keyword("window_share"), Keyword("window_opens")
    return stage_of(
        leafwise(
            _blend, buffers, elementwise=True, makes_step=False, share=share, is_fresh=is_fresh
        )
    )


class Accumulate(WholeTreeStage):
    stands_for_a_sum = False  # whether Optax would keep the window's sum in the place of its mean

    def __init__(self, inner: Stage, every: ScheduledCount) -> None:
        self.every, self.passes_on = every, {"value", "weight"} & inner.keywords
        self.averaged = [each for each in inner.inputs.values() if each.per_leaf]
        names = [each.name for each in self.averaged]
        window = {"seen": 0, "weight": 0.0} | dict.fromkeys(self.passes_on - {"weight"}, 0.0)
        scalars = {"window": Scalar(window, shared=True)}
        scalars |= {f"{name}_weight": Scalar(shared=True) for name in names}
        children = inner, *map(_running_mean, ["gradient", *names])
        traits = Trait.GATES | Trait.POOLS
        super().__init__(*children, scalars=scalars, keywords=["weight"], traits=traits)

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        window = ctx.load("window")
        weight = jnp.asarray(checked("weight", Factor, ctx.keyword("weight", 1.0)), ctx.dtype)
        every = self.every(ctx.step) if callable(self.every) else self.every
        is_fresh, closes = window["seen"] == 0, window["seen"] + 1 >= every
        total = jnp.where(is_fresh, 0, window["weight"]) + weight
        share = quotient(weight, total)
        shares = {"window_share": share, "window_opens": is_fresh}
        means, gate = _means(updates, copy.replace(ctx, keywords=shares, salt=window["seen"]))

        new = window | {"seen": jnp.where(closes, 0, window["seen"] + 1), "weight": total}
        keywords = {"weight": total} if "weight" in self.passes_on else {}
        if "value" in self.passes_on and (value := ctx.keyword("value", None)) is not None:
            new["value"] = keywords["value"] = _blend(value, window["value"], share, is_fresh)[0]
        ctx.store("window", new)
        for child, each in enumerate(self.averaged, 2):
            keywords |= _mean_keyword(
                child, each, weight, copy.replace(ctx, salt=window["seen"]), is_fresh
            )
        ctx = copy.replace(ctx, gate=gate, keywords={**ctx.keywords, **keywords})
        return execute_child(0, means, ctx, when=closes & (total != 0), lazily=True)


def _means(updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
    """A missing gradient counts as zeros. A leaf steps if it had any gradient in the window."""
    kept = ctx.state.slots(ctx.scope.child(1).key("mean_gradient"), mirrors=True)
    leaves = {name: x for name, x in ctx.scope.leaves.items() if name in updates or name in kept}
    terms = {
        name: ctx.gate.zeroed(leaf, updates[name])
        if name in updates
        else placement.filled(kept[name].values, 0, leaf.dtype)
        for name, leaf in leaves.items()
    }
    everywhere = ctx.at(ctx.scope, Gate(ctx.gate.is_open))
    means, trains = execute_child(1, terms, everywhere)[0], dict(ctx.gate.trains)
    for name, leaf in leaves.items():
        if leaf.start and name in updates and not leaf.packing:
            continue  # it rests only while it is frozen, and its mean is zeros then
        for path in (path for path in leaf.members if name not in updates or path in trains):
            if leaf.packing:
                had_any = jnp.any(leaf.scatter(means[name])[path] != 0)
            else:
                had_any = everywhere.measure("norm", {path: means[path]}, path) != 0
            trains[path] = had_any | (name in updates and trains[path])
    return means, Gate(ctx.gate.is_open, trains)


def _mean_keyword(
    child: int, keyword: Keyword, weight: Array, ctx: Context, is_fresh: Array
) -> dict[str, PyTree]:
    """A tree's mean over those calls of the window that brought one, and whether any did."""
    name, given = keyword.name, trees.present(ctx.keyword(keyword.name, None))
    weight = jnp.where(ctx.keyword(keyword.only_if or "", True), weight if given else 0, 0)
    before = jnp.where(is_fresh, 0, ctx.load(f"{name}_weight"))
    ctx.store(f"{name}_weight", total := before + weight)
    leaves = ctx.scope.leaves
    if given:
        terms = {n: leaf.gather(given) for n, leaf in leaves.items()}
        shares = {"window_share": quotient(weight, total), "window_opens": before == 0}
        means = execute_child(child, terms, copy.replace(ctx, keywords=shares))[0]
    elif keyword.only_if:
        means = ctx.state.values(ctx.scope.child(child).key(f"mean_{name}"), mirrors=True)
    else:
        return {}
    by_path = {**leaf.scatter(means[n]) for n, leaf in leaves.items()}
    said = {keyword.only_if: total != 0} if keyword.only_if else {}
    return {name: ctx.scope.tree.mirror(by_path)} | said


@piece
def accumulate(tx: GradientTransformation, every: ScheduledCount) -> Stage:
    """Trains on a large batch in several small ones: `tx` runs on the mean gradient of a window.

    Until a window is full, updates are zero. Schedules and "step" count the steps of `tx`, not the
    calls. If the micro-batches differ in size, give `update` each one's size as `weight=`. The loss
    in `value=`, and trees such as Sophia's `hessian=`, are averaged too.

    Args:
        every: The number of calls in a window. For a batch size that grows, give a schedule from
            the step count to that number.

    Examples:
        >>> tx = gradtx.accumulate(gradtx.sgd(1.0), every=2)
        >>> _, state = tx.update(1.0, tx.init(0.0), weight=3)
        >>> float(tx.update(5.0, state, weight=1)[0])
        -2.0
    """
    if "value_fn" in stage_of(tx).keywords:
        raise ValueError(
            f"{stage_of(tx)} needs the loss function of the whole batch, so it cannot accumulate."
        )
    return Accumulate(stage_of(tx), every)
