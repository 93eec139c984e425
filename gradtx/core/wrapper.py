"""The public way to write a transformation that runs others in its own way."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradtx.core.declarations import Scalar
from gradtx.core.pair import stage_of
from gradtx.core.runner import Runner
from gradtx.core.stage import Trait
from gradtx.core.whole import WholeTreeStage
from gradtx.trees import Leaves


class Wrapper(WholeTreeStage):
    """The base class of a transformation that decides how, and whether, others run.

    Subclass it, write `update`, and return an instance from a function under `@gradtx.piece`.
    Arrays for each parameter belong in a child that `leafwise` makes.

    Args:
        *children: The transformations that it runs, numbered from 0 for `Runner.run`.
        scalars: The numbers to keep: a dict from a name to a `Scalar`, or to its initial value.
        keywords: The keywords of `update` that it reads.
        gates: Says that it skips steps, with `Runner.run(..., when=)`.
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
        branches: Iterable[str] | None = None,
    ) -> None:
        shared = {
            name: Scalar(x.initial, True, x.report) if isinstance(x, Scalar) else Scalar(x, True)
            for name, x in (scalars or {}).items()
        }
        traits = Trait.GATES if gates else Trait.NONE
        super().__init__(*map(stage_of, children), scalars=shared, keywords=keywords, traits=traits)
        self.branches = None if branches is None else tuple(branches)

    def update(self, updates: Leaves, runner: Runner) -> Any:
        """The result for `updates`, a dict from paths to arrays.

        Gradients that no rule has touched yet are still in their own dtype, such as bfloat16.
        """
        raise NotImplementedError
