"""Optimizers that keep a second copy of the parameters.

Each copy is set from the parameter at its first step, since weights are often loaded after `init`.
It follows the steps that are really taken, whatever comes later in the chain.
"""

from collections.abc import Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import Buffer, GradientTransformation, Recomputed, Scalar, chain, piece
from gradtx.extend import (
    Count,
    Decay,
    Fraction,
    Leaves,
    NonNegative,
    Number,
    Range,
    at_the_end,
    next_step,
    quotient,
    stored,
)
from gradtx.transforms.corrections import correction
from gradtx.transforms.moments import Pair
from gradtx.transforms.shorthand import per_element

type Weight = Annotated[Number, Range("(0, 1]", scheduled=False)]
_COPY = Buffer(holds="parameters")


def _dither(step: Array) -> Array:
    """Numbers that fill (-1/2, 1/2) evenly, step after step: multiples of the golden ratio."""
    return (
        (step.astype(jnp.uint32) * np.uint32(0x9E3779B1) >> 16).astype(float) + 0.5
    ) / 2**16 - 0.5


def _add_without_bias(x: Array, change: Array, dither: Array) -> Array:
    """x + change, rounded up or down so that changes below the last bit of x still add up."""
    if jnp.iscomplexobj(x):
        parts = (_add_without_bias(f(x), f(change), dither) for f in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    # The gap to the next float is the power of two in x, times epsilon.
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(jnp.abs(x)), f"int{info.bits}")
    gap = jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype) * info.eps
    return x + jnp.where(change == 0, 0, change + dither * gap)


@piece
def average_params(tx: GradientTransformation, decay: Decay = 0.999) -> GradientTransformation:
    """Keeps a moving average of the parameters, which often evaluates better than the last ones.

    Training is not changed. `eval_params` returns the average, which is bias-corrected.

    Examples:
        >>> tx = gradtx.average_params(gradtx.sgd(1.0), 0.5)
        >>> updates, state = tx.update(1.0, tx.init(3.0), 3.0)
        >>> round(float(gradtx.eval_params(state, 3.0 + updates)), 5)
        2.0
    """

    def prepare(log_product: Array, _: Array, decay: Number) -> tuple[Leaves, Array, float]:
        values, new = correction(log_product, decay)
        return {"share": (1 - decay) * values["now"]}, new, 1.0  # the first share is 1

    def rule(u: Array, mean: Array, param: Array, share: Array, dither: Array) -> Pair:
        return u, _add_without_bias(mean, share * (param + u - mean), dither)

    scalars = {"average_correction": 0.0, "average": Scalar(evaluate=3)}
    values = {"decay": decay, "dither": _dither}
    mean = per_element(rule, {"average": _COPY}, scalars=scalars, prepare=prepare, **values)
    return chain(tx, at_the_end(mean, "watches"))


@piece
def lookahead(
    fast_optimizer: GradientTransformation, sync_period: Count, slow_step_size: Fraction
) -> GradientTransformation:
    """Lookahead (Zhang et al., 2019): a few steps forward, and then part of the way back.

    The parameters that you train are the fast weights. `eval_params` returns the slow ones.

    Args:
        fast_optimizer: The optimizer that moves the fast weights.
        sync_period: The number of steps between two moves of the slow weights.
        slow_step_size: The share of the way to the fast weights that the slow ones then move. The
            fast ones start again from there.

    Examples:
        >>> tx = gradtx.lookahead(gradtx.sgd(1.0), sync_period=2, slow_step_size=0.5)
        >>> float(gradtx.minimize(lambda x: x, 0.0, tx, steps=2).params)
        -1.0
    """

    def prepare(count: Array, _: Array) -> tuple[Leaves, Array, Array]:
        opens, syncs = (count % sync_period == phase for phase in (0, sync_period - 1))
        return {"opens": opens, "syncs": syncs}, next_step(count), jnp.where(syncs, 0.0, 1.0)

    def rule(
        u: Array, slow: Array, param: Array, again: Array, size: Number, opens: Array, syncs: Array
    ) -> Pair:
        slow = jnp.where(opens, param, slow)
        slow = stored(jnp.where(syncs, slow + size * (param + again - slow), slow))
        return jnp.where(syncs, slow - param, u), slow

    scalars = {"slow_count": 0, "slow": Scalar(evaluate=2)}
    values = {"size": slow_step_size, "again": Recomputed()}
    pull = per_element(rule, {"slow": _COPY}, scalars=scalars, prepare=prepare, **values)
    return chain(fast_optimizer, at_the_end(pull, "adjusts"))


@piece
def schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: NonNegative,
    b1: Weight = 0.9,
    weight_lr_power: NonNegative = 2.0,
) -> GradientTransformation:
    """Trains with no decay of the learning rate, and so with no fixed end (Defazio et al., 2024).

    The base optimizer moves z. x is a weighted mean of every z so far, and it is the one to
    evaluate: `eval_params` returns it. The parameters that you train are

        y = b1 · x + (1 - b1) · z

    Args:
        base_optimizer: An optimizer with no momentum, with its learning rate.
        learning_rate: That same learning rate: a number, or a warmup.
        b1: The share of x in y. It does the work of momentum.
        weight_lr_power: In the mean, each z is weighted by the largest learning rate so far to this
            power, so that the warmup counts for little.

    Examples:
        >>> rate = gradtx.warmup_constant_schedule(0.0, 2.5e-3, 100)
        >>> tx = gradtx.schedule_free(gradtx.rmsprop(rate, 0.999, bias_correction=True), rate)
    """

    def prepare(
        old: Leaves, _: Array, rate: Number, power: Number, b1: Number
    ) -> tuple[Leaves, Mapping[str, Number], Array]:
        peak = jnp.maximum(old["peak_rate"], rate)
        total = old["weight_sum"] + peak**power
        values = {"c": quotient(peak**power, total), "is_first": old["weight_sum"] == 0}
        new = {"peak_rate": peak, "weight_sum": total, "b1": b1}
        return values, new, jnp.where(total == 0, 0.0, 1 - 1 / b1)

    def rule(u: Array, z: Array, param: Array, b1: Number, c: Array, is_first: Array) -> Pair:
        z = jnp.where(is_first, param, z) + u
        return c * (z - param) + (1 - c) * (1 - b1) * u, z

    weights = {"peak_rate": 0.0, "weight_sum": 0.0, "b1": b1}
    scalars = {"iterate_weights": weights, "iterate": Scalar(evaluate=1)}
    values = {"rate": learning_rate, "power": weight_lr_power, "b1": b1}
    blend = per_element(rule, {"iterate": _COPY}, scalars=scalars, prepare=prepare, **values)
    return chain(base_optimizer, at_the_end(blend, "redirects"))
