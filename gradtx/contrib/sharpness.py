"""Sharpness-aware minimization: a wrapper that decides what its child gets."""

import jax
import jax.numpy as jnp
from jax import Array

import gradtx
from gradtx.extend import Leaves, NonNegative, Number, quotient


def _uphill(g: Array, param: Array, size: Array, rho: Number) -> Array:
    return param + rho * quotient(g, size)


class _Sharpness(gradtx.Wrapper):
    def update(self, updates: Leaves, runner: gradtx.Runner) -> Leaves:
        loss = runner.keyword("value_fn")
        gradients = jax.grad(lambda moved: loss(runner.tree(moved)))(runner.run(0, updates))
        return runner.run(1, jax.tree.map(jnp.conj, gradients))


@gradtx.piece
def sam(tx: gradtx.GradientTransformation, rho: NonNegative = 0.05) -> gradtx.Wrapper:
    """SAM (Foret et al., 2021): seeks flat minima, with the gradient from a point a little uphill.

        g = ∇loss(p + rho · g / ‖g‖)

    `update` needs the batch's loss, as a function of the parameters, in `value_fn=`. `fit` and
    `minimize` pass it. Each step costs a second gradient.

    Args:
        tx: The optimizer that gets that gradient.
        rho: How far uphill to look.

    Examples:
        >>> tx = gradtx.contrib.sam(gradtx.sgd(0.25), rho=1.0)
        >>> float(gradtx.minimize(jnp.square, 3.0, tx, steps=1).params)
        1.0
    """
    size = gradtx.Statistic("norm")
    uphill = gradtx.leafwise(_uphill, elementwise=True, makes_step=False, size=size, rho=rho)
    return _Sharpness(uphill, tx, keywords=["value_fn"])
