"""Follows a parameter's axes through the operations that only rearrange or rescale it."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jax.extend.core import JaxprEqn

from gradtx.backward.dimensions import labels

type Axes = frozenset[int]

_SAME_AXES = ("slice", "dynamic_slice", "split", "concatenate", "pad", "rev")


class View(NamedTuple):
    """A parameter, as it stands in an array that is made from parameters alone."""

    path: str
    axes: tuple[Axes, ...]  # for each axis of that array, the parameter's axes that it is made of
    layers: Axes = frozenset()  # those of which a scan or an index has taken one slice
    experts: Axes = frozenset()
    inner: Axes = frozenset()  # those that a product with another parameter has summed over

    def at(self, positions: Iterable[int]) -> Axes:
        return frozenset[int]().union(*(self.axes[each] for each in positions))

    def moved(self, sources: Iterable[Iterable[int]]) -> Self:
        """In an array whose axes are made of these axes of the last."""
        return self._replace(axes=tuple(map(self.at, sources)))


def shape_of(x: object) -> tuple[int, ...]:
    return getattr(getattr(x, "aval", None), "shape", ())


def _overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]]:
    """For each axis after a reshape, the axes before it with which it shares a factor."""

    def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    return [
        [at for at, (a, b) in enumerate(spans(old)) if max(a, c) < min(b, d)] for c, d in spans(new)
    ]


def followed(view: View, eqn: JaxprEqn, operand: int, result: int) -> View | None:
    """The view in one result of `eqn`, or `None` if the operation does more than rearrange it."""
    name, old, new = (
        eqn.primitive.name,
        shape_of(eqn.invars[operand]),
        shape_of(eqn.outvars[result]),
    )
    if name == "optimization_barrier":
        return view if operand == result else view.moved([[]] * len(new))
    if name in _SAME_AXES and len(old) == len(new):
        single = [at for at, size in enumerate(new) if size == 1 < old[at]]
        kept = view.moved([[] if at in single else [at] for at in range(len(new))])
        return kept._replace(layers=view.layers | view.at(single))
    if name == "reshape":
        order = eqn.params["dimensions"] or range(len(old))
        return view.moved([at] for at in order).moved(_overlaps([old[at] for at in order], new))
    if (found := labels(eqn)) is None or not math.prod(old) or name == "sort":
        return None
    before, after = found[operand], found[len(eqn.invars) + result]
    lost = [
        at
        for at, label in enumerate(before)
        if old[at] > 1 and (label is None or label not in after)
    ]
    if lost and name != "unstack":
        return None
    sources = (
        [at for at, each in enumerate(before) if each == label and label is not None]
        for label in after
    )
    return view.moved(sources)._replace(layers=view.layers | view.at(lost))


class Sides(NamedTuple):
    """The axes of one operand of a product."""

    summed: Sequence[int]
    batch: Sequence[int]
    free: Sequence[int]


def sides_of(eqn: JaxprEqn) -> tuple[Sides, Sides] | None:
    """Of the two operands of a product or a convolution, or `None` for any other operation."""
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        (rows, *image), (outputs, *window), _ = params["dimension_numbers"]
        return Sides(image, (), [rows]), Sides(window, (), [outputs])
    if name == "dot_general":
        (summed, batch), groups = params["dimension_numbers"], ()
    elif name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (summed, batch), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    else:
        return None

    def side(at: int, batch: Sequence[int]) -> Sides:
        every = range(len(shape_of(eqn.invars[at])))
        return Sides(summed[at], batch, [a for a in every if a not in (*summed[at], *batch)])

    return side(0, batch[0]), side(1, (*batch[1], *groups))
