"""Optimizers for a smooth loss over a full batch. They learn its curvature as they go."""

from typing import Literal

from gradtx import GradientTransformation, chain, piece
from gradtx.extend import Count, NonNegative
from gradtx.transforms.bounded_step import scale_by_lbfgsb
from gradtx.transforms.broyden import scale_by_broyden
from gradtx.transforms.line_search import wolfe_line_search
from gradtx.transforms.projection import Bounds, project_onto_box
from gradtx.transforms.quasi_newton import scale_by_lbfgs
from gradtx.transforms.scaling import scale, scale_by_learning_rate

type Search = GradientTransformation | str | None


def _rate(learning_rate: NonNegative | None) -> GradientTransformation:
    return scale(-1.0) if learning_rate is None else scale_by_learning_rate(learning_rate)


def _searched(
    step: GradientTransformation, linesearch: Search, guesses: bool = False
) -> GradientTransformation:
    if linesearch == "wolfe":
        return wolfe_line_search(step, guesses=guesses)
    return step if linesearch is None else chain(step, linesearch)  # type: ignore[arg-type]


@piece
def lbfgs(
    learning_rate: NonNegative | None = None,
    memory_size: Count = 10,
    scale_init_precond: bool = True,
    linesearch: Search = "wolfe",
    *,
    lower: Bounds = None,
    upper: Bounds = None,
) -> GradientTransformation:
    """L-BFGS (Liu and Nocedal, 1989): very fast on a smooth loss over a full batch.

        p ← p - size · H g

    H estimates the inverse Hessian from the latest steps, and a line search finds the size. The
    search needs `value=` and `value_fn=` in `update`; `minimize` and `fit` pass them.

    With bounds it is L-BFGS-B (Byrd et al., 1995), and never evaluates the loss outside them. A
    start that is outside is first moved onto them.

    Args:
        learning_rate: Scales the step before the search. `None` means 1.
        memory_size: How many steps H remembers. Each costs two copies of the parameters.
        scale_init_precond: Scales H by the latest curvature, so that a size of 1 is usually right.
        linesearch: "wolfe" meets the strong Wolfe conditions. It may also be `None`, or, with no
            bounds, one of Optax's.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3.0) ** 2, 0.0, gradtx.lbfgs(upper=2.0), steps=9)
        >>> run.status, float(run.params)
        ('converged', 2.0)
    """
    if lower is None and upper is None:
        step = chain(scale_by_lbfgs(memory_size, scale_init_precond), _rate(learning_rate))
        return _searched(step, linesearch)
    if linesearch not in ("wolfe", None):
        raise ValueError(f"{linesearch} would leave the bounds. Use linesearch='wolfe'.")
    box = project_onto_box(lower, upper)
    step = scale_by_lbfgsb(memory_size, scale_init_precond, box, _rate(learning_rate))
    return wolfe_line_search(step, box) if linesearch else chain(step, box)


@piece
def ssbroyden(
    learning_rate: NonNegative | None = None,
    method: Literal["ssbroyden", "ssbfgs", "bfgs"] = "ssbroyden",
    linesearch: Search = "wolfe",
    max_size: Count = 20_000,
) -> GradientTransformation:
    """Self-scaled Broyden (Urbán et al., 2025): high accuracy for a few thousand parameters.

        H ← (H - H y yᵀ H / yᵀ H y + φ · v vᵀ) / τ + s sᵀ / yᵀ s
        p ← p - size · H g

    s is the last step, y the change in the gradient, and v = √(yᵀ H y) · (s / yᵀ s - H y / yᵀ H y).
    Unlike `lbfgs`, it forgets no step, so it goes on where that stalls, as it does for a
    physics-informed network. Use float64.

    Args:
        learning_rate: Scales the step before the search. `None` means 1.
        linesearch: As in `lbfgs`.
        method: "ssbroyden" chooses τ and φ at each step. "ssbfgs" keeps φ at 1, and "bfgs" τ too.
        max_size: More parameters than this are an error, since H holds their number squared.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3.0) ** 2, 0.0, gradtx.ssbroyden(), steps=9)
        >>> run.status, round(float(run.params), 4)
        ('converged', 3.0)
    """
    step = chain(scale_by_broyden(method, max_size), _rate(learning_rate))
    # Self-scaling lengthens the step, so a size of 1 would fail at nearly every first try.
    return _searched(step, linesearch, guesses=method != "bfgs")
