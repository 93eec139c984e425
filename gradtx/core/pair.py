"""The public pair, and the decorators that make constructors of it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from gradtx import trees
from gradtx.arguments.calls import Call, Function
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.eager import EagerStep
from gradtx.core.foreign import Foreign
from gradtx.core.stage import ALL_KEYWORDS, Stage
from gradtx.storage.keys import STEP
from gradtx.storage.store import State
from gradtx.trees import PyTree

with jax.ensure_compile_time_eval():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether this is outside `jit`, `vmap` and every other trace."""
    return bool(get_opaque_trace_state() == _EAGER)


class GradientTransformation(NamedTuple):
    """A pure pair of functions. Every optimizer, and every part of one, is such a pair.

    Args:
        init: `init(params)` returns the first state.
        update: `update(grads, state, params=None, **keywords)` returns the updates and the next
            state. It ignores keywords that no stage reads.

    Examples:
        >>> tx = gradtx.sgd(0.25)
        >>> params = jnp.array([1.0, 2.0])
        >>> state = tx.init(params)
        >>> updates, state = tx.update(2 * params, state, params)
        >>> gradtx.apply_updates(params, updates)
        Array([0.5, 1. ], dtype=float32)
    """

    init: Callable[[PyTree], PyTree]
    update: Callable[..., tuple[PyTree, PyTree]]

    def __repr__(self) -> str:
        return repr(stage_of(self))


@dataclasses.dataclass(frozen=True)
class Half:
    """`init` or `update` of a stage. It compares and pickles as the call that built the stage."""

    call: Call
    source: Any = dataclasses.field(compare=False, repr=False)

    @property
    def stage(self) -> Stage:
        return self.source  # type: ignore[no-any-return]

    def named(self, call: Call) -> GradientTransformation | None:
        """For a pair whose state is another library's: that pair, as the result of `call`."""
        return None

    def wrapped(self, wrapper: Function, **setting: object) -> GradientTransformation | None:
        """For such a pair: `wrapper` of it, with that library's layout of the state kept."""
        return None

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self.call, isinstance(self, Update))


def _rebuild(call: Call, is_update: bool) -> Half:
    return call.run()[is_update]  # type: ignore[no-any-return]


class Init(Half):
    def __call__(self, params: PyTree) -> State:
        return driver.init(self.stage, params)


class Update(Half):
    def __call__(
        self, updates: PyTree, state: State, params: PyTree = None, **keywords: object
    ) -> tuple[PyTree, State]:
        if not isinstance(state, Mapping) or STEP not in state:
            fresh = driver.stand_in(self.stage, state, updates if params is None else params)
            return self(updates, fresh, params, **keywords)[0], state
        if ALL_KEYWORDS not in self.stage.keywords:
            keywords = {name: x for name, x in keywords.items() if name in self.stage.keywords}
        arguments = (
            trees.arrays_only(updates),
            trees.read(dict(state)),
            trees.arrays_only(params),
            keywords,
        )
        # Under a trace the user's functions may read tracers, so nothing compiled is used again.
        if is_eager() and all(map(trees.is_array, jax.tree.leaves(keywords))):
            return self._eager.bound(state)(*arguments)  # type: ignore[no-any-return]
        return driver.update(self.stage, *arguments)

    @functools.cached_property
    def _eager(self) -> EagerStep:
        return EagerStep(GradientTransformation(Init(self.call, self.stage), self), _call_of)


def _call_of(tx: object) -> Call | None:
    if not isinstance(tx, GradientTransformation) or type(tx.update) is not Update:
        return None
    return tx.update.call if isinstance(tx.init, Init) and tx.init.call == tx.update.call else None


def stage_of(tx: Any) -> Stage:
    """The stage inside a gradtx transformation, or a stage around any other pair."""
    if isinstance(tx, Stage):
        return tx
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        hint = f" Call it: {tx.__name__}(...)." if hasattr(tx, "__name__") else ""
        raise TypeError(f"Expected a transformation, an (init, update) pair, but got {tx!r}.{hint}")
    if (
        isinstance(tx.update, Update)
        and isinstance(tx.init, Init)
        and tx.init.call == tx.update.call
    ):
        return tx.update.stage
    return Foreign(tx)


def _constructor[**P](
    build: Callable[P, GradientTransformation | Stage], *, shown: bool
) -> Callable[P, GradientTransformation]:
    @documented
    @functools.wraps(build)
    def construct(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
        call = Call(construct, args, kwargs)
        built = build(*call.args, **call.kwargs)
        if isinstance(half := getattr(built, "update", None), Half) and (pair := half.named(call)):
            return pair
        stage = copy.copy(stage_of(built))
        stage.call = call
        if shown:
            stage.shown = call
        return GradientTransformation(Init(call, stage), Update(call, stage))

    return construct


@documented
def piece[**P](
    build: Callable[P, GradientTransformation | Stage],
) -> Callable[P, GradientTransformation]:
    """A decorator that makes a function behave like gradtx's own constructors.

    The transformations that it returns print and pickle as the call that made them, and `describe`
    shows the function's name. Its arguments are copied, so that later edits do not reach them.

    Args:
        build: A function that returns a transformation, or a `Wrapper`.

    Examples:
        >>> @gradtx.piece
        ... def clipped_sgd(learning_rate):
        ...     return gradtx.chain(gradtx.clip(1.0), gradtx.sgd(learning_rate))
        >>> clipped_sgd(0.1)
        clipped_sgd(0.1)
    """
    return _constructor(build, shown=True)


def composition[**P](
    build: Callable[P, GradientTransformation | Stage],
) -> Callable[P, GradientTransformation]:
    """Like `piece`, but the result prints as the public pieces that it is made of."""
    return _constructor(build, shown=False)
