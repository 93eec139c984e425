"""Other ways to measure the gradient's size, element by element, and to divide by it."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from gradtx import Buffer, GradientTransformation, ScalarOrSchedule, Schedule, piece
from gradtx.extend import (
    Decay,
    Leaves,
    NonNegative,
    Number,
    Range,
    next_step,
    quotient,
    root,
    square,
)
from gradtx.transforms.clipping import clipped
from gradtx.transforms.corrections import log_decay
from gradtx.transforms.moments import Pair, average, over_root
from gradtx.transforms.shorthand import join_per_element, per_element

type Threshold = Annotated[ScalarOrSchedule, Range("[4, inf]")]


@piece
def additive_second_moment(decay: Decay) -> GradientTransformation:
    """Yogi's v, which moves towards g² by (1 - decay) · g², however far away it is."""

    def rule(g: Array, v: Array, decay: Number) -> Pair:
        v = v.real - (1 - decay) * jnp.sign(v.real - square(g)) * square(g)
        return v, v

    return per_element(rule, {"second_moment": Buffer(1e-6, "squares")}, decay=decay)


def _langevin(y: Number) -> Number:
    """coth y - 1/y, for y up to 1/2."""
    return y * (1 / 3 - y**2 * (1 / 45 - y**2 * (2 / 945 - y**2 * (1 / 4725 - y**2 * 2 / 93555))))


def _rectifier(count: Array, decay: Number, threshold: Number) -> tuple[Leaves, Array]:
    t, rate, limit = count.astype(float) + 1, -log_decay(decay), 2 / (1 - decay) - 1
    late = limit - 2 * t / jnp.expm1(jnp.minimum(t * rate, 80))
    # Early on, that is a small difference of large numbers. This is the same, as t less a little.
    is_early = t * rate < 0.2
    shortfall = t * _langevin(jnp.minimum(t * rate, 1) / 2) - _langevin(jnp.minimum(rate, 1) / 2)
    ready = jnp.where(is_early, t - threshold >= shortfall, late >= threshold)
    n = jnp.where(ready, jnp.where(is_early, t - shortfall, late), 5)
    limit = jnp.where(ready, limit, 5)
    r = root((n - 4) * (n - 2) * limit / ((limit - 4) * (limit - 2) * n))
    return {"ready": ready, "r": r}, next_step(count)


@piece
def divide_when_tractable(
    decay: Decay, eps: NonNegative, eps_root: NonNegative, threshold: Threshold
) -> GradientTransformation:
    """RAdam's join: m until v averages `threshold` samples, then r · m / √v, with r rising to 1."""

    def rule(m: Array, v: Array, *, ready: Array, r: Array, eps: Number, eps_root: Number) -> Array:
        return jnp.where(ready, r * over_root(m, v, eps, eps_root), m)

    values = {"decay": decay, "eps": eps, "eps_root": eps_root, "threshold": threshold}
    return join_per_element(rule, scalars={"rectifier_count": 0}, prepare=_rectifier, **values)


@piece
def divide_by_earlier_root(
    decay: Decay, eps: NonNegative, limit: Schedule | None
) -> GradientTransformation:
    """ADOPT's g / max(√v, eps), with a v that does not include g yet, clipped to limit(count)."""

    def prepare(count: Array) -> dict[str, Array]:
        most = jnp.inf if limit is None else limit(count.astype(float))
        return {"first": count == 0, "most": jnp.where(count == 0, 0.0, most)}

    def rule(g: Array, v: Array, *, decay: Number, eps: Number, first: Array, most: Array) -> Pair:
        u = clipped(quotient(g, jnp.maximum(root(v), eps)), most)
        return u, jnp.where(first, square(g), average(v.real, square(g), decay))

    buffers = {"second_moment": Buffer(holds="squares")}
    return per_element(rule, buffers, prepare=prepare, decay=decay, eps=eps)
