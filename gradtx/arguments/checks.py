"""Hyperparameter types. A constructor's annotations say which values it accepts."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, get_args

import chex
import jax
import numpy as np

Schedule: TypeAlias = Callable[[Any], chex.Numeric]
ScalarOrSchedule: TypeAlias = chex.Numeric | Schedule

MAX_STEP = 2**31 - 1  # steps are counted in int32


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that an argument may take, and the words for them."""

    words: str
    admits: Callable[[float], bool]
    whole: bool = False
    scheduled: bool = True
    static: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns `value` as a Python number, unless it is traced or a schedule."""
        if callable(value) and self.scheduled:
            return value
        if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array):
            raise TypeError(f"{name} must be {self.words}, but got {value!r}.")
        if shape := getattr(value, "shape", ()):
            raise TypeError(f"{name} must be a scalar, but has shape {shape}.")
        if isinstance(value, jax.core.Tracer):
            if self.static:
                raise TypeError(f"{name} decides shapes, so it cannot be traced.")
            return value
        number = float(value)
        if not self.admits(number) or (self.whole and not number.is_integer()):
            raise ValueError(f"{name} must be {self.words}, but got {value}.")
        return int(number) if self.whole else number


_FINITE = Range("a finite number", math.isfinite)
_NON_NEGATIVE = Range("a finite number, 0 or more", lambda x: 0 <= x < math.inf)
_POSITIVE = Range("a finite number above 0", lambda x: 0 < x < math.inf)
_FRACTION = Range("a number in [0, 1]", lambda x: 0 <= x <= 1)

# A number, a traced value or a schedule.
Finite: TypeAlias = Annotated[ScalarOrSchedule, _FINITE]
NonNegative: TypeAlias = Annotated[ScalarOrSchedule, _NON_NEGATIVE]
Positive: TypeAlias = Annotated[ScalarOrSchedule, _POSITIVE]
Fraction: TypeAlias = Annotated[ScalarOrSchedule, _FRACTION]
Decay: TypeAlias = Annotated[ScalarOrSchedule, Range("a number in [0, 1)", lambda x: 0 <= x < 1)]
Limit: TypeAlias = Annotated[ScalarOrSchedule, Range("a number, 0 or more", lambda x: x >= 0)]
Bound: TypeAlias = Annotated[ScalarOrSchedule, Range("a number", lambda x: not math.isnan(x))]

# A number or a traced value.
Value: TypeAlias = Annotated[Any, dataclasses.replace(_FINITE, scheduled=False)]
Factor: TypeAlias = Annotated[Any, dataclasses.replace(_NON_NEGATIVE, scheduled=False)]
Divisor: TypeAlias = Annotated[Any, dataclasses.replace(_POSITIVE, scheduled=False)]
Share: TypeAlias = Annotated[Any, dataclasses.replace(_FRACTION, scheduled=False)]


def _whole(least: int, most: int) -> Range:
    words = f"a whole number from {least} to {most}"
    return Range(words, lambda n: least <= n <= most, whole=True, scheduled=False)


STEPS, COUNT = _whole(0, MAX_STEP), _whole(1, MAX_STEP)
Steps: TypeAlias = Annotated[int, STEPS]
Count: TypeAlias = Annotated[int, COUNT]
Seed: TypeAlias = Annotated[int, _whole(0, 2**32 - 1)]
ScheduledCount: TypeAlias = Annotated[Any, dataclasses.replace(COUNT, scheduled=True)]


def range_of(annotation: Any) -> Range | None:
    """The range inside `Decay`, `Decay | None` and the like."""
    if isinstance(annotation, Range):
        return annotation
    return next(filter(None, map(range_of, get_args(annotation))), None)


def checked(name: str, annotation: Any, value: Any) -> Any:
    """Checks `value` against its annotation's range, if that has one."""
    allowed = range_of(annotation)
    if allowed is None or (value is None and type(None) in get_args(annotation)):
        return value
    return allowed.check(name, value)


def is_zero(value: Any) -> bool:
    """Whether a hyperparameter is known to be zero before any step runs."""
    return isinstance(value, int | float) and value == 0


def is_concrete(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)
