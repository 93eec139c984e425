"""Several micro-batches as one step."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.arguments.checks import Factor, ScheduledCount, checked
from gradtx.core.declarations import Buffer, Keyword
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.runner import Runner
from gradtx.core.wrapper import Wrapper
from gradtx.numerics import placement, xla
from gradtx.numerics.norms import quotient
from gradtx.storage.leaves import zero_unless
from gradtx.transforms.shorthand import per_element
from gradtx.trees import Leaves


def _blend(x: Array, mean: Array, share: Array, is_fresh: Array) -> tuple[Array, Array]:
    """The running mean with `x` in it. `where`, since 0 * NaN would carry a bad window on."""
    # Cleared when a window opens, not when it closes: the step then reads the stored mean.
    start = jnp.where(is_fresh, 0, mean)
    mean = xla.stored(jnp.where(share == 0, start, start * (1 - share) + x * share))
    return mean, mean


class Accumulate(Wrapper):
    def __init__(self, inner: GradientTransformation, every: Any) -> None:
        buffers = {"mean_gradient": Buffer(holds="other", narrowest="bfloat16")}
        blend = per_element(
            _blend, buffers, share=Keyword("window_share"), is_fresh=Keyword("window_opens")
        )
        self.every = every
        self.passes_on = {"value", "weight"} & stage_of(inner).keywords
        window = {"seen": 0, "weight": 0.0} | dict.fromkeys(self.passes_on - {"weight"}, 0.0)
        super().__init__(inner, blend, scalars={"window": window}, keywords=["weight"], gates=True)

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        window, dtype = runner.load("window"), runner.dtype
        weight = jnp.asarray(checked("weight", Factor, runner.keyword("weight", 1.0)), dtype)
        every = self.every(runner.step) if callable(self.every) else self.every
        is_fresh, closes = window["seen"] == 0, window["seen"] + 1 >= every
        total = jnp.where(is_fresh, 0, window["weight"]) + weight
        share = quotient(weight, total)
        means = self._means(
            updates, runner, {"window_share": share, "window_opens": is_fresh}, window["seen"]
        )

        new = window | {"seen": jnp.where(closes, 0, window["seen"] + 1), "weight": total}
        keywords = {"weight": total} if "weight" in self.passes_on else {}
        if "value" in self.passes_on and (value := runner.keyword("value", None)) is not None:
            new["value"] = keywords["value"] = _blend(value, window["value"], share, is_fresh)[0]
        runner.store("window", new)
        return runner.run(0, means, when=closes & (total != 0), lazily=True, keywords=keywords)

    def _means(self, updates: Leaves, runner: Runner, keywords: Any, seen: Array) -> Leaves:
        """A missing gradient counts as zeros. A leaf steps if it had any in the window."""
        blend = runner.scope.child(1)
        kept, leaves = runner.state.slots(blend.key("mean_gradient"), True), runner.scope.leaves
        terms, resting = {}, {}
        for name in (name for name in leaves if name in updates or name in kept):
            leaf, live = leaves[name], runner.liveness(name)
            if name not in updates:
                terms[name] = placement.filled(kept[name].values, 0, leaf.dtype)
            else:
                terms[name] = zero_unless(
                    None if live is None else leaf.by_element(live), updates[name]
                )
            for path in leaf.members:
                if name not in updates or path in runner.live:
                    resting[path] = name, runner.live.pop(path, name in updates)
        means = runner.run(1, terms, keywords=keywords, salt=seen)
        for path, (name, live) in resting.items():
            if leaves[name].start and name in updates and not leaves[name].packing:
                runner.live[path] = live  # frozen until now, so its mean is zeros
            elif leaves[name].packing:
                runner.live[path] = live | jnp.any(leaves[name].scatter(means[name])[path] != 0)
            else:
                runner.live[path] = live | (runner.measure("norm", {path: means[path]}, path) != 0)
        return means


@piece
def accumulate(tx: GradientTransformation, every: ScheduledCount) -> Wrapper:
    """Trains on a large batch in several small ones: `tx` runs on the mean gradient of a window.

    Until a window is full, updates are zero. Schedules and "step" count the steps of `tx`, not the
    calls. If the micro-batches differ in size, give `update` each one's size as `weight=`.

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
    return Accumulate(tx, every)
