"""Runs a plan: stretches of rules leaf by leaf, and wrappers in between.

A gate is `where`, not `cond`, for all but costly stages, since XLA copies the whole state into and
out of a branch. Each value is held back where it is stored.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.context import Context
from gradtx.core.lifting import run_stretch
from gradtx.core.plan import Operation, Plan, Register, Value, one_tree, registers
from gradtx.core.stage import Trait
from gradtx.numerics import placement
from gradtx.storage.leaves import both, zero_unless
from gradtx.trees import Leaves, listed


@dataclasses.dataclass
class Runner(Context):
    """What a `Wrapper` gets in `update`: the means to run its children, and to keep its state.

    Trees are flat dicts from a path to an array, and have only the leaves that got a gradient. The
    methods are `run`, `buffer`, `load`, `store`, `value`, `keyword`, `measure`, `params`,
    `param_dtype` and `tree`. The attributes are `step`, `dtype`, `keywords` and `axes`. gradtx
    makes the runner; `Wrapper` has an example.
    """

    taken: Any = None  # whether the gates that have run so far let the step happen

    def run(
        self,
        child: int,
        updates: Leaves,
        *,
        when: Any = None,
        lazily: bool = False,
        keywords: Mapping[str, Any] | None = None,
        salt: Any = None,
    ) -> Leaves:
        """The result of the wrapper's `child`-th transformation.

        Unless `when`, the result is zeros, the child's state stays as it is, the stages after the
        wrapper rest too, and the step is not counted. `lazily` then also skips the work of a
        costly child. `keywords` are added to the caller's. `salt` is an int that tells apart the
        runs of one step, so that compressed state rounds differently in each.
        """
        scope = self.scope.child(child)
        more = {"keywords": {**self.keywords, **(keywords or {})}, "live": dict(self.live)}
        inner = self.at(scope, taken=None, salt=self.salt if salt is None else salt, **more)
        if lazily and Trait.COSTLY in scope.stage.traits and not scope.complete:
            result = inner._in_branch(when, updates)
        else:
            inner.go = both(self.go, when)
            result = {name: zero_unless(when, x) for name, x in inner.execute(updates).items()}
        self.taken, self.live = both(self.taken, both(when, inner.taken)), inner.live
        return result

    def buffer(self, child: int, name: str) -> Leaves:
        """A child's buffer as it is now, in full precision. `name` is a key like "m/momentum"."""
        scope = self.scope.child(child)
        for each in scope.walk():
            for own in each.stage.buffers:
                if each.key(own) == scope.keys.get(name):
                    return self.state.values(each.key(own), each.mirrors(own))
        names = listed(key for key, buffer in scope.stage.names.items() if buffer)
        raise ValueError(f"{scope.stage} has no buffer {name!r}. It has: {names or 'none'}.")

    @property
    def axes(self) -> Mapping[str, Any]:
        """Each leaf's matrix axes, if the wrapper was given `axes=`."""
        return self.scope.facts()["axes"]

    def param_dtype(self, name: str) -> Any:
        """The dtype in which the caller holds a parameter."""
        return jax.typeof(self.scope.tree.leaves[self.scope.leaves[name].members[0]]).dtype

    def execute(self, updates: Leaves) -> Leaves:
        """The result of this scope's stage."""
        plan = Plan()
        values = {plan.fresh(): updates}
        result = one_tree(self.scope.plan(plan, 0), "The end of a transformation")
        stretch: list[Operation] = []
        for index, operation in enumerate(plan.operations):
            if operation.kind == "wrapper" or operation.measured:
                self._flush(stretch, values, plan.operations[index:], result)
            if operation.kind == "wrapper":
                self._delegate(operation, values)
            else:
                stretch.append(operation)
        self._flush(stretch, values, [], result)
        # What follows a gate may add to its zeros, as weight decay does.
        taken = self.taken if len(plan.operations) > 1 else None
        return {name: zero_unless(taken, x) for name, x in values[result].items()}

    def _flush(
        self, stretch: list[Any], values: Any, later: Sequence[Operation], result: int
    ) -> None:
        if stretch:
            run_stretch(stretch, self, values, {result}.union(*(each.reads() for each in later)))
            stretch.clear()

    def _delegate(self, operation: Operation, values: dict[Register, Leaves]) -> None:
        def covered(register: Register) -> Leaves:
            return {n: x for n, x in values[register].items() if n in operation.scope.leaves}

        runner = self.at(operation.scope, taken=None, live=dict(self.live))
        result = operation.scope.stage.update(jax.tree.map(covered, operation.inputs), runner)
        output: Value = operation.output
        trees = [result[name] for name in output] if isinstance(output, dict) else [result]
        values |= zip(registers(output), trees, strict=True)
        self.go, self.taken = both(self.go, runner.taken), both(self.taken, runner.taken)
        self.live = runner.live

    def _in_branch(self, when: jax.Array, updates: Leaves) -> Leaves:
        """`execute`, which does not run at all unless `when`."""
        like, state = jax.tree.map(placement.widen, updates), self.state

        def current(scalars: Any, buffers: Any) -> Any:
            slots = {key: {name: state.slot(key, name) for name in buffers[key]} for key in buffers}
            return {key: state.load(key) for key in scalars}, slots

        @jax.jit
        def run() -> Any:
            inner = self.at(self.scope, state=state.branch(), live=dict(self.live))
            result = inner.execute(updates)
            changes = inner.state.scalars, inner.state.buffers
            typed = jax.tree.map(placement.conform, (result, changes), (like, current(*changes)))
            return *typed, (inner.taken, inner.live)

        _, changes, gates = run.eval_shape()
        opened = jax.tree.map(lambda _: jnp.array(True), gates)
        skipped = jax.tree.map(jnp.zeros_like, like), current(*changes), opened
        result, (scalars, buffers), (self.taken, self.live) = jax.lax.cond(
            when, run, lambda: skipped
        )
        state.scalars |= scalars
        for key, slots in buffers.items():
            state.save_slots(key, slots)
        return result  # type: ignore[no-any-return]
