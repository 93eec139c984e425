"""A rule's scalars, stored as vectors with one entry for each leaf of the parameter tree."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.selectors import Tree
from gradtx.storage.leaves import hold
from gradtx.storage.store import MEND


def shape_for(tree: Tree) -> tuple[int]:
    return (max(len(tree.positions), 1),)


def check(key: str, vector: Any, tree: Tree, *, moves_as_one: bool) -> None:
    """Raises unless `vector` can count for each parameter that needs a count of its own."""
    shape = np.shape(jax.tree.leaves(vector)[0])
    if shape == () and not moves_as_one:
        raise ValueError(
            f"The state's {key!r} is from gradtx 0.2 or earlier, and has one count for all "
            "parameters, but here each needs its own. Restore the checkpoint with "
            "no target, and pass it through gradtx.carry_over(state, tx, params)."
        )
    if shape not in ((), shape_for(tree)):
        raise ValueError(
            f"The state's {key!r} is for a tree of {shape[0]} leaves, but this one has "
            f"{len(tree.positions)}. Pass the same params to update as to init. {MEND}"
        )


def are_vectors(scalars: Any) -> bool:
    """A state of format 1 or 2 has one number for all parameters."""
    return any(x.ndim for x in jax.tree.leaves(scalars))


def advance(new: Any, old: Any, tree: Tree, paths: Sequence[str], live: Mapping[str, Any]) -> Any:
    """`new` for the parameters at `paths`, unless `live` says that they rest, and else `old`."""
    moving = np.zeros(shape_for(tree), bool)
    moving[[tree.positions[path] for path in paths]] = True
    resting = [path for path in paths if path in live]
    if not are_vectors(old) or (moving.all() and not resting):
        return new
    condition = jnp.asarray(moving)
    if resting:
        where = np.array([tree.positions[path] for path in resting])
        condition = condition.at[where].set(jnp.stack([live[path] for path in resting]))
    return hold(condition, new, old)
