"""Measuring each layer while it trains."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import Buffer, GradientTransformation, Recomputed, chain, leafwise, piece
from gradtx.extend import Count, LayerAxes, Roles, Selector, at_the_end, norm, quotient
from gradtx.transforms.moments import Pair

type Axes = tuple[int, ...]
type Again = Callable[[], Pair]


def _sizes(x: Array, layers: Axes) -> Array:
    within = [axis for axis in range(x.ndim) if axis - x.ndim not in layers]
    return norm(x, within).squeeze(within) if layers else norm(x)


@piece
def monitor(
    tx: GradientTransformation,
    every: Count = 1,
    *,
    roles: Roles | None = None,
    stacked: Selector = None,
) -> GradientTransformation:
    """Records how each layer trains, to find the one that makes a run unstable.

    For each parameter, `metrics` then has "gradient_norm/<path>", "weight_norm/<path>", and
    "relative_step/<path>", which is the norm of the step over that of the weight. A stack of layers
    has them for each layer, as "<path>/3". `fit` keeps them in its history, for `plots.layers`.

    Args:
        every: Measures at one step in this many, and keeps the last values in between. A measured
            step moves up to twice the bytes, so 10 suits a large model.
        roles: From `gradtx.roles`, to know which axes run over layers.
        stacked: Without `roles`: a selector of the parameters whose axis 0 does.

    Examples:
        >>> tx = gradtx.monitor(gradtx.sgd(0.5), stacked="w")
        >>> params = {"w": jnp.array([[3.0, 4.0], [6.0, 8.0]])}
        >>> _, state = tx.update({"w": jnp.eye(2)}, tx.init(params), params)
        >>> [round(float(gradtx.metrics(state)[f"relative_step/w/{at}"]), 4) for at in (0, 1)]
        [0.1, 0.05]
    """

    def first(param: Array, layers: Axes) -> Array:
        return jnp.zeros([param.shape[axis] for axis in sorted(layers)], param.real.dtype)

    def sometimes[T](is_due: Array, measure: Callable[[], T], old: T) -> T:
        return measure() if every == 1 else jax.lax.cond(is_due == 1, measure, lambda: old)

    def of_gradient(g: Array, old: Array, is_due: Array, again: Again, layers: Axes) -> Pair:
        return g, sometimes(is_due, lambda: _sizes(again()[0], layers), old)

    def of_step(
        u: Array,
        weight: Array,
        share: Array,
        is_due: Array,
        again: Again,
        layers: Axes,
    ) -> tuple[Array, ...]:
        def measure() -> Pair:
            step, weight = (_sizes(x, layers) for x in again())
            return weight, quotient(step, weight)

        return u, *sometimes(is_due, measure, (weight, share))

    def recording(rule: Callable[..., object], *names: str) -> GradientTransformation:
        return leafwise(
            rule,
            dict.fromkeys(names, Buffer(first, "other", report=True)),
            makes_step=False,
            layers=LayerAxes(roles, stacked),
            is_due=lambda step: step % every == 0,
            again=Recomputed(lazily=True),
        )

    last = at_the_end(recording(of_step, "weight_norm", "relative_step"), "watches")
    return chain(recording(of_gradient, "gradient_norm"), tx, last)
