"""One rule at one step: what it works out for all leaves, and what it then hands each leaf."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.core.context import Context, next_step
from gradtx.core.declarations import Keyword, RandomKey, Statistic
from gradtx.core.plan import Operation, Register
from gradtx.core.rules import Rule
from gradtx.numerics import xla
from gradtx.storage import codecs
from gradtx.storage.codecs import Slot
from gradtx.storage.leaves import hold
from gradtx.storage.store import MEND
from gradtx.trees import Leaves


class Operands(NamedTuple):
    """The arrays that a rule needs for one leaf, besides its inputs and the parameter."""

    slots: list[Slot]
    shared: dict[str, Any]  # keywords that are the same for all leaves
    by_position: dict[str, Any]  # keywords with an entry for each parameter of the tree
    own: dict[str, Any]  # keywords of this leaf
    go: Any
    live: Any


class Task:
    def __init__(
        self, operation: Operation, ctx: Context, values: Mapping[Register, Leaves]
    ) -> None:
        self.operation, self.ctx, self.scope = operation, ctx, ctx.scope
        self.rule: Rule = operation.scope.stage
        self.facts = self.rule.facts(self.scope)
        self.own: dict[str, Leaves] = {}
        offered = {name: ctx.value(x) for name, x in self.rule.hyperparameters.items()}
        offered |= self._keywords() | self._statistics(values)
        for name, each in self.rule.declared(RandomKey).items():
            is_int = jnp.issubdtype(jax.typeof(each.seed).dtype, jnp.signedinteger)
            offered[name] = jax.random.key(each.seed) if is_int else jnp.asarray(each.seed)
        self.by_position: dict[str, Any] = {}
        self.offered = offered
        self.stored = {name: self._slots(name) for name in self.rule.buffers}
        self.buffers = {self.scope.key(n): x.holds for n, x in self.rule.buffers.items()}
        self.written: dict[str, list[Slot]] = {}

    def _keywords(self) -> dict[str, Any]:
        found = {}
        for name, each in self.rule.declared(Keyword).items():
            given = self.ctx.keyword(each.name, each.default)
            if not each.per_leaf or given is None:
                found[name] = given
                continue
            if self.scope.reshaped or self.ctx.complete:
                raise ValueError(f"{self.rule} reads {each.name}=, which needs whole parameters.")
            arrays = trees.flatten(given)
            trees.match(self.scope.tree.leaves, arrays, each.name)
            self.own[name] = {n: leaf.gather(arrays) for n, leaf in self.scope.leaves.items()}
        return found

    def _statistics(self, values: Mapping[Register, Leaves]) -> dict[str, Any]:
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

    def prepare(self, present: Any) -> None:
        """Runs the rule's `prepare`, and stores the scalars. `present` leaves have a gradient."""
        rule, ctx = self.rule, self.ctx
        old = {name: ctx.load(name) for name in rule.prepared}
        if self.operation.kind == "term":
            self.offered = (old if rule.shares_scalars else {}) | self.offered
            return
        for name in rule.with_role("learning_rate")[:1]:
            rate = xla.computed(self.offered[name], ctx.load("learning_rate"), ctx.step)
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
            # A state of format 1 or 2 has one number for all parameters.
            is_vector = any(x.ndim for x in jax.tree.leaves((old, self.by_position)))
            run = jax.vmap(self._prepared) if is_vector else self._prepared
            values, own = run(old, self.by_position)
            self.by_position, new = self.by_position | values, new | own
        for name, value in new.items():
            before = ctx.load(name)
            ctx.store(name, hold(self._moving(present, name, before), value, before))

    def _prepared(self, old: dict[str, Any], more: dict[str, Any]) -> Any:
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

    def _moving(self, present: Any, name: str, before: Any) -> Any:
        """For each parameter of the tree, whether its scalars move on. None is all."""
        tree, live = self.scope.tree, self.ctx.live
        paths = [p for n, leaf in self.scope.leaves.items() if n in present for p in leaf.members]
        resting = [path for path in paths if path in live]
        key, size = self.scope.scalar_key(name), np.shape(jax.tree.leaves(before)[0])
        if size == ():
            absent = self.scope.leaves.keys() - present
            if (
                resting
                or self.ctx.complete
                or any(np.ndim(tree.leaves.get(path, [])) for path in absent)
            ):
                raise ValueError(
                    f"The state's {key!r} is from gradtx 0.2 or earlier, and has one count for all "
                    "parameters, but these do not all train at once. Restore the checkpoint with "
                    "no target, and pass it through gradtx.carry_over(state, tx, params)."
                )
            return None
        if size != (max(len(tree.positions), 1),):
            raise ValueError(
                f"The state's {key!r} is for a tree of {size[0]} leaves, but this one has "
                f"{len(tree.positions)}. Pass the same params to update as to init. {MEND}"
            )
        moving = np.zeros(size, bool)
        moving[[tree.positions[path] for path in paths]] = True
        if not resting:
            return None if moving.all() else jnp.asarray(moving)
        where = np.array([tree.positions[path] for path in resting])
        return jnp.asarray(moving).at[where].set(jnp.stack([live[path] for path in resting]))

    @functools.cached_property
    def shared(self) -> dict[str, Any]:
        """The keywords that are arrays, and so are operands of the compiled function."""
        return {name: x for name, x in self.offered.items() if isinstance(x, jax.Array)}

    def kind(self, name: str) -> Hashable:
        """Equal for leaves that the rule treats alike, their operands aside."""
        leaf = self.scope.leaves.get(name)
        return leaf and (leaf.shape, *(said[name] for said in self.facts.values()))

    def operands(self, name: str) -> Operands | None:
        if name not in self.scope.leaves:
            return None
        slots = [self._checked(buffer, name) for buffer in self.rule.buffers]
        own = {keyword: each[name] for keyword, each in self.own.items() if name in each}
        gates = (self.ctx.go, self.ctx.liveness(name)) if slots else (None, None)
        return Operands(slots, self.shared, self.by_position, own, *gates)

    def _checked(self, buffer: str, name: str) -> Slot:
        key, leaf, slot = (
            self.scope.key(buffer),
            self.scope.leaves[name],
            self.stored[buffer].get(name),
        )
        if slot is None:
            raise ValueError(
                f"The state's {key!r} has nothing for {name!r}, so it was made for other "
                f"parameters. {MEND}"
            )
        declared = self.rule.buffers[buffer]
        if not callable(declared.initial) and np.shape(slot.values) != leaf.shape:
            raise ValueError(
                f"The gradient of {name!r} has shape {leaf.shape}, "
                f"but the state's {key!r} has shape {np.shape(slot.values)} there."
            )
        if slot.is_coded:
            allowed, found = declared.storage(self.scope.storage), slot.values.dtype.name
            if codecs.FORMATS.index(found) < codecs.FORMATS.index(allowed):
                raise ValueError(
                    f"The state's {key!r} is {found}, but this optimizer keeps it in {allowed}. "
                    "Convert it with gradtx.carry_over(state, tx, params)."
                )
        return slot

    def finish(self) -> None:
        for index, name in enumerate(self.rule.buffers if self.written else ()):
            slots = {path: each[index] for path, each in self.written.items()}
            self.ctx.state.save_slots(self.scope.key(name), slots)
