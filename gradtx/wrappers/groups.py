"""Treating some parameters differently from others."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp

from gradtx import selectors, trees
from gradtx.arguments.checks import Steps
from gradtx.core.combinators import identity
from gradtx.core.context import Context, next_step
from gradtx.core.execution import WholeTreeStage, execute_child
from gradtx.core.gate import Gate
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.plan import Plan, Value, one_tree
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.selectors import Selector, Tree
from gradtx.storage.keys import STEP
from gradtx.storage.leaves import Leaf, hold
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree

type Transforms = Mapping[Any, GradientTransformation]  # by group name


class OwnClock(WholeTreeStage):
    """A group that may hold a step back. It counts its own steps, and the others go on."""

    def __init__(self, inner: Stage) -> None:
        super().__init__(inner, entries=[STEP])
        self.traits &= ~Trait.GATES

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        return scope.replace(clock=own.key(STEP))

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        return {scope.key(STEP): jnp.zeros((), jnp.int32)}

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        result, inner = execute_child(0, updates, ctx)
        step = ctx.state.load(key := ctx.scope.key(STEP))
        ctx.state.save(key, hold(inner.is_open, next_step(step), step))
        # From here on, the group's gate is that of its own parameters only.
        paths = [*ctx.scope.leaves[name].members for name in result]
        gate = Gate(ctx.gate.is_open, inner.trains)
        return result, gate.only_where(dict.fromkeys(paths, inner.is_open))


class Groups(Stage):
    """Gives each leaf to one of its children."""

    def __init__(self, groups: Transforms) -> None:
        stages = (
            OwnClock(x) if Trait.GATES in x.traits else x for x in map(stage_of, groups.values())
        )
        super().__init__(*stages, folders=list(groups))
        self.groups = list(groups)

    def members(self, tree: Tree) -> Mapping[Hashable, set[str]]:
        raise NotImplementedError

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        members = scope.tree.once(self, lambda: self.members(scope.tree))
        return scope.only(members[self.groups[index]])

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        result = value = one_tree(value, self)
        groups = map(scope.child, range(len(self.children)))
        # A costly group needs room, which the gradients of the others leave when they are done.
        for group in sorted(groups, key=lambda group: Trait.COSTLY in group.stage.traits):
            result = plan.add("merge", group, (one_tree(group.plan(plan, value), self), result))
        return result


class Partition(Groups):
    def __init__(self, groups: Transforms, labels: PyTree, where: Selector) -> None:
        super().__init__(groups)
        self.labels, self.where = labels, where

    def members(self, tree: Tree) -> Mapping[Hashable, set[str]]:
        if self.where is None:
            labels = selectors.spread(self.labels, tree.value, tree.leaves)
        else:
            rest = next((name for name in self.groups if name not in self.where), None)
            labels = {path: rest for path, x in tree.leaves.items() if trees.is_trainable(x)}
            for name, selector in reversed(self.where.items()):
                labels |= dict.fromkeys(tree.select(selector) & labels.keys(), name)
        members: dict[Hashable, set[str]] = {name: set() for name in self.groups}
        for path, label in labels.items():
            if label not in members:
                found = "is in no group" if label is None else f"has the label {label!r}"
                raise ValueError(f"Parameter {path!r} {found}. The groups are {self.groups}.")
            members[label].add(path)
        return members


@piece
def partition(
    transforms: Transforms,
    param_labels: PyTree = None,
    *,
    where: Mapping[Any, Selector] | None = None,
) -> Stage:
    """Gives each group of parameters an optimizer of its own.

    Args:
        transforms: A dict from each group's name to its transformation. A group may be empty.
        param_labels: As in Optax: a tree of group names, or a function that returns one.
        where: In place of labels, a dict from a group's name to a selector. The first match wins.
            One group may be left out, and gets the rest.

    Examples:
        >>> groups = {"head": gradtx.sgd(1.0), "body": gradtx.sgd(0.25)}
        >>> tx = gradtx.partition(groups, where={"head": "classifier"})
        >>> grads = {"classifier": 1.0, "encoder": 1.0}
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'classifier': -1.0, 'encoder': -0.25}
    """
    if (param_labels is None) == (where is None):
        raise ValueError("partition needs either param_labels or where=, and not both.")
    if where is not None:
        if unknown := [name for name in where if name not in transforms]:
            raise ValueError(f"where names {unknown}, but the groups are {list(transforms)}.")
        if len(rest := [name for name in transforms if name not in where]) > 1:
            raise ValueError(f"Only one group can get the rest, but {rest} have no selector.")
    return Partition(transforms, param_labels, where)


class Freeze(Stage):
    def __init__(self, inner: Stage, where: Selector, until: int | None) -> None:
        super().__init__(inner)
        self.where, self.until = where, until

    def mark(self, scope: Scope, leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf | None]:
        chosen = scope.tree.select(self.where) & scope.leaves.keys() & leaves.keys()
        if self.until is None:
            return dict.fromkeys(chosen)
        return {p: copy.replace(leaves[p], start=max(self.until, leaves[p].start)) for p in chosen}


@piece
def freeze(tx: Any, where: Selector = None, until: Steps | None = None) -> Stage:
    """Leaves some parameters unchanged. They get no update, no decay and no buffers.

    They are in no norm either. That holds for the whole composition, wherever `freeze` stands in
    it. Optax's form, a `freeze(mask)` as one stage of a chain, works too.

    Args:
        where: The parameters to freeze: a glob, or any other selector.
        until: The step at which they start to train, with fresh moments and a bias correction of
            their own. Their buffers then exist from the start.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
        >>> gradtx.freeze(gradtx.adamw(1e-3), "body").init(params)["m/momentum"]
        {'body': None, 'head': Array([0., 0.], dtype=float32)}
    """
    if where is None:
        if hasattr(tx, "init") and hasattr(tx, "update"):
            raise TypeError("freeze(tx, where) needs to know which parameters to freeze.")
        tx, where = identity(), tx
    return Freeze(stage_of(tx), where, until)
