"""Keeping the parameters inside a set. These go last, after the learning rate."""

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import GradientTransformation, Hyperparameter, Params, Statistic, piece
from gradtx.extend import Box, Limit, Number, is_concrete
from gradtx.transforms.clipping import shrinkage
from gradtx.transforms.shorthand import per_element

type Bounds = Params | None  # a number, a schedule, an array, or a tree of numbers and arrays


def _step_to(bound: Array, param: Array, side: float) -> Array:
    """The step that reaches a bound, and does not pass it to that `side` by rounding."""
    step = bound - param
    fixed = jax.lax.stop_gradient(step)
    shorter = step + (jnp.nextafter(fixed, -side * jnp.inf) - fixed)
    return jnp.where(param + step > bound if side > 0 else param + step < bound, shorter, step)


@piece
def project_onto_box(lower: Bounds = None, upper: Bounds = None) -> GradientTransformation:
    """Shortens the step so that every parameter stays between two bounds. Chain it last.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.project_onto_box(lower=0.0))
        >>> params = jnp.array([1.0, 5.0])
        >>> tx.update(jnp.array([3.0, 3.0]), tx.init(params), params)[0].tolist()
        [-1.0, -3.0]
    """
    if is_concrete(lower, upper) and not lower <= upper:  # type: ignore[operator]
        raise ValueError(f"lower={lower} exceeds upper={upper}.")

    def rule(u: Array, param: Array, box: tuple[Array, Array]) -> Array:
        return jnp.clip(u, _step_to(box[0], param, -1), _step_to(box[1], param, 1))

    return per_element(rule, box=Box(lower, upper))


@piece
def project_onto_ball(radius: Limit = 1.0) -> GradientTransformation:
    """Changes the step so that the norm of all parameters together stays bounded. Chain it last.

    Args:
        radius: The largest norm that the parameters may have after the step.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.project_onto_ball(2.0))
        >>> float(tx.update(-7.0, tx.init(1.0), 1.0)[0])
        1.0
    """

    def rule(u: Array, param: Array, size: Array, radius: Number) -> Array:
        return u - (param + u) * (1 - shrinkage(size, radius))

    size = Statistic("norm", lambda u, param: param + u)
    return per_element(rule, size=size, radius=Hyperparameter(radius, "bound"))
