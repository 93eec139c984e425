"""Follows the rows of a batch through a loss, to see whether micro-batches can give its gradient.

The loss is traced at two batch sizes. An array whose shapes differ between the two has rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from gradtx.backward.graph import CALLS, CUSTOM_CALLS, Scan, body_of

_SUMS = ("reduce_sum", "dot_general", "scatter-add")
_LINEAR = {*_SUMS, "add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type"}
_LINEAR |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack", "slice"}
_LINEAR |= {"unstack", "copy", "name", "psum", "psum_invariant", "sharding_constraint", "reshard"}


class Trace(NamedTuple):
    """What an array has been through."""

    inputs: frozenset[int] = frozenset()  # the loss's inputs that it depends on, of those followed
    is_trained: bool = False  # whether it depends on the parameters
    is_pooled: bool = False  # whether it is a statistic of the rows
    keys: frozenset[int] | None = None  # if it has random draws for its rows, their inputs
    fault: str = ""  # why micro-batches would give another value


def _joined(traces: Sequence[Trace]) -> Trace:
    keys = [each.keys for each in traces if each.keys is not None]
    return Trace(
        frozenset({*each.inputs for each in traces}),
        any(each.is_trained for each in traces),
        any(each.is_pooled for each in traces),
        frozenset({*each for each in keys}) if keys else None,
        next((each.fault for each in traces if each.fault), ""),
    )


def growth(small: Var | Literal, large: Var | Literal) -> float:
    return getattr(large.aval, "size", 1) / max(getattr(small.aval, "size", 1), 1)


def follow(small: Jaxpr, large: Jaxpr, inputs: Sequence[Trace]) -> list[Trace]:
    """The traces of a program's outputs. `large` is the same program for twice as many rows."""
    if [x.primitive for x in small.eqns] != [x.primitive for x in large.eqns]:
        return [Trace(fault="it runs other operations for other batch sizes")] * len(small.outvars)
    known = dict(zip(small.invars, inputs, strict=True))

    def read(x: Var | Literal) -> Trace:
        return Trace() if isinstance(x, Literal) else known.get(x, Trace())

    for eqn, twin in zip(small.eqns, large.eqns, strict=True):
        known |= zip(eqn.outvars, _results(eqn, twin, [*map(read, eqn.invars)]), strict=True)
    return [*map(read, small.outvars)]


def _results(eqn: JaxprEqn, twin: JaxprEqn, inputs: list[Trace]) -> list[Trace]:
    name = eqn.primitive.name
    if name in (*CALLS, *CUSTOM_CALLS, "shard_map"):
        return follow(body_of(eqn), body_of(twin), inputs)
    if name == "cond":
        pairs = zip(eqn.params["branches"], twin.params["branches"], strict=True)
        ways = zip(*(follow(*pair, inputs[1:]) for pair in pairs), strict=True)
        return [_joined([inputs[0], *each]) for each in ways]
    if name == "scan":
        scan, other = Scan.of(eqn), Scan.of(twin)
        constants, carry, stacks = scan.split(inputs)
        while True:
            outputs = follow(scan.body, other.body, [*constants, *carry, *stacks])
            before, carry = carry, [_joined(each) for each in zip(carry, outputs, strict=False)]
            if carry == before:
                break
        if scan.length != other.length:  # it runs over the rows
            carry = [each._replace(is_pooled=True) for each in carry]
        return [*carry, *outputs[scan.carries :]]
    return [
        _result(eqn, twin, inputs, growth(*x)) for x in zip(eqn.outvars, twin.outvars, strict=True)
    ]


def _result(eqn: JaxprEqn, twin: JaxprEqn, inputs: list[Trace], grows: float) -> Trace:
    name, trace = eqn.primitive.name, _joined(inputs)
    pools = grows <= 1 and any(growth(*x) > 1 for x in zip(eqn.invars, twin.invars, strict=True))
    # A single number from the data alone, such as a count of tokens, is what `weight` is for.
    statistics = [
        at
        for at, each in enumerate(inputs)
        if each.is_pooled and (each.is_trained or getattr(eqn.invars[at].aval, "size", 1) > 1)
    ]
    is_product = name in ("mul", "dot_general") and len(statistics) > 1
    is_linear = name in _LINEAR and not is_product and not (name == "div" and 1 in statistics)
    fault = ""
    if grows > 2:
        fault = "it compares the rows with each other"
    elif grows > 1 and statistics:
        fault = "a statistic of the batch feeds back into its rows, as in BatchNorm"
    elif trace.is_trained and (name not in _SUMS if pools else statistics and not is_linear):
        fault = f"it is not a mean over the rows: they are combined by `{name}`"
    is_drawn = (
        name.startswith("random_") and grows > 1 and growth(eqn.invars[0], twin.invars[0]) <= 1
    )
    keys = (trace.keys or frozenset()) | inputs[0].inputs if is_drawn else trace.keys
    return trace._replace(
        is_pooled=pools or (trace.is_pooled and grows <= 1), keys=keys, fault=trace.fault or fault
    )
