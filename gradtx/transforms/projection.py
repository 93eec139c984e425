"""Keeping the parameters inside a set. These go last, after the learning rate."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from gradtx import GradientTransformation, ScalarOrSchedule, Statistic, piece
from gradtx.extend import Limit, Number, Range, is_concrete
from gradtx.transforms.clipping import shrinkage
from gradtx.transforms.shorthand import per_element

type Bound = Annotated[ScalarOrSchedule, Range("[-inf, inf]")]


@piece
def project_onto_box(lower: Bound = -jnp.inf, upper: Bound = jnp.inf) -> GradientTransformation:
    """Shortens the step so that every parameter stays between two bounds. Chain it last.

    Args:
        lower: The least value that a parameter may take.
        upper: The greatest.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.project_onto_box(lower=0.0))
        >>> params = jnp.array([1.0, 5.0])
        >>> tx.update(jnp.array([3.0, 3.0]), tx.init(params), params)[0].tolist()
        [-1.0, -3.0]
    """
    if is_concrete(lower, upper) and lower > upper:  # type: ignore[operator]
        raise ValueError(f"lower={lower} exceeds upper={upper}.")

    def rule(u: Array, param: Array, lower: Number, upper: Number) -> Array:
        return jnp.clip(u, lower - param, upper - param)

    return per_element(rule, lower=lower, upper=upper)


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

    return per_element(rule, size=Statistic("norm", lambda u, param: param + u), radius=radius)
