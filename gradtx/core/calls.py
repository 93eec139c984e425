"""A recorded constructor call: what lets a closure compare, hash, pickle and print."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.core.checks import checked

_WIDTH = 88
signature = functools.cache(inspect.signature)


class Call:
    """`function(*args, **kwargs)`, with each argument checked against its annotation."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        parameters = signature(function).parameters
        try:
            bound = signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}") from None
        bound.apply_defaults()
        self.function = function
        self.arguments = {
            name: checked(name, parameters[name].annotation, value)
            for name, value in bound.arguments.items()
        }
        bound.arguments.update(self.arguments)
        self.args, self.kwargs = bound.args, bound.kwargs
        self._key = (function, frozen(self.arguments))
        self._hash = hash(self._key)
        self.holds_tracers: bool = _holds_tracers(self.arguments)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.args, self.kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def __repr__(self) -> str:
        parts: list[str] = []
        for name, parameter in signature(self.function).parameters.items():
            value = self.arguments[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                parts += map(_show, value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                parts += [f"{key}={_show(item)}" for key, item in value.items()]
            elif parameter.default is parameter.empty:
                parts.append(_show(value))
            elif frozen(value) != frozen(parameter.default):
                parts.append(f"{name}={_show(value)}")
        return bracket(f"{self.function.__name__}(", parts, ")")


def _holds_tracers(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tracers, value.values() if isinstance(value, Mapping) else value))
    call = getattr(value, "call", None)  # schedules and the halves of a pair have one
    return call.holds_tracers if isinstance(call, Call) else isinstance(value, jax.core.Tracer)


def bracket(opening: str, parts: list[str], closing: str) -> str:
    line = opening + ", ".join(parts) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"{part},\n" for part in parts)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"


def _show(value: Any) -> str:
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__name__.lstrip("_")
    if isinstance(value, dict):
        return bracket("{", [f"{key!r}: {_show(item)}" for key, item in value.items()], "}")
    return repr(value)


def frozen(value: Any) -> Hashable:
    """A hashable stand-in that is equal for equal arguments."""
    if isinstance(value, Mapping):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(frozen, value))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    leaves, structure = jax.tree.flatten(value)
    if not jax.tree_util.treedef_is_leaf(structure):
        return structure, tuple(map(frozen, leaves))
    # The call keeps `value` alive, so no other object can take its id.
    return value if isinstance(value, Hashable) else ("id", id(value))
