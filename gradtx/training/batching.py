"""Which examples each step sees."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gradtx import trees
from gradtx.arguments.checks import COUNT, STEPS
from gradtx.arguments.glossary import documented
from gradtx.training import frames
from gradtx.trees import PyTree

_INDICES_PER_DRAW = 2**14  # small epochs are shuffled several at a time


def _is_list_of_numbers(node: object) -> bool:
    while isinstance(node, list) and node and isinstance(node[0], list):
        if len({len(row) if isinstance(row, list) else None for row in node}) > 1:
            return False
        node = node[0]
    return isinstance(node, list) and all(isinstance(x, numbers.Number | np.generic) for x in node)


def as_arrays(tree: PyTree, only_floats: bool = False) -> PyTree:
    """`tree`, in which each nested list of numbers, Series or DataFrame is one array or `Frame`."""

    def convert(leaf: Any) -> Any:
        if frames.is_pandas(leaf):
            return frames.Frame.of(leaf) if leaf.ndim == 2 else frames.to_numpy(leaf)
        if isinstance(leaf, jax.Array) or not (
            isinstance(leaf, list) or hasattr(leaf, "__array__")
        ):
            return leaf
        array = np.asarray(leaf)
        return leaf if only_floats and array.dtype.kind != "f" else array

    return jax.tree.map(convert, tree, is_leaf=_is_list_of_numbers)


def is_stream(data: object) -> bool:
    """Whether `data` yields batches, as a generator or a data loader does."""
    is_leaf = jax.tree_util.all_leaves([data])
    return is_leaf and isinstance(data, Iterable) and not hasattr(data, "__array__")


def count_examples(data: PyTree, name: str = "data") -> int:
    lengths = {}
    for path, x in trees.present(data).items():
        if not getattr(x, "shape", ()):
            raise ValueError(f"{name} has {x!r} at {path!r}, where it needs one row per example.")
        lengths[path] = len(x)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays in {name} differ in length: {lengths}.")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty.")
    return max(lengths.values())


@dataclasses.dataclass(frozen=True)
class Order:
    """The indices of any step's batch, from the seed alone, so that a run can resume anywhere."""

    examples: int
    size: int
    replace: bool
    seed: int

    @classmethod
    def of(cls, data: PyTree, batch_size: int | None, replace: bool, seed: int) -> Order:
        examples = count_examples(data)
        size = examples if batch_size is None else COUNT.check("batch_size", batch_size)
        return cls(
            examples, size if replace else min(size, examples), replace, STEPS.check("seed", seed)
        )

    @property
    def per_epoch(self) -> int:
        return -(-self.examples // self.size)

    @property
    def is_full_batch(self) -> bool:
        return self.size == self.examples and not self.replace

    @property
    def remainder(self) -> int:
        """The size of each epoch's last batch if that is partial, else 0."""
        return 0 if self.replace else self.examples % self.size

    def indices(self, start: int, count: int) -> np.ndarray:
        """One row per step. A short batch is padded with ~i, for examples i to fill it up with."""
        epochs = max(1, _INDICES_PER_DRAW // self.examples)
        first, offset = divmod(start, epochs * self.per_epoch)
        last = (start + count - 1) // (epochs * self.per_epoch)
        rows = []
        for draw in range(first, last + 1):
            rows.append(_draw(self, draw, epochs)[offset : offset + count])
            offset, count = 0, count - len(rows[-1])
        return np.concatenate(rows)


@functools.lru_cache(maxsize=16)
def _draw(order: Order, draw: int, epochs: int) -> np.ndarray:
    generator = np.random.default_rng([order.seed, draw])
    if order.replace:
        shape = (epochs * order.per_epoch, order.size)
        return generator.integers(order.examples, size=shape, dtype=np.int32)
    indices = np.full((epochs, order.per_epoch * order.size), -1, np.int32)
    indices[:, : order.examples] = np.arange(order.examples)
    if not order.is_full_batch:
        generator.permuted(indices[:, : order.examples], axis=1, out=indices[:, : order.examples])
    indices[:, order.examples :] = ~indices[:, : indices.shape[1] - order.examples]
    return indices.reshape(-1, order.size)


@documented
def batches(
    data: PyTree,
    batch_size: int | None = None,
    *,
    epochs: int | None = 1,
    replace: bool = False,
    seed: int = 0,
) -> Iterator[PyTree]:
    """Shuffles data and yields the batches that `fit` would use, for a loop of your own.

    Each epoch is shuffled anew, and its last batch may be smaller.

    Args:
        data: A pytree of arrays with one row per example. A DataFrame counts as one matrix.
        epochs: How many passes over the data to make. With `None` it never ends.

    Examples:
        >>> [len(x) for x, y in gradtx.batches((jnp.zeros((5, 3)), jnp.zeros(5)), 2)]
        [2, 2, 1]
    """
    data = frames.as_matrices(as_arrays(data))
    order = Order.of(data, batch_size, replace, seed)
    total = None if epochs is None else STEPS.check("epochs", epochs) * order.per_epoch

    def batch(step: int) -> PyTree:
        (rows,) = order.indices(step, 1)
        return jax.tree.map(lambda x: x[rows[rows >= 0]], data)

    return map(batch, itertools.islice(itertools.count(), total))
