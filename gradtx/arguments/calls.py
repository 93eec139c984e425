"""A recorded constructor call: what lets a closure compare, hash, pickle and print."""

import copy
import functools
import inspect
import numbers
import textwrap
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.checks import checked

type Function = Callable[..., Any]

_WIDTH = 88
_VALUES = (numbers.Number, str, bytes, type(None), np.generic, np.dtype, type)


def signature(function: Function) -> inspect.Signature:
    """With the annotations that `documented` hides. One that cannot be evaluated stays a name."""
    if known := getattr(function, "annotated_signature", None):
        return known  # type: ignore[no-any-return]
    found = inspect.signature(function, annotation_format=Format.FORWARDREF)

    def evaluated(each: inspect.Parameter) -> inspect.Parameter:
        if not isinstance(each.annotation, str):
            return each
        quoted = ForwardRef(each.annotation, owner=inspect.unwrap(function))
        return each.replace(annotation=quoted.evaluate(format=Format.FORWARDREF))

    return found.replace(parameters=[*map(evaluated, found.parameters.values())])


def name_of(function: Function) -> str:
    """What a function, a `partial` of one or a callable object is called."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class Call:
    """`function(*args, **kwargs)`, with each argument checked and copied as it is now.

    Two calls are equal only if they must compute the same. A function of the user's may read
    anything, so a call that holds one, or a tracer, is equal to itself alone.
    """

    def __init__(
        self,
        function: Function,
        args: Iterable[object],
        kwargs: Mapping[str, object],
        checks: bool = True,
    ) -> None:
        known = signature(function)
        try:
            bound = known.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name_of(function)}(): {error}") from None
        given = list(bound.arguments)
        bound.apply_defaults()
        self.function, self._checks = function, checks
        self.arguments = {
            name: _copied(
                checked(name, known.parameters[name].annotation if checks else None, value)
            )
            for name, value in bound.arguments.items()
        }
        bound.arguments.update(self.arguments)
        self.args, self.kwargs = bound.args, bound.kwargs
        bound.arguments = {name: self.arguments[name] for name in given}
        self._given = bound.args, bound.kwargs  # a default may be a function that does not pickle

    @functools.cached_property
    def _key(self) -> Hashable | None:
        return _as_value((self.function, self.arguments))

    @functools.cached_property
    def _hash(self) -> int:
        return object.__hash__(self) if self._key is None else hash(self._key)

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

    def __reduce__(self) -> tuple[object, ...]:
        return Call, (self.function, *self._given, self._checks)

    def with_arguments(self, arguments: Mapping[str, object], checks: bool) -> Call:
        """The same function, called with these values of all its parameters."""
        bound = inspect.BoundArguments(signature(self.function), arguments)  # type: ignore[arg-type]
        return Call(self.function, bound.args, bound.kwargs, checks)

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
        return bracket(f"{name_of(self.function)}(", parts, ")")


def bracket(opening: str, parts: list[str], closing: str) -> str:
    line = opening + ", ".join(parts) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"{part},\n" for part in parts)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"


def _show(value: object) -> str:
    if isinstance(value, np.dtype | type(jnp.float32)):
        return repr(jnp.dtype(value).name)
    if inspect.isfunction(value) or inspect.isclass(value):
        return value.__name__.lstrip("_")
    if isinstance(value, dict | frozendict):
        return bracket("{", [f"{key!r}: {_show(item)}" for key, item in value.items()], "}")
    return repr(value)


def _is_mapping(node: object) -> bool:
    return isinstance(node, Mapping)  # JAX would sort its keys, and their order can matter


def _copied(value: object) -> Any:
    """`value` in containers of its own, which the caller's later edits do not reach."""

    def copied(node: object) -> object:
        if isinstance(node, dict):
            node = copy.copy(node)
            node.update({key: _copied(item) for key, item in node.items()})
        elif isinstance(node, MutableMapping):
            return jax.tree.map(copied, node)
        return node.copy() if isinstance(node, np.ndarray) else node

    return value if isinstance(value, _VALUES) else jax.tree.map(copied, value, is_leaf=_is_mapping)


def is_own(function: object) -> bool:
    """Whether it is one of gradtx's own functions, and closes over nothing."""
    is_global = inspect.isfunction(function) and "<" not in function.__qualname__
    return is_global and str(function.__module__).startswith("gradtx.")


def is_value(value: object) -> bool:
    """Whether it is made of plain data and of gradtx's own functions."""
    return _as_value(value) is not None


def _as_value(value: object) -> Hashable | None:
    """A hashable stand-in that is equal for equal data, or `None` if `value` is not plain data."""
    if isinstance(call := getattr(value, "call", None), Call):  # schedules and halves of pairs
        return call if call.is_value else None
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if callable(value):
        return value if is_own(value) else None
    if isinstance(value, Mapping):
        children, structure = list(value.items()), dict
    else:
        children, structure = jax.tree.flatten(value, is_leaf=lambda node: node is not value)
        if any(child is value for child in children):
            return None
    parts = tuple(map(_as_value, children))
    return None if None in parts else (structure, parts)
