"""Runs a stage: stretches of rules leaf by leaf, and stages that need whole trees in between.

A closed gate is a `where`, not a `cond`, for all but costly stages, since XLA copies the whole
state into and out of a branch.
"""

import copy
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from gradtx.core.context import Context
from gradtx.core.gate import Gate
from gradtx.core.lifting import run_stretch
from gradtx.core.plan import Operation, Plan, Register, Value, one_tree, registers, with_branches
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.numerics import placement
from gradtx.storage.leaves import Condition, zero_unless
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree


class WholeTreeStage(Stage):
    joins: tuple[str, ...] | None = None  # the branches that it reads; None for one tree
    branches: tuple[str, ...] | None = None  # those that it returns

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if self.joins is None:
            value = one_tree(value, self)
        else:
            value = {name: with_branches(value, self.joins, self)[name] for name in self.joins}
        output = plan.fresh() if self.branches is None else {n: plan.fresh() for n in self.branches}
        plan.operations.append(Operation("whole", scope, value, output))
        return output

    def execute(self, updates: PyTree, ctx: Context) -> tuple[PyTree, Gate]:
        """The result, and the gate for the stages that follow."""
        raise NotImplementedError


def execute(
    updates: Leaves, ctx: Context, then: Callable[[Plan, Register], Register] = lambda _, x: x
) -> tuple[Leaves, Gate]:
    """The result of the context's stage, and the gate that it leaves. `then` plans more work."""
    plan, gate = Plan(), ctx.gate
    values = {plan.fresh(): updates}
    result = then(plan, one_tree(ctx.scope.plan(plan, 0), "The end of a transformation"))
    stretch: list[Operation] = []

    def flush(later: Sequence[Operation]) -> None:
        if stretch:
            wanted = {result, *{*each.reads() for each in later}}
            values.update(run_stretch(stretch, ctx.at(ctx.scope, gate), values, wanted))
            stretch.clear()

    for index, operation in enumerate(plan.operations):
        if operation.kind == "whole" or operation.measured:
            flush(plan.operations[index:])
        if operation.kind == "whole":
            outputs, gate = _on_whole_trees(operation, ctx.at(operation.scope, gate), values)
            values |= outputs
        else:
            stretch.append(operation)
    flush([])
    # What follows a gate may add to its zeros, as weight decay does.
    may_have_closed = gate.is_open is not ctx.gate.is_open and len(plan.operations) > 1
    taken = gate.is_open if may_have_closed else None
    return {name: zero_unless(taken, x) for name, x in values[result].items()}, gate


def _on_whole_trees(
    operation: Operation, ctx: Context, values: dict[Register, Leaves]
) -> tuple[dict[Register, Leaves], Gate]:
    def covered(register: Register) -> Leaves:
        return {name: x for name, x in values[register].items() if name in ctx.scope.leaves}

    stage = ctx.scope.stage
    assert isinstance(stage, WholeTreeStage)
    result, gate = stage.execute(jax.tree.map(covered, operation.inputs), ctx)
    trees = [result] if stage.branches is None else [result[name] for name in stage.branches]
    return dict(zip(registers(operation.output), trees, strict=True)), gate


def execute_child(
    index: int, updates: Leaves, ctx: Context, when: Condition = None, lazily: bool = False
) -> tuple[Leaves, Gate]:
    """`execute` for a child, which rests unless `when`. `lazily` then skips costly work too."""
    scope = ctx.scope.child(index)
    is_worth_a_branch = lazily and Trait.COSTLY in scope.stage.traits
    if when is not None and is_worth_a_branch and not placement.by_layer.value:
        return _in_branch(when, updates, ctx.at(scope))
    result, gate = execute(updates, ctx.at(scope, ctx.gate.only_if(when)))
    return {name: zero_unless(when, x) for name, x in result.items()}, gate


def execute_on_packs(updates: Leaves, ctx: Context, inside: Scope) -> tuple[Leaves, Gate]:
    """`execute` for a scope in which some of the context's leaves are joined in packs."""
    inputs, absent = {}, dict[str, jax.Array]()
    for name, leaf in inside.leaves.items():
        if name in updates:
            inputs[name] = updates[name]
        elif leaf.packing and not updates.keys().isdisjoint(leaf.members):
            inputs[name] = leaf.gather(updates)
            absent |= {path: jnp.array(False) for path in leaf.members if path not in updates}
    result, gate = execute(inputs, ctx.at(inside, ctx.gate.only_where(absent)))
    outer, leaves = ctx.scope.leaves, inside.leaves
    return {**({n: x} if n in outer else leaves[n].scatter(x)) for n, x in result.items()}, gate


def _in_branch(when: jax.Array, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
    like, state = jax.tree.map(placement.widen, updates), ctx.state

    def current(scalars: State, buffers: State) -> PyTree:
        slots = {key: {name: state.slot(key, name) for name in buffers[key]} for key in buffers}
        return {key: state.load(key) for key in scalars}, slots

    @jax.jit
    def run() -> PyTree:
        own = state.branch()
        result, gate = execute(updates, copy.replace(ctx, state=own))
        changes = own.scalars, own.buffers
        return *jax.tree.map(placement.conform, (result, changes), (like, current(*changes))), gate

    _, changes, gate = run.eval_shape()
    opened = jax.tree.map(lambda _: jnp.array(True), gate)
    skipped = jax.tree.map(jnp.zeros_like, like), current(*changes), opened
    result, (scalars, buffers), gate = jax.lax.cond(when, run, lambda: skipped)
    state.scalars |= scalars
    for key, slots in buffers.items():
        state.save_slots(key, slots)
    return result, gate.only_if(when)
