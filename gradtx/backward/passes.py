"""Runs a step in the order of its schedule: any passes that only measure, then one that updates."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence

from jax import lax

from gradtx.backward.graph import Op, Scan, Value, bind
from gradtx.backward.loops import Loop
from gradtx.backward.schedule import SMALL, Schedule
from gradtx.numerics import placement, xla
from gradtx.trees import PyTree


class Passes:
    def __init__(
        self,
        schedule: Schedule,
        outputs: Sequence[Value],
        homes: Mapping[Value, Value],
        params: Mapping[str, Value],
    ) -> None:
        """`homes` has, for an output, the input whose memory it takes over."""
        self.schedule, self.outputs, self.homes = schedule, outputs, homes
        streams = (schedule[x].stream for x in schedule.gradients.values())
        scans = {each.scan for each in streams if each}
        stacks = {x for op in scans for x in _stacks(op) if x.op and x.op.name != "scan"}
        # A forward scan over the same stacks is rewritten too, so that it needs no transposed copy.
        self.scans = scans | {op for op in schedule.graph.ops if not stacks.isdisjoint(_stacks(op))}
        last_read = {
            _origin(x): self._turn(op)
            for op in sorted(schedule.of_loss, key=self._turn)
            for x in op.inputs
        }
        self.owners = {schedule.gradients[path]: x for path, x in params.items()}
        self.last_read = {path: last_read.get(x, -1) for path, x in params.items()}

    def _turn(self, op: Op) -> int:
        return max((self.schedule[x].turn for x in op.outputs or op.inputs), default=-1)

    def _order(self, number: int) -> list[Op]:
        """What follows from the summaries of earlier passes alone comes first."""

        def place(op: Op) -> int:
            facts = [self.schedule[x] for x in op.outputs if op not in self.schedule.of_loss]
            is_known = facts and not facts[0].is_bulk and facts[0].first_pass < number
            return -1 if is_known else self._turn(op)

        return sorted(self.schedule.graph.ops, key=place)

    def _head_results(self) -> list[Value]:
        """What the backward pass has made before its first scan over layers, if that is to be kept.

        Otherwise each pass makes it again. That needs the logits, which a long batch makes larger.
        """
        ops, backward = self.schedule.graph.ops, self.schedule.backward
        own = (op for op in ops if op in self.schedule.of_loss and backward & set(op.outputs))
        head = set(itertools.takewhile(lambda op: op not in self.scans, own))
        results = {x: None for op in ops if op not in head for x in op.inputs if x.op in head}
        needed = {x for op in head for x in op.inputs if x.op and x.op not in head}
        needed = {x for x in needed if x.op and not _is_filled(x.op)}
        return list(results) if self.scans and _bytes(results) < _bytes(needed) else []

    def run(self, inputs: Sequence[PyTree]) -> list[PyTree]:
        schedule = self.schedule
        kept = schedule.graph.constants | dict(zip(schedule.graph.inputs, inputs, strict=True))
        for number in range(schedule.passes - 1):
            summaries = [x for x in schedule.summaries if schedule[x].first_pass == number]
            arrays = self._pass(number, summaries, kept)
            kept |= {x: array for x, array in arrays.items() if self._is_kept(x)}
            # Without the barrier, XLA would merge the passes, and keep every gradient for the last.
            tied = [schedule.seed, *summaries, *(x for x in self._head_results() if x in arrays)]
            _tie(tied, arrays)
            kept |= {x: arrays[x] for x in tied}
        arrays = self._pass(schedule.passes - 1, self.outputs, kept)
        return [arrays[x] for x in self.outputs]

    def _is_kept(self, value: Value) -> bool:
        facts = self.schedule[value]
        if value.op in self.schedule.of_loss:  # the forward pass runs once
            return value not in self.schedule.backward and not _is_filled(value.op)
        return not facts.is_bulk and value.size <= SMALL

    def _pass(
        self, number: int, wanted: Sequence[Value], kept: Mapping[Value, PyTree]
    ) -> dict[Value, PyTree]:
        work, arrays = self._work(number, wanted, kept), dict(kept)
        done, is_wanted = list[Value](), {x for x in wanted if self.schedule[x].paths}
        last = self.schedule.passes - 1
        for op, loop in work:
            is_costly = op in self.schedule.of_loss and self._turn(op) > max(
                (self.schedule[x].turn for x in op.inputs), default=-1
            )
            if is_costly and done:
                done = self._wait(op, done, arrays)
            if number and _is_filled(op):  # or XLA would keep the first pass's array for this one
                _tie([*op.inputs, self.schedule.seed], arrays)
            if loop:
                loop.run(arrays)
            else:
                arrays |= zip(op.outputs, bind(op.eqn, [arrays[x] for x in op.inputs]), strict=True)
                # A gradient that is only measured has nothing else to say how it is split.
                for x in (x for x in op.outputs if x in self.owners and number < last):
                    param, seed = arrays[self.owners[x]], arrays[self.schedule.seed]
                    arrays[x] = xla.cast_at_home(arrays[x], placement.on_device(param), seed)
            done += [x for x in op.outputs if x in is_wanted and x in arrays]
        return arrays

    def _wait(self, op: Op, done: list[Value], arrays: dict[Value, PyTree]) -> list[Value]:
        """Has the backward pass wait for the work on finished gradients, so that they are freed.

        A parameter that it has yet to read cannot be overwritten, so that work is returned.
        """
        turn = self._turn(op)
        later = [x for x in done if any(self.last_read[p] >= turn for p in self.schedule[x].paths)]
        ready = [x for x in done if x not in later and not placement.is_on_host(arrays[x])]
        cotangents = [x for x in op.inputs if x in self.schedule.backward and x in arrays]
        if ready and cotangents:
            _tie([*cotangents, *ready], arrays)
        return later

    def _work(
        self, number: int, wanted: Sequence[Value], kept: Mapping[Value, PyTree]
    ) -> list[tuple[Op, Loop | None]]:
        """The operations that one pass needs, in order. A scan over layers has a `Loop`."""
        schedule, work = self.schedule, list[tuple[Op, Loop | None]]()
        needed, inside = set(wanted) - kept.keys(), collections.defaultdict[Op, list[Value]](list)
        is_last = number == schedule.passes - 1
        known = {x for x in kept if schedule[x].paths}
        for op in reversed(self._order(number)):
            own = [x for x in op.outputs if x in needed]
            if op in schedule.cuts:
                inside[next(s.scan for x in op.inputs if (s := schedule[x].stream))] += own
            elif (
                own
                or inside.get(op)
                or (is_last and op.eqn.effects and kept.keys().isdisjoint(op.outputs))
            ):
                loop = None
                if op in self.scans:
                    streamed = inside[op] + [x for x in own if schedule[x].stream]
                    loop = Loop(op, schedule, streamed, self.homes, known)
                work.append((op, loop))
                needed.update(x for x in (loop or op).inputs if x not in kept)
        return work[::-1]


def _stacks(op: Op) -> list[Value]:
    return [*Scan.of(op.eqn).split(op.inputs)][2] if op.name == "scan" else []


def _bytes(values: Iterable[Value]) -> int:
    return sum(x.size * x.aval.dtype.itemsize for x in values if x.size)


def _is_filled(op: Op) -> bool:
    """Whether it makes a large array of one number, such as the zeros under an embedding's rows."""
    return op.name == "broadcast_in_dim" and op.inputs[0].size == 1 and op.outputs[0].size > SMALL


def _origin(value: Value) -> Value:
    """What a value is only a cast or another view of."""
    while value.op and len(value.op.inputs) == 1 and value.op.inputs[0].size == value.size:
        value = value.op.inputs[0]
    return value


def _tie(values: Sequence[Value], arrays: dict[Value, PyTree]) -> None:
    """Has all that reads one of `values` wait until all of them are computed."""
    arrays.update(zip(values, lax.optimization_barrier([arrays[x] for x in values]), strict=True))
