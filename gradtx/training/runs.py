"""What training returns."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from gradtx.core.stage import State
from gradtx.core.trees import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The outcome of `fit` or `minimize`. Pass it in place of the parameters to go on from it.

    Attributes:
        params, state: After `step` steps. If the run diverged, the last with a finite loss.
        step: How many batches those have seen.
        history: NumPy arrays with a row per step: "loss" and "grad_norm" before the step,
            "learning_rate", and if asked for "aux" and "path". With validation there are also
            "validation_loss" and "validation_step".
        status: Why it ended.
        diverged_at: The step at which the loss, gradient or parameters were first not finite.
    """

    params: PyTree
    state: State
    step: int = 0
    history: dict[str, Any] = dataclasses.field(default_factory=dict)
    status: Literal["finished", "stopped", "interrupted", "diverged"] = "finished"
    diverged_at: int | None = None

    def __repr__(self) -> str:
        losses = self.history.get("loss", ())
        loss = f", last loss {losses[-1]:.4g}" if len(losses) else ""
        step = self.step if self.diverged_at is None else self.diverged_at
        return f"<Run {self.status} at step {step}{loss}>"


def joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    """Stretches of history, end to end."""
    names = dict.fromkeys(name for piece in pieces for name in piece)
    return {
        name: jax.tree.map(lambda *xs: np.concatenate(xs), *(p[name] for p in pieces if name in p))
        for name in names
    }
