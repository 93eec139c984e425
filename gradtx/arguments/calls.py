"""A recorded constructor call: what lets a closure compare, hash, pickle and print."""

import inspect
import numbers
import textwrap
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.checks import checked

_WIDTH = 88
_VALUES = (numbers.Number, str, bytes, type(None), np.generic, np.dtype, type)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """With the annotations, which `documented` hides from `help`."""
    return getattr(function, "annotated_signature", None) or inspect.signature(function)


class Call:
    """`function(*args, **kwargs)`, with each argument checked and copied as it is now.

    Two calls are equal only if they must compute the same. A function of the user's may read
    anything, so a call that holds one, or a tracer, is equal to itself alone.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        parameters = signature(function).parameters
        try:
            bound = signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{getattr(function, '__name__', function)}(): {error}") from None
        bound.apply_defaults()
        self.function = function
        self.arguments = {
            name: _copied(checked(name, parameters[name].annotation, value))
            for name, value in bound.arguments.items()
        }
        bound.arguments.update(self.arguments)
        self.args, self.kwargs = bound.args, bound.kwargs
        self._key = _as_value((function, self.arguments))
        self._hash = object.__hash__(self) if self._key is None else hash(self._key)

    @property
    def is_value(self) -> bool:
        """Whether the call is made of plain data and of gradtx's own functions."""
        return self._key is not None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Call):
            return NotImplemented
        return self is other or (self.is_value and self._key == other._key)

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
                is_named = parameter.kind is parameter.KEYWORD_ONLY
                parts.append(f"{name}=" * is_named + _show(value))
            elif _show(value) != _show(parameter.default):
                parts.append(f"{name}={_show(value)}")
        return bracket(f"{getattr(self.function, '__name__', self.function)}(", parts, ")")


def bracket(opening: str, parts: list[str], closing: str) -> str:
    line = opening + ", ".join(parts) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"{part},\n" for part in parts)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"


def _show(value: Any) -> str:
    if isinstance(value, np.dtype | type(jnp.float32)):
        return repr(jnp.dtype(value).name)
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__name__.lstrip("_")
    if isinstance(value, dict):
        return bracket("{", [f"{key!r}: {_show(item)}" for key, item in value.items()], "}")
    return repr(value)


def _is_mapping(node: Any) -> bool:
    return type(node) is dict  # JAX would sort its keys, and their order can matter


def _copied(value: Any) -> Any:
    """`value` in containers of its own, which the caller's later edits do not reach."""

    def copy(node: Any) -> Any:
        if _is_mapping(node):
            return {key: _copied(item) for key, item in node.items()}
        return node.copy() if isinstance(node, np.ndarray) else node

    return jax.tree.map(copy, value, is_leaf=_is_mapping)


def _as_value(value: Any) -> Hashable | None:
    """A hashable stand-in that is equal for equal data, or `None` if `value` is not plain data."""
    if isinstance(call := getattr(value, "call", None), Call):  # schedules and halves of pairs
        return call if call.is_value else None
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if callable(value):
        is_ours = inspect.isfunction(value) and str(value.__module__).startswith("gradtx.")
        return value if is_ours and "<" not in value.__qualname__ else None
    if isinstance(value, Mapping):
        children, structure = list(value.items()), dict
    else:
        children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        if any(child is value for child in children):
            return None
    parts = tuple(map(_as_value, children))
    return None if None in parts else (structure, parts)
