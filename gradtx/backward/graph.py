"""A jaxpr with its calls opened up, as one list of operations that can be run in another order."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gradtx.trees import PyTree

CALLS = ("jit", "closed_call", "remat2")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    aval: Any  # its shape, dtype and sharding
    op: Op | None = None  # None for an input or a constant

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


def bind(eqn: JaxprEqn, inputs: Iterable[object], **changes: object) -> list[PyTree]:
    """Runs an equation, with `changes` to its parameters."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(result) if eqn.primitive.multiple_results else [result]


def body_of(eqn: JaxprEqn) -> Jaxpr:
    """The program of a call or a scan."""
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]  # type: ignore[no-any-return]


def _has_a_scan(eqn: JaxprEqn) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name == "scan" or any(map(_has_a_scan, inner))


class Graph:
    def __init__(self, jaxpr: Jaxpr, *, keeps_derivatives: bool) -> None:
        """Unless it `keeps_derivatives`, functions with a custom derivative are opened too."""
        self.calls = CALLS if keeps_derivatives else CALLS + CUSTOM_CALLS
        self.ops: list[Op] = []
        self.constants: dict[Value, object] = {}
        self.inputs = [Value(each.aval) for each in jaxpr.invars]
        self.outputs = self._add(jaxpr, self.inputs)
        self.ops = needed_for(self.outputs, self.ops)

    def _constant(self, aval: object, x: object) -> Value:
        self.constants[value := Value(aval)] = x
        return value

    def _add(self, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
        known |= {each: self._constant(each.aval, x) for each, x in constants}

        def read(x: Var | Literal) -> Value:
            return self._constant(x.aval, x.val) if isinstance(x, Literal) else known[x]

        for eqn in jaxpr.eqns:
            operands = [*map(read, eqn.invars)]
            if self._opens(eqn):
                results = self._add(body_of(eqn), self._kept_apart(eqn, operands))
            else:
                self.ops.append(op := Op(eqn, operands, []))
                results = op.outputs = [Value(each.aval, op) for each in eqn.outvars]
            known |= zip(eqn.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars)]

    def _opens(self, eqn: JaxprEqn) -> bool:
        """A call that means something to the compiler is opened only to reach a scan."""
        if eqn.primitive.name not in self.calls:
            return False
        homes = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
        has_shardings = any(isinstance(each, jax.sharding.Sharding) for each in homes)
        return not (has_shardings or eqn.primitive.name == "remat2") or _has_a_scan(eqn)

    def _kept_apart(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """An opened `remat` still needs its barrier, or XLA would store what it recomputes."""
        computed = [each for each in operands if each.op and eqn.params.get("differentiated")]
        if not computed:
            return operands
        barrier = jax.make_jaxpr(lax.optimization_barrier)([each.aval for each in computed])
        behind = dict(zip(computed, self._add(barrier, computed), strict=True))
        return [behind.get(each, each) for each in operands]


def needed_for(values: Iterable[Value], ops: Sequence[Op]) -> list[Op]:
    """Those of `ops` that `values` are computed by, or that have side effects."""
    needed, kept = set(values), []
    for op in reversed(ops):
        if op.eqn.effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def following(values: Collection[Value], ops: Iterable[Op]) -> set[Value]:
    """`values`, and all that is computed from them."""
    found = set(values)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


class Scan(NamedTuple):
    """The parts of a `scan`, told apart by rank: a stack has one axis more than the body sees."""

    body: Jaxpr
    length: int
    constants: int
    carries: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> Scan:
        def unstacked(outside: Sequence[Var | Literal], inside: Sequence[Var | Literal]) -> int:
            return sum(_rank(a) == _rank(b) for a, b in zip(outside, inside, strict=True))

        body = body_of(eqn)
        carries = unstacked(eqn.outvars, body.outvars)
        return cls(
            body, eqn.params["length"], unstacked(eqn.invars, body.invars) - carries, carries
        )

    def split[T](self, inputs: Sequence[T]) -> Iterator[list[T]]:
        """The constants, the first carry and the stacks among a scan's inputs."""
        end = self.constants + self.carries
        return map(list, (inputs[: self.constants], inputs[self.constants : end], inputs[end:]))


def _rank(x: Var | Literal) -> int:
    return getattr(x.aval, "ndim", 0)
