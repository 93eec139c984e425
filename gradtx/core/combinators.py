"""Putting transformations together: in series, side by side, on some leaves, under a name."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradtx.core import gates
from gradtx.core.calls import bracket
from gradtx.core.fusion import fused
from gradtx.core.norms import bounded
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.selectors import Selector
from gradtx.core.stage import Context, Marker, Record, Stage, State, Trait, one_tree, with_branches


class Chain(Stage):
    is_leafwise = True

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        changes: State = {}
        for step in self._steps(ctx):
            run = functools.partial(step, updates, state)
            if ctx.clock in changes:  # an earlier stage may have held this step back
                updates, more = gates.only_if(changes[ctx.clock] > ctx.step, run, state, ctx)
            else:
                updates, more = run(ctx)
            changes |= more
        return updates, changes

    def _steps(self, ctx: Context) -> Iterator[Callable[..., tuple[Any, State]]]:
        def fuses(index: int) -> bool:
            return self.children[index].is_leafwise and ctx.run_rule is None

        for together, indices in itertools.groupby(range(len(self.children)), fuses):
            if together:
                yield functools.partial(self._run_together, list(indices))
            else:
                yield from (functools.partial(self.run, index) for index in indices)

    def _run_together(self, indices: list[int], updates: Any, state: State, ctx: Context) -> Any:
        stretch = [(self.children[index], self.context(index, ctx)) for index in indices]
        return fused(stretch, updates, state, ctx)

    def _links(self) -> Iterator[Stage]:
        for child in self.children:
            if isinstance(child, Chain) and child.shown.function in (chain, identity):
                yield from child._links()
            else:
                yield child

    def __repr__(self) -> str:
        if self.shown.function is not chain:
            return super().__repr__()
        links = [repr(link) for link in self._links()]
        return links[0] if len(links) == 1 else bracket("chain(", links, ")")


@piece
def chain(*transforms: GradientTransformation) -> Stage:
    """Runs transformations in series. Any of them may be Optax's.

    >>> gradtx.chain(gradtx.clip(1.0), gradtx.trace(0.9), gradtx.scale_by_learning_rate(0.1))
    chain(clip(1.0), trace(0.9), scale_by_learning_rate(learning_rate=0.1))
    """
    stage = Chain(*map(stage_of, transforms))
    _check_decay_order(stage)
    return stage


def _in_order(stage: Stage) -> Iterator[Stage]:
    yield stage
    for child in stage.children:
        yield from _in_order(child)


def _check_decay_order(stage: Stage) -> None:
    order = list(_in_order(stage))
    steps = [i for i, each in enumerate(order) if Trait.DESCENDS in each.own_traits]
    tail = order[steps[-1] :] if steps else []
    if any(Trait.OPAQUE in each.own_traits for each in tail):
        return  # a foreign stage may yet apply a learning rate
    for each in tail:
        if Trait.DECAYS in each.own_traits:
            raise ValueError(
                f"Weight decay comes after {tail[0]}, so the weights would grow. The order is "
                "chain(..., add_decayed_weights(...), scale_by_learning_rate(...))."
            )


def _bounded_apart(x: jax.Array) -> Any:
    """`bounded`, spelled differently: XLA would store one result for RMSProp's two kernels."""
    return -bounded(-x)


class Fork(Stage):
    is_leafwise = True

    def __init__(self, branches: dict[str, GradientTransformation], *, splits: bool) -> None:
        if not branches:
            raise ValueError("Name at least one branch, as in fork(m=momentum(0.9)).")
        stages = map(stage_of, branches.values())
        super().__init__(*stages, prefixes=[f"{name}/" for name in branches])
        self.branches, self.splits = list(branches), splits
        _refuse_gates(self, "in a branch of a fork")

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        if self.splits:
            record = Record(dict.fromkeys(self.branches, updates))
        else:
            record = Record(with_branches(updates, self.branches, self))
        if Trait.SQUARES in self.traits:
            # For every branch: were only the second moment limited, Adam's ratio would explode.
            pairs = zip(self.branches, self.children, strict=True)
            bare = [name for name, child in pairs if self.splits and not child.names]
            for name, tree in record.items():
                record[name] = jax.tree.map(_bounded_apart if name in bare else bounded, tree)
        changes: State = {}
        for index, name in enumerate(self.branches):
            result, more = self.run(index, record[name], state, ctx)
            record[name] = one_tree(result, f"The end of branch {name!r}")
            changes |= more
        return record, changes


@piece
def fork(**branches: GradientTransformation) -> Stage:
    """Gives every branch the same input. The output is a record of named trees, for a `join`.

    If a branch keeps squares, all see float32 input limited to ±2⁶⁰, so no square overflows.

    >>> rms = gradtx.chain(
    ...     gradtx.fork(m=gradtx.identity(), v=gradtx.second_moment(0.9)),
    ...     gradtx.divide_by_root(1e-8),
    ... )
    """
    return Fork(branches, splits=True)


@piece
def along(**branches: GradientTransformation) -> Stage:
    """Continues the named branches of a record, and passes its other branches through.

    >>> belief = gradtx.chain(
    ...     gradtx.fork(m=gradtx.momentum(0.9), g=gradtx.identity()),
    ...     gradtx.join(lambda g, m: g - m, into="v"),
    ...     gradtx.along(v=gradtx.second_moment(0.999)),
    ...     gradtx.divide_by_root(1e-8),
    ... )
    """
    return Fork(branches, splits=False)


def _refuse_gates(stage: Stage, place: str) -> None:
    if Trait.GATES in stage.traits:
        raise ValueError(
            f"accumulate and the guards decide whether a step is taken, so they cannot be {place}. "
            "Wrap the whole in them, or use partition, whose groups count their own steps."
        )


class Masked(Marker):
    def __init__(self, inner: Stage, mask: Selector) -> None:
        super().__init__(inner)
        self.mask = mask

    def narrow(self, index: int, ctx: Context) -> Context:
        return ctx.only(ctx.tree.select(self.mask))

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        updates = one_tree(updates, self)
        chosen = {path: updates[path] for path in self.narrow(0, ctx).leaves}
        result, changes = super().update(chosen, state, ctx)
        return updates | one_tree(result, self), changes


@piece
def masked(inner: GradientTransformation, mask: Selector) -> Stage:
    """Applies `inner` to the selected leaves, and passes the others through unchanged.

    >>> tx = gradtx.masked(gradtx.clip(1.0), "*/kernel")
    """
    stage = stage_of(inner)
    _refuse_gates(stage, "masked")
    return Masked(stage, mask)


def on(mask: Selector | None, tx: GradientTransformation) -> GradientTransformation:
    """`tx` on the leaves that an optional mask selects."""
    return tx if mask is None or mask is True else masked(tx, mask)


@piece
def named(name: str, tx: GradientTransformation) -> Stage:
    """Puts the state entries of `tx` under "name/", to tell two stages of one kind apart.

    >>> sorted(gradtx.named("slow", gradtx.trace(0.99)).init(jnp.ones(3)))
    ['master', 'slow/trace', 'step']
    """
    return Marker(stage_of(tx), prefixes=[f"{name}/"])


@piece
def identity() -> Stage:
    """Passes its input through."""
    return Chain()
