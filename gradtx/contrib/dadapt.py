"""D-Adaptation: a rule with statistics of the whole tree, and scalars that follow from them."""

import math

import jax.numpy as jnp
from jax import Array

import gradtx
from gradtx.extend import Decay, Leaves, NonNegative, Number, checked, quotient, root, square


@gradtx.piece
def dadapt_adamw(
    learning_rate: NonNegative = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    estim_lr0: float = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> gradtx.GradientTransformation:
    """D-Adapted AdamW (Defazio and Mishchenko, 2023): AdamW that finds its own learning rate.

    It keeps a growing lower bound d on the distance to the solution. `gradtx.prodigy` is its
    successor.

        m ← b1 · m + (1 - b1) · d · learning_rate · g
        p ← p - m / (√v + eps) - d · learning_rate · weight_decay · p

    Args:
        learning_rate: Leave it at 1, or give a schedule that peaks at 1.
        betas: b1 and b2: how much of the first and of the second moment is kept at each step.
        estim_lr0: The first value of d. Any small one will do.
        weight_decay: The weight of p in the step.

    Examples:
        >>> tx = gradtx.contrib.dadapt_adamw()
        >>> round(float(gradtx.minimize(lambda x: (x - 3) ** 2, 0.0, tx, steps=300).params), 1)
        3.0
    """
    b1, b2 = (float(checked("betas", Decay, beta)) for beta in betas)
    b3 = math.sqrt(b2)

    def corrected(step: Array) -> Array:
        t = step.astype(float) + 1
        return jnp.sqrt(-jnp.expm1(t * jnp.log1p(b2 - 1))) / (1 - b1**t)

    def next_sum(g: Array, s: Array, rate: Array) -> Array:
        return b3 * s + (1 - b3) * rate * g

    def gain(g: Array, m: Array, v: Array, s: Array) -> Array:
        return (g.conj() * s).real / (root(v) + eps)

    def length(
        g: Array, m: Array, v: Array, s: Array, distance: Array, share: Number, bias: Number
    ) -> Array:
        return jnp.abs(next_sum(g, s, distance * share * bias))

    def prepare(
        distance: Array,
        progress: Array,
        last_rate: Array,
        gain: Array,
        length: Array,
        share: Number,
        bias: Number,
    ) -> tuple[Leaves, Array, Array, Array]:
        rate = distance * share * bias
        progress = b3 * progress + (1 - b3) * rate * gain
        bound = quotient(progress, (1 - b3) * length)
        return {"rate": rate}, jnp.maximum(distance, bound), progress, rate

    def rule(
        g: Array, m: Array, v: Array, s: Array, param: Array, rate: Array, decay: Number
    ) -> tuple[Array, ...]:
        m = b1 * m + (1 - b1) * rate * g
        v = b2 * v + (1 - b2) * square(g)
        return -m / (root(v) + eps) - rate * decay * param, m, v, next_sum(g, s, rate)

    buffers = {
        "scaled_momentum": gradtx.Buffer(holds="gradients"),
        "second_moment": gradtx.Buffer(holds="squares"),
        "weighted_sum": gradtx.Buffer(holds="gradients"),
    }
    return gradtx.leafwise(
        rule,
        buffers,
        scalars={
            "distance": gradtx.Scalar(estim_lr0, shared=True),
            "progress": gradtx.Scalar(shared=True),
            "learning_rate": gradtx.Scalar(shared=True, report=True),
        },
        prepare=prepare,
        elementwise=True,
        makes_step=True,
        gain=gradtx.Statistic("sum", gain),
        length=gradtx.Statistic("sum", length),
        share=learning_rate,
        decay=gradtx.Hyperparameter(weight_decay, "weight_decay"),
        bias=corrected,
    )
