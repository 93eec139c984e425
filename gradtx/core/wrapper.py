"""The public way to write a transformation that runs others in its own way."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradtx.arguments.calls import signature
from gradtx.core.context import Context
from gradtx.core.declarations import PerLeaf, Scalar
from gradtx.core.execution import WholeTreeStage, execute_child
from gradtx.core.gate import Gate
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.plan import Plan, Value
from gradtx.core.stage import Scope, Trait
from gradtx.numerics import placement, rounding, xla
from gradtx.storage.leaves import Condition
from gradtx.trees import Leaves, PyTree, listed

_DITHER_SEED = 0x5EED  # apart from the seeds with which the steps are rounded


@dataclasses.dataclass(frozen=True)
class Runner(Context):
    """What a `Wrapper` gets in `update`: the means to run its children, and to keep its state.

    Trees are flat dicts from a path to an array, and have only the leaves that got a gradient. The
    methods are `run`, `buffer`, `load`, `store`, `value`, `keyword`, `measure`, `params`,
    `param_dtype`, `like_param`, `tree` and `value_and_grad`. The attributes are `step`, `dtype`,
    `keywords` and `axes`. gradtx makes the runner; `Wrapper` has an example.
    """

    _returned: list[Gate] = dataclasses.field(default_factory=list)  # by each `run` so far

    def run(
        self,
        child: int,
        updates: Leaves,
        *,
        when: Condition = None,
        lazily: bool = False,
        keywords: Mapping[str, PyTree] | None = None,
        salt: jax.Array | int | None = None,
    ) -> Leaves:
        """The result of the wrapper's `child`-th transformation.

        Unless `when`, the result is zeros, the child's state stays as it is, the stages after the
        wrapper rest too, and the step is not counted. `lazily` then also skips the work of a
        costly child. `keywords` are added to the caller's. `salt` is an int that tells apart the
        runs of one step, so that compressed state rounds differently in each.
        """
        salt, keywords = self.salt if salt is None else salt, {**self.keywords, **(keywords or {})}
        ctx = copy.replace(self, salt=salt, keywords=keywords)
        result, gate = execute_child(child, updates, ctx, when, lazily)
        self._returned.append(gate)
        return result

    def buffer(self, child: int, name: str) -> dict[str, PyTree]:
        """A child's buffer as it is now, in full precision. `name` is a key like "m/momentum"."""
        scope = self.scope.child(child)
        for each in scope.walk():
            for own in each.stage.buffers:
                if each.key(own) == scope.state_keys.get(name):
                    return self.state.values(each.key(own), each.mirrors(own))
        names = listed(key for key, buffer in scope.stage.names.items() if buffer)
        raise ValueError(f"{scope.stage} has no buffer {name!r}. It has: {names or 'none'}.")

    def value_and_grad(self, point: Leaves, *, dither: bool = False) -> tuple[jax.Array, Leaves]:
        """The loss of `value_fn=` at other values of the parameters, and the direction uphill.

        A loss scale is applied, and divided out again. The loss gets each parameter in its own
        dtype. With `dither`, that is rounded stochastically, so that a small shift is not lost.
        """
        function = self.keyword("value_fn")
        wanted = list(signature(function).parameters)[1:]
        keywords = {name: x for name, x in self.keywords.items() if name in wanted}
        scaling = LossScaling(self.scope.root(), self.state.state)

        def scaled(point: Leaves) -> tuple[jax.Array, jax.Array]:
            value = jnp.asarray(function(self.tree(point), **keywords), self.dtype)
            return value * scaling.scale, value

        if dither:
            seeds = rounding.leaf_seeds(self.step, _DITHER_SEED, point)
            point = {p: _dithered(x, self.param_dtype(p), seeds[p]) for p, x in point.items()}
        gradients, value = jax.grad(scaled, has_aux=True)(point)
        return value, scaling.unscaled(scaling.expected(jax.tree.map(jnp.conj, gradients)))

    @property
    def axes(self) -> Mapping[str, Any]:
        """Each leaf's matrix axes, if the wrapper was given `axes=`."""
        return self.scope.facts()["axes"]

    def param_dtype(self, name: str) -> DTypeLike:
        """The dtype in which the caller holds a parameter."""
        param = self.scope.tree.leaves[self.scope.leaves[name].members[0]]
        return jax.typeof(param).dtype  # type: ignore[no-any-return]

    def like_param(self, name: str, x: jax.Array) -> jax.Array:
        """`x` in its parameter's dtype. On a mesh it gets that dtype before it is sent anywhere."""
        param = self.scope.tree.leaves[self.scope.leaves[name].members[0]]
        return xla.cast_at_home(x, placement.on_device(param), self.step)


def _runner(ctx: Context) -> Runner:
    return Runner(ctx.scope, ctx.state, ctx.weights, ctx.keywords, ctx.gate, ctx.salt)


def _dithered(x: jax.Array, dtype: DTypeLike, seed: rounding.Seed) -> jax.Array:
    if jnp.dtype(dtype).itemsize >= 4:
        return x
    own = seed.for_shard(placement.varying_axes(x)).value()
    return rounding.stochastic(x, dtype, rounding.random_bits(x.shape, own))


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
            does. `packed` and `compress` then refuse it.
        axes: A `MatrixAxes`, if it treats leaves as matrices. `Runner.axes` then has each one's.
        whitens: Says that it amplifies the noise in a matrix, as orthogonalizing does. Under
            `compress`, a momentum before it then gets a finer code.
        branches: Says that it returns a dict with a tree for each of these names, as `fork` does.
        searches: Says that it searches along `value_fn=`, so that its input must be the gradient
            itself. A chain then refuses a stage that changes the gradient, or cuts the step short.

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
        *children: GradientTransformation,
        scalars: Mapping[str, object] | None = None,
        keywords: Iterable[str] = (),
        gates: bool = False,
        joins: Iterable[str] | None = None,
        costly: bool = False,
        needs_tree: bool = False,
        axes: PerLeaf | None = None,
        whitens: bool = False,
        branches: Iterable[str] | None = None,
        searches: bool = False,
    ) -> None:
        shared = {
            name: copy.replace(x, shared=True) if isinstance(x, Scalar) else Scalar(x, shared=True)
            for name, x in (scalars or {}).items()
        }
        said = {
            Trait.GATES: gates,
            Trait.COSTLY: costly,
            Trait.OPAQUE: needs_tree,
            Trait.SHAPED: axes is not None,
            Trait.WHITENS: whitens,
            Trait.SEARCHES: searches,
        }
        traits = Trait(sum(trait.value for trait, holds in said.items() if holds))
        super().__init__(*map(stage_of, children), scalars=shared, keywords=keywords, traits=traits)
        self.branches = None if branches is None else tuple(branches)
        self.joins = None if joins is None else tuple(joins)
        self.per_leaf = {} if axes is None else {"axes": axes}

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if self.per_leaf:
            scope.refuse_shards()
        return super().plan(plan, value, scope)

    def execute(self, updates: PyTree, ctx: Context) -> tuple[PyTree, Gate]:
        runner = _runner(ctx)
        result, gate = self.update(updates, runner), ctx.gate
        for each in runner._returned:
            gate = gate.only_if(each.is_open).only_where(each.trains)
        return result, gate

    def receive(self, gradients: Leaves, ctx: Context) -> Leaves:
        own = {path: x for path, x in gradients.items() if path in ctx.scope.leaves}
        return self.new_gradients(own, _runner(ctx))

    def new_gradients(self, gradients: Leaves, runner: Runner) -> Leaves:
        """Gradients to take the place of the caller's, as SAM finds them. By default none.

        This runs before any stage does, so every clip, guard and weight decay applies to the
        result, wherever it stands. It cannot run the wrapper's children.
        """
        return {}

    def update(self, updates: PyTree, runner: Runner) -> PyTree:
        """The result for `updates`, a dict from paths to arrays.

        Gradients that no rule has touched yet are still in their own dtype, such as bfloat16.
        """
        raise NotImplementedError
