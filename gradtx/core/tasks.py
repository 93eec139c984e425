"""One rule at one step: what it works out for all leaves, and what it then hands each leaf."""

import functools
from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.core.bounds import Box
from gradtx.core.context import Context, next_step
from gradtx.core.declarations import ByLeaf, Keyword, RandomKey, Statistic
from gradtx.core.plan import Operation, Register
from gradtx.core.rules import Rule
from gradtx.numerics import placement, rounding, xla
from gradtx.selectors import Paths
from gradtx.storage import vectors
from gradtx.storage.codecs import Slot
from gradtx.storage.leaves import Condition, hold
from gradtx.storage.store import checked_slot
from gradtx.storage.weights import is_low_precision
from gradtx.trees import Leaves, PyTree

type Keywords = dict[str, Any]

NOT_A_SCHEDULE = (
    "A function among a rule's arguments is read as a schedule, from the step count to a number. "
    "To give the rule the function itself, bind it: functools.partial(rule, {}=...)."
)


class Operands(NamedTuple):
    """The arrays that a rule needs for one leaf, besides its inputs and the parameter."""

    slots: list[Slot]
    shared: Keywords  # keywords that are the same for all leaves
    by_position: Keywords  # keywords with an entry for each parameter of the tree
    own: Keywords  # keywords of this leaf
    is_open: Condition  # the gate, for all leaves
    trains: Condition  # and for this one


class Task:
    def __init__(
        self, operation: Operation, ctx: Context, values: Mapping[Register, Leaves]
    ) -> None:
        self.operation, self.ctx, self.scope = operation, ctx, ctx.scope
        assert isinstance(ctx.scope.stage, Rule)
        self.rule, self.facts = ctx.scope.stage, self.scope.facts()
        self.own: dict[str, dict[str, PyTree]] = {}
        self.by_position: Keywords = {}
        self.offered = {name: self._value(name) for name in self.rule.hyperparameters}
        for name, each in self.rule.hyperparameters.items():
            if isinstance(each, ByLeaf):
                self.by_position[name] = self._factors(each) * self.offered[name]
        self.offered |= self._keywords() | self._statistics(values)
        self.own |= {name: self._bounds(box) for name, box in self.rule.declared(Box).items()}
        self.stored = {name: self._slots(name) for name in self.rule.buffers}
        self.buffers = {self.scope.key(n): x.holds for n, x in self.rule.buffers.items()}
        self.written: dict[str, list[Slot]] = {}

    def _value(self, name: str) -> Any:
        try:
            return self.ctx.value(self.rule.hyperparameters[name])
        except (TypeError, ValueError) as error:
            if callable(self.rule.hyperparameters[name]):
                error.add_note(NOT_A_SCHEDULE.format(name))
            raise

    def _factors(self, each: ByLeaf) -> jax.Array:
        tree, known = self.scope.tree, frozenset(each.factors)
        tree.select(Paths(known, known, ""))  # raises if they are another model's
        return jnp.array([each.factors.get(path, 1) for path in tree.positions], self.scope.dtype)

    def _keywords(self) -> Keywords:
        found = {}
        for name, each in self.rule.declared(Keyword).items():
            given = self.ctx.keyword(each.name, each.default)
            if not each.per_leaf or given is None:
                found[name] = given
                continue
            if self.scope.reshaped:
                raise ValueError(f"{self.rule} reads {each.name}=, which needs whole parameters.")
            arrays = trees.flatten(given)
            trees.match(self.scope.tree.leaves, arrays, each.name)
            self.own[name] = {n: leaf.gather(arrays) for n, leaf in self.scope.leaves.items()}
        return found

    def _bounds(self, box: Box) -> dict[str, tuple[jax.Array, jax.Array]]:
        leaves = self.scope.leaves
        paths = [*leaf.members for leaf in leaves.values()]
        lower, upper = box.sides(self.scope.tree, paths, self.ctx.value)
        return {name: (leaf.gather(lower), leaf.gather(upper)) for name, leaf in leaves.items()}

    def _statistics(self, values: Mapping[Register, Leaves]) -> Keywords:
        found = {}
        for name, register in self.operation.measured.items():
            statistic, terms = self.rule.declared(Statistic)[name], values[register]
            terms = {path: x for path, x in terms.items() if path in self.scope.leaves}
            if statistic.over == "tree":
                found[name] = self.ctx.measure(statistic.kind, terms)
            else:
                measure = functools.partial(self.ctx.measure, statistic.kind)
                self.own[name] = {path: measure({path: x}, path) for path, x in terms.items()}
        return found

    def _slots(self, name: str) -> Mapping[str, Slot]:
        return self.ctx.state.slots(self.scope.key(name), self.scope.mirrors(name))

    def params(self, names: Set[str]) -> Leaves:
        """As they are stored, if that is exact. Each call of the rule widens its own."""
        weights = self.ctx.weights
        own = names & self.scope.leaves.keys() - weights.masters.keys()
        plain = {
            n: x for n, x in (weights.params or {}).items() if n in own and is_low_precision(x)
        }
        wide = self.ctx.params(names - plain.keys())
        return wide | {name: placement.on_device(x) for name, x in plain.items()}

    def prepare(self, present: Set[str]) -> None:
        """Runs the rule's `prepare`, and stores the scalars. `present` leaves have a gradient."""
        rule, ctx = self.rule, self.ctx
        for name in (name for name, scalar in rule.scalars.items() if not scalar.shared):
            vectors.check(self.scope.scalar_key(name), ctx.load(name), self.scope.tree)
        old = {name: ctx.load(name) for name in rule.prepared}
        if self.operation.kind == "term":
            self.offered = (old if rule.shares_scalars else {}) | self.offered
            return
        for name in rule.with_role("learning_rate")[:1]:
            rate = xla.computed(self.offered[name], ctx.load("learning_rate"), next_step(ctx.step))
            ctx.store("learning_rate", rate)
        new = {}
        if rule.count:
            self.by_position["count"] = ctx.load(rule.count)
            new[rule.count] = next_step(self.by_position["count"])
        if rule.prepare and rule.shares_scalars:
            values, shared = self._prepared(old, {})
            self.offered |= values
            for name, value in shared.items():
                ctx.store(name, value)
        elif rule.prepare:
            values, own = jax.vmap(self._prepared)(old, self.by_position)
            self.by_position, new = self.by_position | values, new | own
        for name, each in rule.declared(RandomKey).items():
            paths = self.scope.tree.positions
            self.by_position[name] = rounding.leaf_keys(each.seed, self.by_position["count"], paths)
        if new:
            self._advance(new, present)

    def _prepared(self, old: Keywords, more: Keywords) -> tuple[Keywords, Keywords]:
        rule, offered = self.rule, self.offered | more
        assert rule.prepare is not None
        keywords = {name: x for name, x in offered.items() if name in rule.prepare_wants}
        result = rule.prepare(*(old[name] for name in rule.prepared), **keywords)
        values, *new = result if isinstance(result, tuple) else (result,)
        if len(new) != len(old):
            raise ValueError(
                f"`prepare` of {rule} must return a dict, then its {len(old)} scalars."
            )
        return values, dict(zip(rule.prepared, new, strict=True))

    def _advance(self, scalars: Mapping[str, PyTree], present: Set[str]) -> None:
        """Stores the scalars of the parameters that take this step."""
        paths = [*leaf.members for name, leaf in self.scope.leaves.items() if name in present]
        moving = vectors.mask(self.scope.tree, paths, self.ctx.gate.trains)
        for name, value in scalars.items():
            self.ctx.store(name, hold(moving, value, self.ctx.load(name)))

    @functools.cached_property
    def shared(self) -> Keywords:
        """The keywords that are made of arrays, and so are operands of the compiled function."""
        return {
            name: x
            for name, x in self.offered.items()
            if {isinstance(each, jax.Array) for each in jax.tree.leaves(x)} == {True}
        }

    def kind(self, name: str) -> Hashable:
        """Equal for leaves that the rule treats alike, their operands aside."""
        leaf = self.scope.leaves.get(name)
        return leaf and (leaf.shape, *(said[name] for said in self.facts.values()))

    def operands(self, name: str) -> Operands:
        slots = [self._slot(buffer, name) for buffer in self.rule.buffers]
        own = {keyword: each[name] for keyword, each in self.own.items() if name in each}
        gate = self.ctx.gate
        conditions = (gate.is_open, gate.of(self.scope.leaves[name])) if slots else (None, None)
        return Operands(slots, self.shared, self.by_position, own, *conditions)

    def _slot(self, buffer: str, name: str) -> Slot:
        key, declared = self.scope.key(buffer), self.rule.buffers[buffer]
        shape = None if callable(declared.initial) else self.scope.leaves[name].shape
        slot = checked_slot(self.stored[buffer], key, name, shape)
        self.scope.compression.check(key, slot, declared.fewest_bits)
        return slot

    def finish(self) -> None:
        for index, name in enumerate(self.rule.buffers if self.written else ()):
            slots = {path: each[index] for path, each in self.written.items()}
            self.ctx.state.save_slots(self.scope.key(name), slots)
