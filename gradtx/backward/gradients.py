"""The backward pass in three parts: the head, one layer, and the embedding.

Each gives gradients as dicts by path, for the real and complex leaves only.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.backward.model import Pass, floats
from gradtx.numerics import placement, xla
from gradtx.trees import Leaves, PyTree


class Backward:
    """Runs the forward pass and the head. `scale` multiplies the loss, as float16 needs."""

    def __init__(self, run: Pass, scale: Any) -> None:
        self.run, self.weight = run, scale / run.count
        last, self.inputs, own_loss = run.forward()
        x, micro = jax.tree.map(lambda x: x[0], (last, run.batches))
        layer = jax.tree.map(lambda x: x[0], run.params.layers)
        self.of_embed = run.read_by(run.embed, micro)
        self.of_blocks = run.read_by(run.block, layer, x, 0, micro)
        self.of_head = run.read_by(run.head, x, micro)
        summed, (losses, self.last_cotangent) = run.summed(self._head, (last, run.batches))
        # They wait for the other passes, so they do that in the parameters' own dtypes.
        self.head_gradients = xla.unfused(jax.tree.map(placement.conform, summed, self.of_head))
        self.loss = losses.mean() + own_loss

    def _head(self, item: Any) -> Any:
        x, micro = item

        def loss(shared: Leaves, moved: Leaves) -> jax.Array:
            return self.run.head(self.run.shared | shared, trees.replace(x, moved), micro)

        value, pull = jax.vjp(loss, self.of_head, floats(x))
        gradients, cotangent = pull(jnp.asarray(self.weight, value.dtype))
        return gradients, (value, cotangent)

    def layer(self, layer: PyTree, index: Any, cotangent: Leaves) -> Any:
        """The gradients of one layer and of what blocks share, and the cotangent of its input."""

        def one(item: Any) -> Any:
            x, micro, cotangent = item

            def block(own: Leaves, shared: Leaves, moved: Leaves) -> Any:
                arguments = trees.replace(layer, own), trees.replace(x, moved), index, micro
                y, loss = self.run.block(self.run.shared | shared, *arguments)
                return floats(y), loss

            (_, loss), pull = jax.vjp(block, floats(layer), self.of_blocks, floats(x))
            own, shared, cotangent = pull((cotangent, jnp.asarray(self.weight, loss.dtype)))
            return (own, shared), cotangent

        inputs = jax.tree.map(lambda x: x[index], self.inputs)
        return self.run.summed(one, (inputs, self.run.batches, cotangent))

    def embedding(self, cotangent: Leaves) -> Leaves:
        """For all micro-batches at once, since their activations are all there anyway."""

        def embed(shared: Leaves) -> Leaves:
            each = functools.partial(self.run.embed, self.run.shared | shared)
            return floats(jax.vmap(each)(self.run.batches))

        return jax.vjp(embed, self.of_embed)[1](cotangent)[0]  # type: ignore[no-any-return]
