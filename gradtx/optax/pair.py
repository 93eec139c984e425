"""A gradtx transformation that is an Optax one too."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gradtx
from gradtx.core.pair import Init, Update
from gradtx.optax.installed import IS_INSTALLED, original
from gradtx.optax.nesting import nesting_of
from gradtx.optax.state import as_optax

# Optax's wrappers forward keywords to this class only, and NumPyro accepts no other.
if TYPE_CHECKING or not IS_INSTALLED:
    _OptaxPair = object
else:
    _OptaxPair = original("GradientTransformationExtraArgs")


class Transformation(gradtx.GradientTransformation, _OptaxPair):
    __slots__ = ()


class _Init(Init):
    def __call__(self, params: Any) -> Any:
        nesting = nesting_of(self.stage, {name: name for name in self.stage.names})
        return as_optax(super().__call__(params), nesting)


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
