"""Running a transformation in another basis than the parameters'."""

import copy
import functools
from collections.abc import Hashable, Mapping

import jax
from jax.typing import DTypeLike

from gradtx.arguments.calls import Function
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.plan import Plan, Value, one_tree, with_branches
from gradtx.core.rules import Rule, asked_for
from gradtx.core.stage import Scope, Stage
from gradtx.storage.keys import BASIS, companion
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree


class InBasis(Stage):
    """Its children are the rule that keeps the basis, and the transformation."""

    def __init__(
        self,
        tracker: Rule,
        inner: Stage,
        project: Function,
        restore: Function,
        lag: bool,
        by: str | None,
    ) -> None:
        if any(isinstance(each, Rule) and each.reads_param for each in inner.descendants()):
            raise ValueError(f"{inner} reads the parameters, which are not in the other basis.")
        super().__init__(tracker, inner)
        self.tracker, self.lag, self.by = tracker, lag, by
        self.project = Rule(project, None, tracker.per_leaf, makes_step=False)
        self.restore = Rule(restore, None, tracker.per_leaf, makes_step=False)

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        return {companion(scope.state_keys[n], BASIS): None for n, x in self.names.items() if x}

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        if index == 0 or scope.keeps_params:
            return scope
        facts = scope.replace(stage=self.project).facts()

        @functools.cache
        def projected(shape: tuple[int, ...], dtype: DTypeLike, *said: Hashable) -> tuple[int, ...]:
            def given(function: Function) -> Function:
                pairs = zip(facts, said, strict=True)
                return functools.partial(
                    function, **{n: x for n, x in pairs if n in asked_for(function, 0)}
                )

            def project(x: jax.Array) -> PyTree:
                (basis,) = self.tracker.buffers.values()
                return given(self.project.function)(x, given(basis.initial)(x))

            return jax.eval_shape(project, jax.ShapeDtypeStruct(shape, dtype)).shape  # type: ignore[no-any-return]

        def smaller(name: str, leaf: Leaf) -> Leaf:
            members = int(leaf.packing == "stack")
            own = projected(
                leaf.shape[members:], leaf.dtype, *(said[name] for said in facts.values())
            )
            return copy.replace(leaf, shape=leaf.shape[:members] + own)

        leaves = {name: smaller(name, leaf) for name, leaf in scope.leaves.items()}
        reshaped = any(leaves[name].shape != leaf.shape for name, leaf in scope.leaves.items())
        return scope.replace(leaves=leaves, reshaped=scope.reshaped or reshaped)

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        gradient = (
            one_tree(value, self)
            if self.by is None
            else with_branches(value, [self.by], self)[self.by]
        )
        basis, inside = plan.fresh(), scope.child(1)
        exposed = {"before" if self.lag else "after": basis}
        self.tracker.plan_on(plan, (gradient,), scope.child(0), exposed=exposed)

        def project(x: int) -> int:
            return self.project.plan_on(plan, (x, basis), inside.replace(stage=self.project))

        result = one_tree(inside.plan(plan, jax.tree.map(project, value)), self)
        return self.restore.plan_on(
            plan, (result, basis, gradient), scope.replace(stage=self.restore)
        )


@piece
def in_basis(
    tx: GradientTransformation,
    basis: Mapping[str, object],
    track: Function,
    project: Function,
    restore: Function,
    *,
    by: str | None = None,
    lag: bool = False,
    **arguments: object,
) -> Stage:
    """Projects each leaf, runs a transformation on the results, and projects back.

    The projected leaves may be smaller, and the buffers of `tx` then are too. SOAP and GaLore are
    made this way. All three functions are for one array, and may name a `MatrixAxes` argument.

    Args:
        tx: The transformation to run in the basis. It cannot read the parameters.
        basis: A dict of one name, with a function from the parameter to its first basis, or a
            `Buffer` of such a function.
        track: `track(g, basis, ...)` returns `(g, the next basis)`, as a rule of `leafwise` does.
        project: `project(x, basis)` takes an array into the basis.
        restore: `restore(y, basis, g)` takes one back, to the shape of `g`.
        by: If the input is the record of a `fork`, the branch that `track` gets. All are projected.
        lag: Uses the basis from before this step's gradient.
        **arguments: What `track` gets by keyword, as in `leafwise`.

    Examples:
        >>> tx = gradtx.in_basis(
        ...     gradtx.momentum(0.9),
        ...     {"direction": lambda p: jnp.ones(p.shape[0])},
        ...     track=lambda g, basis: (g, basis),
        ...     project=lambda x, basis: basis @ x,
        ...     restore=lambda y, basis, g: jnp.outer(basis, y),
        ... )
        >>> tx.init({"w": jnp.ones((100, 8))})["momentum"]["w"].shape
        (8,)
    """
    tracker = Rule(track, basis, arguments, makes_step=False, costly=True)
    if [callable(buffer.initial) for buffer in tracker.buffers.values()] != [True]:
        raise ValueError("basis needs one entry, with a function that makes the first basis.")
    tracker.refuse_unread(project, restore)
    return InBasis(tracker, stage_of(tx), project, restore, lag, by)
