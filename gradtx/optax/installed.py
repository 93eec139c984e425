"""The installed Optax, from which every name that gradtx does not replace is handed through."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

IS_INSTALLED = importlib.util.find_spec("optax") is not None


def original(name: str) -> Any:
    """Optax's own object of a dotted name, such as "contrib.muon"."""
    if not IS_INSTALLED:
        raise ImportError(
            f"optax.{name} comes from Optax, which is not installed. "
            "Install gradtx with its extra: pip install 'gradtx[optax]'."
        )
    return functools.reduce(getattr, name.split("."), importlib.import_module("optax"))


def handing_through(module: str, own: Mapping[str, Any]) -> tuple[Callable[..., Any], ...]:
    """`__getattr__` and `__dir__` for a stand-in of Optax's `module`, with `own` in its places."""
    prefix = module and f"{module}."

    def attribute(name: str) -> Any:
        if name == "__all__":
            return names()
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return own[name] if name in own else original(prefix + name)

    def names() -> list[str]:
        theirs = original(prefix + "__dict__") if IS_INSTALLED else own
        return sorted(name for name in theirs if not name.startswith("_"))

    return attribute, names
