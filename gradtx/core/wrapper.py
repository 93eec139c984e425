"""The public way to write a transformation that runs others in its own way."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradtx.core.declarations import PerLeaf, Scalar
from gradtx.core.pair import stage_of
from gradtx.core.plan import Plan, Value
from gradtx.core.runner import Runner
from gradtx.core.stage import Scope, Trait
from gradtx.core.whole import WholeTreeStage
from gradtx.trees import Leaves


class Wrapper(WholeTreeStage):
    """The base class of a transformation that decides how, and whether, others run.

    Subclass it, write `update`, and return an instance from a function under `@gradtx.piece`.
    Arrays for each parameter belong in a child that `leafwise` makes.

    Args:
        *children: The transformations that it runs, numbered from 0 for `Runner.run`.
        scalars: The numbers to keep: a dict from a name to a `Scalar`, or to its initial value.
        keywords: The keywords of `update` that it reads. "*" stands for all.
        gates: Says that it skips steps, with `Runner.run(..., when=)`.
        joins: Says that it follows a `fork`, and gets a dict with a tree for each of these names.
        costly: Says that a skipped step should skip its work too, and not only its result.
        needs_tree: Says that it needs all parameters at once and as they are, as a line search
            does. `packed`, `compress` and `update_in_backward` then refuse it.
        axes: A `MatrixAxes`, if it treats leaves as matrices. `Runner.axes` then has each one's.
        whitens: Says that it amplifies the noise in a matrix, as orthogonalizing does. Under
            `compress`, a momentum before it then gets a finer code.
        branches: Says that it returns a dict with a tree for each of these names, as `fork` does.

    Examples:
        >>> class Patient(gradtx.Wrapper):
        ...     def update(self, updates, runner):
        ...         runner.store("calls", runner.load("calls") + 1)
        ...         return runner.run(0, updates, when=runner.load("calls") > 2)
        >>> @gradtx.piece
        ... def from_third_call(tx):
        ...     return Patient(tx, scalars={"calls": 0}, gates=True)
        >>> tx = from_third_call(gradtx.sgd(1.0))
        >>> jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), jnp.ones(4))[1].tolist()
        [0.0, 0.0, -1.0, -1.0]
    """

    def __init__(
        self,
        *children: Any,
        scalars: Mapping[str, Any] | None = None,
        keywords: Iterable[str] = (),
        gates: bool = False,
        joins: Iterable[str] | None = None,
        costly: bool = False,
        needs_tree: bool = False,
        axes: PerLeaf | None = None,
        whitens: bool = False,
        branches: Iterable[str] | None = None,
    ) -> None:
        shared = {
            name: Scalar(x.initial, True, x.report) if isinstance(x, Scalar) else Scalar(x, True)
            for name, x in (scalars or {}).items()
        }
        said = {
            Trait.GATES: gates,
            Trait.COSTLY: costly,
            Trait.OPAQUE: needs_tree,
            Trait.SHAPED: axes is not None,
            Trait.WHITENS: whitens,
        }
        traits = Trait(sum(trait.value for trait, holds in said.items() if holds))
        super().__init__(*map(stage_of, children), scalars=shared, keywords=keywords, traits=traits)
        self.branches = None if branches is None else tuple(branches)
        self.joins = None if joins is None else tuple(joins)
        self.per_leaf = {} if axes is None else {"axes": axes}

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if Trait.OPAQUE in self.own_traits and scope.complete:
            raise ValueError(
                f"{self} needs the whole gradient, so it cannot update layer by layer."
            )
        if self.per_leaf:
            scope.refuse_parts(True)
        return super().plan(plan, value, scope)

    def update(self, updates: Leaves, runner: Runner) -> Any:
        """The result for `updates`, a dict from paths to arrays.

        Gradients that no rule has touched yet are still in their own dtype, such as bfloat16.
        """
        raise NotImplementedError
