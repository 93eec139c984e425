"""Schedules: functions from the step count, which starts at 0, to a value.

Values may be traced. Step counts must be concrete, and fit the int32 that counts steps.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.arguments.calls import Call
from gradtx.arguments.checks import (
    STEPS,
    Count,
    Divisor,
    Factor,
    Number,
    Schedule,
    Share,
    Steps,
    Value,
    checked,
    is_concrete,
)
from gradtx.arguments.glossary import documented


@dataclasses.dataclass(frozen=True)
class CalledSchedule:
    """A schedule that compares, pickles and prints as the call that made it."""

    call: Call
    function: Schedule = dataclasses.field(compare=False)

    def __call__(self, count: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        return self.function(count)

    @property
    def levels(self) -> list[float]:
        """The values that it was told to start from, reach or end at, so far as they are known."""
        given = self.call.arguments
        own = [given.get(name) for name in ("value", "init_value", "peak_value", "end_value")]
        if "alpha" in given and is_concrete(given["alpha"], given["init_value"]):
            own.append(given["alpha"] * given["init_value"])
        for cycle in given.get("cosine_kwargs", ()):
            own += [x for name, x in cycle.items() if name.endswith("_value")]
        inner = [*getattr(each, "levels", ()) for each in given.get("schedules", ())]
        return [x for x in own if isinstance(x, float | int)] + inner

    def __repr__(self) -> str:
        return repr(self.call)

    def __reduce__(self) -> tuple[object, ...]:
        return Call.run, (self.call,)


def _schedule[**P](build: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Checks the arguments, and makes the schedule compare, pickle and print by them."""

    @documented
    @functools.wraps(build)
    def construct(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        call = Call(construct, args, kwargs)
        schedule = build(*call.args, **call.kwargs)
        return CalledSchedule(call, lambda count: jnp.asarray(schedule(jnp.asarray(count)), float))

    return construct


def _float(count: jax.Array) -> jax.Array:
    return count.astype(float)


def _progress(count: jax.Array, steps: int) -> jax.Array:
    """0 at step 0, rising to 1 at `steps` and staying there."""
    # XLA multiplies by the reciprocal, which can leave the end one bit short of 1.
    share = _float(jnp.maximum(count, 0)) / jnp.maximum(steps, 1).astype(float)
    return jnp.where(count >= steps, jnp.sign(steps), share)


def _line(start: Number, end: Number, progress: jax.Array) -> jax.Array:
    return start * (1 - progress) + end * progress


def _cosine(start: Number, end: Number, progress: jax.Array, exponent: Number = 1.0) -> jax.Array:
    # cos²(x/2) keeps its digits near the end, where (1 + cos x) / 2 cancels.
    remaining = jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2
    return end + (start - end) * remaining**exponent


def _boundaries(boundaries_and_scales: Mapping[int, Number] | None) -> list[tuple[int, Number]]:
    return [
        (STEPS.check("A boundary", step), checked(f"The scale at step {step}", Factor, scale))
        for step, scale in sorted((boundaries_and_scales or {}).items())
    ]


def _through(
    shape: Callable[[Number, Number, jax.Array], jax.Array], points: Sequence[tuple[int, Number]]
) -> Schedule:
    """A curve through `(step, value)` points, level after the last."""

    def schedule(count: jax.Array) -> Number:
        value = jnp.full(count.shape, points[-1][1], float)
        for (begin, start), (finish, end) in reversed(list(itertools.pairwise(points))):
            between = shape(start, end, _progress(count - begin, finish - begin))
            value = jnp.where(count < finish, between, value)
        return value

    return schedule


@_schedule
def constant_schedule(value: Value) -> Schedule:
    """The same value at every step, for where a schedule is expected.

    Args:
        value: That value.

    Examples:
        >>> schedule = gradtx.constant_schedule(0.5)
        >>> [round(float(schedule(step)), 3) for step in range(2)]
        [0.5, 0.5]
    """
    return lambda count: jnp.full(count.shape, value, float)


@_schedule
def polynomial_schedule(
    init_value: Value,
    end_value: Value,
    power: Factor,
    transition_steps: Steps,
    transition_begin: Steps = 0,
) -> Schedule:
    """A power curve from one value to another.

        (init_value - end_value) · (1 - t / transition_steps)^power + end_value

    Args:
        power: 1 is a straight line. A higher one changes faster at first.
        transition_steps: How many steps the change takes. With 0 it stays at `init_value`.

    Examples:
        >>> schedule = gradtx.polynomial_schedule(1.0, 0.0, 2, 2)
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [1.0, 0.25, 0.0, 0.0]
    """

    def schedule(count: jax.Array) -> Number:
        progress = _progress(count - transition_begin, transition_steps)
        if is_concrete(power) and power == 1:
            return _line(init_value, end_value, progress)
        return _line(end_value, init_value, (1 - progress) ** power)

    return schedule


@_schedule
def linear_schedule(
    init_value: Value, end_value: Value, transition_steps: Steps, transition_begin: Steps = 0
) -> Schedule:
    """A straight line from one value to another.

    Args:
        transition_steps: How many steps the change takes. With 0 it stays at `init_value`.

    Examples:
        >>> schedule = gradtx.linear_schedule(1.0, 0.0, 4)
        >>> [round(float(schedule(step)), 3) for step in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@_schedule
def exponential_decay(
    init_value: Value,
    transition_steps: Steps,
    decay_rate: Factor,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: Value | None = None,
) -> Schedule:
    """A value that shrinks, or grows, by the same factor in equal times.

        init_value · decay_rate^(t / transition_steps)

    Args:
        transition_steps: The number of steps in which it changes by `decay_rate`. 0 means never.
        decay_rate: That factor. 0 means no change, as in Optax.
        end_value: The value at which it stops, if any.

    Examples:
        >>> schedule = gradtx.exponential_decay(1.0, 1, 0.5, end_value=0.2)
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [1.0, 0.5, 0.25, 0.2]
    """

    def schedule(count: jax.Array) -> Number:
        if transition_steps == 0:
            return jnp.full(count.shape, init_value, float)
        elapsed = jnp.maximum(count - transition_begin, 0)
        periods = (
            _float(elapsed // transition_steps) if staircase else _float(elapsed) / transition_steps
        )
        value = init_value * jnp.where(decay_rate == 0, 1.0, decay_rate) ** periods
        if end_value is None:
            return value
        return jnp.where(
            decay_rate < 1, jnp.maximum(value, end_value), jnp.minimum(value, end_value)
        )

    return schedule


@_schedule
def step_decay_schedule(init_value: Value, step_size: Count, factor: Divisor = 0.1) -> Schedule:
    """A value that drops at regular times, like PyTorch's StepLR.

    Args:
        step_size: The number of steps between two drops.
        factor: What each drop multiplies it by.

    Examples:
        >>> schedule = gradtx.step_decay_schedule(1.0, 2, 0.5)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    return exponential_decay(init_value, step_size, factor, staircase=True)


@_schedule
def inverse_time_schedule(init_value: Value, decay_steps: Divisor = 1.0) -> Schedule:
    """The 1/t learning rate of Robbins and Monro (1951).

        init_value / (1 + t / decay_steps)

    Args:
        decay_steps: The step at which it has halved.

    Examples:
        >>> schedule = gradtx.inverse_time_schedule(1.0)
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [1.0, 0.5, 0.333, 0.25]
    """
    return lambda count: init_value / (1 + _float(count) / decay_steps)


@_schedule
def inverse_sqrt_schedule(peak_value: Value, warmup_steps: Steps = 0) -> Schedule:
    """The first transformer's schedule (Vaswani et al., 2017): a line up from 0, and then

        peak_value · √(warmup_steps / t)

    Args:
        warmup_steps: The number of steps up to the peak. With 0 it is peak_value / √(t + 1).

    Examples:
        >>> schedule = gradtx.inverse_sqrt_schedule(1.0, 2)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [0.0, 0.5, 1.0, 0.816, 0.707]
    """
    scale = max(warmup_steps, 1)
    return _warm_up(
        0.0, peak_value, warmup_steps, lambda t: peak_value * jax.lax.rsqrt(1 + _float(t) / scale)
    )


@_schedule
def cosine_decay_schedule(
    init_value: Value, decay_steps: Count, alpha: Value = 0.0, exponent: Factor = 1.0
) -> Schedule:
    """Half a cosine down from the first value (Loshchilov and Hutter, 2017).

        init_value · (alpha + (1 - alpha) · ((1 + cos(π t / decay_steps)) / 2)^exponent)

    Args:
        decay_steps: How many steps the fall takes.
        alpha: The last value, as a share of the first.

    Examples:
        >>> schedule = gradtx.cosine_decay_schedule(1.0, 3)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [1.0, 0.75, 0.25, 0.0, 0.0]
    """
    return lambda t: _cosine(init_value, alpha * init_value, _progress(t, decay_steps), exponent)


@_schedule
def piecewise_constant_schedule(
    init_value: Value, boundaries_and_scales: Mapping[int, Number] | None = None
) -> Schedule:
    """A value that jumps at given steps.

    Args:
        boundaries_and_scales: A dict from a step to what the value is multiplied by from then on.

    Examples:
        >>> schedule = gradtx.piecewise_constant_schedule(1.0, {1: 0.5, 3: 0.1})
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [1.0, 0.5, 0.5, 0.05]
    """
    boundaries = _boundaries(boundaries_and_scales)

    def schedule(count: jax.Array) -> Number:
        value = jnp.full(count.shape, init_value, float)
        for step, scale in boundaries:
            value = jnp.where(count < step, value, value * scale)
        return value

    return schedule


@_schedule
def piecewise_interpolate_schedule(
    interpolate_type: str,
    init_value: Value,
    boundaries_and_scales: Mapping[int, Number] | None = None,
) -> Schedule:
    """A value that moves smoothly through given points.

    Args:
        interpolate_type: "linear" or "cosine": the shape from one point to the next.
        boundaries_and_scales: A dict from a step to the value there, as a multiple of the one
            before.

    Examples:
        >>> schedule = gradtx.piecewise_interpolate_schedule("linear", 1.0, {2: 3.0, 4: 0.0})
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [1.0, 2.0, 3.0, 1.5, 0.0]
    """
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(
            f"interpolate_type must be 'linear' or 'cosine', not {interpolate_type!r}."
        )
    points = [(0, init_value)]
    for step, scale in _boundaries(boundaries_and_scales):
        points.append((step, points[-1][1] * scale))
    return _through(_line if interpolate_type == "linear" else _cosine, points)


def _step_at(share: Any, steps: int) -> Any:
    return int(share * steps) if is_concrete(share) else (share * steps).astype(int)


@_schedule
def linear_onecycle_schedule(
    transition_steps: Count,
    peak_value: Value,
    pct_start: Share = 0.3,
    pct_final: Share = 0.85,
    div_factor: Divisor = 25.0,
    final_div_factor: Divisor = 1e4,
) -> Schedule:
    """One cycle in straight lines: up, back down, then to almost 0 (Smith and Topin, 2019).

    Args:
        transition_steps: The length of the whole schedule.
        pct_final: The share of it after which the value is back where it began.

    Examples:
        >>> schedule = gradtx.linear_onecycle_schedule(4, 1.0, 0.25, 0.75, 5.0)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [0.2, 1.0, 0.6, 0.2, 0.0]
    """
    if is_concrete(pct_start, pct_final) and pct_start > pct_final:
        raise ValueError(f"pct_start={pct_start} must not exceed pct_final={pct_final}.")
    base = peak_value / div_factor
    steps = [_step_at(share, transition_steps) for share in (0, pct_start, pct_final, 1)]
    values = [base, peak_value, base, base / final_div_factor]
    return _through(_line, list(zip(steps, values, strict=True)))


@_schedule
def cosine_onecycle_schedule(
    transition_steps: Count,
    peak_value: Value,
    pct_start: Share = 0.3,
    div_factor: Divisor = 25.0,
    final_div_factor: Divisor = 1e4,
) -> Schedule:
    """One cycle, along cosines: up, and down to almost nothing (Smith and Topin, 2019).

    Args:
        transition_steps: The length of the whole schedule.

    Examples:
        >>> schedule = gradtx.cosine_onecycle_schedule(4, 1.0, 0.25, 5.0)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [0.2, 1.0, 0.75, 0.25, 0.0]
    """
    base = peak_value / div_factor
    peak = (_step_at(pct_start, transition_steps), peak_value)
    return _through(_cosine, [(0, base), peak, (transition_steps, base / final_div_factor)])


@_schedule
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each counts its steps from its own start.

    Args:
        schedules: The schedules, in order.
        boundaries: The step at which each but the first takes over.

    Examples:
        >>> schedule = gradtx.join_schedules([lambda t: t, lambda t: 10 + t], [2])
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [0.0, 1.0, 10.0, 11.0]
    """
    steps = [STEPS.check("A boundary", step) for step in boundaries]
    if len(steps) != len(schedules) - 1:
        raise ValueError(
            f"{len(schedules)} schedules need {len(schedules) - 1} boundaries, but got {steps}."
        )
    if steps != sorted(steps):
        raise ValueError(f"boundaries must be in rising order, but got {steps}.")

    def schedule(count: jax.Array) -> jax.typing.ArrayLike:
        value = schedules[0](count)
        for step, later in zip(steps, schedules[1:], strict=True):
            value = jnp.where(count < step, value, later(jnp.maximum(count - step, 0)))
        return value

    return schedule


def _warm_up(init_value: Number, peak_value: Number, warmup_steps: int, then: Schedule) -> Schedule:
    warmup = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([warmup, then], [warmup_steps])


@_schedule
def warmup_constant_schedule(init_value: Value, peak_value: Value, warmup_steps: Steps) -> Schedule:
    """A line up to a value that then holds.

    Examples:
        >>> schedule = gradtx.warmup_constant_schedule(0.0, 1.0, 2)
        >>> [round(float(schedule(step)), 3) for step in range(4)]
        [0.0, 0.5, 1.0, 1.0]
    """
    return _warm_up(init_value, peak_value, warmup_steps, constant_schedule(peak_value))


@_schedule
def warmup_cosine_decay_schedule(
    init_value: Value,
    peak_value: Value,
    warmup_steps: Steps,
    decay_steps: Count,
    end_value: Value = 0.0,
    exponent: Factor = 1.0,
) -> Schedule:
    """A line up to the peak, and then half a cosine down: the usual choice for a transformer.

    Args:
        decay_steps: The length of the whole schedule, warmup included.

    Examples:
        >>> schedule = gradtx.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    if decay_steps <= warmup_steps:
        raise ValueError(
            f"decay_steps={decay_steps} must exceed warmup_steps={warmup_steps}: "
            "it is the length of the whole schedule, warmup included."
        )

    def decay(count: jax.Array) -> Number:
        progress = _progress(count, decay_steps - warmup_steps)
        return _cosine(peak_value, end_value, progress, exponent)

    return _warm_up(init_value, peak_value, warmup_steps, decay)


@_schedule
def warmup_exponential_decay_schedule(
    init_value: Value,
    peak_value: Value,
    warmup_steps: Steps,
    transition_steps: Steps,
    decay_rate: Factor,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: Value | None = None,
) -> Schedule:
    """A line up to the peak, and then `exponential_decay`.

    Args:
        transition_steps: The number of steps in which the value changes by `decay_rate`.
        decay_rate: That factor.
        transition_begin: The number of steps to stay at the peak.
        end_value: The value at which it stops, if any.

    Examples:
        >>> schedule = gradtx.warmup_exponential_decay_schedule(0.0, 1.0, 2, 1, 0.5)
        >>> [round(float(schedule(step)), 3) for step in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _warm_up(init_value, peak_value, warmup_steps, decay)


@_schedule
def warmup_stable_decay_schedule(
    peak_value: Value,
    warmup_steps: Steps,
    stable_steps: Steps,
    decay_steps: Steps,
    init_value: Value = 0.0,
    end_value: Value = 0.0,
) -> Schedule:
    """A line up, a level stretch and a line down. A run can be made longer until the last begins.

    Args:
        stable_steps: The length of the level stretch.
        decay_steps: The length of the line down.

    Examples:
        >>> schedule = gradtx.warmup_stable_decay_schedule(1.0, 1, 2, 2)
        >>> [round(float(schedule(step)), 3) for step in range(6)]
        [0.0, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    ends = list(itertools.accumulate([0, warmup_steps, stable_steps, decay_steps]))
    STEPS.check("warmup_steps + stable_steps + decay_steps", ends[-1])
    values = [init_value, peak_value, peak_value, end_value]
    return _through(_line, list(zip(ends, values, strict=True)))


@_schedule
def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts (Loshchilov and Hutter, 2017): one cosine cycle after another.

    Args:
        cosine_kwargs: For each cycle, a dict of the arguments of `warmup_cosine_decay_schedule`.

    Examples:
        >>> cycle = dict(init_value=0.0, peak_value=1.0, warmup_steps=0, decay_steps=2)
        >>> [round(float(gradtx.sgdr_schedule([cycle, cycle])(step)), 3) for step in range(4)]
        [1.0, 0.5, 1.0, 0.5]
    """
    cycles = list(cosine_kwargs)
    ends = list(itertools.accumulate(cycle["decay_steps"] for cycle in cycles))
    return join_schedules([warmup_cosine_decay_schedule(**cycle) for cycle in cycles], ends[:-1])
