"""Data for the next stretch of steps, in shapes that do not change."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.training.batching import Order, as_arrays, count_examples
from gradtx.trees import PyTree

LONGEST_CHUNK = 1024
_INDICES_PER_CHUNK = 2**18
_BYTES_PER_CHUNK = 2**25


class Chunk(NamedTuple):
    data: PyTree
    rows: (
        np.ndarray | jax.Array | None
    )  # for each step, what to take from the data; None for all of it
    length: int  # how many of the rows are real


class ArrayFeed:
    def __init__(self, data: PyTree, order: Order) -> None:
        self.data, self.order = jax.tree.map(jnp.asarray, data), order
        size = 1 if order.is_full_batch else order.size
        self.capacity = min(max(_INDICES_PER_CHUNK // size, 1), LONGEST_CHUNK)

    def take(self, step: int, count: int) -> Chunk:
        count = min(count, self.capacity)
        if self.order.is_full_batch:
            return Chunk(self.data, None, count)
        rows = np.zeros((self.capacity, self.order.size), np.int32)
        rows[:count] = self.order.indices(step, count)
        return Chunk(self.data, rows, count)


def repeated(stream: Iterable[PyTree]) -> Iterator[PyTree]:
    """One pass over `stream` after another, until one is empty, as an iterator's second is."""
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in stream:
            is_empty = False
            yield batch


class StreamFeed:
    """Stacks consecutive batches of one shape."""

    def __init__(self, stream: Iterable[PyTree]) -> None:
        self.batches = map(_copied, stream)
        self.waiting: list[PyTree] = []

    def take(self, step: int, count: int) -> Chunk:
        taken, self.waiting = self.waiting or list(itertools.islice(self.batches, 1)), []
        if not taken:
            return Chunk(None, None, 0)
        size = sum(x.nbytes for x in jax.tree.leaves(taken[0]))
        capacity = min(max(_BYTES_PER_CHUNK // size, 1), 64)
        for batch in itertools.islice(self.batches, min(count, capacity) - 1):
            if _shapes(batch) != _shapes(taken[0]):
                self.waiting = [batch]
                break
            taken.append(batch)
        padded = taken + taken[-1:] * (capacity - len(taken))
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *padded)
        return Chunk(stacked, np.arange(capacity, dtype=np.int32), len(taken))


def _copied(batch: PyTree) -> PyTree:
    """A copy, since a loader may fill the same buffer again before the chunk is complete."""
    batch = jax.tree.map(np.array, as_arrays(batch))
    count_examples(batch, "a batch")
    return batch


def _shapes(batch: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(x.shape, x.dtype) for x in leaves]
