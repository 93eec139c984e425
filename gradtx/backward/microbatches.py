"""The loss of a large batch, as the weighted mean of its micro-batches' losses."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.backward import lockstep, rows
from gradtx.backward.lockstep import Operand
from gradtx.backward.outline import Outline, outlined
from gradtx.numerics import placement
from gradtx.numerics.norms import quotient
from gradtx.selectors import Selector, Tree
from gradtx.trees import PyTree

_KEY_OFFSET = 0x9E3779B1  # far from the small counts that libraries fold into their keys


@dataclasses.dataclass(frozen=True)
class Microbatches:
    count: int
    split: Selector
    weight: Function | Literal["rows"]

    def _split(self, args: Sequence[PyTree]) -> dict[str, Array]:
        """The arrays to split, by path."""
        tree = Tree(trees.arrays_only(args))
        several = self.split if isinstance(self.split, list | tuple) else [self.split]
        chosen = {*tree.select(str(x) if type(x) is int else x) for x in several}
        found = {path: x for path, x in tree.leaves.items() if path in chosen and x is not None}
        lengths = {jnp.shape(x)[:1]: path for path, x in found.items()}
        if len(lengths) != 1 or () in lengths or next(iter(lengths))[0] % self.count:
            shapes = ", ".join(f"{p!r} has shape {jnp.shape(found[p])}" for p in lengths.values())
            raise ValueError(
                "The arrays in split= need the same number of rows, and it must divide into "
                f"{self.count} micro-batches, but {shapes}."
            )
        return found

    def mean(self, loss: Function, params: PyTree, args: Sequence[PyTree]) -> tuple[Array, PyTree]:
        """What `loss(params, *args)` returns: the value, and the auxiliary output."""
        batch = self._split(args)
        arrays, rebuild = outlined((params, args))
        numbered_params, numbered_args = rebuild([*map(np.int32, range(len(arrays)))])
        places = {p: int(x) for p, x in trees.present(numbered_args).items() if p in batch}
        trained = {int(x) for x in jax.tree.leaves(numbered_params) if isinstance(x, np.int32)}
        split = set(places.values())

        def flat(arrays: list[Array]) -> tuple[list[Array], Outline]:
            params, args = rebuild(arrays)
            value, aux = loss(params, *args)
            return outlined((jnp.asarray(value), aux))

        def traced(change: Function) -> tuple[Jaxpr, PyTree]:
            resized = [change(x) if at in split else x for at, x in enumerate(arrays)]
            return jax.make_jaxpr(flat, return_shape=True)(resized)

        micro, (_, rebuild_results) = traced(lambda x: jax.eval_shape(lambda: self._parts(x)[0]))
        whole, doubled = (
            traced(lambda x: x)[0],
            traced(lambda x: jax.typeof(x).update(shape=(2 * len(x), *x.shape[1:])))[0],
        )
        keys = {at for at, x in enumerate(arrays) if _is_key(x)} - split
        starts = [
            rows.Trace(frozenset({at} & (keys | split)), at in trained) for at in range(len(arrays))
        ]
        traces = rows.follow(whole, doubled, starts)
        redrawn = self._check(traces[0], keys, split)

        operands = [Operand(x, False, at in trained) for at, x in enumerate(arrays)]
        for at in split | redrawn:
            parts = self._parts(arrays[at]) if at in split else self._keys(arrays[at])
            operands[at] = operands[at]._replace(array=parts, is_split=True)
        weights = self._weights(operands, rebuild)
        results = [
            lockstep.for_each(x, self.count) for x in lockstep.run(micro, operands, weights > 0)
        ]
        terms = jnp.where(weights > 0, placement.widen(results[0]), 0) * quotient(
            weights, weights.sum()
        )
        pairs = zip(whole.outvars, doubled.outvars, strict=True)
        outputs = [
            self._joined(x, small.aval)
            if rows.growth(small, large) > 1
            else x
            if trace.inputs & split
            else x[0]
            for x, trace, (small, large) in zip(results, traces, pairs, strict=True)
        ]
        return rebuild_results([terms.sum().astype(results[0].dtype), *outputs[1:]])  # type: ignore[no-any-return]

    def _check(self, value: rows.Trace, keys: set[int], split: set[int]) -> set[int]:
        """Raises unless the loss can be split. Returns the keys that each part needs anew."""
        fault = value.fault
        if value.keys is not None and not value.keys & (keys | split):
            fault = (
                fault or "each would draw the same random numbers, as the key is not an argument"
            )
        if fault:
            raise ValueError(f"Micro-batches cannot give the gradient of this loss: {fault}.")
        return keys & (value.keys or set())

    def _parts(self, x: Array) -> Array:
        """Every k-th row, so that a batch that is sharded by rows gives sharded micro-batches."""
        return x.reshape(-1, self.count, *x.shape[1:]).swapaxes(0, 1)

    def _joined(self, parts: Array, like: PyTree) -> Array:
        """The inverse of `_parts`, for an output whose first axis runs over the rows."""
        if parts.shape[2:] != like.shape[1:]:
            raise ValueError(
                f"An auxiliary output of shape {like.shape} cannot be put together from "
                "micro-batches. Make the rows its first axis."
            )
        return parts.swapaxes(0, 1).reshape(like.shape)

    def _keys(self, key: Array) -> Array:
        """One for each micro-batch. The first is `key` itself, in case the loss returns it."""
        fold = jax.random.fold_in
        for _ in range(key.ndim - (key.dtype == jnp.uint32)):
            fold = jax.vmap(fold, (0, None))
        return jnp.stack([key, *(fold(key, _KEY_OFFSET + at) for at in range(1, self.count))])

    def _weights(self, operands: list[Operand], rebuild: Function) -> Array:
        if not callable(weigh := self.weight):
            return jnp.ones(self.count)

        def one(own: dict[int, Array]) -> Array:
            weight = weigh(*rebuild([own.get(at, x.array) for at, x in enumerate(operands)])[1])
            if jnp.shape(weight):
                raise TypeError(
                    f"weight must return one number, but returned shape {weight.shape}."
                )
            return jnp.asarray(weight, float)

        return jax.vmap(one)({at: x.array for at, x in enumerate(operands) if x.is_split})


def _is_key(x: Array) -> bool:
    """A raw key is a pair of uint32. It counts as one only if random numbers come from it."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (
        x.dtype == jnp.uint32 and x.shape[-1:] == (2,)
    )
