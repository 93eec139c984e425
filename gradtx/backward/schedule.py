"""Decides when each operation of an ordinary training step runs, so that no gradient has to wait.

The backward pass of a scanned model is a scan that puts out stacks of gradients. Whatever is
computed from such a stack, slice by slice, is *streamed*: it moves into that scan. A statistic of
all layers, or of several parameters, is known only when the backward pass is over. If large arrays
need it, the backward pass runs again for them. Each run is a *pass*, and only the last one updates.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax

from gradtx.backward.cuts import Cut, cut
from gradtx.backward.graph import Graph, Op, Scan, Value, following, needed_for

SMALL = 4096  # an array of at most this many elements is kept from one pass to the next
_COSTLY = ("dot_general", "conv_general_dilated", "scan", "remat2", "cond", "while", "shard_map")


class Stream(NamedTuple):
    scan: Op
    axis: int
    stacks: frozenset[Value]  # the scan's outputs that it is computed from


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known about a value."""

    turn: int = -1  # the place of the last costly operation of the backward pass that it waits for
    first_pass: int = 0
    paths: frozenset[str] = frozenset()  # whose gradients it is made of; of a summary, at most two
    is_bulk: bool = False  # whether it is a gradient, or made from one, and too large to keep
    is_shared: bool = False  # whether it sums up several layers or parameters
    stream: Stream | None = None


class Schedule:
    def __init__(self, graph: Graph, seed: Value, gradients: Mapping[str, Value]) -> None:
        """The backward pass runs from `seed`, which is the loss's cotangent, to `gradients`."""
        self.graph, self.seed, self.gradients = graph, seed, gradients
        self.of_loss = {*needed_for(gradients.values(), graph.ops)}
        self.backward = following([seed], (op for op in graph.ops if op in self.of_loss))
        self.paths: dict[Value, frozenset[str]] = {}
        for path, value in gradients.items():
            self.paths[value] = self.paths.get(value, frozenset()) | {path}
        self.unstreamed: dict[Value, str] = {}  # the scans' outputs that have to be whole, and why
        self.held: dict[str, str] = {}  # the parameters whose gradient is kept whole, and why
        writers = (op for op in self.of_loss if not self.backward.isdisjoint(op.inputs))
        if any(isinstance(x.aval, jax.ref.AbstractRef) for op in writers for x in op.inputs):
            self.held = dict.fromkeys(gradients, "the backward pass uses a mutable array")
        while not self._settles():
            pass

    def _settles(self) -> bool:
        """Works out all facts. That fails if it finds one more gradient that has to be whole."""
        known = len(self.unstreamed), len(self.held)
        self.facts: dict[Value, Facts] = {}
        self.cuts: dict[Op, Cut] = {}
        self.summaries: list[Value] = []  # what a pass keeps of the bulk
        for place, op in enumerate(self.graph.ops):
            for value, facts in zip(op.outputs, self._results(place, op), strict=True):
                self.facts[value] = (
                    self._as_gradient(value, facts) if value in self.paths else facts
                )
        return known == (len(self.unstreamed), len(self.held))

    def __getitem__(self, value: Value) -> Facts:
        return self.facts.get(value, _NOTHING)

    @functools.cached_property
    def passes(self) -> int:
        return 1 + max((each.first_pass for each in self.facts.values()), default=0)

    def _as_gradient(self, value: Value, facts: Facts) -> Facts:
        if value not in self.backward:  # the loss does not read this parameter
            return facts
        paths = self.paths[value]
        is_held = not self.held.keys().isdisjoint(paths)
        if is_held and facts.stream:
            self._unstream(facts, self.held[min(paths & self.held.keys())])
        is_bulk = not is_held and (bool(facts.stream) or value.size > SMALL)
        self.summaries += [] if is_bulk else [value]
        return dataclasses.replace(facts, paths=paths, is_bulk=is_bulk)

    def _unstream(self, facts: Facts, why: str) -> None:
        self.unstreamed = (
            dict.fromkeys(facts.stream.stacks if facts.stream else (), why) | self.unstreamed
        )
        self.held = dict.fromkeys(facts.paths, why) | self.held

    def _results(self, place: int, op: Op) -> list[Facts]:
        inputs = [self[x] for x in op.inputs]
        if all(each is _NOTHING for each in inputs) and self.backward.isdisjoint(op.inputs):
            return [_NOTHING] * len(op.outputs)
        turn = max(each.turn for each in inputs)
        if any(each.stream for each in inputs) and (streamed := self._streamed(op, inputs)):
            return streamed
        if op in self.of_loss:
            facts = Facts(place if op.name in _COSTLY else turn)
            return [self._from_scan(op, at, facts) for at in range(len(op.outputs))]
        bulk = [each for each in inputs if each.is_bulk]
        mixed = [x for x in inputs if x.paths] if op.name in ("dot_general", "scan") else bulk
        if len({each.paths for each in mixed}) > 1:
            for each in bulk:
                self._unstream(
                    each, f"the optimizer joins it with other parameters, in `{op.name}`"
                )
        return self._of_optimizer(op, inputs)

    def _from_scan(self, op: Op, at: int, facts: Facts) -> Facts:
        if op.name != "scan" or op.outputs[at] in self.unstreamed:
            return facts
        if at < (scan := Scan.of(op.eqn)).carries or scan.length < 2:
            return facts
        return Facts(facts.turn, stream=Stream(op, 0, frozenset([op.outputs[at]])))

    def _of_optimizer(self, op: Op, inputs: list[Facts], is_total: bool = False) -> list[Facts]:
        bulk = [each for each in inputs if each.is_bulk]
        first_pass = max(x.first_pass + (x.is_shared and bool(bulk)) for x in inputs)
        turn = max((x.turn for x in inputs if x.is_bulk or not bulk or not x.is_shared), default=-1)
        paths = frozenset(sorted({*each.paths for each in bulk or inputs})[:2])
        results = []
        for value in op.outputs:
            is_bulk = bool(bulk) and value.size > SMALL and not is_total
            is_shared = is_total or len(paths) > 1 or any(each.is_shared for each in inputs)
            own = bulk[0].paths if is_bulk else paths
            results.append(Facts(turn, first_pass, own, is_bulk, is_shared and not is_bulk))
            self.summaries += [value] if bulk and not is_bulk else []
        return results

    def _streamed(self, op: Op, inputs: list[Facts]) -> list[Facts] | None:
        """The facts of an operation that moves into a scan, or `None` if it cannot."""
        streams = {at: each.stream for at, each in enumerate(inputs) if each.stream}
        scan, *others = {each.scan for each in streams.values()}
        turn, in_loss = self[scan.outputs[0]].turn, op in self.of_loss
        how = cut(op.eqn, {at: x.axis for at, x in streams.items()}, Scan.of(scan.eqn).length)
        is_early = all(x.stream or x.is_shared or x.turn < turn for x in inputs)
        if in_loss and (others or not is_early or not how or how.is_total):
            why = "its gradient is not complete inside one scan"
        elif not how:
            why = f"the optimizer needs all its layers at once, in `{op.name}`"
        elif others or not is_early or len({x.paths for x in inputs if x.is_bulk}) > 1:
            why = f"the optimizer joins it with other parameters, in `{op.name}`"
        else:
            self.cuts[op] = how
            if how.is_total:
                return self._of_optimizer(op, inputs, is_total=True)
            first_pass = max(x.first_pass + x.is_shared for x in inputs)
            paths = frozenset({*x.paths for x in inputs if x.stream})
            stacks = frozenset({*each.stacks for each in streams.values()})
            axes = (how.axes[len(inputs) + at] for at in range(len(op.outputs)))
            return [
                Facts(turn, first_pass, paths, bool(paths), False, Stream(scan, a, stacks))
                for a in axes
            ]
        for at in streams:
            self._unstream(inputs[at], why)
        return None

    def why_whole(self, path: str) -> str | None:
        """Why a parameter is not updated layer by layer, or `None` if it is."""
        if self[gradient := self.gradients[path]].stream:
            return None
        if path in self.held:
            return self.held[path]
        pending = [gradient]
        for value in pending:  # back through casts and sums, to a scan's output of the same size
            if value in self.unstreamed:
                return self.unstreamed[value]
            if value.op and value.op.name not in _COSTLY:
                pending += [
                    x for x in value.op.inputs if x.size == gradient.size and x not in pending
                ]
        return "no scan runs over it"


_NOTHING = Facts()
