"""A rule's scalars, stored as vectors with one entry for each leaf of the parameter tree.

With very many groups that would grow as a square. A vector then has entries for its rule's own
parameters only, and a companion that lists their paths.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.selectors import Tree
from gradtx.storage import keys
from gradtx.storage.leaves import Condition
from gradtx.storage.store import MEND, State
from gradtx.trees import PyTree


def shape_for(tree: Tree) -> tuple[int]:
    return (max(len(tree.positions), 1),)


def check(key: str, vector: PyTree, tree: Tree) -> None:
    if (shape := np.shape(jax.tree.leaves(vector)[0])) != shape_for(tree):
        raise ValueError(
            f"The state's {key!r} has shape {shape}, but needs one number for each of the "
            f"{len(tree.positions)} leaves. Pass the same params to update as to init. {MEND}"
        )


def mask(tree: Tree, paths: Sequence[str], trains: Mapping[str, jax.Array]) -> Condition:
    """A vector that is true at `paths`, except where `trains` says that a parameter rests."""
    moving = np.zeros(shape_for(tree), bool)
    moving[[tree.positions[path] for path in paths]] = True
    if not (resting := [path for path in paths if path in trains]):
        return None if moving.all() else jnp.asarray(moving)
    where = np.array([tree.positions[path] for path in resting])
    return jnp.asarray(moving).at[where].set(jnp.stack([trains[path] for path in resting]))


def of(tree: Tree, counts: Mapping[str, jax.Array | int]) -> jax.Array:
    """A vector with these counts by path. What it has for other leaves means nothing."""
    first = next(iter(counts.values()), 0)
    if all(each is first for each in counts.values()):
        return jnp.full(shape_for(tree), first, jnp.int32)
    return jnp.array([counts.get(path, 0) for path in tree.positions], jnp.int32)


def own_positions(key: str, state: State) -> dict[str, int] | None:
    """Where each parameter stands in a short vector. `None` if it is for the whole tree."""
    paths = state.get(keys.paths(key))
    return None if paths is None else {path: at for at, path in enumerate(sorted(paths))}


def for_whole_tree(value: PyTree, key: str, state: State, tree: Tree) -> PyTree:
    if (own := own_positions(key, state)) is None:
        return value
    return jax.tree.map(lambda x: x[np.array([own.get(p, 0) for p in tree.positions])], value)


def as_stored(value: PyTree, key: str, state: State, tree: Tree) -> PyTree:
    """The inverse of `for_whole_tree`."""
    if (own := own_positions(key, state)) is None:
        return value
    if unknown := own.keys() - tree.positions.keys():
        raise ValueError(f"The state's {key!r} is for {trees.listed(unknown)} too. {MEND}")
    return jax.tree.map(lambda x: x[np.array([tree.positions[p] for p in own] or [0])], value)
