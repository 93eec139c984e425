"""The base of stages that are handed whole trees."""

from typing import Any

from gradtx.core.plan import Plan, Value, one_tree, with_branches
from gradtx.core.runner import Runner
from gradtx.core.stage import Scope, Stage


class WholeTreeStage(Stage):
    joins: tuple[str, ...] | None = None  # the branches that it reads; None for one tree
    branches: tuple[str, ...] | None = None  # those that it returns

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if self.joins is None:
            value = one_tree(value, self)
        else:
            value = {name: with_branches(value, self.joins, self)[name] for name in self.joins}
        return plan.add("wrapper", scope, value, plan.fresh(self.branches))  # type: ignore[no-any-return]

    def update(self, updates: Any, runner: Runner) -> Any:
        raise NotImplementedError
