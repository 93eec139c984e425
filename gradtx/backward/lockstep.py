"""Runs a loss on all micro-batches in lockstep: each block of it on all of them, then the next.

Its backward pass therefore completes one block's gradient before it starts on another's.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr

from gradtx import trees
from gradtx.backward.graph import Graph, Op, Scan, Value, bind
from gradtx.numerics import placement
from gradtx.trees import PyTree


class Operand(NamedTuple):
    array: PyTree
    is_split: bool = False  # whether it has a first axis that runs over the micro-batches
    is_trained: bool = False  # whether it depends on the parameters


def run(jaxpr: Jaxpr, operands: Sequence[Operand], counted: Array) -> list[Operand]:
    """A program's outputs. A micro-batch that is not `counted` adds nothing to any gradient."""
    graph = Graph(jaxpr, keeps_derivatives=True)
    known = {x: Operand(array) for x, array in graph.constants.items()}
    known |= zip(graph.inputs, operands, strict=True)
    last_use = {x: op for op in graph.ops for x in op.inputs} | dict.fromkeys(graph.outputs)
    waiting: list[Op] = []

    def flush() -> None:
        for block in _blocks(waiting, known, last_use, len(counted)):
            made, own = {*op.outputs for op in block}, set(block)
            inputs = [x for x in {x: None for op in block for x in op.inputs} if x not in made]
            outputs = [
                x for op in block for x in op.outputs if x in last_use and last_use[x] not in own
            ]
            arrays = _on_each(
                functools.partial(_evaluate, block, inputs, outputs),
                [known[x] for x in inputs],
                counted,
            )
            known.update(
                (x, known[x]._replace(array=array))
                for x, array in zip(outputs, arrays, strict=True)
            )
        waiting.clear()

    for op in graph.ops:
        inputs = [known[x] for x in op.inputs]
        is_trained = any(each.is_trained for each in inputs)
        if not any(each.is_split for each in inputs):
            arrays = bind(op.eqn, [each.array for each in inputs])
            results = [Operand(x, False, is_trained) for x in arrays]
        elif op.name == "scan" and any(
            x.is_trained and not x.is_split for x in [*Scan.of(op.eqn).split(inputs)][2]
        ):
            flush()
            results = _layers(op, [known[x] for x in op.inputs], counted)
        else:
            waiting.append(op)
            results = [Operand(None, True, is_trained)] * len(op.outputs)
        known |= zip(op.outputs, results, strict=True)
    flush()
    return [known[x] for x in graph.outputs]


def _evaluate(
    ops: list[Op], inputs: list[Value], outputs: list[Value], arrays: list[PyTree]
) -> list[PyTree]:
    known = dict(zip(inputs, arrays, strict=True))
    for op in ops:
        known |= zip(op.outputs, bind(op.eqn, [known[x] for x in op.inputs]), strict=True)
    return [known[x] for x in outputs]


def for_each(x: Operand, count: int) -> PyTree:
    """An operand with an axis for the micro-batches, whether or not it differs between them."""
    return x.array if x.is_split else lax.broadcast(x.array, [count])


def _layers(op: Op, operands: list[Operand], counted: Array) -> list[Operand]:
    """A scan over layers, with the loop over micro-batches moved inside it."""
    scan, count = Scan.of(op.eqn), len(counted)
    constants, carry, stacks = scan.split(operands)

    def layer(carry: list[PyTree], slices: list[PyTree]) -> tuple[list[PyTree], list[PyTree]]:
        own = [x._replace(array=array) for x, array in zip(stacks, slices, strict=True)]
        results = run(
            scan.body, [*constants, *(Operand(x, True, True) for x in carry), *own], counted
        )
        arrays = [for_each(x, count) for x in results]
        return arrays[: scan.carries], arrays[scan.carries :]

    by_layer = [jnp.swapaxes(x.array, 0, 1) if x.is_split else x.array for x in stacks]
    options = {name: op.eqn.params[name] for name in ("reverse", "unroll")}
    last, ys = lax.scan(layer, [for_each(x, count) for x in carry], by_layer, **options)
    return [Operand(x, True, True) for x in (*last, *(jnp.swapaxes(y, 0, 1) for y in ys))]


def _blocks(
    ops: list[Op], known: dict[Value, Operand], last_use: dict[Value, Op | None], count: int
) -> list[list[Op]]:
    """Cuts `ops` where that saves memory.

    A block needs float32 sums of its weights' gradients. What crosses a cut is stored for every
    micro-batch.
    """

    def size(values: Collection[Value]) -> int:
        return sum(x.size * getattr(x.aval.dtype, "itemsize", 0) for x in values)

    def weights(op: Op) -> int:
        return sum(4 * x.size for x in op.inputs if known[x].is_trained and not known[x].is_split)

    made = {*op.outputs for op in ops}
    changes = (
        size([x for x in op.outputs if x in last_use])
        - size({x for x in op.inputs if x in made and last_use[x] is op})
        for op in ops
    )
    crossing, sums = (
        [0, *itertools.accumulate(changes)],
        [0, *itertools.accumulate(map(weights, ops))],
    )

    def cuts(least: float) -> list[int]:
        """Each block gets from `least` to twice that many bytes of sums, where that is possible."""
        found = [0]
        while later := [
            at
            for at in range(found[-1], len(ops))
            if sums[at] - sums[found[-1]] >= least and sums[at] < sums[-1]
        ]:
            near = [at for at in later if sums[at] - sums[later[0]] <= least]
            found.append(min(near, key=crossing.__getitem__))
        return [*found, len(ops)]

    def cost(places: list[int]) -> int:
        largest = max(sums[b] - sums[a] for a, b in itertools.pairwise(places))
        return count * sum(crossing[at] for at in places) + largest

    best = min((cuts(max(sums[-1], 1) / 2**n) for n in range(10)), key=cost)
    return [ops[a:b] for a, b in itertools.pairwise(best) if a < b]


def _on_each(
    function: Callable[[list[PyTree]], list[PyTree]], operands: list[Operand], counted: Array
) -> list[PyTree]:
    """`function` of each micro-batch in turn. Going back, it runs again and sums in float32."""
    split = [at for at, x in enumerate(operands) if x.is_split]
    trained = [at for at, x in enumerate(operands) if x.is_trained and trees.is_trainable(x.array)]

    def call(arrays: list[PyTree], changes: dict[int, PyTree]) -> list[PyTree]:
        return function([changes.get(at, x) for at, x in enumerate(arrays)])

    @jax.custom_vjp
    def mapped(arrays: list[PyTree], counted: Array) -> list[PyTree]:
        return lax.map(functools.partial(call, arrays), {at: arrays[at] for at in split})  # type: ignore[no-any-return]

    def backward(saved: PyTree, cotangents: list[PyTree]) -> PyTree:
        arrays, counted = saved
        floats = {at: x for at, x in enumerate(cotangents) if trees.is_trainable(x)}

        def one(sums: dict[int, Array], item: PyTree) -> tuple[dict[int, Array], dict[int, Array]]:
            own, cotangent, counts = item

            def varied(changes: dict[int, Array]) -> dict[int, Array]:
                return {at: x for at, x in enumerate(call(arrays, own | changes)) if at in floats}

            (found,) = jax.vjp(varied, {at: own.get(at, arrays[at]) for at in trained})[1](
                cotangent
            )
            found = {at: jnp.where(counts, x, 0) for at, x in found.items()}  # 0 * NaN is not 0
            return {at: x + found[at] for at, x in sums.items()}, {
                at: x for at, x in found.items() if at in split
            }

        shared = {at: arrays[at] for at in trained if at not in split}
        # Zeros that waited for nothing would be made for all blocks at the start.
        zero, floats = lax.optimization_barrier((jnp.float32(0), floats))
        zeros = {at: jnp.zeros_like(x, placement.wide(x.dtype)) + zero for at, x in shared.items()}
        sums, own = lax.scan(one, zeros, ({at: arrays[at] for at in split}, floats, counted))
        own |= {at: x.astype(shared[at].dtype) for at, x in sums.items()}
        return [own.get(at) for at in range(len(arrays))], None

    mapped.defvjp(lambda *saved: (mapped(*saved), saved), backward)
    return mapped([x.array for x in operands], counted)
