"""Arguments as users have them: arrays for the compiler, and an outline of all the rest."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np

from gradtx.trees import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outline:
    structure: jax.tree_util.PyTreeDef
    # Each leaf that is not an array, such as a function or a flag. Its type tells 1 from True.
    settings: tuple[tuple[type, object] | None, ...]

    def __call__(self, arrays: Iterable[PyTree]) -> PyTree:
        """The tree with these arrays."""
        rest = iter(arrays)
        return self.structure.unflatten([x[1] if x else next(rest) for x in self.settings])


def outlined(tree: PyTree) -> tuple[list[PyTree], Outline]:
    leaves, structure = jax.tree.flatten(tree)
    settings = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
    return [x for x in leaves if isinstance(x, _ARRAYS)], Outline(structure, settings)


def arrays_of(tree: PyTree) -> PyTree:
    """`tree`, with `None` for its settings."""
    return jax.tree.map(lambda x: x if isinstance(x, _ARRAYS) else None, tree)
