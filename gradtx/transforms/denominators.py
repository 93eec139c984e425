"""Other ways to measure the gradient's size, element by element, and to divide by it."""

from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.checks import Decay, NonNegative, Range, Scalar
from gradtx.core.norms import bounded, quotient, root, square
from gradtx.core.pair import piece
from gradtx.core.rules import Rule, counter
from gradtx.core.stage import Stage, Trait
from gradtx.transforms.clipping import clipped
from gradtx.transforms.moments import Pair, average, log_decay, over_root

Threshold = Annotated[Scalar, Range("a number, 4 or more", lambda x: x >= 4)]


@piece
def additive_second_moment(decay: Decay) -> Stage:
    """Yogi's v, which moves towards g² by (1 - decay) · g², however far away it is."""

    def rule(g: Array, v: Array, decay: Any) -> Pair:
        v = v.real - (1 - decay) * jnp.sign(v.real - square(g)) * square(g)
        return v, v

    return Rule(rule, {"second_moment": 1e-6}, {"decay": decay}, traits=Trait.SQUARES)


def _rectifier(count: Array, decay: Any, threshold: Any, **_: Any) -> dict[str, Array]:
    t = count.astype(float) + 1
    limit = 2 / (1 - decay) - 1
    samples = limit - 2 * t / jnp.expm1(jnp.minimum(-t * log_decay(decay), 80))
    ready = samples >= threshold
    n, limit = jnp.where(ready, samples, 5), jnp.where(ready, limit, 5)
    return {"ready": ready, "r": root((n - 4) * (n - 2) * limit / ((limit - 4) * (limit - 2) * n))}


@piece
def divide_when_tractable(
    decay: Decay, eps: NonNegative, eps_root: NonNegative, threshold: Threshold
) -> Stage:
    """RAdam's join: m until v averages `threshold` samples, then r · m / √v, with r rising to 1."""

    def rule(m: Array, v: Array, *, ready: Array, r: Array, eps: Any, eps_root: Any) -> Array:
        return jnp.where(ready, r * over_root(m, v, eps, eps_root), m)

    values = {"decay": decay, "eps": eps, "eps_root": eps_root, "threshold": threshold}
    return Rule(rule, {}, values, clock=counter("rectifier", _rectifier), joins=True)


@piece
def divide_by_earlier_root(
    decay: Decay, eps: NonNegative, limit: Callable[[Array], Any] | None
) -> Stage:
    """ADOPT's g / max(√v, eps), with a v that does not include g yet, clipped to limit(count)."""

    def schedule(count: Array, **_: Any) -> dict[str, Array]:
        most = jnp.inf if limit is None else limit(count.astype(float))
        return {"first": count == 0, "most": jnp.where(count == 0, 0.0, most)}

    def rule(g: Array, v: Array, *, decay: Any, eps: Any, first: Array, most: Array) -> Pair:
        g = bounded(g)
        u = clipped(quotient(g, jnp.maximum(root(v), eps)), most)
        return u, jnp.where(first, square(g), average(v.real, square(g), decay))

    clock = counter("second_moment", schedule)
    return Rule(rule, {"second_moment": 0.0}, {"decay": decay, "eps": eps}, clock=clock)
