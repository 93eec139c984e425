"""The pair that `gradtx.optax` hands out: an Optax transformation, and a gradtx one."""

import copy
import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from gradtx import trees
from gradtx.arguments.calls import Call, Function
from gradtx.core.pair import GradientTransformation, Half, Init, Update, stage_of
from gradtx.core.stage import Stage
from gradtx.numerics import placement, rounding
from gradtx.optax.parts import Other, Part, Setting, checksum, narrowed, seed_for
from gradtx.storage.weights import dithered, is_low_precision
from gradtx.trees import Leaves, PyTree


# Optax's wrappers forward keywords to this class only, and NumPyro accepts no other.
class Transformation(GradientTransformation, optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    __slots__ = ()

    def __repr__(self) -> str:
        return repr(self.update.call) if isinstance(self.update, Half) else super().__repr__()


@dataclasses.dataclass(frozen=True)
class _Half(Half):
    source: Part = dataclasses.field(compare=False, repr=False)

    @functools.cached_property
    def stage(self) -> Stage:
        return stage_of(self.source.twin_or_itself())

    def named(self, call: Call) -> GradientTransformation:
        return switched(call, self.source)

    def wrapped(self, wrapper: Function, **setting: object) -> GradientTransformation:
        return switched(self.call, _Configured(self.source, wrapper, setting))


class _Init(_Half, Init):
    def __call__(self, params: PyTree) -> PyTree:
        return self.source.init(params, Setting())


class _Update(_Half, Update):
    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        """Runs the parts, and then rounds their result so that no step is lost."""
        if not any(map(_is_narrow, jax.tree.leaves((updates, state, params)))):
            return self.source.update(updates, state, params, Setting(), extra)
        given, weights = trees.present(updates), trees.present(params)
        narrow = {
            p: x.dtype for p, x in given.items() if _is_narrow(x) and _is_narrow(weights.get(p, x))
        }
        seed = seed_for(state, params)
        result, state = self.source.update(
            updates, state, params, Setting(narrow=narrow, seed=seed), extra
        )
        if self.source.makes_step and params is None:
            return result, state  # still wide, so that `apply_updates` can round it
        if self.source.makes_step:
            steps = _landing(trees.present(result), weights, seed)
            result = trees.replace(
                result, {p: x if p in narrow else placement.widen(x) for p, x in steps.items()}
            )
        return narrowed(result, narrow), state


def _is_narrow(x: PyTree) -> bool:
    return trees.is_trainable(x) and is_low_precision(x)


def _landing(updates: Leaves, params: Leaves, seed: jax.Array) -> Leaves:
    """For the low-precision parameters, steps that land on a stochastic rounding of the target."""
    paths = [
        p
        for p, x in updates.items()
        if _is_narrow(params.get(p)) and trees.is_trainable(x) and jnp.shape(x) == params[p].shape
    ]
    seeds = rounding.leaf_seeds(seed, 0, paths) if paths else {}
    return {p: dithered(updates[p], params[p], seeds[p], varies=True) for p in paths}


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """As in Optax, but a float32 update of a low-precision parameter is rounded stochastically."""
    if any(map(_is_narrow, jax.tree.leaves(params))):
        wide = {path: x for path, x in trees.present(updates).items() if not _is_narrow(x)}
        if wide.keys() & (weights := trees.present(params)).keys():
            updates = trees.replace(updates, _landing(wide, weights, checksum(params)))
    return (
        _added(params, updates)
        if all(map(trees.is_array, jax.tree.leaves((params, updates))))
        else optax.apply_updates(params, updates)
    )


_added = jax.jit(optax.apply_updates)


def switched(call: Call, part: Part) -> Transformation:
    return Transformation(_Init(call, part), _Update(call, part))


def is_pair(x: object) -> bool:
    halves = (getattr(x, name, None) for name in ("init", "update"))
    return all(map(callable, halves)) and not callable(x)  # a stateful schedule has both too


def part_of(tx: GradientTransformation) -> Part:
    if (
        isinstance(tx.update, _Update)
        and isinstance(tx.init, _Init)
        and tx.init.source is tx.update.source
    ):
        return tx.update.source
    return Other(tx)


class _Configured(Part):
    """A part under `compress` or `stochastic_rounding`."""

    def __init__(self, inner: Part, wrapper: Function, setting: Mapping[str, PyTree]) -> None:
        self.inner, self.wrapper, self.changes = inner, wrapper, setting
        self.makes_step = inner.makes_step or "seed" in setting

    def _changed(self, setting: Setting) -> Setting:
        return copy.replace(
            setting,
            storage=self.changes.get("storage", setting.storage),
            seed=setting.seed + jnp.uint32(self.changes.get("seed", 0)),
        )

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        return self.inner.init(params, self._changed(setting))

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        if isinstance(setting.seed, int):  # nothing is narrow, but int8 needs a seed too
            setting = copy.replace(setting, seed=seed_for(state, params))
        return self.inner.update(updates, state, params, self._changed(setting), extra)

    def twin(self) -> GradientTransformation:
        return self.wrapper(self.inner.twin_or_itself())  # type: ignore[no-any-return]
