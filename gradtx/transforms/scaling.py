"""Multiplying the update: by a number, a schedule, the learning rate, or a ratio of norms."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import (
    GradientTransformation,
    Hyperparameter,
    LayerIndex,
    ScalarOrSchedule,
    Statistic,
    chain,
    identity,
    leafwise,
    masked,
    piece,
)
from gradtx.extend import (
    Finite,
    NonNegative,
    Number,
    Positive,
    Selector,
    checked,
    composition,
    quotient,
)
from gradtx.transforms.shorthand import join_per_element, per_element


@piece
def scale(step_size: Finite) -> GradientTransformation:
    """Multiplies the update by a number.

    Args:
        step_size: The number, or a schedule. A negative one makes a step, as a learning rate does.

    Examples:
        >>> float(gradtx.scale(-0.5).update(3.0, None)[0])
        -1.5
    """
    return per_element(lambda g, factor: factor * g, factor=Hyperparameter(step_size, "multiplier"))


@piece
def scale_by_schedule(step_size_fn: Finite) -> GradientTransformation:
    """Multiplies the update by a number that changes with the step. It is `scale` by Optax's name.

    Args:
        step_size_fn: A function from the step count to the number.

    Examples:
        >>> tx = gradtx.scale_by_schedule(lambda step: 1 / (step + 2))
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        1.5
    """
    return scale(step_size_fn)


@piece
def scale_by_learning_rate(
    learning_rate: NonNegative | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Turns a direction uphill into a step downhill. It ends almost every optimizer.

        u = -learning_rate · g

    Args:
        learning_rate: A number or a schedule, which `metrics` reports. `None` does nothing.
        flip_sign: False leaves out the minus sign, for a later stage to apply.

    Examples:
        >>> tx = gradtx.scale_by_learning_rate(0.5)
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        -1.5
    """
    if learning_rate is None:
        return identity()

    def rule(g: Array, rate: Number) -> Array:
        return (-rate if flip_sign else rate) * g

    rate = Hyperparameter(learning_rate, "learning_rate")
    return leafwise(rule, elementwise=True, makes_step=flip_sign, rate=rate)


@composition
def scale_by_path(multipliers: Mapping[Selector, ScalarOrSchedule]) -> GradientTransformation:
    """Gives parts of a model learning rates of their own. Chain it after an optimizer.

    Args:
        multipliers: A dict from a selector to a number or a schedule. Where selectors overlap,
            their factors multiply.

    Examples:
        >>> layerwise = {f"layers/{i}": 0.8 ** (3 - i) for i in range(4)}
        >>> tx = gradtx.chain(gradtx.adamw(1e-3), gradtx.scale_by_path(layerwise))
    """
    return chain(
        *(
            masked(scale(checked(f"The multiplier of {where!r}", NonNegative, factor)), where)
            for where, factor in multipliers.items()
        )
    )


@piece
def scale_by_layer(multipliers: Sequence[float] | Array, where: Selector) -> GradientTransformation:
    """Gives each layer of a scanned stack a learning rate of its own. Chain it after an optimizer.

    Args:
        multipliers: One number for each layer.
        where: A selector of the parameters whose axis 0 runs over the layers.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.scale_by_layer([0.25, 0.5, 1.0], "layers"))
        >>> grads = {"layers": jnp.ones((3, 1))}
        >>> tx.update(grads, tx.init(grads))[0]["layers"].tolist()
        [[-0.25], [-0.5], [-1.0]]
    """
    if np.ndim(multipliers) != 1:
        raise ValueError(f"multipliers needs one number for each layer, but got {multipliers!r}.")
    factors = [checked("A layer's multiplier", NonNegative, factor) for factor in multipliers]

    def rule(u: Array, layer: Array) -> Array:
        return u * jnp.asarray(factors, u.dtype)[layer]

    return masked(per_element(rule, layer=LayerIndex(len(factors))), where)


@piece
def set_to_zero() -> GradientTransformation:
    """Makes every update 0. In a `partition` it holds a group still; `freeze` also saves memory.

    Examples:
        >>> float(gradtx.set_to_zero().update(3.0, None)[0])
        0.0
    """
    return per_element(lambda g: jnp.zeros_like(g))


@piece
def scale_by_sign() -> GradientTransformation:
    """Keeps only the sign of each element.

    Examples:
        >>> gradtx.scale_by_sign().update(jnp.array([3.0, -0.1]), None)[0].tolist()
        [1.0, -1.0]
    """
    return per_element(lambda g: jnp.sign(g))


@piece
def scale_by_trust_ratio(
    min_norm: NonNegative = 0.0, trust_coefficient: Positive = 1.0, eps: NonNegative = 0.0
) -> GradientTransformation:
    """Sizes each leaf's update by its weights, as LARS and LAMB do (You et al., 2017).

        u = g · trust_coefficient · ‖p‖ / (‖g‖ + eps)

    If either norm is 0, the update passes unchanged.

    Args:
        min_norm: Smaller norms count as this.
        trust_coefficient: The norm of the result, as a share of the weights' norm.

    Examples:
        >>> tx = gradtx.scale_by_trust_ratio()
        >>> float(tx.update(-0.5, tx.init(4.0), 4.0)[0])
        -4.0
    """

    def rule(
        u: Array, weight: Array, size: Array, least: Number, share: Number, eps: Number
    ) -> Array:
        weight, size = jnp.maximum(weight, least), jnp.maximum(size, least)
        return u * jnp.where((weight == 0) | (size == 0), 1, quotient(share * weight, size + eps))

    norms = {"weight": Statistic("norm", "param", "leaf"), "size": Statistic("norm", over="leaf")}
    return per_element(rule, **norms, least=min_norm, share=trust_coefficient, eps=eps)


@piece
def scale_by_param_block_rms(min_scale: NonNegative = 1e-3) -> GradientTransformation:
    """Multiplies each leaf's update by the root mean square of its weights, as Adafactor does.

    Args:
        min_scale: The least factor, so that weights at zero can move.

    Examples:
        >>> tx = gradtx.scale_by_param_block_rms()
        >>> float(tx.update(0.5, tx.init(4.0), 4.0)[0])
        2.0
    """

    def rule(u: Array, size: Array, least: Number) -> Array:
        return u * jnp.maximum(size, least)

    return per_element(rule, size=Statistic("rms", "param", "leaf"), least=min_scale)


@piece
def graft() -> GradientTransformation:
    """Lends a tuned optimizer's step sizes to another optimizer (Agarwal et al., 2020).

    It joins the branches `direction` and `size`, leaf by leaf:

        u = direction · ‖size‖ / ‖direction‖

    Examples:
        >>> branches = gradtx.fork(direction=gradtx.scale_by_sign(), size=gradtx.identity())
        >>> tx = gradtx.chain(branches, gradtx.graft())
        >>> tx.update(jnp.array([1.0, -7.0]), None)[0].round(4).tolist()
        [5.0, -5.0]
    """

    def rule(direction: Array, size: Array, have: Array, want: Array) -> Array:
        return direction * quotient(want, have)

    have, want = (Statistic("norm", branch, "leaf") for branch in ("direction", "size"))
    return join_per_element(rule, have=have, want=want)
