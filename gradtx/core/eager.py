"""`update` outside `jit`. It is compiled, and yet sees today's values.

Rates and the values of users' schedules are operands of the compiled step, so optimizers that
differ only in those share it. If any other code of the user's reads something that has changed,
the step is traced again.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.arguments.calls import Call, Function, is_own, is_value, signature
from gradtx.arguments.checks import Schedule, range_of
from gradtx.arguments.snapshots import Snapshot
from gradtx.core import driver
from gradtx.storage.keys import STEP, Key
from gradtx.storage.store import State
from gradtx.trees import PyTree

# Not a decay, which needs more digits than float32 has, nor a factor whose sign has a meaning.
_AMOUNTS = ("[0, inf)", "[0, inf]", "(0, inf)")

type CallOf = Callable[[object], Call | None]


@dataclasses.dataclass(frozen=True)
class _Operand:
    index: int
    is_schedule: bool


jax.tree_util.register_static(_Operand)


@dataclasses.dataclass(frozen=True)
class _Template:
    """The call that built a transformation, with operands among its arguments."""

    call: Call


def _mapped(function: Function, value: PyTree) -> PyTree:
    """Unlike `jax.tree.map`, it keeps the order of a dict."""
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value)


@functools.cache
def _ranges(function: Function) -> dict[str, str]:
    """The interval of each argument that may be a schedule."""
    ranges = {n: range_of(each.annotation) for n, each in signature(function).parameters.items()}
    return {name: each.interval for name, each in ranges.items() if each and each.scheduled}


class EagerStep:
    def __init__(self, tx: PyTree, call_of: CallOf) -> None:
        """`call_of` gives the call that built a pair of gradtx's."""
        self._numbers: list[float] = []
        self._schedules: list[Schedule] = []
        self._call_of, self._snapshot = call_of, Snapshot([])
        self._template = self._lifted(tx)
        # Kept here too, so that an optimizer in use never drops out of the cache.
        self._shared = _shared_step(self._template) if is_value(self._template) else None

    def _lifted(self, tx: PyTree) -> PyTree:
        """The template of one of gradtx's own pieces. A user's piece is never built again."""
        if not ((call := self._call_of(tx)) and is_own(call.function)):
            return tx

        def lifted(name: str, x: PyTree) -> PyTree:
            interval = _ranges(call.function).get(name)
            if interval and callable(x) and not is_value(x):
                self._schedules.append(x)
                return _Operand(len(self._schedules) - 1, is_schedule=True)
            if interval in _AMOUNTS and isinstance(x, float) and 1e-30 < x < 1e30:
                self._numbers.append(x)
                return _Operand(len(self._numbers) - 1, is_schedule=False)
            return _mapped(self._lifted, x)

        arguments = {name: lifted(name, x) for name, x in call.arguments.items()}
        return _Template(call.with_arguments(arguments, checks=False))

    def bound(self, state: State) -> Function:
        """The step for this call, which takes what `driver.update` does after the stage."""
        clocks = _clocks(state) if self._schedules else []
        values = [[each(step) for step in clocks] for each in self._schedules]
        if self._shared:
            self._compiled = self._shared
        elif self._snapshot != Snapshot([self._template]):
            self._compiled = _step(self._template, self._remember)
        return functools.partial(self._compiled, np.array(self._numbers), values)

    def _remember(self) -> None:
        self._snapshot = Snapshot([self._template])


def _clocks(state: Mapping[str, PyTree]) -> list[jax.Array]:
    """The step counts at which a schedule may be read."""
    own = (key for key in sorted(state) if Key.of(key)[1:] == (STEP, "", ""))
    return [jnp.asarray(trees.unboxed(state[key])) for key in own]


def _step(template: PyTree, after_tracing: Callable[[], None] = lambda: None) -> Function:
    def step(
        numbers: jax.Array, values: Sequence[PyTree], grads: PyTree, state: State, *others: PyTree
    ) -> tuple[PyTree, State]:
        def at(index: int, step: jax.Array) -> PyTree:
            value = values[index][0]
            for clock, other in zip(_clocks(state)[1:], values[index][1:], strict=True):
                value = jnp.where(step == clock, other, value)
            return value

        def filled(x: object) -> PyTree:
            if isinstance(x, _Operand):
                return functools.partial(at, x.index) if x.is_schedule else numbers[x.index]
            if isinstance(x, _Template):
                return x.call.with_arguments(_mapped(filled, x.call.arguments), checks=True).run()
            return x

        result = driver.update(filled(template).update.stage, grads, state, *others)
        after_tracing()  # which may have changed what the user's functions read
        return result

    return jax.jit(step)


_shared_step = functools.lru_cache(maxsize=8)(_step)
