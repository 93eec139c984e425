"""What training returns."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import numpy as np

from gradtx import trees
from gradtx.storage.store import State
from gradtx.trees import PyTree

type Status = Literal[
    "finished", "converged", "out_of_steps", "search_failed", "diverged", "stopped", "interrupted"
]
STATUSES: tuple[Status, ...] = get_args(Status.__value__)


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
        status: Why it ended. "finished" took all its steps, with no test of convergence. With such
            a test it is "converged", "out_of_steps", or "search_failed" if no step lowers the loss
            although the gradient is not 0. "diverged" met a number that is not finite. "stopped"
            is by `stop=`, and "interrupted" by Ctrl-C.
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
    status: Status = "finished"
    diverged_at: int | None = None
    built_with: dict[str, Any] | None = None

    @property
    def converged(self) -> Any:
        """Whether it ended at a stationary point. Unlike `status`, this works under `jit`."""
        is_traced = isinstance(self.status, jax.Array)
        return self.status == (STATUSES.index("converged") if is_traced else "converged")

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


@jax.tree_util.register_pytree_node_class
class TracedRun(Run):
    """The `Run` of `minimize` under `jit` or `vmap`. Its status is a number until it comes out."""

    _code: Any

    @property
    def status(self) -> Any:
        """Read only when it is asked for, so that the call need not wait for the device."""
        code = self._code
        if not isinstance(code, jax.Array | np.ndarray) or isinstance(code, jax.core.Tracer):
            return code
        names = np.array(STATUSES)[np.asarray(code)]
        return names if names.ndim else str(names)

    @status.setter
    def status(self, status: Any) -> None:
        if isinstance(status, str) or getattr(status, "dtype", None) == np.array(STATUSES).dtype:
            status = np.vectorize(STATUSES.index, [np.int32])(status)
        object.__setattr__(self, "_code", status)

    def tree_flatten(self) -> tuple[PyTree, None]:
        return (self.params, self.state, self.step, self._code), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: PyTree) -> TracedRun:
        params, state, step, code = parts
        return cls(params, state, step, status=code)


def joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    """Stretches of history, end to end."""
    names = dict.fromkeys(name for piece in pieces for name in piece)
    return {
        name: jax.tree.map(lambda *xs: np.concatenate(xs), *(p[name] for p in pieces if name in p))
        for name in names
    }
