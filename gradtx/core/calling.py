"""One rule on one leaf: its arguments are put together, and its results are checked."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.declarations import LayerIndex, Recomputed, Statistic
from gradtx.core.rules import asked_for
from gradtx.core.stage import Trait
from gradtx.core.tasks import NOT_A_SCHEDULE, Keywords, Operands, Task
from gradtx.numerics import norms, placement, xla
from gradtx.storage.leaves import Condition, both
from gradtx.trees import PyTree

type Arrays = list[PyTree]  # a rule's inputs, or its buffers


class Source(NamedTuple):
    """An input of a rule."""

    value: PyTree
    again: Callable[[], PyTree]  # computes it a second time, in a way that XLA keeps apart
    in_memory: bool
    afresh: Callable[[], PyTree]  # the same as `again`, but from no new buffer


class RuleCall:
    def __init__(
        self,
        task: Task,
        name: str,
        operands: Operands,
        positions: Array | None,
        param: Array | None,
        sources: list[Source],
    ) -> None:
        """`positions` are those of the leaf's members among all the parameters."""
        self.task, self.rule, self.leaf = task, task.rule, task.scope.leaves[name]
        self.operands, self.positions, self.sources = operands, positions, sources
        self.param = param
        self.is_mapped = self.leaf.packing == "stack" and Trait.SHAPED in self.rule.traits
        facts: Keywords = {keyword: said[name] for keyword, said in task.facts.items()}
        self.fixed = task.offered | facts
        self.shared = jax.tree.map(self._as_wide_as_leaf, operands.shared)
        self.own = jax.tree.map(self._wide, {"param": param} | operands.own)
        self.own |= {n: self._entry(x) for n, x in operands.by_position.items()}
        self.own |= {
            n: sources[0].again() for n, x in self.rule.declared(Recomputed).items() if not x.lazily
        }

    def _wide(self, x: Array) -> Array:
        is_low_precision = x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating)
        return placement.cast(x, self.leaf.dtype) if is_low_precision else placement.on_device(x)

    def _as_wide_as_leaf(self, x: Array) -> Array:
        """Keeps one float64 leaf from widening the arithmetic of the others."""
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(placement.real(self.leaf.dtype)) if is_float else x

    def _entry(self, x: Array) -> Array:
        assert self.positions is not None
        x = self.leaf.by_element(self._as_wide_as_leaf(xla.entry(x, self.positions)))
        is_aligned = self.is_mapped or not x.ndim
        return x if is_aligned else jnp.expand_dims(x, range(1, len(self.leaf.shape)))

    def keeps(self) -> Condition:
        """Where the new buffers replace the old ones."""
        return both(self.operands.is_open, self.leaf.by_element(self.operands.trains))

    def run(self, old: Arrays) -> PyTree:
        """The update and the new buffers."""
        return self._invoke(jax.tree.map(self._wide, [each.value for each in self.sources]), old)

    def run_again(self, old: Arrays) -> PyTree:
        return self._invoke([each.again() for each in self.sources], old)

    def update_again(self) -> PyTree:
        return self.run_again([])[0]

    def afresh(self) -> tuple[PyTree, PyTree]:
        """The first input and the parameter, for a `Recomputed` that is lazy."""
        return self.sources[0].afresh(), jax.tree.map(self._wide, self.param)

    def _invoke(self, inputs: Arrays, old: Arrays) -> PyTree:
        second = [each.again() for each in self.sources] if self.rule.measures_leaves else []
        arguments = inputs, old, self.own, second, self.shared
        if Trait.SHAPED not in self.rule.traits:
            return self._on_one_array(*arguments)
        each = self._on_one_array
        each = jax.vmap(each, (0, 0, 0, 0, None)) if self.is_mapped else each
        alike = [x for x in inputs if getattr(x, "shape", None) == self.leaf.shape]
        like = alike[0] if alike else np.broadcast_to(np.float32(0), self.leaf.shape)
        return placement.auto_sharded(each, *arguments, like=(like, old))

    def _on_one_array(
        self, inputs: Arrays, old: Arrays, own: Keywords, second: Arrays, shared: Keywords
    ) -> PyTree:
        rule, shape = self.rule, self.leaf.shape[self.is_mapped :]
        offered = self.fixed | shared | own
        if name := self.task.operation.statistic:
            return self._term(rule.declared(Statistic)[name], inputs, old, offered), old
        for name in (name for name, x in rule.declared(Recomputed).items() if x.lazily):
            # Inside `vmap` or `auto_sharded`, the sources are no longer what the rule sees.
            is_inside = (
                self.is_mapped or jax.typeof(self.sources[0].value).sharding.mesh.explicit_axes
            )
            offered[name] = (lambda: (inputs[0], own["param"])) if is_inside else self.afresh
        for name in rule.declared(LayerIndex):
            offered[name] = jnp.expand_dims(jnp.arange(shape[0]), range(1, len(shape)))
        for name, statistic in rule.declared(Statistic).items():
            if name not in offered:
                offered[name] = self._measured(statistic, inputs, second, old, offered)
        keywords = {name: x for name, x in offered.items() if name in rule.wants}
        try:
            outputs = rule.function(*inputs, *old, **keywords)
        except TypeError as error:
            functions = [n for n in keywords if callable(rule.hyperparameters.get(n))]
            if functions and "not callable" in str(error):
                raise TypeError(NOT_A_SCHEDULE.format(" or ".join(functions))) from error
            raise
        update, *new = outputs if isinstance(outputs, tuple) else (outputs,)
        want, have = (shape, *jax.tree.map(jnp.shape, old)), jax.tree.map(jnp.shape, (update, *new))
        if have != want:
            raise ValueError(
                f"{rule} must return the update and then its {len(old)} buffers, "
                f"with shapes {want}, but returned shapes {have}."
            )
        return update, new

    def _branch(self, statistic: Statistic) -> int:
        return 0 if statistic.of is None else (self.rule.branches or []).index(statistic.of)  # type: ignore[arg-type]

    def _term(self, statistic: Statistic, inputs: Arrays, old: Arrays, offered: Keywords) -> PyTree:
        if callable(statistic.of):
            wants = asked_for(statistic.of, len(inputs) + len(old))
            return statistic.of(*inputs, *old, **{n: x for n, x in offered.items() if n in wants})
        return offered["param"] if statistic.of == "param" else inputs[self._branch(statistic)]

    def _measured(
        self, statistic: Statistic, inputs: Arrays, second: Arrays, old: Arrays, offered: Keywords
    ) -> Array:
        is_plain = not callable(statistic.of)
        in_memory = is_plain and (
            statistic.of == "param" or self.sources[self._branch(statistic)].in_memory
        )
        x = self._term(statistic, inputs if in_memory else second, old, offered)
        axes = tuple(range(1, x.ndim)) if statistic.over == "layer" else None
        if statistic.kind == "sum":
            return jnp.sum(x.real, axes, keepdims=axes is not None)
        if statistic.kind == "max":
            top = norms.largest(jnp.abs(x), tuple(range(x.ndim)) if axes is None else axes)
            return jnp.expand_dims(top, axes or ())
        # A parameter's norm needs no gradient, so it is never cut into layers.
        with placement.by_layer(
            placement.by_layer.value and (statistic.of != "param" or bool(axes))
        ):
            size = norms.stored_norm(x) if in_memory and axes is None else norms.norm(x, axes)
        return size / math.sqrt(x.size // size.size) if statistic.kind == "rms" else size
