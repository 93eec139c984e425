"""Treating some parameters differently from others."""

from collections.abc import Mapping
from typing import Any

from gradtx.core import selectors, trees
from gradtx.core.checks import Steps
from gradtx.core.combinators import identity
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.selectors import Selector
from gradtx.core.stage import Context, Marker, Stage, State, Trait, Tree, next_step, one_tree


class Partition(Stage):
    def __init__(
        self, groups: Mapping[Any, Any], labels: Any, where: Any, *, may_be_empty: bool = False
    ) -> None:
        stages = [stage_of(tx) for tx in groups.values()]
        # A group that may hold a step back needs a step count of its own.
        self.clocks = {
            index: f"{name}/step"
            for index, name in enumerate(groups)
            if Trait.GATES in stages[index].traits
        }
        super().__init__(*stages, entries=self.clocks.values(), prefixes=[f"{n}/" for n in groups])
        self.traits &= ~Trait.GATES
        self.groups, self.labels, self.where = list(groups), labels, where
        self.may_be_empty = may_be_empty

    def _assign(self, tree: Tree) -> dict[Any, set[str]]:
        if self.where is None:
            labels = selectors.spread(self.labels, tree.value, tree.leaves)
        else:
            rest = next((name for name in self.groups if name not in self.where), None)
            labels = {path: rest for path, x in tree.leaves.items() if trees.is_trainable(x)}
            for name, selector in reversed(self.where.items()):
                labels |= dict.fromkeys(tree.select(selector) & labels.keys(), name)
        members: dict[Any, set[str]] = {name: set() for name in self.groups}
        for path, label in labels.items():
            if label not in members:
                found = "is in no group" if label is None else f"has the label {label!r}"
                raise ValueError(f"Parameter {path!r} {found}. The groups are {self.groups}.")
            members[label].add(path)
        for name, paths in members.items():
            if labels and not paths and not self.may_be_empty:
                raise ValueError(
                    f"Group {name!r} gets no parameter. "
                    f"Nearest paths: {trees.nearest(str(name), labels)}."
                )
        return members

    def narrow(self, index: int, ctx: Context) -> Context:
        members = ctx.tree.once(self, lambda: self._assign(ctx.tree))
        return ctx.only(members[self.groups[index]])

    def init(self, ctx: Context) -> State:
        clocks = {self.key(ctx, name): ctx.step.copy() for name in self.clocks.values()}
        return super().init(ctx) | clocks

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        result, changes = dict(one_tree(updates, self)), {}
        for index, child in enumerate(self.children):
            its_ctx = self.context(index, ctx)
            if index in self.clocks:
                clock = self.key(ctx, self.clocks[index])
                its_ctx = its_ctx.replace(clock=clock, step=state[clock])
                changes[clock] = next_step(state[clock])
            own, more = child.update(
                {path: updates[path] for path in its_ctx.leaves}, state, its_ctx
            )
            result |= one_tree(own, self)
            changes |= more
        return result, changes


@piece
def partition(
    transforms: Mapping[Any, GradientTransformation],
    param_labels: Any = None,
    *,
    where: Mapping[Any, Selector] | None = None,
) -> Stage:
    """Gives each group of parameters a transformation of its own.

    Args:
        transforms: A transformation for each group's name.
        param_labels: As in Optax: a tree of group names, or a function that returns one.
        where: Instead, a selector for each group. The first match wins. One group may be left
            out, and gets the rest.

    >>> tx = gradtx.partition(
    ...     {"head": gradtx.adam(1e-3), "body": gradtx.sgd(1e-4)}, where={"head": "head/*"}
    ... )
    """
    if (param_labels is None) == (where is None):
        raise ValueError("partition needs either param_labels or where=, and not both.")
    if where is not None:
        if unknown := [name for name in where if name not in transforms]:
            raise ValueError(f"where names {unknown}, but the groups are {list(transforms)}.")
        if len(rest := [name for name in transforms if name not in where]) > 1:
            raise ValueError(f"Only one group can get the rest, but {rest} have no selector.")
    return Partition(transforms, param_labels, where and dict(where))


class Freeze(Marker):
    def __init__(self, inner: Stage, where: Selector, until: int | None) -> None:
        super().__init__(inner)
        self.where, self.until = where, until

    def frozen(self, ctx: Context) -> Mapping[str, int | None]:
        return dict.fromkeys(ctx.tree.select(self.where) & ctx.leaves.keys(), self.until)


@piece
def freeze(tx: Any, where: Selector = None, until: Steps | None = None) -> Stage:
    """Leaves the selected parameters unchanged: no update, no decay, no buffers, in no norm.

    That holds for the whole composition, wherever in it `freeze` stands. Optax's form, a
    `freeze(mask)` as one stage of a chain, works too.

    With `until`, they start to train at that step, with fresh moments and a bias correction of
    their own. Their buffers then exist from the start.

    >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
    >>> gradtx.freeze(gradtx.adamw(1e-3), "body").init(params)["m/momentum"]
    {'body': None, 'head': Array([0., 0.], dtype=float32)}
    """
    if where is None:
        if hasattr(tx, "init") and hasattr(tx, "update"):
            raise TypeError("freeze(tx, where) needs to know which parameters to freeze.")
        tx, where = identity(), tx
    return Freeze(stage_of(tx), where, until)
