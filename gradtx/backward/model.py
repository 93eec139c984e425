"""A model as an embedding, a stack of blocks and a head, with its gradient in those three parts.

Activations have a first axis that runs over the micro-batches.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.numerics import placement
from gradtx.trees import Leaves, PyTree


class Stacked:
    """Parameters, split into the stack of layers and the rest."""

    def __init__(self, params: PyTree, where: str) -> None:
        def is_stack(keys: Any, node: Any) -> bool:
            return jax.tree_util.keystr(keys, simple=True, separator="/") == where

        nodes, self._structure = jax.tree.flatten_with_path(
            params, is_stack, is_leaf_takes_path=True
        )
        self._nodes = [node for _, node in nodes]
        self._at = next((at for at, each in enumerate(nodes) if is_stack(*each)), -1)
        self.leaves = trees.present(params)
        self.paths = [path for path in self.leaves if f"{path}/".startswith(f"{where}/")]
        if self._at < 0 or not self.paths:
            raise ValueError(
                f"The parameters have nothing at {where!r}. Give layers= the path of the stacked "
                f"layers. Nearest paths: {trees.nearest(where, self.leaves)}."
            )
        lengths = {jnp.shape(self.leaves[path])[:1]: path for path in self.paths}
        if len(lengths) > 1 or () in lengths or isinstance(self._nodes[self._at], list):
            shapes = ", ".join(
                f"{p!r} has shape {jnp.shape(self.leaves[p])}" for p in lengths.values()
            )
            raise ValueError(
                f"The layers under {where!r} must be stacked along axis 0, but {shapes}."
            )
        ((self.depth,),) = lengths
        self.layers, self.rest = self._nodes[self._at], self.joined(None)

    def joined(self, layers: PyTree) -> PyTree:
        """The parameters, with `layers` in the place of the stack."""
        nodes = [layers if at == self._at else node for at, node in enumerate(self._nodes)]
        return jax.tree.unflatten(self._structure, nodes)


def _offer(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Calls `function` with those of the offered keywords that it names."""
    wanted = list(inspect.signature(function).parameters)[len(args) :]
    if "key" in wanted and offered["key"] is None:
        raise ValueError(f"{function.__name__} takes a key. Call step(params, state, batch, key).")
    return function(*args, **{name: x for name, x in offered.items() if name in wanted})


def floats(tree: PyTree) -> Leaves:
    return {path: x for path, x in trees.present(tree).items() if trees.is_trainable(x)}


@dataclasses.dataclass(frozen=True)
class Model:
    embed: Callable[..., Any]
    block: Callable[..., Any]
    head: Callable[..., Any]
    block_loss: bool
    microbatches: int


class Pass:
    """One batch on its way through a model, and back."""

    def __init__(self, model: Model, params: Stacked, batch: PyTree, key: Any) -> None:
        self.model, self.params, self.key, self.count = model, params, key, model.microbatches
        self.batches = jax.tree.map(self._split, batch), jnp.arange(self.count)
        self.shared = floats(params.rest)

    def _split(self, x: Any) -> jax.Array:
        x = jnp.asarray(x) if not isinstance(x, jax.Array) else x
        if self.count == 1:
            return x[None]  # type: ignore[no-any-return]
        if not x.shape or len(x) % self.count:
            raise ValueError(
                f"An array of shape {x.shape} does not split into {self.count} micro-batches."
            )
        # Every k-th row, so that a batch that is sharded by rows gives sharded micro-batches.
        return x.reshape(-1, self.count, *x.shape[1:]).swapaxes(0, 1)  # type: ignore[no-any-return]

    def _key(self, micro: Any, place: Any) -> Any:
        if self.key is None:
            return None
        return jax.random.fold_in(jax.random.fold_in(self.key, micro[1]), place)

    def _rest(self, shared: Leaves) -> PyTree:
        return trees.replace(self.params.rest, shared)

    def embed(self, shared: Leaves, micro: Any) -> PyTree:
        key = self._key(micro, self.params.depth)
        return _offer(self.model.embed, self._rest(shared), micro[0], key=key)

    def block(self, shared: Leaves, layer: PyTree, x: PyTree, index: Any, micro: Any) -> Any:
        """The next activations, and the block's own loss."""
        offered = {"params": self._rest(shared), "batch": micro[0], "index": index}
        result = _offer(self.model.block, layer, x, key=self._key(micro, index), **offered)
        x, loss = result if self.model.block_loss else (result, 0.0)
        return x, placement.widen(loss)

    def head(self, shared: Leaves, x: PyTree, micro: Any) -> jax.Array:
        key = self._key(micro, self.params.depth + 1)
        loss = _offer(self.model.head, self._rest(shared), x, micro[0], key=key)
        if jnp.shape(loss):
            raise ValueError(f"head must return a scalar loss, but returned shape {loss.shape}.")
        return placement.widen(loss)

    def forward(self, rematerialize: bool = False) -> tuple[PyTree, PyTree, jax.Array]:
        """The last activations, those that went into each layer, and the blocks' own loss."""

        def layer(x: PyTree, item: Any) -> Any:
            run = lambda each: self.block(self.shared, item[0], each[0], item[1], each[1])  # noqa: E731
            y, losses = lax.map(run, (x, self.batches))
            return y, (x, losses.mean())

        first = jax.vmap(lambda micro: self.embed(self.shared, micro))(self.batches)
        items = self.params.layers, jnp.arange(self.params.depth)
        last, (inputs, losses) = lax.scan(
            jax.checkpoint(layer) if rematerialize else layer, first, items
        )
        return last, inputs, losses.sum()

    def loss(self) -> jax.Array:
        last, _, own = self.forward(rematerialize=True)
        losses = lax.map(lambda each: self.head(self.shared, *each), (last, self.batches))
        return jnp.mean(losses) + own

    def read_by(self, function: Callable[..., Any], *args: Any) -> Leaves:
        """The shared parameters that `function(shared, *args)` reads, for one micro-batch."""
        program = jax.make_jaxpr(lambda shared, args: function(shared, *args))(
            self.shared, args
        ).jaxpr
        read = {
            id(x) for x in (*program.outvars, *(x for each in program.eqns for x in each.invars))
        }
        pairs = zip(sorted(self.shared), program.invars, strict=False)
        return {path: self.shared[path] for path, variable in pairs if id(variable) in read}

    def summed(self, function: Callable[[Any], Any], items: PyTree) -> Any:
        """`function` returns gradients, which are summed in float32, and more, which is stacked."""
        first = jax.tree.map(lambda x: x[0], items)
        if self.count == 1:
            gradients, more = function(first)
            return gradients, jax.tree.map(lambda x: x[None], more)

        def add(total: PyTree, item: Any) -> Any:
            gradients, more = function(item)
            return jax.tree.map(lambda a, b: a + placement.widen(b), total, gradients), more

        shapes = jax.eval_shape(function, first)[0]
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, placement.wide(x.dtype)), shapes)
        return lax.scan(add, zeros, items)
