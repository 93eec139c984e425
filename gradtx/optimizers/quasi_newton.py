"""L-BFGS."""

from gradtx import GradientTransformation, chain, fork, identity, piece
from gradtx.extend import Count, NonNegative
from gradtx.transforms.line_search import wolfe_line_search
from gradtx.transforms.quasi_newton import scale_by_lbfgs
from gradtx.transforms.scaling import scale, scale_by_learning_rate


@piece
def lbfgs(
    learning_rate: NonNegative | None = None,
    memory_size: Count = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | str | None = "wolfe",
) -> GradientTransformation:
    """L-BFGS (Liu and Nocedal, 1989): very fast on a smooth loss over a full batch.

        p ← p - size · H g

    H estimates the inverse Hessian from the latest steps, and a line search finds the size. The
    search needs `value=` and `value_fn=` in `update`; `minimize` and `fit` pass them.

    Args:
        learning_rate: Scales the step before the search. `None` means 1.
        memory_size: How many steps H remembers. Each costs two copies of the parameters.
        scale_init_precond: Scales H by the latest curvature, so that a size of 1 is usually right.
        linesearch: "wolfe" meets the strong Wolfe conditions. It may also be `None`, or one of
            Optax's.

    Examples:
        >>> run = gradtx.minimize(lambda x: (x - 3.0) ** 2, 0.0, gradtx.lbfgs(), steps=3)
        >>> round(float(run.params), 4)
        3.0
    """
    rate = scale(-1.0) if learning_rate is None else scale_by_learning_rate(learning_rate)
    step = chain(scale_by_lbfgs(memory_size, scale_init_precond), rate)
    if linesearch == "wolfe":
        return chain(fork(step=step, gradient=identity()), wolfe_line_search())
    return step if linesearch is None else chain(step, linesearch)  # type: ignore[arg-type]
