"""Pictures of runs. Each function draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.checks import COUNT, Schedule
from gradtx.arguments.glossary import documented
from gradtx.training.diagnostics import find_spikes
from gradtx.training.rate_finder import RateCurve
from gradtx.training.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "paths",
    "convergence",
    "schedules",
    "rate_curve",
    "gradient_norms",
    "layers",
    "coordinates",
]

Runs = Run | Mapping[Any, Run]


def _axes(ax: Axes | None, x: str, y: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")[1]
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _labelled(runs: Runs) -> list[tuple[str | None, Run]]:
    if isinstance(runs, Run):
        return [(None, runs)]
    names = (f"{name:.3g}" if isinstance(name, float) else str(name) for name in runs)
    return [
        (f"{name} (diverged)" if run.status == "diverged" else name, run)
        for name, run in zip(names, runs.values(), strict=True)
    ]


def _finish(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(fontsize="small", framealpha=0.85, edgecolor="none")
    return ax


def _points(run: Run) -> np.ndarray:
    if "path" not in run.history:
        raise ValueError("This run has no path. Make it with record_path=True.")
    both = zip(jax.tree.leaves(run.history["path"]), jax.tree.leaves(run.params), strict=True)
    points = np.hstack([np.append(path, last).reshape(len(path) + 1, -1) for path, last in both])
    if points.shape[1] != 2:
        raise ValueError(f"A path over contours needs 2 parameters, but has {points.shape[1]}.")
    return points


@documented
def paths(function: Callable[[Any], Any], runs: Runs, ax: Axes | None = None) -> Axes:
    """Draws the path of each run over the contours of a function of two parameters.

    Args:
        function: The function that was minimized.
        runs: A `Run`, or a dict of them, made with `record_path=True`.

    Examples:
        >>> def bowl(p):
        ...     return p[0] ** 2 + 10 * p[1] ** 2
        >>> run = gradtx.minimize(bowl, jnp.ones(2), gradtx.sgd(0.08), steps=20, record_path=True)
        >>> ax = gradtx.plots.paths(bowl, run)
    """
    from jax.flatten_util import ravel_pytree

    ax, labelled = _axes(ax, "first parameter", "second parameter"), _labelled(runs)
    tracks = [_points(run) for _, run in labelled]
    ends = (1 if run.status == "diverged" else None for _, run in labelled)
    seen = np.vstack([track[:end] for track, end in zip(tracks, ends, strict=True)])
    margin = 0.1 * np.where(np.ptp(seen, axis=0) > 0, np.ptp(seen, axis=0), 10)
    low, high = seen.min(axis=0) - margin, seen.max(axis=0) + margin
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 200).T), axis=-1)
    unravel = ravel_pytree(labelled[0][1].params)[1]
    heights = np.asarray(
        jax.vmap(jax.vmap(lambda point: function(unravel(point))))(jnp.array(grid))
    )
    levels = np.unique(np.nanquantile(heights, np.linspace(0.08, 1, 12) ** 2))
    ax.contour(
        grid[..., 0], grid[..., 1], heights, levels, colors="0.8", linewidths=0.8, linestyles="-"
    )
    for (label, _), track in zip(labelled, tracks, strict=True):
        ax.plot(*track.T, ".-", linewidth=1.2, markersize=3, label=label)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return _finish(ax)


@documented
def convergence(runs: Runs, name: str = "loss", smooth: int = 1, ax: Axes | None = None) -> Axes:
    """Draws the loss of each run against the step. Runs that blew up leave the top of the picture.

    Args:
        name: The entry of the history to draw, such as "validation_loss".
        smooth: Averages over this many steps.

    Examples:
        >>> run = gradtx.minimize(jnp.square, 8.0, gradtx.sgd(0.1), steps=9)
        >>> ax = gradtx.plots.convergence(run)
    """
    ax, smooth = _axes(ax, "step", name.replace("_", " ")), COUNT.check("smooth", smooth)
    lowest, highest = np.inf, -np.inf
    for label, run in _labelled(runs):
        if name not in run.history:
            raise ValueError(f"The history has no {name!r}. It has {', '.join(run.history)}.")
        values = np.asarray(run.history[name], float)
        steps = np.arange(run.step - len(values), run.step)
        steps = run.history["validation_step"] if name == "validation_loss" else steps
        if 1 < smooth <= len(values):
            values, steps = (
                np.convolve(values, np.ones(smooth) / smooth, "valid"),
                steps[smooth - 1 :],
            )
        ax.plot(steps, values, linewidth=1.3, label=label)
        lowest = np.nanmin(values, initial=lowest)
        # A run that blew up, to infinity or not, would flatten all the others.
        finite = values[np.isfinite(values)]
        if len(finite) and run.status != "diverged" and finite[-1] <= 10 * abs(finite[0]):
            highest = max(highest, finite.max())
    if lowest >= 0:
        ax.set_yscale("log")
        if ax.get_ylim()[1] > 100 * highest > 0:
            ax.set_ylim(lowest / 2 or None, 10 * highest)
    elif lowest < highest and ax.get_ylim()[1] - lowest > 10 * (highest - lowest):
        ax.set_ylim(lowest - (highest - lowest) / 20, highest + (highest - lowest) / 2)
    return _finish(ax)


@documented
def schedules(named: Schedule | Mapping[str, Schedule], steps: int, ax: Axes | None = None) -> Axes:
    """Draws schedules against the step.

    Args:
        named: A schedule, or a dict of them by name.
        steps: The last step to draw.

    Examples:
        >>> ax = gradtx.plots.schedules(gradtx.cosine_decay_schedule(1e-3, 100), 100)
    """
    ax = _axes(ax, "step", "value")
    counts = np.unique(np.linspace(0, COUNT.check("steps", steps), 2000).astype(np.int32))
    for label, schedule in named.items() if isinstance(named, Mapping) else [(None, named)]:
        ax.plot(counts, jax.vmap(schedule)(counts), linewidth=1.5, label=label)
    return _finish(ax)


@documented
def rate_curve(curve: RateCurve, ax: Axes | None = None) -> Axes:
    """Draws the loss against the learning rate, and marks the suggestion.

    Args:
        curve: The result of `find_learning_rate`.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.mean((w - x) ** 2)
        >>> curve = gradtx.find_learning_rate(loss, -9.0, gradtx.sgd, jnp.arange(8.0), batch_size=2)
        >>> ax = gradtx.plots.rate_curve(curve)
    """
    ax = _axes(ax, "learning rate", "loss")
    ax.semilogx(curve.rates, curve.losses, color="0.8", linewidth=0.8)
    ax.semilogx(curve.rates, curve.smoothed, label="smoothed")
    ax.axvline(
        curve.suggestion, color="C1", linestyle="--", label=f"suggestion {curve.suggestion:.2g}"
    )
    falling = curve.smoothed[curve.rates <= curve.turning_point]
    ax.set_ylim(falling.min() - 0.15 * np.ptp(falling), falling.max() + 0.5 * np.ptp(falling))
    return _finish(ax)


@documented
def gradient_norms(runs: Runs, ax: Axes | None = None, **spike_options: Any) -> Axes:
    """Draws each run's gradient norm against the step, and circles its spikes.

    Args:
        **spike_options: The `window` and `factor` of `find_spikes`.

    Examples:
        >>> run = gradtx.minimize(jnp.square, 8.0, gradtx.sgd(0.1), steps=9)
        >>> ax = gradtx.plots.gradient_norms(run)
    """
    ax = _axes(ax, "step", "gradient norm")
    for label, run in _labelled(runs):
        norms = run.history["grad_norm"]
        steps, spikes = (
            np.arange(run.step - len(norms), run.step),
            find_spikes(norms, **spike_options),
        )
        (line,) = ax.semilogy(steps, norms, linewidth=0.9, label=label)
        ax.scatter(
            steps[spikes], norms[spikes], s=36, facecolors="none", edgecolors=line.get_color()
        )
    return _finish(ax)


@documented
def layers(
    history: Run | Sequence[Mapping[str, Any]], name: str = "relative_step", ax: Axes | None = None
) -> Axes:
    """Draws what `monitor` recorded against the step, and names the five layers that peak highest.

    Args:
        history: A `Run`, or a list with the result of `metrics` for each step.
        name: "gradient_norm", "weight_norm" or "relative_step".

    Examples:
        >>> run = gradtx.minimize(jnp.square, 8.0, gradtx.monitor(gradtx.sgd(0.1)), steps=9)
        >>> ax = gradtx.plots.layers(run)
    """
    if isinstance(history, Run):
        columns = history.table()
    else:
        columns = {key: np.array([each[key] for each in history]) for key in history[0]}
    found = {
        key.replace(f"{name}/", "", 1): x for key, x in columns.items() if f"/{name}/" in f"/{key}"
    }
    if not found:
        raise ValueError(f"The history has no {name!r}. Wrap the optimizer in gradtx.monitor.")
    ax = _axes(ax, "step", name.replace("_", " "))
    for rank, path in enumerate(sorted(found, key=lambda path: -np.nanmax(found[path]))):
        style = {"label": path.replace("$", r"\$")} if rank < 5 else {"color": "0.8", "zorder": 1}
        ax.semilogy(columns["step"], found[path], linewidth=1, **style)
    return _finish(ax)


@documented
def coordinates(changes: Mapping[str, Mapping[float, float]], ax: Axes | None = None) -> Axes:
    """Draws how far each layer's output moved, against the model's size. Level lines are right.

    Args:
        changes: The result of `coordinate_check`.

    Examples:
        >>> ax = gradtx.plots.coordinates({"hidden": {32: 0.11, 256: 0.1}})
    """
    ax = _axes(ax, "size of the model", "root mean square of the change")
    for name, sizes in changes.items():
        ax.loglog(list(sizes), list(sizes.values()), "o-", label=name.replace("$", r"\$"))
    ax.set_xscale("log", base=2)
    return _finish(ax)
