"""A search along the step for a point that meets the strong Wolfe conditions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import Buffer, GradientTransformation, Runner, Wrapper, identity, named, piece
from gradtx.extend import Leaves, quotient, root, widen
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
    evaluate: Callable[[Array], tuple[_Point, Leaves]],
    start: _Point,
    gradient: Leaves,
    guess: Array,
    longest: Array,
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
        is_flat = jnp.abs(point.slope) <= -_CURVATURE * start.slope
        done = good & (is_flat | (~bracketed & (point.size >= longest)))
        # Where the loss can no longer tell the points apart, a few tries are enough.
        is_blind = bracketed & (-start.slope * jnp.maximum(best.size, other.size) <= noise)
        done, trial = done | (is_blind & (s.evaluations >= 2)), jnp.minimum(trial, longest)
        return _Search(best, gradient, other, bracketed, trial, s.evaluations + 1, done)

    first = _Search(
        best=start,
        gradient=gradient,
        other=start,
        bracketed=jnp.array(False),
        trial=jnp.minimum(guess, longest),
        evaluations=jnp.int32(0),
        done=~(start.slope < 0) | (longest == 0),
    )
    return lax.while_loop(lambda s: ~s.done & (s.evaluations < _MOST_EVALUATIONS), step, first)


def _next_guess(guess: Array, start: _Point, found: _Point) -> Array:
    """Halfway, by ratio, to the size at which the slope would have been 0."""
    ideal = quotient(found.size * start.slope, start.slope - found.slope)
    return jnp.where(guess * ideal > 0, jnp.minimum(root(guess * ideal), 1), 1)


def _share(u: Array, below: Array, above: Array) -> Array:
    """How much of the way to a bound a step goes. From outside, infinity: there is no search."""
    is_outside = (below > 0) | (above < 0)
    return jnp.where(is_outside, jnp.inf, quotient(u, jnp.where(u > 0, above, below)))


class LineSearch(Wrapper):
    """Child 2 proposes the step. Child 3 keeps it within bounds, if there are any."""

    def __init__(
        self, step: GradientTransformation, box: GradientTransformation | None, guesses: bool
    ) -> None:
        def keep(name: str) -> GradientTransformation:
            return per_element(lambda x, _: (x, x), {name: Buffer(holds="other")})

        super().__init__(
            keep("line_search_gradient"),
            keep("line_search_point"),
            named("step", step),
            box or identity(),
            scalars={"line_search": {"value": 0.0, "size": 0.0, "evaluations": 0}}
            | ({"line_search_guess": 1.0} if guesses else {}),
            keywords=["value", "value_fn", "*"],
            costly=True,
            needs_tree=True,
            searches=True,
        )
        self.is_bounded, self.guesses = box is not None, guesses

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        first = jax.tree.map(widen, updates)
        step, params = runner.run(2, first), runner.params(first)
        scalar = functools.partial(jnp.asarray, dtype=runner.dtype)

        def room(side: float) -> Leaves:
            return runner.run(3, {path: jnp.full_like(u, side) for path, u in step.items()})

        box = (room(-jnp.inf), room(jnp.inf)) if self.is_bounded else None

        def taken(size: Array) -> Leaves:
            # `where`, since a step that is not taken may hold NaN.
            moves = {path: jnp.where(size > 0, times(u, size), 0) for path, u in step.items()}
            return jax.tree.map(jnp.clip, moves, *box) if box else moves

        def evaluate(size: Array) -> tuple[_Point, Leaves]:
            value, gradient = runner.value_and_grad(jax.tree.map(jnp.add, params, taken(size)))
            return _Point(size, value, dot(gradient, step, runner)), gradient

        start = _Point(scalar(0), scalar(runner.keyword("value")), dot(first, step, runner))
        longest = (
            1 / runner.measure("max", jax.tree.map(_share, step, *box)) if box else scalar(jnp.inf)
        )
        guess = scalar(runner.load("line_search_guess") if self.guesses else 1)
        search = _search(evaluate, start, first, guess, scalar(longest))
        if self.guesses:
            runner.store("line_search_guess", _next_guess(guess, start, search.best))
        result = taken(search.best.size)
        runner.run(0, search.gradient)
        runner.run(1, jax.tree.map(jnp.add, params, result))
        evaluations = runner.load("line_search")["evaluations"] + search.evaluations
        found = {"value": search.best.value, "size": search.best.size, "evaluations": evaluations}
        runner.store("line_search", found)
        return result


@piece
def wolfe_line_search(
    step: GradientTransformation, box: GradientTransformation | None = None, guesses: bool = False
) -> Wrapper:
    """The multiple of the result of `step` that the search finds, within a `project_onto_box`.

    It tries 1 first, or with `guesses` the size that suited the last steps.
    """
    return LineSearch(step, box, guesses)
