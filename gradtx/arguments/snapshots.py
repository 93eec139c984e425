"""What a user's function reads from outside itself, so that a later change can be noticed."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
# The variables of these packages do not change between two steps.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"gradtx", "jax", "jaxlib", "numpy", "optax"}


class Snapshot:
    """All that some objects reach, through closures, global names, items and attributes."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._found: list[object] = []
        # With each object go the names in the code that reads it, which matter if it is a module.
        waiting, seen = [(each, frozenset[str]()) for each in objects], {}
        while waiting:
            x, names = waiting.pop()
            if isinstance(x, _PLAIN):
                self._found.append(repr(x))
            elif isinstance(x, np.ndarray | jax.Array):
                self._found.append(x.tobytes() if isinstance(x, np.ndarray) else x)
            elif (place := (id(x), inspect.ismodule(x) and names)) not in seen:
                seen[place] = x
                self._found.append(x if callable(x) and not inspect.ismethod(x) else type(x))
                names = _names_in(x.__code__) if inspect.isfunction(x) else names
                waiting += [(part, names) for part in _parts(x, names)]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and len(self._found) == len(other._found)
            and all(map(_is_same, self._found, other._found, strict=True))
        )


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) in (str, bytes) and type(b) is type(a) and a == b)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _parts(x: object, names: frozenset[str]) -> Iterator[object]:
    if inspect.isfunction(x):
        yield from (x.__defaults__, x.__kwdefaults__)
        yield from (cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType())
        if _is_users(x.__globals__.get("__name__")):
            yield from (x.__globals__[name] for name in sorted(names & x.__globals__.keys()))
    elif inspect.ismodule(x):
        own = vars(x) if _is_users(x.__name__) else {}
        yield from (own[name] for name in sorted(names & own.keys()))
    elif inspect.ismethod(x):
        yield from (x.__func__, x.__self__)
    elif isinstance(x, functools.partial):
        yield from (x.func, x.args, x.keywords)
    elif isinstance(x, Mapping):
        yield from (*x.keys(), *x.values())
    elif isinstance(x, list | tuple | set | frozenset):
        yield from x
    elif isinstance(x, property | staticmethod | classmethod):
        yield x.fget if isinstance(x, property) else x.__func__
    elif inspect.isclass(x):
        if _is_users(x.__module__):
            yield from (*x.__bases__, *vars(x).values())
    elif (call := getattr(x, "call", None)) and not _is_users(type(x).__module__):
        yield from (call.function, call.arguments)  # a pair or a schedule of gradtx's
    else:
        slots = (getattr(x, name, None) for name in getattr(type(x), "__slots__", None) or ())
        yield from (type(x), *getattr(x, "__dict__", {}).values(), *slots)
