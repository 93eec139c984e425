"""Runs a stretch of rules as one compiled function for each kind of leaf.

A thousand leaves of two shapes are thus traced twice, however many rules the stretch has.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from gradtx.core.calling import Identity, RuleCall, Source
from gradtx.core.context import Context
from gradtx.core.plan import Operation, Register, registers
from gradtx.core.stage import Trait
from gradtx.core.tasks import Operands, Task
from gradtx.numerics import placement, rounding, xla
from gradtx.storage import codecs
from gradtx.storage.leaves import Leaf
from gradtx.storage.rewriting import Rewrite
from gradtx.trees import Leaves

_HUGE = 2**28  # leaves of this many elements are updated one after another
_LARGE = 2**16  # or of this many, under a rule that measures each leaf


def run_stretch(
    operations: Sequence[Operation], ctx: Context, values: dict[Register, Leaves], wanted: Set[int]
) -> None:
    """Adds to `values` those of the operations' results that are `wanted` later."""
    sources = {r: values[r] for each in operations for r in registers(each.inputs) if r in values}
    present = dict.fromkeys(name for tree in sources.values() for name in tree)
    tasks = [None if x.kind == "merge" else Task(x, ctx.at(x.scope), values) for x in operations]
    at_work = [task for task in tasks if task]
    params: Leaves = {}
    for task in at_work:
        task.prepare(present.keys())
        if task.rule.reads_param:
            params |= task.ctx.params(present.keys() - params.keys())

    made = (r for each in operations for r in (each.output, *each.exposed.values()))
    results = [r for r in made if isinstance(r, int) and r in wanted]
    values |= {r: {} for r in results}
    step, compiled = ctx.step, dict[Hashable, Any]()
    seeds = functools.cache(lambda: rounding.leaf_seeds(step, ctx.salt, present))
    # Kernels that XLA has merged hold all their results at once, and with sums are not in place.
    takes_sums = any(task.rule.measures_leaves for task in at_work)
    earlier: list[jax.Array] = []
    for name in present:
        leaf = next((t.scope.leaves[name] for t in at_work if name in t.scope.leaves), None)
        kind = (*(name in x.scope.leaves for x in operations), *(t.kind(name) for t in at_work))
        kind += (leaf.dtype, leaf.packing, leaf.member_shapes) if leaf else ()
        if kind not in compiled:
            function = functools.partial(_run_leaf, operations, tasks, name, results)
            compiled[kind] = jax.jit(function) if leaf else function
        inputs = {r: tree[name] for r, tree in sources.items() if name in tree}
        operands = [task and task.operands(name) for task in tasks]
        identity = leaf and _identity(name, leaf, ctx, operands, seeds)
        waits = leaf is not None and math.prod(leaf.shape) >= (_LARGE if takes_sums else _HUGE)
        if waits and earlier:
            operands = xla.after(earlier, operands)
        outputs, written = compiled[kind](inputs, params.get(name), operands, identity, step)
        earlier = jax.tree.leaves(written) if waits else earlier
        for register, x in outputs.items():
            values[register][name] = x
        for writer, slots in zip(tasks, written, strict=True):
            if writer and slots:
                writer.written[name] = slots
    for task in at_work:
        task.finish()


def _identity(name: str, leaf: Leaf, ctx: Context, operands: Sequence[Any], seeds: Any) -> Identity:
    def each(function: Callable[[str], Any], dtype: Any) -> Any:
        found = np.array([function(path) for path in leaf.members], dtype)
        return found if leaf.packing else found[0]

    # Only what some rule reads: each operand costs time to trace, a thousand times over.
    positions = ids = seed = None
    if any(x and x.by_position for x in operands):
        positions = each(ctx.scope.tree.positions.__getitem__, np.uint32)
    if any(x and "count" in x.by_position for x in operands):
        ids = each(rounding.name_hash, np.uint32)
    if any(slot.is_coded for x in operands if x for slot in x.slots):
        seed = seeds()[name]._replace(first_layer=leaf.first_layer)
    return Identity(positions, ids, seed, leaf.first_layer)


def _run_leaf(
    operations: Sequence[Operation],
    tasks: Sequence[Task | None],
    name: str,
    results: Sequence[Register],
    inputs: Mapping[Register, Any],
    param: Any,
    operands: Sequence[Operands | None],
    identity: Identity,
    step: jax.Array,
) -> Any:
    """The one loop over the operations. `name` is any leaf of the kind."""

    def source(x: Any, in_memory: bool = False) -> Source:
        return Source(x, lambda: xla.distinct(placement.widen(x), step), in_memory)

    def ready(at: int) -> RuleCall | None:
        task, own, reads = tasks[at], operands[at], registers(operations[at].inputs)
        if task is None or own is None or not known.keys() >= set(reads):
            return None
        return RuleCall(task, name, own, identity, param, [known[r] for r in reads])

    known = {register: source(x, in_memory=True) for register, x in inputs.items()}
    rewrites = {
        at: Rewrite(task.buffers, own.slots, identity.seed)
        for at, (task, own) in enumerate(zip(tasks, operands, strict=True))
        if task and own
    }
    Rewrite.read_scales(rewrites.values(), step)
    written: list[Any] = [[] for _ in operations]
    for at, operation in enumerate(operations):
        (output,) = registers(operation.output)
        if operation.kind == "merge":
            chosen = registers(operation.inputs)[name not in operation.scope.leaves]
            known |= {output: known[chosen]} if chosen in known else {}
        elif call := ready(at):
            update, new = call.run(rewrites[at].old())
            if operation.kind == "rule":
                if rewrites[at].needs_scales:  # for all rules whose inputs are there, at once
                    calls = {i: ready(i) for i, each in rewrites.items() if each.needs_scales}
                    Rewrite.find_scales(
                        {rewrites[i]: x.run_again for i, x in calls.items() if x}, step
                    )
                update, written[at] = rewrites[at].store(update, new, call.keeps())
            is_cheap = not new and Trait.SHAPED not in call.rule.traits
            known[output] = Source(update, call.update_again, False) if is_cheap else source(update)
            for when, register in operation.exposed.items():
                slots = rewrites[at].slots if when == "before" else written[at]
                known[register] = source(codecs.decode(slots[0]))
    return {r: known[r].value for r in results if r in known}, written
