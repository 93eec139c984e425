"""Stepping only where the optimizer and the gradient agree."""

import jax.numpy as jnp
from jax import Array

from gradtx.core.combinators import chain, fork, identity
from gradtx.core.declarations import Statistic
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.pieces import join
from gradtx.core.stage import Trait

WRAPPED = "cautious"  # the branch of the wrapped transformation, and so the prefix of its keys


@piece
def cautious(tx: GradientTransformation) -> GradientTransformation:
    """Drops the elements of an update that would go uphill (Liang et al., 2024).

    The rest of each leaf grows by 1 / (the share that is kept).

    Args:
        tx: An optimizer. To leave weight decay out of it, as the paper does, wrap only the
            direction, as below.

    Examples:
        >>> tx = gradtx.chain(
        ...     gradtx.cautious(gradtx.scale_by_adam()),
        ...     gradtx.add_decayed_weights(0.1),
        ...     gradtx.scale_by_learning_rate(1e-3),
        ... )
    """
    traits = stage_of(tx).traits
    if Trait.MAY_STEP in traits and Trait.STEPS not in traits:
        raise ValueError(
            f"cautious cannot tell whether {tx} returns a direction or a step. Use gradtx's own "
            "scale_by_learning_rate, and give a rule of your own makes_step=True or False."
        )
    if traits & (Trait.SEARCHES | Trait.BOUNDS):
        raise ValueError(
            "cautious lengthens the elements that it keeps, which would undo the line search or "
            f"the bounds of {tx}. Put a projection after cautious, and use a search without it."
        )
    downhill = -1 if Trait.STEPS in traits else 1

    def agreement(u: Array, g: Array) -> Array:
        return (downhill * (u * jnp.sign(g).conj()).real > 0).astype(g.real.dtype)

    def where_they_agree(cautious: Array, g: Array, size: Array) -> Array:
        return cautious * agreement(cautious, g) * (1 / jnp.maximum(size**2, 1e-3))

    size = Statistic("rms", agreement, "leaf")
    kept = join(where_they_agree, elementwise=True, makes_step=False, size=size)
    return chain(fork(cautious=tx, g=identity()), kept)
