"""Hyperparameter types. A constructor's annotations say which values it accepts."""

import contextlib
import copy
import dataclasses
import numbers
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

import jax
import numpy as np
from jax.typing import ArrayLike

type Number = jax.Array | float  # a hyperparameter's value at one step
type Schedule = Callable[[Any], ArrayLike]
type ScalarOrSchedule = ArrayLike | Schedule

MAX_STEP = 2**31 - 1  # steps are counted in int32


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that an argument may take. `piece` checks those annotated with one.

    Args:
        interval: Such as "[0, 1)". A square bracket includes its end, and "inf" is infinity.
        whole: Takes whole numbers only.
        scheduled: Takes a schedule too.
        static: Refuses a traced value, as an argument that decides shapes must.

    Examples:
        >>> gradtx.extend.Range("(0, 1]").check("share", 2)
        Traceback (most recent call last):
        ValueError: share must be a number in (0, 1], but got 2.
    """

    interval: str
    whole: bool = False
    scheduled: bool = True
    static: bool = False

    def __post_init__(self) -> None:
        self._admits(0)

    def _ends(self) -> tuple[float, float]:
        if not (parts := re.fullmatch(r"[(\[](.+),(.+)[)\]]", self.interval)):
            raise ValueError(f"An interval is written like '[0, 1)', but got {self.interval!r}.")
        return float(parts[1]), float(parts[2])

    def _admits(self, x: float) -> bool:
        (low, high), opening, closing = self._ends(), self.interval[0], self.interval[-1]
        is_inside = low < x < high or (x, opening) == (low, "[") or (x, closing) == (high, "]")
        return is_inside and (not self.whole or float(x).is_integer())

    def check(self, name: str, value: object) -> Any:
        """Returns `value` as a Python number, unless it is traced or a schedule."""
        words = f"a {'whole ' * self.whole}number in {self.interval}"
        if callable(value) and self.scheduled:
            for level in getattr(value, "levels", ()):  # gradtx's own schedules say where they go
                if not self._ends()[0] <= level <= self._ends()[1]:
                    raise ValueError(f"{name} must be {words}, but {value} goes to {level}.")
            return value
        if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array):
            raise TypeError(f"{name} must be {words}, but got {value!r}.")
        if shape := getattr(value, "shape", ()):
            raise TypeError(f"{name} must be a scalar, but has shape {shape}.")
        if isinstance(value, jax.core.Tracer):
            if self.static:
                raise TypeError(f"{name} decides shapes, so it cannot be traced.")
            return value
        if not self._admits(number := float(value)):
            raise ValueError(f"{name} must be {words}, but got {value}.")
        return int(number) if self.whole else number


# A number, a traced value or a schedule.
type Finite = Annotated[ScalarOrSchedule, Range("(-inf, inf)")]
type NonNegative = Annotated[ScalarOrSchedule, Range("[0, inf)")]
type Positive = Annotated[ScalarOrSchedule, Range("(0, inf)")]
type Fraction = Annotated[ScalarOrSchedule, Range("[0, 1]")]
type Decay = Annotated[ScalarOrSchedule, Range("[0, 1)")]
type Limit = Annotated[ScalarOrSchedule, Range("[0, inf]")]

# A number or a traced value.
type Value = Annotated[Number, Range("(-inf, inf)", scheduled=False)]
type Factor = Annotated[Number, Range("[0, inf)", scheduled=False)]
type Divisor = Annotated[Number, Range("(0, inf)", scheduled=False)]
type Share = Annotated[Number, Range("[0, 1]", scheduled=False)]

STEPS = Range(f"[0, {MAX_STEP}]", whole=True, scheduled=False)
COUNT = Range(f"[1, {MAX_STEP}]", whole=True, scheduled=False)
type Steps = Annotated[int, STEPS]
type Count = Annotated[int, COUNT]
type ScheduledCount = Annotated[int | Schedule, copy.replace(COUNT, scheduled=True)]


def _parts(annotation: object, seen: tuple[object, ...] = ()) -> list[object]:
    """The members of a union and the extras of an `Annotated`, with `type` aliases opened."""
    inner = get_args(annotation) if get_origin(annotation) in (Annotated, Union) else ()
    if isinstance(annotation, TypeAliasType) and annotation not in seen:
        with contextlib.suppress(NameError):  # for a name that only type checkers see
            inner = (annotation.__value__,)
    return [annotation, *[*_parts(each, (*seen, annotation)) for each in inner]]


def range_of(annotation: object) -> Range | None:
    """The range inside `Decay`, `Decay | None` and the like."""
    return next((each for each in _parts(annotation) if isinstance(each, Range)), None)


def checked(name: str, annotation: object, value: object) -> Any:
    """Checks a value that is not an argument of its own, such as an item of a list.

    Args:
        name: What the error calls it.
        annotation: A type such as `Decay`. One that has no `Range` lets all values pass.
        value: The value, which is returned.

    Examples:
        >>> gradtx.extend.checked("betas[0]", gradtx.extend.Decay, 0.9)
        0.9
    """
    allowed = range_of(annotation)
    if allowed is None or (value is None and type(None) in _parts(annotation)):
        return value
    return allowed.check(name, value)


def is_zero(value: object) -> bool:
    """Whether a hyperparameter is known to be zero before any step runs."""
    return isinstance(value, int | float) and value == 0


def is_concrete(*values: object) -> bool:
    """Whether all values are plain numbers: neither traced nor schedules."""
    return all(isinstance(value, int | float) for value in values)
