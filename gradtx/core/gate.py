"""Whether a step is taken, and by which parameters."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from gradtx.storage.leaves import Condition, Leaf, both, zero_unless


class Gate(NamedTuple):
    """Each stage is given one, and returns the one for the stages after it.

    Where a gate is closed, the state stays as it is and the update is zero. Its conditions are
    traced, so the work is still done, and each result is held back where it is stored.
    """

    is_open: Condition = None  # for all parameters
    trains: Mapping[str, Array] = {}  # by path, for the parameters that may rest while it is open

    def only_if(self, condition: Condition) -> Self:
        return self._replace(is_open=both(self.is_open, condition))

    def only_where(self, conditions: Mapping[str, Condition]) -> Self:
        """With one more condition for each of some parameters."""
        joined = {path: both(self.trains.get(path), x) for path, x in conditions.items()}
        known = {path: x for path, x in joined.items() if x is not None}
        return self._replace(trains={**self.trains, **known})

    def of(self, leaf: Leaf) -> Condition:
        """Whether a leaf trains, or for a pack whether each member does."""
        if self.trains.keys().isdisjoint(leaf.members):
            return None
        each = [self.trains.get(path, True) for path in leaf.members]
        return jnp.stack(each) if leaf.packing else self.trains[leaf.members[0]]

    def zeroed(self, leaf: Leaf, x: Array) -> Array:
        """A leaf's array, with zeros for the parameters that rest."""
        return zero_unless(leaf.by_element(self.of(leaf)), x)
