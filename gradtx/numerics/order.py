"""Which leaves of an update wait for an earlier one. That changes no result."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from gradtx.numerics import placement, xla
from gradtx.trees import PyTree, size_of

_HUGE = 2**28  # on an accelerator, leaves of this many elements are updated one after another
_LARGE = 2**16  # or of this many, under a rule that measures each leaf
_TINY_TREE = 2**16  # on a CPU, so are all leaves of a tree with at most this many elements
_FEW_LEAVES = 32  # if it has at most this many, since waiting leaves share fewer kernels
_ONE_THREAD = 8  # up to this many kernels that are ready at once need no waiting


def is_tiny(params: Collection[PyTree], state: PyTree, takes_sums: bool) -> bool:
    """Whether a CPU should take the leaves in turn. Each array of `state` stands for a kernel."""
    arrays = [x for x in params if x is not None]
    return (
        len(arrays) <= _FEW_LEAVES
        and sum(size_of(jax.typeof(x).shape) for x in arrays) <= _TINY_TREE
        and (takes_sums or len(jax.tree.leaves(state)) > _ONE_THREAD)
    )


class Order:
    """Call `wait` before each leaf's work, and `done` after it. `written` has what each wrote."""

    def __init__(self, params: Collection[PyTree], state: PyTree, takes_sums: bool) -> None:
        self.is_tiny, self.takes_sums = is_tiny(params, state, takes_sums), takes_sums
        # XLA merges the kernels of equal leaves. A merged kernel that also sums needs new memory
        # for all its results, so smaller leaves take turns then.
        self.large = _LARGE if takes_sums else _HUGE
        self.written: dict[str | None, PyTree] = {}
        self._turns: list[str | None] = []  # the next leaf waits for the last of these

    def wait(self, shape: tuple[int, ...], inputs: PyTree, param: PyTree, state: PyTree) -> PyTree:
        for name in self._turns[-1:]:
            if self.is_tiny and self.takes_sums:
                inputs, param = xla.in_turn(_numbers(self.written[name])[-1], (inputs, param))
            elif self.is_tiny:
                inputs = xla.in_turn(_numbers(self.written[name])[-1], inputs)
            elif size_of(shape) >= self.large and jax.tree.leaves(self.written[name]):
                self.written[name], state = xla.after(self.written[name], state)
        return inputs, param, state

    def done(self, name: str | None, shape: tuple[int, ...], written: PyTree) -> None:
        self.written[name] = written
        is_waited_for = _numbers(written) if self.is_tiny else size_of(shape) >= self.large
        if is_waited_for and not placement.by_layer.value:  # that chooses the order itself
            self._turns.append(name)


def once_written(state: PyTree, condition: jax.Array) -> jax.Array:
    """`condition`, which a CPU reads only once the large arrays of `state` have been written."""
    for x in [] if placement.by_layer.value else _numbers(state):
        if size_of(x.shape) >= _LARGE:
            condition = xla.in_turn(x, condition)
    return xla.stored(condition)


def _numbers(tree: PyTree) -> list[jax.Array]:
    return list(filter(_has_a_first_number, jax.tree.leaves(tree)))


def _has_a_first_number(x: PyTree) -> bool:
    """Whether `xla.in_turn` can wait for `x`. On a mesh, that would take a collective."""
    is_number = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.number)
    return bool(is_number and 0 not in x.shape and jax.typeof(x).sharding.mesh.empty)
