"""One rule on one leaf: its arguments are put together, and its results are checked."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.declarations import LayerIndex, Recomputed, Statistic
from gradtx.core.rules import asked_for
from gradtx.core.stage import Trait
from gradtx.core.tasks import Operands, Task
from gradtx.numerics import norms, placement, rounding, xla
from gradtx.storage.leaves import both


class Identity(NamedTuple):
    """What tells a leaf from the others of its kind."""

    positions: Any  # of its members among all the parameters
    seed: rounding.Seed | None
    first_layer: Any


class Source(NamedTuple):
    """An input of a rule."""

    value: Any
    again: Callable[[], Any]  # computes it a second time, in a way that XLA keeps apart
    in_memory: bool


class RuleCall:
    def __init__(
        self,
        task: Task,
        name: str,
        operands: Operands,
        identity: Identity,
        param: Any,
        sources: list[Source],
    ) -> None:
        self.task, self.rule, self.leaf = task, task.rule, task.scope.leaves[name]
        self.operands, self.identity, self.sources = operands, identity, sources
        self.is_mapped = self.leaf.packing == "stack" and Trait.SHAPED in self.rule.traits
        facts: dict[str, Any] = {keyword: said[name] for keyword, said in task.facts.items()}
        self.fixed = task.offered | facts
        self.shared = jax.tree.map(self._as_wide_as_leaf, operands.shared)
        self.own = jax.tree.map(self._wide, {"param": param} | operands.own)
        self.own |= {n: self._entry(x) for n, x in operands.by_position.items()}
        self.own |= {n: sources[0].again() for n in self.rule.declared(Recomputed)}

    def _wide(self, x: Any) -> Any:
        is_low_precision = x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating)
        return placement.cast(x, self.leaf.dtype) if is_low_precision else placement.on_device(x)

    def _as_wide_as_leaf(self, x: Any) -> Any:
        """Keeps one float64 leaf from widening the arithmetic of the others."""
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(placement.real(self.leaf.dtype)) if is_float else x

    def _entry(self, x: Any) -> Any:
        at = self.identity.positions
        x = xla.entry(x, at) if x.ndim else jnp.broadcast_to(x, at.shape)
        x = self.leaf.by_element(self._as_wide_as_leaf(x))
        return (
            x
            if self.is_mapped or not x.ndim
            else jnp.expand_dims(x, range(1, len(self.leaf.shape)))
        )

    def keeps(self) -> Any:
        """Where the new buffers replace the old ones. None is everywhere."""
        live = self.operands.live
        return both(self.operands.go, None if live is None else self.leaf.by_element(live))

    def run(self, old: list[Any]) -> Any:
        """The update and the new buffers."""
        return self._invoke(jax.tree.map(self._wide, [each.value for each in self.sources]), old)

    def run_again(self, old: list[Any]) -> Any:
        return self._invoke([each.again() for each in self.sources], old)

    def update_again(self) -> Any:
        return self.run_again([])[0]

    def _invoke(self, inputs: list[Any], old: list[Any]) -> Any:
        second = [each.again() for each in self.sources] if self.rule.measures_leaves else None
        arguments = inputs, old, self.own, second, self.shared
        if Trait.SHAPED not in self.rule.traits:
            return self._on_one_array(*arguments)
        each = self._on_one_array
        each = jax.vmap(each, (0, 0, 0, 0, None)) if self.is_mapped else each
        alike = [x for x in inputs if getattr(x, "shape", None) == self.leaf.shape]
        like = alike[0] if alike else np.broadcast_to(np.float32(0), self.leaf.shape)
        return placement.auto_sharded(each, *arguments, like=(like, old))

    def _on_one_array(
        self, inputs: list[Any], old: list[Any], own: Any, second: Any, shared: Any
    ) -> Any:
        rule, shape = self.rule, self.leaf.shape[self.is_mapped :]
        offered = self.fixed | shared | own
        if name := self.task.operation.statistic:
            return self._term(rule.declared(Statistic)[name], inputs, old, offered), old
        for name in rule.declared(LayerIndex):
            first = 0 if self.identity.first_layer is None else self.identity.first_layer
            offered[name] = jnp.expand_dims(first + jnp.arange(shape[0]), range(1, len(shape)))
        for name, statistic in rule.declared(Statistic).items():
            if name not in offered:
                offered[name] = self._measured(statistic, inputs, second, old, offered)
        outputs = rule.function(
            *inputs, *old, **{n: x for n, x in offered.items() if n in rule.wants}
        )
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

    def _term(self, statistic: Statistic, inputs: Any, old: Any, offered: Any) -> Any:
        if callable(statistic.of):
            wants = asked_for(statistic.of, len(inputs) + len(old))
            return statistic.of(*inputs, *old, **{n: x for n, x in offered.items() if n in wants})
        return offered["param"] if statistic.of == "param" else inputs[self._branch(statistic)]

    def _measured(
        self, statistic: Statistic, inputs: Any, second: Any, old: Any, offered: Any
    ) -> Any:
        is_plain = not callable(statistic.of)
        in_memory = is_plain and (
            statistic.of == "param" or self.sources[self._branch(statistic)].in_memory
        )
        x = self._term(statistic, inputs if in_memory else second, old, offered)
        if statistic.kind == "sum":
            return jnp.sum(x.real)
        size = (norms.stored_norm if in_memory else norms.norm)(x)
        return size / math.sqrt(x.size) if statistic.kind == "rms" else size
