"""Stages that work on the step that is finally taken, wherever they stand in a composition."""

from typing import Literal

from gradtx.core.context import Context
from gradtx.core.execution import WholeTreeStage, execute_on_packs
from gradtx.core.gate import Gate
from gradtx.core.plan import Plan, Register, Value, one_tree
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.trees import Leaves

type Effect = Literal["redirects", "adjusts", "watches"]


class AtTheEnd(Stage):
    def __init__(self, inner: Stage, effect: Effect) -> None:
        super().__init__(inner, traits=Trait.REDIRECTS if effect == "redirects" else Trait.NONE)
        self.only_watches = effect == "watches"

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        return value


class _OnPacks(WholeTreeStage):
    def __init__(self, inside: Scope) -> None:
        super().__init__()
        self.inside = inside

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        return execute_on_packs(updates, ctx, self.inside)


def plan_endings(root: Scope, plan: Plan, value: Register) -> Register:
    """Adds the work of every `at_the_end` under `root`."""
    endings = [(x.stage, x.child(0)) for x in root.walk() if isinstance(x.stage, AtTheEnd)]
    for _, scope in sorted(endings, key=lambda each: each[0].only_watches):
        if any(leaf.packing for leaf in scope.leaves.values()):
            paths = {*leaf.members for leaf in scope.leaves.values()}
            scope = root.only(paths).replace(stage=_OnPacks(scope))
        value = plan.add("merge", scope, (one_tree(scope.plan(plan, value), scope.stage), value))
    return value
