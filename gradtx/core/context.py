"""What a stage can read and write during one update."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.arguments.checks import MAX_STEP
from gradtx.core.stage import Scope
from gradtx.numerics import placement, shards
from gradtx.storage.leaves import hold, zero_unless
from gradtx.storage.store import Store
from gradtx.storage.weights import Weights
from gradtx.trees import Leaves, PyTree


def next_step(step: jax.Array) -> jax.Array:
    return jnp.minimum(step, MAX_STEP - 1) + 1


def at_step(hyperparameter: Any, step: Any, dtype: Any) -> Any:
    """A hyperparameter's value. A Python number stays one, and so stays double."""
    value = hyperparameter(step) if callable(hyperparameter) else hyperparameter
    return value if isinstance(value, int | float) else jnp.asarray(value, dtype)


@dataclasses.dataclass
class Context:
    scope: Scope
    state: Store
    weights: Weights
    keywords: Mapping[str, Any]
    go: Any = None  # whether the gates around the stage let the step happen; None for no gate
    live: dict[str, Any] = dataclasses.field(default_factory=dict)  # of parameters that may rest
    salt: Any = 0  # tells apart the calls of one step, for stochastic rounding

    def at(self, scope: Scope, **changes: Any) -> Self:
        return dataclasses.replace(self, scope=scope, **changes)

    @property
    def step(self) -> jax.Array:
        """The number of steps taken so far."""
        return self.state.load(self.scope.clock)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> Any:
        """That of real scalars: float32, or float64 if a parameter is."""
        return self.scope.dtype

    def value(self, hyperparameter: Any) -> Any:
        """A number, a traced value or a schedule, at this step."""
        step = self.step if callable(hyperparameter) else None
        return at_step(hyperparameter, step, self.scope.dtype)

    def keyword(self, name: str, default: Any = ...) -> Any:
        """What the caller gave to `update` as `name=`."""
        if name not in self.keywords and default is ...:
            raise ValueError(f"{self.scope.stage} needs {name}. Call tx.update(..., {name}=...).")
        return self.keywords.get(name, default)

    def load(self, name: str) -> Any:
        """One of the stage's scalars."""
        return jax.tree.map(placement.whole, self.state.load(self.scope.scalar_key(name)))

    def store(self, name: str, value: Any) -> None:
        """Sets one of the stage's scalars, unless a gate around it holds the step back."""
        self.state.save(self.scope.scalar_key(name), hold(self.go, value, self.load(name)))

    def params(self, names: Any = None) -> Leaves:
        """The parameters in full precision, for the stage's leaves or for those in `names`."""
        if self.weights.params is None:
            who = self.scope.stage
            raise ValueError(f"{who} needs the parameters. Call tx.update(grads, state, params).")
        leaves = self.scope.leaves
        return {
            name: leaves[name].gather(self.weights)
            for name in leaves
            if names is None or name in names
        }

    def tree(self, values: Leaves) -> PyTree:
        """The user's parameter tree, with `values` in place of the stage's leaves."""
        tree, leaves = self.scope.tree, self.scope.leaves
        by_path = {p: x for name in values for p, x in leaves[name].scatter(values[name]).items()}
        typed = {path: placement.conform(x, tree.leaves[path]) for path, x in by_path.items()}
        return trees.replace(tree.value, typed)

    def liveness(self, name: str) -> Any:
        """Whether a leaf trains in this call; for a pack, whether each member does. None is yes."""
        leaf = self.scope.leaves[name]
        if leaf.packing is None:
            return self.live.get(name)
        if self.live.keys().isdisjoint(leaf.members):
            return None
        return jnp.stack([self.live.get(path, True) for path in leaf.members])

    def measure(self, kind: str, terms: Leaves, path: str | None = None) -> jax.Array:
        """The "norm", "rms" or "sum" of a tree, or of its one leaf at `path`."""
        leaves = self.scope.leaves
        self.scope.replace(leaves={name: leaves[name] for name in terms}).refuse_parts(False)

        def counted(name: str) -> Any:
            live = self.liveness(name)
            return zero_unless(None if live is None else leaves[name].by_element(live), terms[name])

        additive = "sum" if kind == "sum" else "norm"
        total = shards.measure(additive, [(counted(name), leaves[name].shards) for name in terms])
        if self.scope.complete and (path is None or leaves[path].first_layer is not None):
            total = self.scope.complete(additive, path, total)
        if kind != "rms":
            return total
        size = sum(
            jnp.size(self.scope.tree.leaves[member])
            * math.prod(map(jax.lax.axis_size, leaf.shards))
            for leaf in ([leaves[path]] if path else leaves.values())
            for member in leaf.members
        )
        return total / math.sqrt(max(size, 1))
