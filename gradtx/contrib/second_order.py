"""Sophia: a tree that arrives through `update`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import gradtx
from gradtx.extend import Decay, NonNegative, Number, Selector


def _clipped_newton(
    m: Array,
    h: Array,
    estimate: Array | None,
    is_new: Array,
    b2: Number,
    gamma: Number,
    eps: Number,
) -> tuple[Array, Array]:
    if estimate is not None:
        h = jnp.where(is_new, b2 * h + (1 - b2) * estimate, h)
    # Clipped before the division, so that a tiny denominator cannot overflow.
    floor = jnp.maximum(gamma * h.real, eps)
    return m / jnp.maximum(floor, jnp.abs(m)), h


@gradtx.piece
def sophia(
    learning_rate: NonNegative,
    b1: Decay = 0.965,
    b2: Decay = 0.99,
    eps: NonNegative = 1e-12,
    weight_decay: NonNegative = 0.1,
    weight_decay_mask: Selector = None,
    gamma: NonNegative = 0.01,
) -> gradtx.GradientTransformation:
    """Sophia (Liu et al., 2024): divides the momentum by the curvature, and clips the result.

        h ← b2 · h + (1 - b2) · hessian
        p ← p - learning_rate · (clip(m / max(gamma · h, eps), 1) + weight_decay · p)

    `update` needs `hessian=`: an estimate of the Hessian's diagonal, such as `hutchinson` gives.
    The paper makes one every 10 steps. On the others give `None`, or, inside a compiled loop, any
    tree with `hessian_is_new=False`.

    Args:
        b2: How much of h is kept at each new estimate.
        eps: The least denominator.
        gamma: Scales the curvature. A larger one clips fewer elements.

    Examples:
        >>> tx = gradtx.contrib.sophia(1.0, b1=0.0, b2=0.0, weight_decay=0.0, gamma=1.0)
        >>> grads, hessian = jnp.array([1.0, 9.0]), jnp.array([4.0, 4.0])
        >>> tx.update(grads, tx.init(grads), hessian=hessian)[0].tolist()
        [-0.25, -1.0]
    """
    newton = gradtx.leafwise(
        _clipped_newton,
        {"hessian": gradtx.Buffer(holds="other", narrowest="bfloat16")},
        elementwise=True,
        makes_step=False,
        estimate=gradtx.Keyword("hessian", per_leaf=True, only_if="hessian_is_new"),
        is_new=gradtx.Keyword("hessian_is_new", default=True),
        b2=b2,
        gamma=gamma,
        eps=eps,
    )
    return gradtx.chain(
        gradtx.momentum(b1),
        newton,
        gradtx.add_decayed_weights(weight_decay, weight_decay_mask),
        gradtx.scale_by_learning_rate(learning_rate),
    )


def hutchinson(
    loss: Callable[[gradtx.Params], Array], params: gradtx.Params, key: Array
) -> gradtx.Params:
    """An unbiased estimate of the Hessian's diagonal, for `sophia`: z · (H z), for random signs z.

    It costs about two gradients.

    Args:
        loss: The loss, as a function of the parameters alone.
        params: The parameters: a pytree of real arrays.
        key: A PRNG key. Give a new one each time.

    Examples:
        >>> gradtx.contrib.hutchinson(lambda x: 3 * x @ x, jnp.ones(2), jax.random.key(0)).tolist()
        [6.0, 6.0]
    """
    leaves, structure = jax.tree.flatten(params)
    keys = jax.tree.unflatten(structure, jax.random.split(key, len(leaves)))
    signs = jax.tree.map(
        lambda x, k: jax.random.rademacher(k, jnp.shape(x), jnp.result_type(x)), params, keys
    )
    return jax.tree.map(jnp.multiply, signs, jax.jvp(jax.grad(loss), (params,), (signs,))[1])
