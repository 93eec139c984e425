"""Which leaves of an update wait for an earlier one. That changes no result."""

import math
from collections.abc import Collection
from typing import Any

import jax

from gradtx.numerics import placement, xla

_HUGE = 2**28  # on an accelerator, leaves of this many elements are updated one after another
_LARGE = 2**16  # or of this many, under a rule that measures each leaf
_TINY_TREE = 2**16  # on a CPU, so are all leaves of a tree with at most this many elements
_FEW_LEAVES = 32  # if it has at most this many, since equal leaves then share no kernel


class Order:
    """Call `wait` before each leaf's work, and `done` after it."""

    def __init__(self, params: Collection[Any], takes_sums: bool) -> None:
        # Merged kernels hold all their results at once, and with sums they are not in place.
        self.large = _LARGE if takes_sums else _HUGE
        arrays = [x for x in params if x is not None]
        self.is_tiny = (
            len(arrays) <= _FEW_LEAVES
            and sum(jax.typeof(x).size for x in arrays) <= _TINY_TREE
            and not any(map(placement.on_mesh, arrays))
        )
        self.earlier: list[jax.Array] = []

    def wait(self, shape: tuple[int, ...], inputs: Any, state: Any) -> tuple[Any, Any]:
        if self.earlier and self.is_tiny:
            return xla.in_turn(self.earlier[0], inputs), state
        if self.earlier and math.prod(shape) >= self.large:
            return inputs, xla.after(self.earlier, state)
        return inputs, state

    def done(self, shape: tuple[int, ...], written: Any) -> None:
        if self.is_tiny or math.prod(shape) >= self.large:
            self.earlier = [x for x in jax.tree.leaves(written) if x.size] or self.earlier
