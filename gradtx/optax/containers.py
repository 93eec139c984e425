"""Optax's own code, run around switched parts: its chains and masks, and all that gradtx lacks."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from gradtx.arguments.calls import Call, Function
from gradtx.core.pair import GradientTransformation
from gradtx.optax.pair import is_pair, part_of, switched
from gradtx.optax.parts import Part, Setting, is_bfloat16, rounded_like, widened
from gradtx.storage.leaves import hold
from gradtx.trees import PyTree
from gradtx.wrappers.hyperparameters import injected


class Container(Part):
    """A call of Optax's `constructor` that has no state beside that of its children."""

    def __init__(self, constructor: Function, call: Call, native: Function | None = None) -> None:
        self.constructor, self.call, self.native = constructor, call, native
        self.children: list[Part] = []
        self.plain = self.built(lambda x: self.children.append(x) or x.within(Setting()))  # type: ignore[func-returns-value]
        has_rate = "learning_rate" in call.arguments and call.arguments["learning_rate"] is not None
        self.makes_step = has_rate or any(each.makes_step for each in self.children)

    def built(
        self, change: Callable[[Part], object], constructor: Function | None = None
    ) -> PyTree:
        """The constructor's result, with `change` of each transformation among its arguments."""

        def changed(x: PyTree) -> PyTree:
            if is_pair(x):
                return change(part_of(x))
            if isinstance(x, Mapping) and any(map(is_pair, x.values())):
                return {name: changed(each) for name, each in x.items()}
            return (
                tuple(map(changed, x)) if type(x) in (tuple, list) and any(map(is_pair, x)) else x
            )

        keywords = {name: changed(x) for name, x in self.call.kwargs.items()}
        return (constructor or self.constructor)(*map(changed, self.call.args), **keywords)

    def _pair(self, setting: Setting) -> optax.GradientTransformationExtraArgs:
        tx = self.built(lambda part: part.within(setting)) if self.children else self.plain
        return optax.with_extra_args_support(tx)

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        return self._pair(setting).init(params)

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        return self._pair(setting).update(updates, state, params, **extra)  # type: ignore[no-any-return]

    def twin(self) -> GradientTransformation:
        if self.native:
            return self.built(Part.twin_or_itself, self.native)  # type: ignore[no-any-return]
        return self.built(lambda part: part.within(Setting()))  # type: ignore[no-any-return]


class HandedThrough(Container):
    """Any other call of Optax's. It computes in float32, and rounds to bfloat16 stochastically."""

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        inner = copy.replace(setting, is_open=None)
        # A line search evaluates the loss itself, which has to get the parameters' own dtypes.
        if jnp.bfloat16 in setting.narrow.values() and "value_fn" not in extra:
            wide = widened(updates), widened(state), widened(params)
            updates, new = super().update(*wide, inner, extra)
            new = rounded_like(new, state, setting.seed)
        else:
            updates, new = super().update(updates, state, params, inner, extra)
        return updates, hold(setting.is_open, new, state)


class _Injected(Part):
    makes_step = True

    def __init__(self, factory: Function, options: tuple[PyTree, PyTree], call: Call) -> None:
        self.factory, self.options, self.call = factory, options, call

    def _pair(self, setting: Setting) -> optax.GradientTransformationExtraArgs:
        @functools.wraps(self.factory)
        def factory(**values: PyTree) -> PyTree:
            exact = {
                name: _unrounded(x, self.call.arguments.get(name)) for name, x in values.items()
            }
            return part_of(self.factory(**exact)).within(setting)

        return optax.inject_hyperparams(factory, *self.options)(*self.call.args, **self.call.kwargs)

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        return self._pair(setting).init(params)

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        updates, new = self._pair(setting).update(updates, state, params, **extra)
        own = hold(setting.is_open, new._replace(inner_state=()), state._replace(inner_state=()))
        return updates, own._replace(inner_state=new.inner_state)

    def twin(self) -> GradientTransformation:
        static = (self.options[0],) if isinstance(self.options[0], str) else tuple(self.options[0])

        @functools.wraps(self.factory)
        def factory(*args: object, **kwargs: object) -> GradientTransformation:
            return part_of(self.factory(*args, **kwargs)).twin_or_itself()

        return injected(factory, static, self.call.args, self.call.kwargs)


def _unrounded(value: PyTree, given: object) -> PyTree:
    """Optax keeps hyperparameters in the parameters' dtype, and in bfloat16 0.999 is 1."""
    if not is_bfloat16(value) or not isinstance(given, float):
        return value
    return jnp.where(value == np.asarray(given, value.dtype), given, value.astype(jnp.float32))


def _injected(
    factory: Function, options: tuple[PyTree, PyTree], args: PyTree, kwargs: PyTree
) -> GradientTransformation:
    part = _Injected(factory, options, Call(factory, args, kwargs, checks=False))
    return switched(Call(_injected, (factory, options, args, kwargs), {}), part)


def inject_hyperparams(
    inner_factory: Function, static_args: str | Iterable[str] = (), hyperparam_dtype: PyTree = None
) -> Function:
    static = static_args if isinstance(static_args, str) else tuple(static_args)
    optax.inject_hyperparams(inner_factory, static, hyperparam_dtype)  # for its checks

    @functools.wraps(inner_factory)
    def construct(*args: object, **kwargs: object) -> GradientTransformation:
        return _injected(inner_factory, (static, hyperparam_dtype), args, kwargs)

    return construct


def _named_chain(*stages: tuple[str, GradientTransformation]) -> GradientTransformation:
    return gradtx.chain(*(gradtx.named(name, tx) for name, tx in stages))


def _without_extras(native: Function) -> Function:
    def construct(
        *args: object, mask_compatible_extra_args: bool = False
    ) -> GradientTransformation:
        if mask_compatible_extra_args:
            raise TypeError("gradtx does not mask keywords.")
        return native(*args)  # type: ignore[no-any-return]

    return construct


# The constructors that only arrange their children, each with its spelling in gradtx.
ARRANGERS: dict[str, Function] = {
    "chain": gradtx.chain,
    "named_chain": _named_chain,
    "masked": _without_extras(gradtx.masked),
    "partition": _without_extras(gradtx.partition),
    "multi_transform": _without_extras(gradtx.partition),
    "freeze": lambda mask: gradtx.masked(gradtx.set_to_zero(), mask),
    "selective_transform": lambda tx, *, freeze_mask: gradtx.partition(
        {False: tx, True: gradtx.set_to_zero()}, freeze_mask
    ),
}
