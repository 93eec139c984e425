"""The factor by which the loss is multiplied before it is differentiated."""

import functools

import jax.numpy as jnp

from gradtx.core.stage import Scope
from gradtx.numerics import placement
from gradtx.storage.store import State
from gradtx.trees import Leaves


class LossScaling:
    """Each group of parameters may have a scale of its own, or none."""

    def __init__(self, root: Scope, state: State) -> None:
        scalers = [(each, name) for each in root.walk() if (name := each.stage.loss_scale)]
        scales = [placement.on_device(state[each.key(name)]) for each, name in scalers]
        self.scale = functools.reduce(jnp.minimum, scales) if scales else 1.0  # of the one loss
        pairs = zip(scalers, scales, strict=True)
        self._own = {path: x for (each, _), x in pairs for path in each.leaves}
        if len(self._own) < sum(len(each.leaves) for each, _ in scalers):
            raise ValueError("A parameter is under dynamic_loss_scale twice. Leave one out.")
        self._is_mixed = len(scalers) > 1 or 0 < len(self._own) < len(root.leaves)

    def expected(self, gradients: Leaves) -> Leaves:
        """The gradients of the one scaled loss, each at the scale at which `update` takes it."""
        if not self._is_mixed:
            return gradients
        return {
            p: placement.widen(x) * (self._own.get(p, 1.0) / self.scale)
            for p, x in gradients.items()
        }

    def unscaled(self, gradients: Leaves) -> Leaves:
        """The true gradients, from those that `update` takes."""
        wide = {path: placement.widen(x) for path, x in gradients.items() if path in self._own}
        true = {p: x * (1 / self._own[p]).astype(x.real.dtype) for p, x in wide.items()}
        return gradients | true
