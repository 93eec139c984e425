"""A composition, flattened into a list of operations on numbered registers.

A register holds one array for each leaf. Chains, forks and masks only decide which registers an
operation reads, so nothing of them is left when the list runs.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from gradtx.core.stage import Scope

type Register = int
type Value = Register | dict[str, Register]  # one tree, or a fork's branches by name


class Operation(NamedTuple):
    """One of four kinds of work, on the leaves of `scope`.

    "rule" runs a rule. "term" computes what one of a rule's statistics measures. "merge" takes
    its first input where its scope covers the leaf, and its second elsewhere. "whole" hands
    whole trees to a stage such as a wrapper.
    """

    kind: Literal["rule", "term", "merge", "whole"]
    scope: Scope
    inputs: Value | tuple[Register, ...]
    output: Value
    statistic: str = ""  # the name of a term's
    measured: Mapping[str, Register] = {}  # the terms of a rule's statistics, by their names
    exposed: Mapping[str, Register] = {}  # for a rule's first buffer, as it is "before" or "after"

    def reads(self) -> set[Register]:
        return {*registers(self.inputs), *self.measured.values()}


class Plan:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.limited: set[Register] = set()  # those whose squares are known to be finite
        self._numbers = itertools.count()

    def fresh(self) -> Register:
        return next(self._numbers)

    def add(
        self,
        kind: Literal["rule", "term", "merge"],
        scope: Scope,
        inputs: tuple[Register, ...],
        statistic: str = "",
        **more: Mapping[str, Register],
    ) -> Register:
        self.operations.append(
            Operation(kind, scope, inputs, out := self.fresh(), statistic, **more)
        )
        return out


def registers(value: Value | tuple[Register, ...]) -> list[Register]:
    if isinstance(value, dict):
        return list(value.values())
    return [value] if isinstance(value, int) else list(value)


def one_tree(value: Value, who: object) -> Register:
    if isinstance(value, dict):
        raise ValueError(
            f"{who} needs one tree, but gets the branches {', '.join(value)} of a fork. "
            "Put a join, such as divide_by_root, after the fork."
        )
    return value


def with_branches(value: Value, names: Iterable[str], who: object) -> dict[str, Register]:
    if not isinstance(value, dict) or not value.keys() >= set(names):
        found = f"branches {', '.join(value)}" if isinstance(value, dict) else "no fork"
        raise ValueError(f"{who} reads the branches {', '.join(names)}, but follows {found}.")
    return value
