"""Step sizes worked out from the loss."""

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import GradientTransformation, Keyword, Scalar, Statistic, piece
from gradtx.extend import (
    Count,
    Decay,
    Finite,
    Fraction,
    Leaves,
    Limit,
    NonNegative,
    Number,
    Steps,
    quotient,
)
from gradtx.transforms.clipping import times_factor
from gradtx.transforms.shorthand import per_element


@piece
def scale_by_polyak(
    f_min: Finite, max_learning_rate: Limit, eps: NonNegative, variant: str, scaling: NonNegative
) -> GradientTransformation:
    """Scales by (value - f_min) / (‖scaling · g‖² + eps), at most `max_learning_rate`."""
    if variant not in ("sps", "sps+"):
        raise ValueError(f"variant must be 'sps' or 'sps+', but got {variant!r}.")

    def prepare(
        value: Number, size: Array, f_min: Number, most: Number, eps: Number, scaling: Number
    ) -> Leaves:
        gap = jnp.maximum(value - f_min, 0.0 if variant == "sps+" else -jnp.inf)
        size = jnp.hypot(scaling * size, eps**0.5)
        return {"factor": jnp.minimum(quotient(quotient(gap, size), size), most)}

    return per_element(
        times_factor,
        prepare=prepare,
        value=Keyword("value"),
        size=Statistic("norm"),
        **{"f_min": f_min, "most": max_learning_rate, "eps": eps, "scaling": scaling},
    )


@piece
def reduce_on_plateau(
    factor: Decay = 0.1,
    patience: Count = 10,
    rtol: Decay = 1e-4,
    atol: NonNegative = 0.0,
    cooldown: Steps = 0,
    accumulation_size: Count = 1,
    min_scale: Fraction = 0.0,
) -> GradientTransformation:
    """Cuts the learning rate each time that the loss stops falling.

    Chain it after an optimizer, and give `update` the loss as `value=`. `metrics` reports the
    product of the cuts so far as "plateau_scale".

    Args:
        factor: What each cut multiplies the step by.
        patience: How many checks in a row must bring no gain before a cut.
        rtol: A gain must beat the best loss by this share of it.
        atol: And by this amount more.
        cooldown: How many checks after a cut are not counted.
        accumulation_size: One check is the mean of this many losses.
        min_scale: The product of the cuts goes no lower.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.reduce_on_plateau(0.5, patience=1))
        >>> _, state = tx.update(1.0, tx.init(0.0), value=2.0)
        >>> float(tx.update(1.0, state, value=2.0)[0])
        -0.5
    """

    def prepare(
        old: Leaves,
        scale: Array,
        value: Number,
        cut: Number,
        rtol: Number,
        atol: Number,
        least: Number,
    ) -> tuple[Leaves, Leaves, Array]:
        summing = old | {"seen": old["seen"] + 1, "sum": old["sum"] + value}
        mean, best = summing["sum"] / accumulation_size, old["best"]
        # Towards -inf for either sign: (1 - rtol) * best would call a negative loss's rise a gain.
        improved = mean < best * (1 - rtol * jnp.sign(best)) - atol
        cooling = old["cooling"] > 0
        waited = jnp.where(improved | cooling, 0, old["waited"] + 1)
        is_due = summing["seen"] == accumulation_size
        cuts = is_due & (waited >= patience)
        judged = {
            "seen": 0,
            "sum": 0,
            "best": jnp.where(improved, mean, best),
            "waited": jnp.where(cuts, 0, waited),
            "cooling": jnp.where(cuts, cooldown, old["cooling"] - cooling.astype(jnp.int32)),
        }
        scale = jnp.where(cuts, jnp.maximum(scale * cut, least), scale)
        new = jax.tree.map(lambda a, b: jnp.where(is_due, a, b), judged, summing)
        return {"factor": scale}, new, scale

    start = {"seen": 0, "waited": 0, "cooling": 0, "best": jnp.inf, "sum": 0.0}
    return per_element(
        times_factor,
        scalars={
            "plateau": Scalar(start, shared=True),
            "plateau_scale": Scalar(1.0, shared=True, metric=True),
        },
        prepare=prepare,
        value=Keyword("value"),
        **{"cut": factor, "rtol": rtol, "atol": atol, "least": min_scale},
    )
