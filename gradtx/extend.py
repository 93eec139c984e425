"""What the author of a piece needs besides `leafwise`, `join`, `Wrapper` and the declarations.

gradtx's own transformations and optimizers use nothing else.
"""

from gradtx.arguments.checks import (
    Count,
    Decay,
    Divisor,
    Factor,
    Finite,
    Fraction,
    Limit,
    NonNegative,
    Number,
    Positive,
    Range,
    Steps,
    checked,
    is_concrete,
    is_zero,
)
from gradtx.core.bounds import Box
from gradtx.core.context import next_step
from gradtx.core.pair import composition
from gradtx.core.pieces import at_the_end
from gradtx.matrices.axes import Axes, AxesBySelector, LayerAxes, with_roles
from gradtx.matrices.batches import largest_rows, polar
from gradtx.matrices.roles import Roles
from gradtx.matrices.routing import on_whole_matrices, route
from gradtx.numerics.derivatives import without_derivative
from gradtx.numerics.norms import bounded, largest, norm, quotient, root, square
from gradtx.numerics.placement import filled, replicated, widen
from gradtx.numerics.xla import stored, unfused
from gradtx.selectors import Selector
from gradtx.trees import Leaves

__all__ = ["norm", "largest", "square", "root", "quotient", "bounded", "without_derivative"]
__all__ += ["widen", "filled", "replicated", "next_step"]
__all__ += ["LayerAxes", "Roles", "with_roles", "on_whole_matrices"]
__all__ += ["Axes", "route", "polar", "largest_rows", "stored", "unfused", "composition"]
__all__ += ["Box", "at_the_end", "Range", "checked", "is_concrete", "is_zero"]
__all__ += ["Finite", "NonNegative", "Positive", "Fraction", "Decay", "Limit", "Factor", "Divisor"]
__all__ += ["Steps", "Count", "Number", "Leaves", "Selector", "AxesBySelector"]
