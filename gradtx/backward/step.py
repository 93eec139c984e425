"""One training step: any passes that only measure, and then the pass that updates."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.backward.gradients import Backward
from gradtx.backward.model import Pass, floats
from gradtx.backward.parts import Parts, with_entries
from gradtx.backward.totals import passes
from gradtx.core.stage import Stage, Trait
from gradtx.numerics import placement, shards
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree


class Step:
    def __init__(
        self, stage: Stage, run: Pass, params: PyTree, state: State, keywords: Any
    ) -> None:
        self.run, self.stacked, self.state = run, run.params, state
        self.parts = Parts(stage, params, run.params, state)
        self.back = Backward(run, self.parts.scaling.scale)
        self.parts.keywords = {"value": self.back.loss, **keywords}
        self.stacks = {path: self.stacked.leaves[path] for path in self.stacked.paths}
        # What only the head reads is updated before the layers, and its gradient is then gone.
        later = self.back.of_embed.keys() | self.back.of_blocks.keys()
        may_split = Trait.OPAQUE not in stage.traits
        self.early = [path for path in self.back.of_head if may_split and path not in later]

    def take(self) -> tuple[PyTree, State, jax.Array]:
        known: dict[Any, jax.Array] = {}
        for names in passes(self._rehearse):
            known |= self._measure(names, known)
        head = {path: self.back.head_gradients[path] for path in self.early}
        early, state, _ = self.parts.update(head, self.state, known)
        state = self.parts.without_shared(state, self.state)
        # The barrier has the head updated first. XLA would keep its gradient to the end.
        early, state, cotangent = lax.optimization_barrier((early, state, self.back.last_cotangent))
        stacks, state, gradients = self._update_layers(state, known, cotangent)
        rest, state, _ = self.parts.update(gradients, state, known)
        return trees.replace(self.parts.params, early | stacks | rest), state, self.back.loss

    def _layer(self, stacks: Leaves, index: Any, cotangent: Leaves, shared: Leaves) -> Any:
        """One layer's parameters and gradients with an axis of 1, and what goes to the next."""
        layer = self.parts.take(stacks, index)
        values = [layer[path][0] for path in self.stacked.paths]
        tree = jax.tree.unflatten(jax.tree.structure(self.stacked.layers), values)
        (own, more), cotangent = self.back.layer(tree, index, cotangent)
        paths = dict(zip(trees.present(tree), self.stacked.paths, strict=True))
        gradients = {paths[name]: x[None] for name, x in own.items()}
        return layer, gradients, cotangent, jax.tree.map(jnp.add, shared, more)

    def _no_gradient(self) -> Leaves:
        return {
            p: placement.filled(x, 0, placement.wide(x.dtype))
            for p, x in self.back.of_blocks.items()
        }

    def _rest(self, cotangent: Leaves, of_blocks: Leaves) -> Leaves:
        """The gradients that are complete only at the end, such as a tied embedding's."""
        found = self.back.head_gradients, of_blocks, self.back.embedding(cotangent)

        def total(path: str) -> Any:
            terms = [each[path] for each in found if path in each] or [
                jnp.zeros_like(self.run.shared[path])
            ]
            return terms[0] if len(terms) == 1 else sum(map(placement.widen, terms))

        return {path: total(path) for path in self.run.shared if path not in self.early}

    def _rehearse(self, known: Mapping[Any, Any]) -> Any:
        """An update of the rest and of one layer, only to be traced."""
        zero = jnp.int32(0)
        layer, buffers = self.parts.take((self.stacks, self.parts.of_layers(self.state)[0]), zero)
        gradients = floats(layer) | self.run.shared
        return self.parts.update(gradients, with_entries(self.state, buffers), known, layer, zero)[
            2
        ]

    def _measure(self, names: list[Any], known: Mapping[Any, Any]) -> dict[Any, jax.Array]:
        buffers = self.parts.of_layers(self.state)[0]

        def body(carry: Any, index: Any) -> Any:
            layer, gradients, *carry = self._layer(self.stacks, index, *carry)
            state = with_entries(self.state, self.parts.take(buffers, index))
            found = self.parts.update(gradients, state, known, layer, index)[2]
            return carry, {name: found[name] for name in names}

        start = [self.back.last_cotangent, self._no_gradient()]
        carry, by_layer = lax.scan(body, start, jnp.arange(self.stacked.depth), reverse=True)
        head = {path: self.back.head_gradients[path] for path in self.early}
        rest = self.parts.update(head | self._rest(*carry), self.state, known)[2]
        both = {name: jnp.append(by_layer[name], rest.get(name, 0)) for name in names}
        return {name: shards.measure(name[0], [(x, ())]) for name, x in both.items()}

    def _update_layers(self, state: State, known: Mapping[Any, Any], cotangent: Leaves) -> Any:
        def body(carry: Any, index: Any) -> Any:
            stacks, buffers, _, *flow = carry
            layer, gradients, *flow = self._layer(stacks, index, *flow)
            sliced = with_entries(state, self.parts.take(buffers, index))
            new, sliced, _ = self.parts.update(gradients, sliced, known, layer, index)
            written, others = self.parts.of_layers(sliced)
            stacks, buffers = self.parts.put((stacks, buffers), (layer | new, written), index)
            return [stacks, buffers, others, *flow], None

        start = [self.stacks, *self.parts.of_layers(state), cotangent, self._no_gradient()]
        carry, _ = lax.scan(body, start, jnp.arange(self.stacked.depth), reverse=True)
        return carry[0], with_entries(state, *carry[1:3]), self._rest(*carry[3:])
