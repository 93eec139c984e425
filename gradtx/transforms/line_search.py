"""A search along the step for a point that meets the strong Wolfe conditions."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Runner, Wrapper, piece
from gradtx.extend import Leaves, quotient, widen
from gradtx.transforms.quasi_newton import dot, times
from gradtx.transforms.shorthand import per_element

_MOST_EVALUATIONS = 20
_DECREASE = 1e-4  # the share of the first slope's promise that the loss has to keep
_CURVATURE = 0.9  # the share of the first slope that may remain


class _Point(NamedTuple):
    size: Array
    value: Array
    slope: Array


class _Search(NamedTuple):
    best: _Point  # the lowest point so far that decreases enough
    gradient: Leaves  # at the best point
    other: _Point  # once `bracketed`, the other end of an interval that holds an answer
    bracketed: Array
    trial: Array
    evaluations: Array
    done: Array


def _pick[T](condition: Array, a: T, b: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)  # type: ignore[no-any-return]


def _cubic_minimum(a: _Point, b: _Point) -> Array:
    """Nocedal and Wright's equation 3.59. It is NaN where the cubic has no minimum."""
    d1 = a.slope + b.slope - 3 * (a.value - b.value) / (a.size - b.size)
    d2 = jnp.sign(b.size - a.size) * jnp.sqrt(d1**2 - a.slope * b.slope)
    return b.size - (b.size - a.size) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)


def _search(
    evaluate: Callable[[Array], tuple[_Point, Leaves]], start: _Point, gradient: Leaves
) -> _Search:
    """Nocedal and Wright's algorithms 3.5 and 3.6 in one loop, so the loss is compiled once."""
    noise = 4 * jnp.finfo(start.value.dtype).eps * jnp.abs(start.value)

    def step(s: _Search) -> _Search:
        point, gradient = evaluate(s.trial)
        promised = start.value + _DECREASE * point.size * start.slope
        is_low = point.value <= jnp.minimum(promised, s.best.value) + noise
        good = is_low & jnp.isfinite(point.slope)
        ahead = jnp.where(s.bracketed, s.other.size - s.best.size, 1)
        overshot = good & (point.slope * ahead >= 0)
        other = _pick(good, _pick(overshot, s.best, s.other), point)
        best, gradient = _pick(good, (point, gradient), (s.best, s.gradient))
        bracketed = s.bracketed | ~good | overshot

        share = quotient(_cubic_minimum(best, other) - best.size, other.size - best.size)
        share = jnp.clip(jnp.nan_to_num(share, nan=0.1), 0.05, 0.9)
        trial = jnp.where(bracketed, best.size + share * (other.size - best.size), 4 * point.size)
        done = good & (jnp.abs(point.slope) <= -_CURVATURE * start.slope)
        return _Search(best, gradient, other, bracketed, trial, s.evaluations + 1, done)

    first = _Search(
        best=start,
        gradient=gradient,
        other=start,
        bracketed=jnp.array(False),
        trial=jnp.ones_like(start.size),
        evaluations=jnp.int32(0),
        done=~(start.slope < 0),
    )
    return lax.while_loop(lambda s: ~s.done & (s.evaluations < _MOST_EVALUATIONS), step, first)


class LineSearch(Wrapper):
    def __init__(self) -> None:
        def keep(name: str) -> GradientTransformation:
            return per_element(lambda x, _: (x, x), {name: Buffer(holds="other")})

        super().__init__(
            keep("line_search_gradient"),
            keep("line_search_point"),
            scalars={"line_search": {"value": 0.0, "size": 0.0, "evaluations": 0}},
            keywords=["value", "value_fn", "*"],
            joins=["step", "gradient"],
            costly=True,
            needs_tree=True,
        )

    def update(self, updates: dict[str, Leaves], runner: Runner) -> Leaves:
        step, first = jax.tree.map(widen, (updates["step"], updates["gradient"]))
        params, function = runner.params(step), runner.keyword("value_fn")
        wanted = list(inspect.signature(function, annotation_format=Format.STRING).parameters)[1:]
        keywords = {name: x for name, x in runner.keywords.items() if name in wanted}
        scalar = functools.partial(jnp.asarray, dtype=runner.dtype)

        def moved(size: Array) -> Leaves:
            return {path: params[path] + times(u, size) for path, u in step.items()}

        def evaluate(size: Array) -> tuple[_Point, Leaves]:
            loss = jax.value_and_grad(lambda x: scalar(function(runner.tree(x), **keywords)))
            value, gradient = loss(moved(size))
            gradient = jax.tree.map(jnp.conj, gradient)
            return _Point(size, value, dot(gradient, step, runner)), gradient

        start = _Point(scalar(0), scalar(runner.keyword("value")), dot(first, step, runner))
        search = _search(evaluate, start, first)
        runner.run(0, search.gradient)
        runner.run(1, moved(search.best.size))
        evaluations = runner.load("line_search")["evaluations"] + search.evaluations
        found = {"value": search.best.value, "size": search.best.size, "evaluations": evaluations}
        runner.store("line_search", found)
        return {path: times(u, search.best.size) for path, u in step.items()}


@piece
def wolfe_line_search() -> Wrapper:
    """Joins branches `step` and `gradient` into the multiple of the step that the search finds."""
    return LineSearch()
