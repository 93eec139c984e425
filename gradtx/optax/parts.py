"""What is inside a switched transformation. Its state is made by Optax, and has Optax's layout."""

import contextlib
import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from gradtx import trees
from gradtx.core.pair import GradientTransformation, Update
from gradtx.numerics import placement, rounding
from gradtx.state.optax_fields import nodes
from gradtx.storage.leaves import Condition, hold
from gradtx.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the parts around a part ask of it."""

    storage: str | None = None  # as `compress` names it
    is_open: Condition = None  # unless it is, the part's state has to stay as it is
    is_rare: bool = False  # whether that is so seldom that costly work is worth a branch
    # By path, the dtype of each update that would be of low precision in Optax.
    narrow: Mapping[str, DTypeLike] = dataclasses.field(default_factory=dict)
    seed: jax.Array | int = 0  # for stochastic rounding; it changes at every step


class Part:
    """Between parts, updates are float32 or wider. They are rounded once, after the last."""

    makes_step = False  # whether the result is added to the parameters

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        raise NotImplementedError

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def twin(self) -> GradientTransformation:
        """The same optimizer with gradtx's own state, for where gradtx's wrappers run it."""
        raise NotImplementedError

    def within(self, setting: Setting) -> optax.GradientTransformationExtraArgs:
        """The part as a pair that Optax's own wrappers can run."""

        def update(
            updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
        ) -> PyTree:
            return self.update(updates, state, params, setting, extra)

        return optax.GradientTransformationExtraArgs(lambda p: self.init(p, setting), update)

    def twin_or_itself(self) -> GradientTransformation:
        """gradtx refuses some of what Optax accepts, such as a negative learning rate."""
        with contextlib.suppress(ValueError, TypeError):
            return self.twin()
        return self.within(Setting())  # type: ignore[no-any-return]


class Other(Part):
    """A pair that is not switched, such as the user's own. It sees just what it would in Optax."""

    def __init__(self, tx: GradientTransformation) -> None:
        self.tx = tx

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        return self.tx.init(params)

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        tx = (
            self.tx
            if isinstance(self.tx.update, Update)
            else optax.with_extra_args_support(self.tx)
        )
        updates, new = tx.update(narrowed(updates, setting.narrow), state, params, **extra)
        return updates, hold(setting.is_open, new, state)

    def twin(self) -> GradientTransformation:
        return self.tx


def narrowed(updates: PyTree, dtypes: Mapping[str, DTypeLike]) -> PyTree:
    if not dtypes:
        return updates
    wide = {
        p: x for p, x in trees.present(updates).items() if p in dtypes and trees.is_trainable(x)
    }
    return trees.replace(updates, {path: x.astype(dtypes[path]) for path, x in wide.items()})


def is_bfloat16(x: object) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


def widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: placement.widen(x) if is_bfloat16(x) else x, tree)


def rounded_like(new: PyTree, old: PyTree, seed: jax.Array | int) -> PyTree:
    """`new`, rounded stochastically to bfloat16 wherever `old` is that."""
    narrow = {jax.tree_util.keystr(p) for p, x in jax.tree.leaves_with_path(old) if is_bfloat16(x)}
    seeds = rounding.leaf_seeds(jnp.asarray(seed), 1, sorted(narrow)) if narrow else {}

    def rounded(path: tuple[object, ...], x: PyTree) -> PyTree:
        if (name := jax.tree_util.keystr(path)) not in narrow or getattr(
            x, "dtype", None
        ) != jnp.float32:
            return x
        return rounding.stochastic(
            x, jnp.bfloat16, rounding.random_bits(x.shape, seeds[name].value())
        )

    return jax.tree.map_with_path(rounded, new)


def seed_for(state: PyTree, params: PyTree) -> jax.Array:
    """A number that differs from step to step: the count, or where there is none, a checksum."""
    found = (x.count for x in nodes(state) if "is_initial_step" not in x.fields)
    counts = [x for x in found if x is not None and not jnp.ndim(x)]
    return (
        jnp.max(jnp.array(counts)).astype(jnp.uint32)
        if counts
        else checksum((params, state) if params is None else params)
    )


def checksum(tree: PyTree) -> jax.Array:
    """It changes whenever a low-precision value of `tree` does."""
    narrow = [
        x
        for x in jax.tree.leaves(tree)
        if trees.is_trainable(x) and jax.typeof(x).dtype.itemsize < 4
    ]
    sums = (
        jnp.sum(
            rounding.mix(
                jax.lax.bitcast_convert_type(placement.widen(jax.lax.stop_gradient(x)), jnp.uint32)
            )
        )
        for x in narrow
    )
    return sum(sums, jnp.uint32(0))
