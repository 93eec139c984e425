"""Optimizers that work their step size out for themselves."""

from jax import Array

from gradtx import Buffer, GradientTransformation, along, chain, fork, identity, piece
from gradtx.extend import (
    Decay,
    Divisor,
    Finite,
    Limit,
    NonNegative,
    Number,
    Positive,
    Selector,
    checked,
    quotient,
    root,
    square,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.distance import estimate_distance
from gradtx.transforms.moments import Pair, average, momentum, over_root, second_moment
from gradtx.transforms.scaling import scale, scale_by_learning_rate
from gradtx.transforms.shorthand import join_per_element
from gradtx.transforms.step_sizes import scale_by_polyak


def _in_units_of_steps(m: Array, v: Array, steps: Array, rho: Number, eps: Number) -> Pair:
    u = root(steps + eps) * over_root(m, v, 0.0, eps)
    # u², but not from u, which XLA would then store.
    return u, average(steps.real, (steps.real + eps) * quotient(square(m), v.real + eps), rho)


@piece
def adadelta(
    learning_rate: NonNegative | None = None,
    rho: Decay = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Selector = None,
) -> GradientTransformation:
    """Adadelta (Zeiler, 2012): RMSProp whose step is sized by its own earlier steps.

        p ← p - learning_rate · g · rms(earlier steps) / rms(g)

    Args:
        learning_rate: The paper's method has 1. As in Optax, `None` leaves the direction uphill,
            for a later stage to scale.
        rho: How much of each mean square is kept at each step.
        eps: Added to both mean squares. It sets the size of the first steps.
        weight_decay: This share of p is added to g first, as L2 regularization.

    Examples:
        >>> tx = gradtx.adadelta(1.0, eps=1e-2)
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300)
        >>> round(float(run.params), 1)
        3.0
    """
    steps = Buffer(holds="squares", narrowest="bfloat16")  # its errors feed back into it
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        fork(m=identity(), v=second_moment(rho)),
        join_per_element(_in_units_of_steps, {"squared_steps": steps}, rho=rho, eps=eps),
        scale_by_learning_rate(learning_rate),
    )


@piece
def polyak_sgd(
    max_learning_rate: Limit = 1.0,
    scaling: NonNegative = 1.0,
    f_min: Finite = 0.0,
    eps: NonNegative = 0.0,
    variant: str = "sps",
) -> GradientTransformation:
    """SGD that works out its learning rate from the loss (Loizou et al., 2021).

        p ← p - scaling · min(max_learning_rate, (value - f_min) / (‖scaling · g‖² + eps)) · g

    `update` needs the loss as `value=`; `minimize` and `fit` pass it.

    Args:
        max_learning_rate: The largest learning rate.
        scaling: A number or a schedule that scales the gradient.
        f_min: The lowest value that the loss can reach.
        variant: "sps", or "sps+", which stops where the loss is under `f_min`.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, gradtx.polyak_sgd(), steps=30)
        >>> round(float(run.params), 1)
        3.0
    """
    return chain(
        scale_by_polyak(f_min, max_learning_rate, eps, variant, scaling),
        scale_by_learning_rate(scaling),
    )


def _divide(m: Array, v: Array, d: Array, eps: Number) -> Array:
    return over_root(m, v, d.real * eps)


def _at_rate(u: Array, rate: Array) -> Array:
    return rate * u


@piece
def prodigy(
    learning_rate: NonNegative = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: Decay | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: Divisor = 1e-6,
    estim_lr_coef: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Selector = None,
) -> GradientTransformation:
    """Prodigy (Mishchenko and Defazio, 2024): AdamW that finds its own learning rate.

    It keeps a growing lower bound d on the distance from the start to the solution, and steps by

        p ← p - learning_rate · d · (m / (√v + eps) + weight_decay · p)

    Bias correction is always on, as in Optax. The authors' code leaves it off unless it is asked
    for.

    Args:
        learning_rate: Leave it at 1, or give a schedule that peaks at 1.
        betas: How much of the first and of the second moment is kept at each step.
        beta3: The same for the sums behind d, by default the root of the second of `betas`.
        estim_lr0: The first value of d. Any small one will do.
        estim_lr_coef: Scales the estimate of d. Try 0.5 or 2 if it seems too large or too small.
        weight_decay: The weight of p in the step.
        safeguard_warmup: Keeps a warmup from making d too large.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, gradtx.prodigy(), steps=600)
        >>> round(float(run.params), 1)
        3.0
    """
    b1, b2 = (checked("betas", Decay, beta) for beta in betas)
    b3 = b2**0.5 if beta3 is None else beta3
    return chain(
        estimate_distance(learning_rate, b1, b2, b3, estim_lr0, estim_lr_coef, safeguard_warmup),
        along(m=momentum(b1), v=second_moment(b2)),
        join_per_element(_divide, into="u", eps=eps),
        along(u=add_decayed_weights(weight_decay, weight_decay_mask)),
        join_per_element(_at_rate),
        scale(-1.0),
    )
