"""Sharpness-aware minimization: a wrapper that looks at the loss a second time."""

import gradtx
from gradtx.extend import Leaves, NonNegative, quotient, widen


class _Sharpness(gradtx.Wrapper):
    def __init__(self, tx: gradtx.GradientTransformation, rho: NonNegative) -> None:
        super().__init__(tx, keywords=["value_fn"])
        self.rho = rho

    def new_gradients(self, gradients: Leaves, runner: gradtx.Runner) -> Leaves:
        size, rho = runner.measure("norm", gradients), runner.value(self.rho)
        uphill = {
            path: param + (rho * quotient(widen(gradients[path]), size)).astype(param.dtype)
            for path, param in runner.params(gradients).items()
        }
        return runner.value_and_grad(uphill, dither=True)[1]

    def update(self, updates: Leaves, runner: gradtx.Runner) -> Leaves:
        return runner.run(0, updates)


@gradtx.piece
def sam(tx: gradtx.GradientTransformation, rho: NonNegative = 0.05) -> gradtx.Wrapper:
    """SAM (Foret et al., 2021): seeks flat minima, with the gradient from a point a little uphill.

        g = ∇loss(p + rho · g / ‖g‖)

    `update` needs the batch's loss, as a function of the parameters, in `value_fn=`. `fit` and
    `minimize` pass it. Each step costs a second gradient. That one replaces the first for the whole
    composition, so a clip, a guard or weight decay before `sam` applies to it too.

    Args:
        tx: The optimizer that gets that gradient.
        rho: How far uphill to look.

    Examples:
        >>> tx = gradtx.contrib.sam(gradtx.sgd(0.25), rho=1.0)
        >>> float(gradtx.minimize(jnp.square, 3.0, tx, steps=1).params)
        1.0
    """
    return _Sharpness(tx, rho)
