"""`optax.contrib`, with gradtx's Muon, schedule-free optimizers and a few more."""

import functools
from typing import Any

import jax
import numpy as np

import gradtx
from gradtx.optax.installed import handing_through, original
from gradtx.optax.pair import standing_in


def _is_spec(node: Any) -> bool:
    return node is None or hasattr(node, "reduction_axis")


def _per_leaf(dimension_numbers: Any, params: Any) -> list[Any]:
    """For each parameter, its `(input axes, output axes)`, or None if it goes to Adam."""
    if dimension_numbers is None:
        return [(0, 1) if np.ndim(x) == 2 else None for x in jax.tree.leaves(params)]
    given = dimension_numbers(params) if callable(dimension_numbers) else dimension_numbers
    specs, structure = jax.tree.flatten(given, is_leaf=_is_spec)
    return [
        spec and tuple(tuple(np.atleast_1d(axes).tolist()) for axes in spec)
        for spec, part in zip(specs, structure.flatten_up_to(params), strict=True)  # type: ignore[attr-defined]
        for _ in jax.tree.leaves(part)
    ]


def _muon(
    learning_rate: Any,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: Any = 0.95,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adam_b1: Any = 0.9,
    adam_b2: Any = 0.999,
    adam_eps_root: Any = 0.0,
    adam_weight_decay: Any = 0.0,
    adam_learning_rate: Any = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Any = None,
) -> Any:
    """`gradtx.muon` with Optax's defaults: every parameter of rank 2 is a matrix."""
    first = learning_rate, ns_coeffs, ns_steps, beta, eps, weight_decay
    named = dict(nesterov=nesterov, consistent_rms=consistent_rms, mu_dtype=mu_dtype)
    named |= dict(adam_b1=adam_b1, adam_b2=adam_b2, adam_eps_root=adam_eps_root)
    named |= dict(adam_weight_decay=adam_weight_decay, adam_learning_rate=adam_learning_rate)
    if np.shape(ns_coeffs) not in ((3,), (ns_steps, 3)):  # a preset's name, or a shorter list
        numbers = {"muon_weight_dimension_numbers": muon_weight_dimension_numbers}
        return original("contrib.muon")(*first, weight_decay_mask, **named, **numbers)

    def having(test: Any, params: Any) -> Any:
        flags = map(test, _per_leaf(muon_weight_dimension_numbers, params))
        return jax.tree.unflatten(jax.tree.structure(params), flags)

    def axes(params: Any) -> Any:
        specs = set(_per_leaf(muon_weight_dimension_numbers, params)) - {None}
        return {functools.partial(having, lambda x, own=own: x == own): own for own in specs}

    def decaying(params: Any) -> Any:
        """Optax's mask is for the matrices alone."""
        mask = weight_decay_mask(params) if callable(weight_decay_mask) else weight_decay_mask
        others = having(lambda spec: spec is None, params)
        return jax.tree.map(lambda x, part: jax.tree.map(lambda y: x or y, part), mask, others)

    return gradtx.muon(
        *first,
        None if weight_decay_mask is None else decaying,
        adam_nesterov=nesterov,
        matrices=functools.partial(having, bool),
        axes=axes,
        **named,
    )


def _warmed_up(learning_rate: Any, steps: int | None) -> Any:
    if steps is None:
        return learning_rate
    return gradtx.warmup_constant_schedule(0.0, learning_rate, steps)


def _schedule_free(
    base_optimizer: Any, learning_rate: Any, b1: Any = 0.9, weight_lr_power: Any = 2.0
) -> Any:
    """`gradtx.schedule_free`. As in Optax, a step's weight comes from the next step's rate."""
    ahead = (lambda step: learning_rate(step + 1)) if callable(learning_rate) else learning_rate
    return gradtx.schedule_free(base_optimizer, ahead, b1, weight_lr_power)


def _schedule_free_sgd(
    learning_rate: Any = 1.0,
    warmup_steps: int | None = None,
    b1: Any = 0.9,
    weight_decay: Any = None,
    weight_lr_power: Any = 2.0,
) -> Any:
    """`schedule_free` around SGD, with a linear warmup."""
    rate = _warmed_up(learning_rate, warmup_steps)
    decay = gradtx.add_decayed_weights(0.0 if weight_decay is None else weight_decay)
    return _schedule_free(gradtx.chain(decay, gradtx.sgd(rate)), rate, b1, weight_lr_power)


def _schedule_free_adamw(
    learning_rate: Any = 0.0025,
    warmup_steps: int | None = None,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    weight_lr_power: Any = 2.0,
) -> Any:
    """`schedule_free` around AdamW without momentum, with a linear warmup."""
    rate = _warmed_up(learning_rate, warmup_steps)
    base = gradtx.chain(
        gradtx.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        gradtx.add_decayed_weights(weight_decay),
        gradtx.scale_by_learning_rate(rate),
    )
    return _schedule_free(base, rate, b1, weight_lr_power)


def schedule_free_eval_params(state: Any, params: Any) -> Any:
    """`gradtx.eval_params`, for a state of either library."""
    if isinstance(state, dict) or hasattr(state, "entries"):
        return gradtx.eval_params(state, params)
    return original("contrib.schedule_free_eval_params")(state, params)


_SAME = ("ademamix", "adopt", "prodigy", "reduce_on_plateau")
_OWN = {name: standing_in(f"contrib.{name}", getattr(gradtx, name)) for name in _SAME}
_OWN["muon"] = standing_in("contrib.muon", _muon, adaptive=False, preconditioning="frobenius")
_OWN |= {
    name: standing_in(f"contrib.{name}", globals()[f"_{name}"], state_dtype=None)
    for name in ("schedule_free", "schedule_free_sgd", "schedule_free_adamw")
}

__getattr__, __dir__ = handing_through("contrib", _OWN)
