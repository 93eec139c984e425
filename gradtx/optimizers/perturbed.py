"""Gradient descent with something added: noise, or a guess at the next gradient."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gradtx import GradientTransformation, chain, fork, identity, piece
from gradtx.extend import Decay, Finite, NonNegative, Number, composition
from gradtx.transforms.adaptive import scale_by_adam
from gradtx.transforms.moments import difference
from gradtx.transforms.noise import add_noise
from gradtx.transforms.scaling import scale_by_learning_rate
from gradtx.transforms.shorthand import join_per_element


@composition
def noisy_sgd(
    learning_rate: NonNegative,
    eta: NonNegative = 0.01,
    gamma: NonNegative = 0.55,
    key: ArrayLike | None = None,
) -> GradientTransformation:
    """SGD with Gaussian noise that fades, to escape poor starts (Neelakantan et al., 2015).

        p ← p - learning_rate · (g + noise of variance eta / (1 + t)^gamma)

    Args:
        eta: The variance at the first step.
        gamma: How fast the variance falls.
        key: A PRNG key or a seed, 0 by default.

    Examples:
        >>> tx = gradtx.noisy_sgd(0.1, key=0)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))


def _extrapolate(g: Array, change: Array, alpha: Number, beta: Number) -> Array:
    return alpha * g + beta * change


@piece
def optimistic_gradient_descent(
    learning_rate: NonNegative, alpha: Finite = 1.0, beta: Finite = 1.0
) -> GradientTransformation:
    """Gradient descent for min-max games, where plain steps would circle (Mokhtari et al., 2020).

        p ← p - learning_rate · (alpha · g + beta · (g - the last g))

    Args:
        alpha: The weight of the gradient.
        beta: The weight of its change.

    Examples:
        >>> tx = gradtx.optimistic_gradient_descent(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        fork(g=identity(), change=difference()),
        join_per_element(_extrapolate, alpha=alpha, beta=beta),
        scale_by_learning_rate(learning_rate),
    )


@piece
def optimistic_adam_v2(
    learning_rate: NonNegative,
    *,
    alpha: Finite = 1.0,
    beta: Finite = 1.0,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam (Daskalakis et al., 2018), for min-max games such as GANs.

        p ← p - learning_rate · (alpha · u + beta · (u - the last u))

    u is Adam's direction, m / (√v + eps).

    Args:
        alpha: The weight of u.
        beta: The weight of its change.

    Examples:
        >>> tx = gradtx.optimistic_adam_v2(0.1)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        optimistic_gradient_descent(learning_rate, alpha, beta),
    )
