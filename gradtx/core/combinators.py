"""Putting transformations together: in series, side by side, on some leaves, under a name."""

from collections.abc import Iterator

from gradtx.arguments.calls import bracket
from gradtx.core import orders
from gradtx.core.declarations import Buffer
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.plan import Plan, Register, Value, one_tree, with_branches
from gradtx.core.rules import limited
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.selectors import Selector
from gradtx.storage import keys


class Chain(Stage):
    def renamed(self, name: str, buffer: Buffer | None) -> str:
        # After the learning rate a momentum sums steps, which must never be read as gradients.
        is_late = buffer and buffer.holds == "gradients" and Trait.STEPS in self.traits
        return keys.of_steps(name) if is_late else name

    def _links(self) -> Iterator[Stage]:
        for child in self.children:
            if isinstance(child, Chain) and child.shown.function in (chain, identity):
                yield from child._links()
            else:
                yield child

    def __repr__(self) -> str:
        if not hasattr(self, "shown") or self.shown.function is not chain:
            return super().__repr__()
        links = [repr(link) for link in self._links()]
        return links[0] if len(links) == 1 else bracket("chain(", links, ")")


@piece
def chain(*transforms: GradientTransformation) -> Stage:
    """Runs transformations in series: each one gets the result of the one before.

    Args:
        *transforms: The transformations. Any of them may be Optax's.

    Examples:
        >>> gradtx.chain(gradtx.clip(1.0), gradtx.trace(0.9), gradtx.scale_by_learning_rate(0.1))
        chain(clip(1.0), trace(0.9), scale_by_learning_rate(learning_rate=0.1))
    """
    stage = Chain(*map(stage_of, transforms))
    orders.check(stage)
    return stage


class Fork(Stage):
    def __init__(self, branches: dict[str, GradientTransformation], *, splits: bool) -> None:
        if not branches:
            raise ValueError("Name at least one branch, as in fork(m=momentum(0.9)).")
        stages = map(stage_of, branches.values())
        super().__init__(*stages, folders=list(branches))
        self.branches, self.splits = list(branches), splits
        _refuse_gates(self, "in a branch of a fork")

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if self.splits and isinstance(value, dict):  # each branch gets the whole record
            inputs = limited(plan, value, scope) if Trait.SQUARES in self.traits else value
            return {name: self._branch(plan, name, inputs, scope) for name in self.branches}
        if self.splits:
            record = dict.fromkeys(self.branches, one_tree(value, self))
        else:
            record = with_branches(value, self.branches, self)
        if Trait.SQUARES in self.traits:
            # For every branch: were only the second moment limited, Adam's ratio would explode.
            pairs = zip(self.branches, self.children, strict=True)
            bare = [name for name, child in pairs if self.splits and not child.names]
            record = limited(plan, record, scope, apart=bare)
        return record | {n: self._branch(plan, n, record[n], scope) for n in self.branches}

    def _branch(self, plan: Plan, name: str, value: Value, scope: Scope) -> Register:
        result = scope.child(self.branches.index(name)).plan(plan, value)
        return one_tree(result, f"The end of branch {name!r}")


@piece
def fork(**branches: GradientTransformation) -> Stage:
    """Gives several transformations the same input, side by side.

    The output is a record: one named tree for each branch. A join, such as `divide_by_root`, makes
    one tree of it again. If a branch keeps squares, all of them see float32 input limited to ±2⁶⁰,
    so that no square overflows.

    Args:
        **branches: A transformation for each name.

    Examples:
        >>> rms = gradtx.chain(
        ...     gradtx.fork(m=gradtx.identity(), v=gradtx.second_moment(0.75)),
        ...     gradtx.divide_by_root(0.0),
        ... )
        >>> float(rms.update(8.0, rms.init(0.0))[0])
        2.0
    """
    return Fork(branches, splits=True)


@piece
def along(**branches: GradientTransformation) -> Stage:
    """Continues some branches of a `fork`, and passes the others through.

    Args:
        **branches: A transformation for each branch that goes on.

    Examples:
        >>> belief = gradtx.chain(
        ...     gradtx.fork(m=gradtx.momentum(0.9), g=gradtx.identity()),
        ...     gradtx.join(lambda g, m: g - m, into="v"),
        ...     gradtx.along(v=gradtx.second_moment(0.999)),
        ...     gradtx.divide_by_root(1e-8),
        ... )
    """
    return Fork(branches, splits=False)


def _refuse_gates(stage: Stage, place: str) -> None:
    if Trait.GATES in stage.traits:
        raise ValueError(
            f"accumulate and the guards decide whether a step is taken, so they cannot be {place}. "
            "Wrap the whole in them, or use partition, whose groups count their own steps."
        )


class Masked(Stage):
    def __init__(self, inner: Stage, mask: Selector) -> None:
        super().__init__(inner)
        self.mask = mask

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        return scope.only(scope.tree.once(self, lambda: scope.tree.select(self.mask)))

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        chosen = scope.child(0)
        result = one_tree(chosen.plan(plan, value := one_tree(value, self)), self)
        return plan.add("merge", chosen, (result, value))


@piece
def masked(inner: GradientTransformation, mask: Selector) -> Stage:
    """Applies a transformation to some parameters, and passes the others' input through unchanged.

    To give the others no update at all, use `freeze`.

    Args:
        inner: The transformation.
        mask: The parameters that get it: a glob, or any other selector.

    Examples:
        >>> tx = gradtx.masked(gradtx.clip(1.0), "kernel")
        >>> grads = {"kernel": 5.0, "bias": 5.0}
        >>> jax.tree.map(float, tx.update(grads, tx.init(grads))[0])
        {'bias': 5.0, 'kernel': 1.0}
    """
    stage = stage_of(inner)
    _refuse_gates(stage, "masked")
    return Masked(stage, mask)


@piece
def named(name: str, tx: GradientTransformation) -> Stage:
    """Gives the state entries of a transformation a prefix, to tell two of one kind apart.

    Args:
        name: The entries go under "name/".

    Examples:
        >>> sorted(gradtx.named("slow", gradtx.trace(0.99)).init(jnp.ones(3)))
        ['master', 'slow/trace', 'step']
    """
    return Stage(stage_of(tx), folders=[name])


@piece
def identity() -> Stage:
    """Passes its input through. In a `fork`, it keeps the raw gradient as a branch.

    Examples:
        >>> float(gradtx.identity().update(3.0, None)[0])
        3.0
    """
    return Chain()
