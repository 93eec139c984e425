"""Second moments kept in less than one number per element."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Statistic, leafwise, piece
from gradtx.extend import (
    Count,
    Decay,
    Leaves,
    NonNegative,
    Number,
    Steps,
    bounded,
    filled,
    largest,
    quotient,
    root,
    square,
    stored,
    unfused,
)
from gradtx.transforms.moments import Pair, average, over_root
from gradtx.transforms.shorthand import per_element


def _zeros(param: Array, *summed: int) -> Array:
    shape = [n for axis, n in enumerate(param.shape) if axis not in summed]
    return jnp.zeros(shape, jnp.finfo(param.dtype).dtype)


def _limited(squares: Array) -> Array:
    """As if g had been `bounded(g, 2**32)` before it was squared, which XLA would have stored."""
    return jnp.minimum(squares, jnp.finfo(squares.dtype).max / 2**32)


def _mean_square(g: Array, axis: int) -> Array:
    return _limited(jnp.mean(square(g), axis))


@piece
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: NonNegative = 0.8,
    step_offset: Steps = 0,
    min_dim_size_to_factor: Count = 128,
    epsilon: NonNegative = 1e-30,
    decay_rate_fn: Callable[[Array, Number], Number] | None = None,
) -> GradientTransformation:
    """Adafactor's g / √v, where a large matrix keeps only the row and column means of v.

    That takes almost no memory (Shazeer and Stern, 2018).

    Args:
        factored: False keeps all of v for every parameter.
        decay_rate: The averages keep 1 - t^(-decay_rate) of themselves at step t.
        step_offset: Subtracted from t, to start the decay afresh when fine-tuning.
        min_dim_size_to_factor: A parameter is factored if two of its axes are at least this long.
        epsilon: Added to each squared gradient.
        decay_rate_fn: Replaces that decay with `decay_rate_fn(step, decay_rate)`.

    Examples:
        >>> state = gradtx.scale_by_factored_rms().init({"w": jnp.ones((128, 512))})
        >>> jax.tree.map(jnp.shape, state["factored"])
        {'w': {'columns': (512,), 'rows': (128,)}}
    """

    def longest_axes(x: Array) -> tuple[int, ...]:
        axes = tuple(int(axis) for axis in np.argsort(x.shape, kind="stable")[:-3:-1])
        is_large = len(axes) == 2 and x.shape[axes[1]] >= min_dim_size_to_factor
        return axes if factored and is_large else ()

    def initial(param: Array) -> Leaves:
        if axes := longest_axes(param):
            return {"rows": _zeros(param, axes[0]), "columns": _zeros(param, axes[1])}
        return {"full": filled(param, 0.0, jnp.finfo(param.dtype).dtype)}

    def decay_at(count: Array, decay_rate: Number) -> Leaves:
        if decay_rate_fn is not None:
            return {"decay": jnp.asarray(decay_rate_fn(count - step_offset, decay_rate), float)}
        return {"decay": 1 - (jnp.maximum(count - step_offset, 0).astype(float) + 1) ** -decay_rate}

    def rule(g: Array, v: Leaves, *, decay: Array, epsilon: Number) -> tuple[Array, Leaves]:
        if "full" in v:
            g = bounded(g)
            full = average(v["full"], square(g) + epsilon, decay)
            return quotient(g, root(full)), {"full": full}
        long, short = longest_axes(g)
        rows = average(v["rows"], _mean_square(g, long) + epsilon, decay)
        # `stored`, or XLA would store one g * g for both axes.
        columns = average(v["columns"], _mean_square(stored(g), short) + epsilon, decay)
        by_row, by_column = jnp.expand_dims(rows, long), jnp.expand_dims(columns, short)
        row_factor = quotient(root(jnp.mean(by_row, short, keepdims=True)), root(by_row))
        row_factor, column_factor = unfused((row_factor, quotient(1, root(by_column))))
        u = bounded(g, 2**32) * row_factor * column_factor
        return u, {"rows": rows, "columns": columns}

    buffers = {"factored": Buffer(initial, "other")}
    return leafwise(
        rule, buffers, prepare=decay_at, makes_step=False, decay_rate=decay_rate, epsilon=epsilon
    )


@piece
def scale_by_axis_maxima(eps: NonNegative) -> GradientTransformation:
    """SM3's g / √s, where s is bounded from above by one running maximum per slice of each axis."""

    def others(x: Array) -> list[tuple[int, ...]]:
        return [tuple(a for a in range(x.ndim) if a != axis) for axis in range(max(x.ndim, 1))]

    def rule(g: Array, maxima: list[Array], eps: Number) -> tuple[Array, list[Array]]:
        covers = map(lax.expand_dims, maxima, others(g), strict=False)
        s = _limited(functools.reduce(jnp.minimum, covers) + square(g))
        return over_root(bounded(g, 2**32), s, 0.0, eps), [largest(s, axes) for axes in others(g)]

    maxima = Buffer(lambda p: [_zeros(p, *axes) for axes in others(p)], "other")
    return leafwise(rule, {"maxima": maxima}, makes_step=False, eps=eps)


@piece
def scale_by_average_norm(
    decay: Decay, eps: NonNegative, eps_root: NonNegative
) -> GradientTransformation:
    """NovoGrad's g / (√v + eps), where v is one moving average of ‖g‖² for each leaf."""

    def rule(
        g: Array,
        v: Array,
        count: Array,
        length: Array,
        decay: Number,
        eps: Number,
        eps_root: Number,
    ) -> Pair:
        size = bounded(length)
        v = jnp.where(count == 0, square(size), average(v, square(size), decay))
        return g * over_root(quotient(size, length), v, eps, eps_root), v

    buffers = {"squared_norm": Buffer(lambda p: _zeros(p, *range(p.ndim)), "other")}
    length = Statistic("norm", over="leaf")
    return per_element(rule, buffers, length=length, decay=decay, eps=eps, eps_root=eps_root)
