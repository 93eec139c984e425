"""Counts the work in the text of a compiled XLA program."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_LINE = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*)")
_SHAPE = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_WORK |= {"partition-id", "replica-id", "after-all", "add-dependency"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_COLLECTIVE = re.compile(r"all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute")


class Instruction(NamedTuple):
    name: str
    size: int  # of its result, in bytes
    opcode: str
    operands: list[str]
    text: str  # all that follows the opcode
    is_root: bool
    shape: list[int]  # of its first result


@dataclasses.dataclass
class Work:
    moved: float = 0  # bytes read and written
    kernels: float = 0
    arithmetic: float = 0  # multiplications and additions in matrix products
    exchanges: float = 0  # the number of collectives
    collectives: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def add(self, other, times=1):
        self.moved += times * other.moved
        self.arithmetic += times * other.arithmetic
        self.exchanges += times * other.exchanges
        self.kernels += times * other.kernels
        self.collectives.update({kind: times * n for kind, n in other.collectives.items()})


def _size(shapes):
    bits = (
        int(re.sub(r"\D", "", dtype) or 8) * math.prod(int(n) for n in dims.split(",") if n)
        for dtype, dims in _SHAPE.findall(shapes)
    )
    return sum(bits) // 8


class Program:
    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif match := _LINE.match(line):
                root, name, shapes, opcode, rest = match.groups()
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                dims = [int(n) for n in [*_SHAPE.findall(shapes), (0, "")][0][1].split(",") if n]
                current[name] = Instruction(
                    name, _size(shapes), opcode, operands, rest, bool(root), dims
                )

    def work(self, name=None, costly_share=1.0):
        """A loop counts once per trip. A branch takes its costliest way `costly_share` of the time,
        and its cheapest otherwise."""
        total, body = Work(), self.computations[name or self.entry]
        for each in body.values():
            called = re.findall(r"%([\w.-]+)", each.text.partition(")")[2])
            called = [name for name in called if name in self.computations]
            if each.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.text)
                if trips is None:
                    raise ValueError(f"The length of the loop {each.name} is not known.")
                for part in called:
                    total.add(self.work(part, costly_share), int(trips[1]))
            elif each.opcode == "conditional":
                ways = sorted((self.work(way, costly_share) for way in called), key=_moved)
                total.add(ways[-1], costly_share)
                total.add(ways[0], 1 - costly_share)
            elif each.opcode in ("call", "async-start"):
                total.add(self.work(called[0], costly_share))
            elif each.opcode not in _NO_WORK and not each.opcode.endswith("-done"):
                total.add(self._kernel(each, body, called))
                total.arithmetic += self._arithmetic(each, body)
        return total

    def _arithmetic(self, each, body):
        if summed := re.search(r'lhs_contracting_dim\w+"?[=:][{[]([\d",]*)', each.text):
            left = body[each.operands[0]].shape
            return 2 * math.prod(
                [*each.shape, *(left[int(a)] for a in re.findall(r"\d+", summed[1]))]
            )
        inner = self.computations.get("".join(re.findall(r"calls=%([\w.-]+)", each.text)), {})
        return sum(self._arithmetic(x, inner) for x in inner.values())

    def _kernel(self, each, body, called):
        if kind := _COLLECTIVE.match(each.opcode):
            sent = sum(body[name].size for name in each.operands)
            return Work(0, 1, 0, 1, collections.Counter({kind[0]: sent}))
        if each.opcode in ("fusion", "fusion-start"):
            return Work(_fused_bytes(self.computations[called[0]]), 1)
        if each.opcode in _SLICES:
            return Work(2 * each.size, 1)
        if each.opcode == "dynamic-update-slice":
            return Work(2 * body[each.operands[1]].size, 1)
        return Work(each.size + sum(body[name].size for name in set(each.operands)), 1)


def _moved(work):
    return work.moved


def _fused_bytes(body):
    """A parameter that is only sliced is read in part, and an update in place writes its part."""
    readers = collections.defaultdict(list)
    for each in body.values():
        for name in each.operands:
            readers[name].append(each)

    def read(value):
        def part(reader):
            if reader.opcode == "bitcast":
                return read(reader)
            if reader.operands[0] == value.name and reader.opcode in _SLICES:
                return reader.size
            is_target = reader.opcode == "dynamic-update-slice" and reader.operands[0] == value.name
            return 0 if is_target else value.size

        return value.size if value.is_root else min(value.size, sum(map(part, readers[value.name])))

    def written(value):
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in value.operands)
        return (
            body[value.operands[1]].size if value.opcode == "dynamic-update-slice" else value.size
        )

    inputs = sum(read(each) for each in body.values() if each.opcode == "parameter")
    return inputs + sum(written(each) for each in body.values() if each.is_root)
