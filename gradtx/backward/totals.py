"""Statistics of the whole gradient, for an optimizer that sees one part of it at a time."""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp


class Totals:
    """Stands in for `Scope.complete` in one update.

    It notes each statistic of that part of the gradient, and answers with the statistic of the
    whole, if an earlier pass has measured it.
    """

    def __init__(self, known: Mapping[Hashable, Any]) -> None:
        self.known, self.parts = known, dict[Hashable, jax.Array]()
        self._calls = collections.Counter[str]()

    def __call__(self, kind: str, path: str | None, part: jax.Array) -> Any:
        self._calls[path or ""] += 1
        name = kind, path or "", self._calls[path or ""]
        self.parts[name] = part
        return self.known.get(name, jnp.ones_like(part)).astype(part.dtype)


def passes(measure: Callable[[Mapping[Hashable, Any]], dict[Any, Any]]) -> list[list[Any]]:
    """The statistics that each pass can measure. One that follows from another waits for it.

    `measure(known)` runs an update, and returns its `Totals.parts`.
    """
    shapes = jax.eval_shape(lambda: measure({}))
    if not (names := sorted(shapes)):
        return []
    program = jax.make_jaxpr(measure)(shapes).jaxpr
    sources = {id(variable): {name} for variable, name in zip(program.invars, names, strict=True)}
    for step in program.eqns:
        reached = set().union(*(sources.get(id(variable), ()) for variable in step.invars))
        sources |= {id(variable): reached for variable in step.outvars}
    needs = {n: sources.get(id(x), set()) for n, x in zip(names, program.outvars, strict=True)}
    found: list[list[Any]] = []
    while needs:
        found.append([name for name, earlier in needs.items() if not earlier & needs.keys()])
        needs = {name: earlier for name, earlier in needs.items() if name not in found[-1]}
    return found
