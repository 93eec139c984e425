"""Runs a stretch of rules as one compiled function for each kind of leaf.

A thousand leaves of two shapes are thus traced twice, however many rules the stretch has.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set

import jax
import numpy as np
from jax import Array

from gradtx.core.calling import RuleCall, Source
from gradtx.core.context import Context
from gradtx.core.plan import Operation, Register, registers
from gradtx.core.stage import Trait
from gradtx.core.tasks import Operands, Task
from gradtx.numerics import placement, rounding, xla
from gradtx.numerics.order import Order
from gradtx.storage.rewriting import LeafBuffers
from gradtx.trees import Leaves, PyTree


def run_stretch(
    operations: Sequence[Operation], ctx: Context, values: dict[Register, Leaves], wanted: Set[int]
) -> dict[Register, Leaves]:
    """Those of the operations' results that are `wanted` later."""
    sources = {r: values[r] for each in operations for r in registers(each.inputs) if r in values}
    present = dict.fromkeys(name for tree in sources.values() for name in tree)
    rules = ((at, each) for at, each in enumerate(operations) if each.kind != "merge")
    tasks = {at: Task(each, ctx.at(each.scope), values) for at, each in rules}
    at_work = tasks.values()
    params: Leaves = {}
    for task in at_work:
        task.prepare(present.keys())
        if task.rule.reads_param:
            params |= task.params(present.keys() - params.keys())

    made = (r for each in operations for r in (each.output, *each.exposed.values()))
    results = [r for r in made if isinstance(r, int) and r in wanted]
    found: dict[Register, Leaves] = {r: {} for r in results}
    step, compiled = ctx.step, dict[Hashable, Callable[..., PyTree]]()
    seeds = functools.cache(lambda: rounding.leaf_seeds(step, ctx.salt, present))
    takes_sums = any(task.rule.takes_sums for task in at_work)
    order = Order(ctx.scope.tree.leaves.values(), ctx.state.state, takes_sums)
    order.done(None, (), list(ctx.state.scalars.values()))  # which are written first
    for name in present:
        leaf = next((t.scope.leaves[name] for t in at_work if name in t.scope.leaves), None)
        kind = (*(name in x.scope.leaves for x in operations), *(t.kind(name) for t in at_work))
        kind += (leaf.dtype, leaf.packing, leaf.member_shapes) if leaf else ()
        if kind not in compiled:
            function = functools.partial(_run_leaf, operations, tasks, name, results)
            compiled[kind] = jax.jit(function) if leaf else function
        inputs = {r: tree[name] for r, tree in sources.items() if name in tree}
        operands = {at: x.operands(name) for at, x in tasks.items() if name in x.scope.leaves}
        # Only if a rule reads them: each operand costs time to trace, for each leaf.
        positions: PyTree = None
        seed = None
        if leaf and any(each.by_position for each in operands.values()):
            positions = np.array([ctx.scope.tree.positions[p] for p in leaf.members], np.uint32)
            positions = positions if leaf.packing else positions[0]
        if any(slot.codec for each in operands.values() for slot in each.slots):
            seed = seeds()[name].for_shard(leaf.shards + leaf.undeclared if leaf else ())
        shape = leaf.shape if leaf else ()
        arrays = order.wait(shape, inputs, params.get(name), operands)
        outputs, written = compiled[kind](*arrays, positions, seed, step)
        order.done(name, shape, written)
        for register, x in outputs.items():
            found[register][name] = x
    for name in present:
        for at, slots in order.written[name].items():
            tasks[at].written[name] = slots
    for task in at_work:
        task.finish()
    return found


def _run_leaf(
    operations: Sequence[Operation],
    tasks: Mapping[int, Task],
    name: str,
    results: Sequence[Register],
    inputs: Mapping[Register, PyTree],
    param: Array | None,
    operands: Mapping[int, Operands],
    positions: Array | None,
    seed: rounding.Seed | None,
    step: Array,
) -> PyTree:
    """The one loop over the operations. `name` is any leaf of the kind."""

    def source(x: PyTree, in_memory: bool = False) -> Source:
        def again() -> PyTree:
            return xla.distinct(placement.widen(x), step)

        return Source(x, again, in_memory, again)

    def ready(at: int) -> RuleCall | None:
        reads = registers(operations[at].inputs)
        if at not in operands or not known.keys() >= set(reads):
            return None
        return RuleCall(tasks[at], name, operands[at], positions, param, [known[r] for r in reads])

    def afresh(at: int) -> PyTree:
        inputs = [source(known[r].afresh()) for r in registers(operations[at].inputs)]
        call = RuleCall(tasks[at], name, operands[at], positions, param, inputs)
        return call.run(buffers.load(at))[0]

    def find_scales() -> None:
        """Scales come before their codes. Running twice spares a float32 copy."""
        calls = {at: call for at in operands if buffers.needs_scales(at) and (call := ready(at))}
        buffers.set_scales({at: x.run_again(buffers.load(at, True))[1] for at, x in calls.items()})

    known = {register: source(x, in_memory=True) for register, x in inputs.items()}
    rules = {at: (tasks[at].buffers, own.slots) for at, own in operands.items()}
    buffers = LeafBuffers(rules, seed, step)
    for at, operation in enumerate(operations):
        (output,) = registers(operation.output)
        if operation.kind == "merge":
            chosen = registers(operation.inputs)[name not in operation.scope.leaves]
            known |= {output: known[chosen]} if chosen in known else {}
        elif call := ready(at):
            update, new = call.run(buffers.load(at))
            if operation.kind == "rule":
                if buffers.needs_scales(at):
                    find_scales()
                update = buffers.store(at, update, new, call.keeps())
            result = source(update)
            if not new and Trait.SHAPED not in call.rule.traits:  # cheap to compute again
                result = result._replace(again=call.update_again)
            if Trait.COSTLY not in call.rule.traits:
                result = result._replace(afresh=functools.partial(afresh, at))
            known[output] = call.sources[0] if call.rule.only_records else result
            for when, register in operation.exposed.items():
                known[register] = source(buffers.first(at, when))
    return {r: known[r].value for r in results if r in known}, buffers.written
