"""Where a value per leaf sits in the state.

A buffer of the parameter's shape mirrors the parameter tree under its own key. Two more entries
may go with it, each a flat dict: "<key>:packed" for packs, and "<key>:scales" for int8 rows.
A buffer of any other shape is a flat dict by path, since Flax NNX would copy the parameter's
sharding onto whatever mirrors the tree.
"""

from typing import Any

import jax.numpy as jnp

from gradtx.core import trees
from gradtx.core.stage import Context, State
from gradtx.core.trees import Leaves

PACKED = ":packed"
SCALES = ":scales"


def mirrored(ctx: Context, key: str, values: Leaves, scales: Leaves | None = None) -> State:
    """The state entries of a new buffer that has the shape of its parameter."""
    packs = {path: x for path, x in values.items() if path not in ctx.tree.leaves}
    is_empty = len(packs) == len(values) and not ctx.tree.is_placeholder
    state = {key: None if is_empty else ctx.tree.mirror(values)}
    return state | {key + suffix: x for suffix, x in ((PACKED, packs), (SCALES, scales)) if x}


def by_path(ctx: Context, key: str, values: Leaves) -> State:
    """The state entry of a new buffer of any other shape."""
    # To optax.tree_map_params, a leaf in the placeholder's state means "not like the parameters".
    return {key: jnp.zeros(()) if ctx.tree.is_placeholder else values}


def read(state: State, key: str, ctx: Context) -> Leaves:
    """The stored values of a mirrored buffer, checked against the leaves being updated."""
    values: Leaves = trees.present(state[key]) | state.get(key + PACKED, {})
    for path, leaf in ctx.leaves.items():
        shape = jnp.shape(need(values, path, key))
        if shape != leaf.shape:
            raise ValueError(
                f"The gradient of {path!r} has shape {leaf.shape}, "
                f"but the state's {key!r} has shape {shape} there."
            )
    if ctx.params is None:  # else the gradients have been matched against the parameters
        for path in values.keys() - ctx.tree.leaves.keys() - state.get(key + PACKED, {}).keys():
            if not trees.is_absent(path, ctx.tree.leaves):
                raise ValueError(f"The gradient tree has no leaf {path!r}, but the state has.")
    return values


def need(values: Leaves, path: str, key: str) -> Any:
    if path not in values:
        raise ValueError(
            f"The state's {key!r} has nothing for {path!r}, so it was made for other parameters. "
            "Call tx.init(params), or gradtx.carry_over(state, tx, params) to keep what fits."
        )
    return values[path]


def write(state: State, key: str, values: Leaves, scales: Leaves | None = None) -> State:
    """The changes that put `values` into a mirrored buffer."""
    changes = {key: trees.replace(state[key], values) if state[key] is not None else None}
    for suffix, new in ((PACKED, values), (SCALES, scales or {})):
        if key + suffix in state:
            changes[key + suffix] = {p: new.get(p, old) for p, old in state[key + suffix].items()}
    return changes
