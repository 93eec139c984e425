"""Measuring each layer while it trains."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Recomputed, chain, leafwise, piece
from gradtx.extend import Count, LayerAxes, Roles, Selector, at_the_end, norm, quotient
from gradtx.transforms.moments import Pair

type Axes = tuple[int, ...]
type Arrays = tuple[Array, ...]
type Again = Callable[[], Pair]


def _sizes(arrays: Arrays, layers: Axes) -> Arrays:
    within = [axis for axis in range(arrays[0].ndim) if axis - arrays[0].ndim not in layers]
    return tuple(norm(x, within).squeeze(within) if layers else norm(x) for x in arrays)


def _hypotenuse(a: Array, b: Array) -> Array:
    longer = lax.max(a, b)
    ratio = lax.select(a == b, lax.full_like(a, 1), lax.min(a, b) / longer)
    return longer * lax.sqrt(1 + ratio * ratio)


def _hypotenuses(left: Arrays, right: Arrays) -> Arrays:
    return tuple(map(_hypotenuse, left, right, strict=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sizes_in_passing(arrays: Arrays, layers: Axes) -> Arrays:
    """`_sizes`, which a GPU measures in the kernel that updates the parameter.

    That kernel works in place only with a single reduction of few results. `norm` takes three for
    each array, so as not to overflow, and a running hypotenuse takes one.
    """
    if (rank := arrays[0].ndim) == len(layers) or -1 in layers:
        return _sizes(arrays, layers)
    zeros = tuple(x.real.dtype.type(0) for x in arrays)
    rows = lax.reduce(tuple(map(jnp.abs, arrays)), zeros, _hypotenuses, (rank - 1,))
    return _sizes(tuple(x[..., None] for x in rows), layers)


@_sizes_in_passing.defjvp
def _as_sizes(layers: Axes, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    return jax.jvp(lambda arrays: _sizes(arrays, layers), primals, tangents)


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
        every: Measures at one step in this many, and keeps the last values in between. On a GPU,
            1 moves the fewest bytes, since the update's own kernel then takes the measurements.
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

    def sizes(arrays: Arrays, layers: Axes) -> Arrays:
        plain, in_passing = (lambda x, f=f: f(x, layers) for f in (_sizes, _sizes_in_passing))
        return lax.platform_dependent(arrays, cpu=plain, default=plain if every > 1 else in_passing)  # type: ignore[no-any-return]

    def sometimes[T](is_due: Array, measure: Callable[[], T], old: T) -> T:
        return measure() if every == 1 else lax.cond(is_due == 1, measure, lambda: old)

    def of_gradient(g: Array, old: Array, is_due: Array, again: Again, layers: Axes) -> Pair:
        return g, sometimes(is_due, lambda: sizes(again()[:1], layers)[0], old)

    def of_step(
        u: Array, weight: Array, share: Array, is_due: Array, again: Again, layers: Axes
    ) -> Arrays:
        def measure() -> Pair:
            step, weight = sizes(again(), layers)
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
