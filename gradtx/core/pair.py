"""The public pair, and the decorators that make constructors of it."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

from gradtx.core import driver
from gradtx.core.calls import Call
from gradtx.core.foreign import Foreign
from gradtx.core.stage import Stage, State
from gradtx.core.trees import PyTree

P = ParamSpec("P")


class GradientTransformation(NamedTuple):
    """A pure pair of functions.

    `init(params)` returns the state. `update(grads, state, params=None, **extra)` returns the
    updates and the next state.

    >>> tx = gradtx.sgd(0.25)
    >>> params = jnp.array([1.0, 2.0])
    >>> state = tx.init(params)
    >>> updates, state = tx.update(2 * params, state, params)
    >>> gradtx.apply_updates(params, updates)
    Array([0.5, 1. ], dtype=float32)
    """

    init: Callable[[PyTree], Any]
    update: Callable[..., tuple[PyTree, Any]]

    def __repr__(self) -> str:
        return repr(stage_of(self))


@dataclasses.dataclass(frozen=True)
class _Half:
    stage: Stage

    @property
    def call(self) -> Call:
        return self.stage.call

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.call)


class _Init(_Half):
    def __call__(self, params: PyTree) -> State:
        return driver.init(self.stage, params)


class _Update(_Half):
    def __call__(
        self, updates: PyTree, state: State, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        return driver.update(self.stage, updates, state, params, extra)


def _rebuild(half: type[_Half], call: Call) -> _Half:
    return half(stage_of(call.run()))


def stage_of(tx: Any) -> Stage:
    """The stage inside a gradtx transformation, or a stage around any other pair."""
    if isinstance(tx, Stage):
        return tx
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        hint = f" Call it: {tx.__name__}(...)." if hasattr(tx, "__name__") else ""
        raise TypeError(f"Expected a transformation, an (init, update) pair, but got {tx!r}.{hint}")
    if isinstance(tx.update, _Update) and tx.init == _Init(tx.update.stage):
        return tx.update.stage
    return Foreign(tx)


def _constructor(build: Callable[P, Any], *, shown: bool) -> Callable[P, GradientTransformation]:
    @functools.wraps(build)
    def construct(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
        call = Call(construct, args, kwargs)
        stage = copy.copy(stage_of(build(*call.args, **call.kwargs)))
        stage.call = call
        if shown:
            stage.shown = call
        return GradientTransformation(_Init(stage), _Update(stage))

    return construct


def piece(build: Callable[P, Any]) -> Callable[P, GradientTransformation]:
    """Makes a constructor whose result checks, compares, pickles and prints as that call."""
    return _constructor(build, shown=True)


def composition(build: Callable[P, Any]) -> Callable[P, GradientTransformation]:
    """Like `piece`, but the result prints as the pieces that it is made of."""
    return _constructor(build, shown=False)
