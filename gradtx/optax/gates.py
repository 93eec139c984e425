"""`apply_if_finite` and `MultiSteps`. They hold a step back with `where`, where Optax branches."""

import copy
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

import gradtx
from gradtx import trees
from gradtx.arguments.calls import Call, Function
from gradtx.core.context import next_step
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.stage import Stage
from gradtx.numerics import order, placement, xla
from gradtx.numerics.norms import tree_norm
from gradtx.optax.pair import Transformation, part_of, switched
from gradtx.optax.parts import Part, Setting, rounded_like
from gradtx.storage.codecs import CODECS
from gradtx.storage.leaves import both, hold, zero_unless
from gradtx.trees import Leaves, PyTree
from gradtx.wrappers.accumulation import Accumulate
from gradtx.wrappers.guards import Guard


def _zeroed(is_open: jax.Array, updates: PyTree) -> PyTree:
    return jax.tree.map(lambda x: zero_unless(is_open, x) if trees.has_gradient(x) else x, updates)


class Guarded(Part):
    def __init__(self, inner: GradientTransformation, max_consecutive_errors: int) -> None:
        self.inner, self.patience = part_of(inner), max_consecutive_errors
        self.makes_step = self.inner.makes_step

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        return optax.apply_if_finite(self.inner.within(setting), self.patience).init(params)

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        # The norm is finite only if every element is, and XLA shares it with a clip that follows.
        is_finite = jnp.isfinite(tree_norm(updates))
        in_a_row = jnp.where(is_finite, 0, next_step(state.notfinite_count))
        total = jnp.where(is_finite, state.total_notfinite, next_step(state.total_notfinite))
        goes_on = is_finite | (in_a_row > self.patience)
        inner = copy.replace(setting, is_open=both(setting.is_open, goes_on))
        updates, new = self.inner.update(updates, state.inner_state, params, inner, extra)
        own = hold(setting.is_open, (in_a_row, is_finite, total), tuple(state[:3]))
        return _zeroed(goes_on, updates), optax.ApplyIfFiniteState(*own, new)

    def twin(self) -> GradientTransformation:
        return apply_if_finite(self.inner.twin_or_itself(), self.patience)


class _PatientGuard(Guard):
    def __init__(self, inner: GradientTransformation, patience: int) -> None:
        super().__init__(inner, {"notfinite_count": 0})
        self.patience = patience

    def update(self, updates: Leaves, runner: gradtx.Runner) -> Leaves:
        is_bad = ~jnp.isfinite(runner.measure("norm", updates))
        in_a_row = jnp.where(is_bad, runner.load("notfinite_count") + 1, 0)
        runner.store("notfinite_count", in_a_row)
        runner.store(self.counter, runner.load(self.counter) + is_bad.astype(jnp.int32))
        return runner.run(0, updates, when=~is_bad | (in_a_row > self.patience))


@gradtx.piece
def apply_if_finite(inner: GradientTransformation, max_consecutive_errors: int) -> gradtx.Wrapper:
    """`gradtx.skip_nonfinite`, except that it gives up as Optax does."""
    return _PatientGuard(inner, max_consecutive_errors)


class _Windows(Part):
    def __init__(
        self,
        opt: GradientTransformation,
        every: PyTree,
        takes_mean: bool,
        should_skip: Function | None,
        dtype: PyTree,
    ) -> None:
        self.inner, self.every, self.takes_mean = part_of(opt), every, takes_mean
        self.should_skip, self.dtype, self.makes_step = should_skip, dtype, self.inner.makes_step

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        dtype = jnp.bfloat16 if setting.storage in CODECS else self.dtype
        options = self.every, self.takes_mean, self.should_skip, dtype
        return optax.MultiSteps(self.inner.within(setting), *options).init(params)

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        every = self.every(state.gradient_step) if callable(self.every) else self.every
        counts, skip_state = None, ()
        if self.should_skip:
            skips, skip_state = self.should_skip(updates, state.gradient_step, params)
            if (skips.dtype, skips.shape) != (jnp.bool_, ()):
                raise ValueError(f"should_skip_update_fn must return one boolean, not {skips!r}.")
            counts = ~skips
        closes = jnp.asarray(both(counts, state.mini_step == every - 1))

        def added(x: PyTree, old: PyTree) -> PyTree:
            old = placement.widen(old)
            return old + (x - old) / (state.mini_step + 1) if self.takes_mean else old + x

        means = xla.stored(jax.tree.map(added, updates, state.acc_grads))
        inner = copy.replace(setting, is_open=both(setting.is_open, closes), is_rare=True)
        updates, new = self.inner.update(means, state.inner_opt_state, params, inner, extra)
        # The means are cleared in place, so that waits until the inner optimizer has read them.
        kept = _zeroed(order.once_written(new, ~closes), means)
        if setting.storage or setting.narrow:
            kept = rounded_like(
                kept, state.acc_grads, setting.seed * 65537 + state.mini_step.astype(jnp.uint32)
            )
        step = jnp.where(closes, next_step(state.gradient_step), state.gradient_step)
        old = state.mini_step, state.gradient_step, state.acc_grads
        own = jax.tree.map(placement.conform, (next_step(state.mini_step) % every, step, kept), old)
        seen, step, kept = hold(both(setting.is_open, counts), own, old)
        skip_state = hold(setting.is_open, skip_state, state.skip_state)
        return _zeroed(closes, updates), optax.MultiStepsState(seen, step, new, kept, skip_state)

    def twin(self) -> GradientTransformation:
        if self.should_skip or jnp.dtype(self.dtype) != jnp.float32:
            raise TypeError("gradtx.accumulate has no such options.")
        inner = self.inner.twin_or_itself()
        return (gradtx.accumulate if self.takes_mean else summed)(inner, self.every)


@gradtx.piece
def summed(tx: GradientTransformation, every: int | gradtx.Schedule) -> Stage:
    """`gradtx.accumulate`, with the sum of a window in the place of its mean."""
    stage = Accumulate(stage_of(gradtx.chain(gradtx.scale(every), tx)), every)
    stage.stands_for_a_sum = True
    return stage


def _windows(*arguments: PyTree) -> Transformation:
    return switched(Call(_windows, arguments, {}), _Windows(*arguments))


class MultiSteps(optax.MultiSteps):  # type: ignore[misc]
    __doc__ = optax.MultiSteps.__doc__

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | gradtx.Schedule,
        use_grad_mean: bool = True,
        should_skip_update_fn: Function | None = None,
        accumulator_dtype: PyTree = jnp.float32,
    ) -> None:
        arguments = opt, every_k_schedule, use_grad_mean, should_skip_update_fn, accumulator_dtype
        super().__init__(*arguments)
        self._pair = _windows(*arguments)

    # Properties, so that the parts around this one can tell that it is switched.
    init = property(lambda self: self._pair.init)
    update = property(lambda self: self._pair.update)

    def gradient_transformation(self) -> Transformation:
        return Transformation(self.init, self.update)
