"""Gradient descent with something added: noise, or a guess at the next gradient."""

from typing import Any

from jax import Array

from gradtx.core.checks import Decay, Finite, NonNegative
from gradtx.core.combinators import chain, fork, identity
from gradtx.core.pair import GradientTransformation, composition
from gradtx.core.rules import join
from gradtx.transforms.adaptive import scale_by_adam
from gradtx.transforms.moments import difference
from gradtx.transforms.noise import add_noise
from gradtx.transforms.scaling import scale_by_learning_rate


@composition
def noisy_sgd(
    learning_rate: NonNegative, eta: NonNegative = 0.01, gamma: NonNegative = 0.55, key: Any = None
) -> GradientTransformation:
    """SGD with Gaussian noise of variance eta / (1 + t)^gamma added to the gradient."""
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))


def _extrapolate(g: Array, change: Array, alpha: Any, beta: Any) -> Array:
    return alpha * g + beta * change  # type: ignore[no-any-return]


@composition
def optimistic_gradient_descent(
    learning_rate: NonNegative, alpha: Finite = 1.0, beta: Finite = 1.0
) -> GradientTransformation:
    """For min-max games (Mokhtari et al., 2020): the step is alpha · g + beta · (g - last g)."""
    return chain(
        fork(g=identity(), change=difference()),
        join(_extrapolate, elementwise=True, alpha=alpha, beta=beta),
        scale_by_learning_rate(learning_rate),
    )


@composition
def optimistic_adam_v2(
    learning_rate: NonNegative,
    *,
    alpha: Finite = 1.0,
    beta: Finite = 1.0,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam (Daskalakis et al., 2018): the same extrapolation, of Adam's direction."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        optimistic_gradient_descent(learning_rate, alpha, beta),
    )
