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
class _Nested:
    """A transformation among the arguments of another, with operands in it."""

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
    def __init__(self, call: Call, update: Function, call_of: CallOf) -> None:
        """`update` is the uncompiled step. `call_of` gives the call that built a native pair."""
        self._numbers: list[float] = []
        self._schedules: list[Schedule] = []
        self._call_of, self._update = call_of, update
        self._template = self._lifted(call) if is_own(call.function) else call
        self._snapshot: Snapshot | None = None

    def _lifted(self, call: Call) -> Call:
        def nested(x: object) -> object:
            inner = self._call_of(x)
            return _Nested(self._lifted(inner)) if inner and is_own(inner.function) else x

        def lifted(name: str, x: PyTree) -> PyTree:
            interval = _ranges(call.function).get(name)
            if interval and callable(x) and not is_value(x):
                self._schedules.append(x)
                return _Operand(len(self._schedules) - 1, is_schedule=True)
            if interval in _AMOUNTS and isinstance(x, float) and 1e-30 < x < 1e30:
                self._numbers.append(x)
                return _Operand(len(self._numbers) - 1, is_schedule=False)
            return _mapped(nested, x)

        return call.with_arguments({n: lifted(n, x) for n, x in call.arguments.items()}, False)

    def __call__(self, grads: PyTree, state: State, *others: PyTree) -> tuple[PyTree, State]:
        clocks = _clocks(state) if self._schedules else []
        values = [[each(step) for step in clocks] for each in self._schedules]
        arguments = np.array(self._numbers), values, grads, state, *others
        if self._template.is_value:
            return _shared_step(self._template)(*arguments)  # type: ignore[no-any-return]
        if self._snapshot != Snapshot([_Nested(self._template)]):
            has_operands = self._numbers or self._schedules
            self._compiled = _step(self._template, None if has_operands else self._update)
            result = self._compiled(*arguments)
            self._snapshot = Snapshot([_Nested(self._template)])  # tracing may change it too
            return result  # type: ignore[no-any-return]
        return self._compiled(*arguments)  # type: ignore[no-any-return]


def _clocks(state: Mapping[str, PyTree]) -> list[jax.Array]:
    """The step counts at which a schedule may be read."""
    own = (key for key in sorted(state) if Key.of(key)[1:] == (STEP, "", ""))
    return [jnp.asarray(trees.unboxed(state[key])) for key in own]


def _step(template: Call, update: Function | None = None) -> Function:
    def step(
        numbers: jax.Array, values: Sequence[PyTree], grads: PyTree, state: State, *others: PyTree
    ) -> tuple[PyTree, State]:
        def at(index: int, step: jax.Array) -> PyTree:
            value = values[index][0]
            for clock, other in zip(_clocks(state)[1:], values[index][1:], strict=True):
                value = jnp.where(step == clock, other, value)
            return value

        def filled(x: object) -> object:
            if isinstance(x, _Operand):
                return functools.partial(at, x.index) if x.is_schedule else numbers[x.index]
            if isinstance(x, _Nested):
                return x.call.with_arguments(_mapped(filled, x.call.arguments), True).run()
            return x

        if update:
            return update(grads, state, *others)  # type: ignore[no-any-return]
        stage = filled(_Nested(template)).update.stage  # type: ignore[attr-defined]
        return driver.update(stage, grads, state, *others)

    return jax.jit(step)


_shared_step = functools.lru_cache(maxsize=8)(_step)
