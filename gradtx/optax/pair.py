"""A gradtx transformation that is an Optax one too."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gradtx
from gradtx.core.foreign import Foreign
from gradtx.core.pair import Init, Update
from gradtx.core.stage import Stage
from gradtx.optax.installed import IS_INSTALLED, original
from gradtx.optax.state import Outline, as_optax
from gradtx.wrappers.hyperparameters import Injected

# Optax's wrappers forward keywords to this class only, and NumPyro accepts no other.
if TYPE_CHECKING or not IS_INSTALLED:
    _OptaxPair = object
else:
    _OptaxPair = original("GradientTransformationExtraArgs")


class Transformation(gradtx.GradientTransformation, _OptaxPair):
    __slots__ = ()


def _outline(stage: Stage, keys: Mapping[str, str]) -> Outline:
    """`keys` leads from the stage's own names for its entries to those in the whole state."""
    if isinstance(stage, Foreign):
        return Outline(frozenset(keys.values()), (), keys[stage.name])
    made_by = getattr(getattr(stage, "call", None), "function", None)
    nests = made_by in (gradtx.chain, gradtx.masked) or isinstance(stage, gradtx.Wrapper | Injected)
    pairs = enumerate(stage.children if nests else ())
    children = tuple(_outline(child, stage.keys_of(at, keys)) for at, child in pairs)
    return Outline(frozenset(keys.values()), children, None)


class _Init(Init):
    def __call__(self, params: Any) -> Any:
        return as_optax(
            super().__call__(params),
            _outline(self.stage, {n: n for n in self.stage.names}).children,
        )


def switched(tx: Any) -> Any:
    """`tx` with a state that answers to Optax's names. To gradtx it is still `tx`."""
    if not isinstance(half := tx.update, Update):
        return tx
    return Transformation(_Init(half.call, half.stage), half)


def standing_in(name: str, build: Callable[..., Any], **lacking: Any) -> Callable[..., Any]:
    """`build`, as Optax's constructor `name`.

    `lacking` has the keywords that only Optax knows, with their defaults. A call that gives one
    another value gets Optax's own transformation.
    """

    @functools.wraps(build)
    def construct(*args: Any, **kwargs: Any) -> Any:
        if any(kwargs.get(keyword, usual) != usual for keyword, usual in lacking.items()):
            return original(name)(*args, **kwargs)
        return switched(build(*args, **{n: x for n, x in kwargs.items() if n not in lacking}))

    construct.__module__ = ".".join(["gradtx.optax", *name.split(".")[:-1]])
    construct.__name__ = construct.__qualname__ = name.rpartition(".")[2]
    return construct
