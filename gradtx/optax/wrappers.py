"""Optax's wrappers, spelled with gradtx's."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp

import gradtx
from gradtx.optax.installed import original
from gradtx.optax.nesting import summed
from gradtx.optax.pair import switched
from gradtx.storage.store import entries_of
from gradtx.wrappers.guards import Guard
from gradtx.wrappers.hyperparameters import injected, static_names

Pair = gradtx.GradientTransformation


def named_chain(*args: tuple[str, Pair]) -> Pair:
    """`gradtx.chain`, with each `(name, tx)` as `gradtx.named(name, tx)`."""
    if len(dict(args)) < len(args):
        raise ValueError(f"The names must differ, but they are {[name for name, _ in args]}.")
    return gradtx.chain(*(gradtx.named(name, tx) for name, tx in args))


def freeze(mask: Any) -> Pair:
    """Zeroes the update at this place in a chain. `gradtx.freeze` holds for the whole of it."""
    return gradtx.masked(gradtx.set_to_zero(), mask)


def selective_transform(optimizer: Pair, *, freeze_mask: Any) -> Pair:
    """Runs `optimizer` on the parameters that `freeze_mask` leaves out, and holds the others."""
    return gradtx.partition({False: optimizer, True: gradtx.set_to_zero()}, freeze_mask)


class _PatientGuard(Guard):
    def __init__(self, inner: Pair, patience: Any) -> None:
        super().__init__(inner, {"notfinite_count": 0})
        self.patience = patience

    def update(self, updates: Any, runner: gradtx.Runner) -> Any:
        is_bad = ~jnp.isfinite(runner.measure("norm", updates))
        in_a_row = jnp.where(is_bad, runner.load("notfinite_count") + 1, 0)
        runner.store("notfinite_count", in_a_row)
        runner.store(self.counter, runner.load(self.counter) + is_bad.astype(jnp.int32))
        return runner.run(0, updates, when=~is_bad | (in_a_row > self.patience))


@gradtx.piece
def apply_if_finite(inner: Pair, max_consecutive_errors: int) -> gradtx.Wrapper:
    """`gradtx.skip_nonfinite`, except that it gives up as Optax does.

    Args:
        inner: The transformation to guard.
        max_consecutive_errors: After this many bad gradients in a row, the next is applied.
    """
    return _PatientGuard(inner, max_consecutive_errors)


class MultiSteps:
    """`gradtx.accumulate`, with the methods of Optax's class.

    With `should_skip_update_fn`, or another `accumulator_dtype`, you get Optax's own.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("accumulator_dtype", jnp.float32)
        if args[3:] or kwargs.get("should_skip_update_fn") or jnp.dtype(dtype) != jnp.float32:
            return original("MultiSteps")(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        opt: Pair,
        every_k_schedule: Any,
        use_grad_mean: bool = True,
        should_skip_update_fn: None = None,
        accumulator_dtype: Any = jnp.float32,
    ) -> None:
        self.inner_opt = opt
        inner = opt if use_grad_mean else summed(opt, every_k_schedule)
        self._tx = switched(gradtx.accumulate(inner, every_k_schedule))
        self.init, self.update = self._tx

    def has_updated(self, state: Any) -> Any:
        """Whether the last call closed a window."""
        return (state["window"]["seen"] == 0) & (state["window"]["weight"] > 0)

    def gradient_transformation(self) -> Any:
        return self._tx


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Any]:
    """`gradtx.inject_hyperparams`, whose `state.hyperparams` shows scheduled values too.

    With `hyperparam_dtype`, a stateful schedule or an array of values, you get Optax's own.
    """
    static = static_names(inner_factory, static_args)

    def needs_optax(value: Any) -> bool:
        is_stateful = callable(value) and hasattr(value, "init") and hasattr(value, "update")
        return is_stateful or bool(getattr(value, "ndim", 0))

    @functools.wraps(inner_factory)
    def construct(*args: Any, **kwargs: Any) -> Any:
        if hyperparam_dtype is not None or any(map(needs_optax, [*args, *kwargs.values()])):
            theirs = original("inject_hyperparams")(inner_factory, static, hyperparam_dtype)
            return theirs(*args, **kwargs)
        return switched(injected(inner_factory, static, args, kwargs, shows_schedules=True))

    return construct


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Reuses the last evaluation of a line search, whether that is gradtx's or Optax's."""

    def value_and_grad(params: Any, *args: Any, state: Any, **kwargs: Any) -> Any:
        entries = entries_of(state)
        is_ours = isinstance(entries, Mapping) and "line_search" in entries
        reuse = (
            gradtx.value_and_grad_from_state if is_ours else original("value_and_grad_from_state")
        )
        return reuse(value_fn)(params, *args, state=entries, **kwargs)

    return value_and_grad
