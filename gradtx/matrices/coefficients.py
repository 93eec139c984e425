"""Derives the steps that take singular values to 1.

A Newton-Schulz step applies an odd polynomial p(s) = a·s + b·s³ + c·s⁵ to each singular value.
Polar Express (Amsel et al., 2025) takes at each step the p that is closest to 1, in the worst case,
on the interval that holds the singular values.
"""

import functools
from typing import NamedTuple

import numpy as np

type Coefficients = tuple[tuple[float, float, float], ...]

_TOLERANCE = 0.25  # how far from 1 the last step may leave a singular value
_SMALLEST = 1e-3  # more steps buy accuracy, not reach, once they cover this
_HEADROOM = 1.02  # rounding may push a singular value this far past its interval
_STEPS_PER_RATIONAL = 4  # either takes 0.001 to about 0.25


def _closest_to_one(low: float, high: float) -> tuple[np.ndarray, float]:
    """The minimax odd quintic on [low, high] and its error, by Remez's exchange.

    The best error alternates in sign at both ends and at the two turning points between them.
    Given those four points it is a linear system, and its solution gives better turning points.
    """
    if high - low < 1e-2:  # the system is nearly singular, and this is its limit
        return np.array([15, -10, 3]) / 8, 2.5 * ((high - low) / 2) ** 3
    points = np.linspace(low, high, 4)
    for _ in range(10):
        system = np.stack([points, points**3, points**5, np.array([1, -1, 1, -1])], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c]), float(error)


def _greedy(low: float, steps: int, headroom: float = _HEADROOM) -> tuple[Coefficients, float]:
    """One best polynomial after another, from [low, 1], and the error that they leave."""
    high, sequence = 1.0, []
    for step in range(steps):
        # Fitted down to 2% at most: a deeper fit sends mid-sized values almost to zero, where
        # rounding would lose them. The interval is centred on 1 again afterwards.
        top = high * (headroom if step < steps - 1 or high > 1.01 else 1)
        (a, b, c), error = _closest_to_one(max(low, 0.02 * top), top)
        low, high = min(a * low + b * low**3 + c * low**5, 1 - error), 1 + error
        centre = (low + high) / 2
        low, high = low / centre, high / centre
        sequence.append((float(a / centre), float(b / centre), float(c / centre)))
    return tuple(sequence), high - 1


@functools.cache
def polar_express(steps: int) -> Coefficients:
    """The coefficients that reach the smallest singular values and still meet the tolerance."""
    lows = np.geomspace(_SMALLEST, 0.5, 64)
    return next(
        sequence for low in lows for sequence, error in [_greedy(low, steps)] if error <= _TOLERANCE
    )


class Rational(NamedTuple):
    """The step s ← s · (a + b / (1 + c·s²))."""

    a: float
    b: float
    c: float


@functools.cache
def with_rational_start(steps: int) -> Coefficients:
    """About as accurate as `polar_express(steps)`, with one rational step for the first four.

    It is the first step of QDWH (Nakatsukasa et al., 2010): s · (slope + cubic·s²) / (1 + c·s²).
    """
    if steps <= _STEPS_PER_RATIONAL:
        return polar_express(steps)
    low = _SMALLEST
    d = (4 * (1 - low**2) / low**4) ** (1 / 3)
    slope = (1 + d) ** 0.5 + (2 - d + 2 * (2 - low**2) / (low**2 * (1 + d) ** 0.5)) ** 0.5
    cubic = (slope - 1) ** 2 / 4
    c = slope + cubic - 1
    low *= (slope + cubic * low**2) / (1 + c * low**2)
    rest, _ = _greedy(low, steps - _STEPS_PER_RATIONAL, headroom=1.0)
    return Rational(cubic / c, slope - cubic / c, c), *rest


class Switch(NamedTuple):
    """The step P ← a·P² + b·S + c·I on a polynomial in X Xᵀ. S is P, or the P before it."""

    a: float
    b: float
    c: float
    is_same: bool


# Polar Switch (Du and Su, 2026). Each round starts from P = X Xᵀ and ends with X ← P X. The two
# take [0.001, 1] to [0.872, 1.106], in fewer products than five steps of Polar Express.
POLAR_SWITCH = (
    (
        Switch(1, -1.039372688617118, 0.0011376825939118764, False),
        Switch(164.07644513428048, 49.58061223879703, 0.000500089059050944, True),
        Switch(1, 4.238519015111072, 2.9096036081096996, True),
        Switch(1, -0.7099643179341211, -3.188845137257469, False),
        Switch(1, 0.10116427259090495, 0.36987195573416237, False),
    ),
    (
        Switch(3.6023274985419302, -6.05371713371231, 0.03621204508077079, False),
        Switch(1, 2.8221769622596162, 1.4534435713646865, True),
        Switch(1, 0.528763355325636, -0.15855532053714858, False),
        Switch(1, -0.3880284725332113, -0.745819141374713, False),
        Switch(1, 2.072314176413394, 3.287628403409071, False),
    ),
)
