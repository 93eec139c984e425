"""What a stage can read and write during one update."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtx import trees
from gradtx.arguments.checks import MAX_STEP
from gradtx.core.gate import Gate
from gradtx.core.stage import Scope
from gradtx.numerics import placement, shards
from gradtx.storage import vectors
from gradtx.storage.leaves import hold
from gradtx.storage.store import Store
from gradtx.storage.weights import Weights
from gradtx.trees import Leaves, PyTree


def next_step(step: Array) -> Array:
    """`step + 1`, which stops at the largest int32 and never wraps around."""
    return jnp.minimum(step, MAX_STEP - 1) + 1


def at_step(hyperparameter: object, step: Array | None, dtype: DTypeLike) -> Any:
    """A hyperparameter's value. A Python number stays one, and so stays double."""
    value = hyperparameter(step) if callable(hyperparameter) else hyperparameter
    return value if isinstance(value, int | float | str | None) else jnp.asarray(value, dtype)


@dataclasses.dataclass(frozen=True)
class Context:
    scope: Scope
    state: Store
    weights: Weights
    keywords: Mapping[str, PyTree]
    gate: Gate
    salt: Array | int = 0  # tells apart the calls of one step, for stochastic rounding

    def at(self, scope: Scope, gate: Gate | None = None) -> Context:
        return copy.replace(self, scope=scope, gate=self.gate if gate is None else gate)

    @property
    def step(self) -> Array:
        """The number of steps taken before this one."""
        return placement.on_device(jnp.asarray(trees.unboxed(self.state.entry(self.scope.clock))))

    @property
    def dtype(self) -> DTypeLike:
        """That of real scalars: float32, or float64 if a parameter is."""
        return self.scope.dtype

    def value(self, hyperparameter: object) -> Any:
        """A number, a traced value or a schedule, at this step."""
        return at_step(hyperparameter, self.step if callable(hyperparameter) else None, self.dtype)

    def keyword(self, name: str, default: object = ...) -> PyTree:
        """What the caller gave to `update` as `name=`."""
        if name not in self.keywords and default is ...:
            raise ValueError(f"{self.scope.stage} needs {name}. Call tx.update(..., {name}=...).")
        return self.keywords.get(name, default)

    def load(self, name: str) -> PyTree:
        """One of the stage's scalars."""
        key = self.scope.scalar_key(name)
        value = jax.tree.map(placement.replicated, self.state.load(key))
        return vectors.for_whole_tree(value, key, self.state.state, self.scope.tree)

    def store(self, name: str, value: PyTree) -> None:
        """Sets one of the stage's scalars, unless a gate around it holds the step back."""
        key, kept = self.scope.scalar_key(name), hold(self.gate.is_open, value, self.load(name))
        self.state.save(key, vectors.as_stored(kept, key, self.state.state, self.scope.tree))

    def params(self, names: Collection[str] | None = None) -> Leaves:
        """The parameters in full precision, for the stage's leaves or for those in `names`."""
        if self.weights.params is None:
            who = self.scope.stage
            raise ValueError(f"{who} needs the parameters. Call tx.update(grads, state, params).")
        leaves = self.scope.leaves.items()
        return {n: leaf.gather(self.weights) for n, leaf in leaves if names is None or n in names}

    def tree(self, values: Leaves) -> PyTree:
        """The user's parameter tree, with `values` in place of the stage's leaves."""
        tree, leaves = self.scope.tree, self.scope.leaves
        by_path = {**leaves[name].scatter(x) for name, x in values.items()}
        typed = {path: placement.conform(x, tree.leaves[path]) for path, x in by_path.items()}
        return trees.replace(tree.value, typed)

    def measure(self, kind: shards.Measure, terms: Leaves, path: str | None = None) -> Array:
        """The "norm", "rms", "sum" or "max" of a tree, or of its one leaf at `path`."""
        leaves = self.scope.leaves
        for name in terms:
            leaves[name].refuse_shard(self.scope.stage, needs_whole=False)
        counted = [(self.gate.zeroed(leaves[n], x), leaves[n].shards) for n, x in terms.items()]
        if kind != "rms":
            return shards.measure(kind, counted)
        size = sum(
            math.prod(leaf.shape) * leaf.devices
            for leaf in ([leaves[path]] if path else leaves.values())
        )
        return shards.measure("norm", counted) / math.sqrt(max(size, 1))
