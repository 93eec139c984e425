"""L-BFGS."""

from gradtx.core.checks import Count, NonNegative
from gradtx.core.combinators import chain, fork, identity
from gradtx.core.pair import GradientTransformation, composition
from gradtx.transforms.line_search import wolfe_line_search
from gradtx.transforms.quasi_newton import scale_by_lbfgs
from gradtx.transforms.scaling import scale, scale_by_learning_rate


@composition
def lbfgs(
    learning_rate: NonNegative | None = None,
    memory_size: Count = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | str | None = "wolfe",
) -> GradientTransformation:
    """L-BFGS (Liu and Nocedal, 1989), for smooth losses over a full batch.

    The default search meets the strong Wolfe conditions, and needs `value=` and `value_fn=` in
    `update`. `minimize` and `fit` pass them. `linesearch` may also be `None`, or one of Optax's.

    >>> run = gradtx.minimize(lambda x: (x - 3.0) ** 2, 0.0, gradtx.lbfgs(), steps=3)
    >>> round(float(run.params), 4)
    3.0
    """
    rate = scale(-1.0) if learning_rate is None else scale_by_learning_rate(learning_rate)
    step = chain(scale_by_lbfgs(memory_size, scale_init_precond), rate)
    if linesearch == "wolfe":
        return chain(fork(step=step, gradient=identity()), wolfe_line_search())
    return step if linesearch is None else chain(step, linesearch)  # type: ignore[arg-type]
