"""An ordinary optimizer and its ordinary state, run on a part of the parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.backward.model import Stacked
from gradtx.backward.totals import Totals
from gradtx.core import driver
from gradtx.core.stage import Scope, Stage
from gradtx.numerics import xla
from gradtx.numerics.apply import apply_updates
from gradtx.selectors import Tree
from gradtx.storage import layouts
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import PACKED, SCALES, State, Store
from gradtx.storage.weights import MASTER
from gradtx.trees import Leaves, PyTree
from gradtx.wrappers.guards import LossScaling

Entries = dict[str, Leaves]  # some of the state's arrays, by key and then by path


class Parts:
    def __init__(self, stage: Stage, params: PyTree, stacked: Stacked, state: State) -> None:
        self.stage, self.params, self.stacked, self.tree = stage, params, stacked, Tree(params)
        root = driver.root_scope(stage, self.tree)
        self.scaling = LossScaling(root, state)
        self.keywords: Mapping[str, Any] = {}
        buffers = [MASTER, *(key for key, buffer in stage.names.items() if buffer)]
        self.buffers = [
            key + end for key in buffers for end in ("", PACKED, SCALES) if key + end in state
        ]
        own = (
            (x, n)
            for x in root.walk()
            for n, scalar in x.stage.scalars.items()
            if not scalar.shared
        )
        self.counts = [scope.scalar_key(name) for scope, name in own]

    def of_layers(self, state: State) -> tuple[Entries, Entries]:
        """What an update of the layers writes: the arrays with a part for each, and the others."""
        paths = dict.fromkeys(self.stacked.paths)
        arrays = {key: trees.present(state[key]) for key in self.buffers}
        arrays = {
            k: {p: x for p, x in xs.items() if layouts.owner(p, paths)} for k, xs in arrays.items()
        }
        stacks = {key: {p: x for p, x in xs.items() if jnp.ndim(x)} for key, xs in arrays.items()}
        others = {
            key: {p: x for p, x in xs.items() if not jnp.ndim(x)} for key, xs in arrays.items()
        }
        return stacks, others | {key: trees.present(state[key]) for key in self.counts}

    def take(self, stacks: PyTree, index: Any) -> PyTree:
        """One layer's part of each array. A preconditioner may have several rows for each."""

        def part(x: jax.Array) -> jax.Array:
            size = max(len(x) // self.stacked.depth, 1)
            return lax.dynamic_slice_in_dim(x, index * size, size)

        return xla.copied_out(lambda: jax.tree.map(part, stacks), index)

    def put(self, stacks: PyTree, parts: PyTree, index: Any) -> PyTree:
        def write(x: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(x, part, index * len(part), 0)

        return jax.tree.map(write, stacks, parts)

    def update(
        self, gradients: Leaves, state: State, known: Any, layer: Any = None, index: Any = None
    ) -> tuple[Leaves, State, Any]:
        """The next values of the parameters that have `gradients`, the state, and statistics.

        `layer` has the stacked parameters by path, each cut to the one at `index`.
        """
        totals, values = Totals(known), self.tree.leaves | (layer or {})
        gradients = self.scaling.expected(jax.tree.map(jnp.conj, gradients))

        def cut(path: str, leaf: Leaf) -> Leaf:
            if path not in (layer or {}):
                return leaf
            return dataclasses.replace(leaf, shape=(1, *leaf.shape[1:]), first_layer=index)

        def part(stage: Stage, _: Tree, store: Store) -> Scope:
            whole = driver.root_scope(stage, self.tree, store)
            leaves = {p: cut(p, x) for p, x in whole.leaves.items() if gradients.get(p) is not None}
            return whole.replace(leaves=leaves, complete=totals)

        shown = self.tree.mirror(gradients), state, self.tree.mirror(values)
        updates, state = driver.update(self.stage, *shown, self.keywords, part)
        own = {path: values[path] for path in gradients}
        return apply_updates(own, trees.present(updates)), state, totals.parts

    def without_shared(self, new: State, old: State) -> State:
        """`new`, but for the scalars that all parameters share. Those move on in the last part."""
        return old | {key: new[key] for key in self.buffers + self.counts}


def with_entries(state: State, *entries: Entries) -> State:
    for each in entries:
        state = state | {key: trees.replace(state[key], x) for key, x in each.items() if x}
    return state
