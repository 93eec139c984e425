"""What training returns."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from gradtx import trees
from gradtx.storage.store import State
from gradtx.trees import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The outcome of `fit` or `minimize`. Pass it in place of the parameters to go on from it.

    Args:
        params: The parameters after `step` steps. If the run diverged, the last with a finite loss.
        state: The optimizer state that goes with them.
        step: How many batches those have seen.
        history: NumPy arrays with a row per step: "loss" and "grad_norm" before the step,
            "learning_rate", and if asked for "aux" and "path". With validation there are also
            "validation_loss" and "validation_step", with a row per check.
        status: Why it ended: "finished", "stopped", "interrupted" or "diverged".
        diverged_at: The step at which the loss, gradient or parameters were first not finite.
        built_with: The values that the optimizer gave to `inject_hyperparams`. If the run goes on
            with an optimizer that gives another value, that one replaces the state's.

    Examples:
        >>> run = gradtx.minimize(jnp.square, 8.0, gradtx.sgd(0.25), steps=2)
        >>> run.table()["loss"].tolist()
        [64.0, 16.0]
    """

    params: PyTree
    state: State
    step: int = 0
    history: dict[str, Any] = dataclasses.field(default_factory=dict)
    status: Literal["finished", "stopped", "interrupted", "diverged"] = "finished"
    diverged_at: int | None = None
    built_with: dict[str, Any] | None = None

    def table(self) -> dict[str, np.ndarray]:
        """The history's numbers as columns of one length, as `pandas.DataFrame` takes them.

        A row is a step. Its "validation_loss" is from after that step, or NaN if there is none.
        """
        length = len(self.history.get("loss", ()))
        columns: dict[str, Any] = {"step": np.arange(self.step - length, self.step)}
        series = trees.present(
            {n: x for n, x in self.history.items() if not n.startswith("validation_")}
        )
        columns |= {name: x for name, x in series.items() if x.shape == (length,)}
        if "validation_loss" in self.history:
            found = dict(
                zip(
                    self.history["validation_step"] - 1,
                    self.history["validation_loss"],
                    strict=True,
                )
            )
            columns["validation_loss"] = np.array(
                [found.get(step, np.nan) for step in columns["step"]]
            )
        return columns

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
