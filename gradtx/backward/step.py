"""An ordinary training step, traced as it is, and then run in an order that needs less memory."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.arguments.calls import Function, signature
from gradtx.backward.graph import Graph, Value, needed_for
from gradtx.backward.microbatches import Microbatches
from gradtx.backward.outline import arrays_of, outlined
from gradtx.backward.passes import Passes
from gradtx.backward.schedule import Schedule
from gradtx.core import driver
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.pair import GradientTransformation, Update
from gradtx.numerics import placement
from gradtx.numerics.apply import apply_updates
from gradtx.selectors import Tree
from gradtx.trees import Leaves, PyTree


@dataclasses.dataclass(frozen=True)
class Step:
    tx: GradientTransformation
    loss: Function
    has_aux: bool
    microbatches: Microbatches | None

    def _value(self, params: PyTree, *args: PyTree) -> tuple[jax.Array, PyTree]:
        result = self.loss(params, *args)
        if self.has_aux != (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"has_aux is {self.has_aux}, but the loss function returned a "
                f"{type(result).__name__}. It returns (loss, aux) with has_aux=True, else the loss."
            )
        value, aux = result if self.has_aux else (result, None)
        if jnp.shape(value):
            raise TypeError(f"The loss must be a scalar, but has shape {value.shape}.")
        return value, aux

    def ordinary(
        self,
        seed: jax.Array,
        params: PyTree,
        state: PyTree,
        args: Sequence[PyTree],
        keywords: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree, PyTree, Leaves]:
        """The next parameters and state, the loss, and the gradients. `seed` is 1."""
        bare, entries = trees.unboxed(arrays_of(params)), trees.unboxed(state)
        floats = {path: x for path, x in trees.present(bare).items() if trees.is_trainable(x)}
        scaling = None
        if type(self.tx.update) is Update and isinstance(entries, Mapping):
            scaling = LossScaling(
                driver.root_scope(self.tx.update.stage, Tree(bare)), dict(entries)
            )

        def loss(floats: Leaves) -> tuple[jax.Array, PyTree]:
            whole = trees.replace(params, jax.tree.map(placement.on_device, floats))
            if self.microbatches:
                return self.microbatches.mean(self._value, whole, args)
            return self._value(whole, *args)

        def scaled(floats: Leaves) -> tuple[jax.Array, PyTree]:
            value, aux = loss(floats)
            return placement.widen(value) * (seed * (scaling.scale if scaling else 1)), (value, aux)

        gradients, (value, aux) = jax.grad(scaled, has_aux=True)(floats)
        uphill = {path: x.conj() for path, x in gradients.items()}
        uphill = scaling.expected(uphill) if scaling else uphill
        grads, true = map(
            Tree(bare).mirror, (uphill, scaling.unscaled(uphill) if scaling else uphill)
        )

        def value_fn(params: PyTree) -> jax.Array:
            return loss({p: x for p, x in trees.present(params).items() if p in floats})[0]

        offered = {"value": value, "grad": true, "value_fn": value_fn}
        if not any(
            each.kind is each.VAR_KEYWORD for each in signature(self.tx.update).parameters.values()
        ):
            offered = {}
        with placement.by_layer(True):
            updates, entries = self.tx.update(grads, entries, bare, **offered | dict(keywords))
            moved = trees.present(apply_updates(bare, updates))
        new = trees.replace(params, {p: placement.near(moved[p], x) for p, x in floats.items()})
        return new, _boxed_like(state, entries), (value, aux) if self.has_aux else value, gradients

    def reordered(self, *arguments: PyTree) -> tuple[PyTree, Schedule]:
        """The first three results of `ordinary`, and the schedule by which they were computed."""
        arrays, rebuild = outlined((jnp.float32(1), *arguments))

        def flat(*arrays: jax.Array) -> PyTree:
            *results, gradients = self.ordinary(*rebuild(arrays))
            return outlined(results), gradients

        jaxpr, ((_, rebuild_results), paths) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
        graph = Graph(jaxpr, keeps_derivatives=False)
        count = len(graph.outputs) - len(paths)
        outputs, gradients = (
            graph.outputs[:count],
            dict(zip(paths, graph.outputs[count:], strict=True)),
        )
        graph.ops = needed_for(outputs, graph.ops)
        _, old_params, old_state, *_ = rebuild(graph.inputs)
        new_params, new_state, _ = rebuild_results(outputs)
        old, new = (
            dict(jax.tree.leaves_with_path(x))
            for x in ((old_params, old_state), (new_params, new_state))
        )
        homes = {
            x: old[at]
            for at, x in new.items()
            if isinstance(x, Value) and at in old and old[at].aval == x.aval
        }
        schedule = Schedule(graph, graph.inputs[0], gradients)
        own = {path: x for path, x in trees.flatten(old_params).items() if path in gradients}
        return rebuild_results(Passes(schedule, outputs, homes, own).run(arrays)), schedule


def _boxed_like(state: PyTree, entries: PyTree) -> PyTree:
    """`entries` in the variables in which an `nnx.Optimizer` keeps `state`."""
    if not any(map(trees.is_variable, jax.tree.leaves(state, is_leaf=trees.is_variable))):
        return entries
    return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(entries))
