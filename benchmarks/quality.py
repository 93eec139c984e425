"""What storing fewer bits does to the loss. It takes about ten minutes on two cores."""

import functools

import numpy as np

import gradtx
from benchmarks import timing
from benchmarks.steps import lean
from benchmarks.training import DECAY, LONGEST, MUON, SEEDS, each, final_loss


def quality():
    """Compressed state and narrow weights against float32."""

    modes = {
        "float32": (lambda tx: tx, "float32"),
        "bfloat16 weights": (lambda tx: tx, "bfloat16"),
        "bfloat16 weights, stochastic rounding": (gradtx.stochastic_rounding, "bfloat16"),
        "bfloat16 state": (lambda tx: gradtx.compress(tx, "bfloat16"), "float32"),
        "int8 state": (lambda tx: gradtx.compress(tx, "int8"), "float32"),
        "bfloat16 weights, stochastic rounding, int8 state": (lean, "bfloat16"),
    }
    optimizers = {
        "AdamW, b2 0.95": functools.partial(gradtx.adamw, b2=0.95, **DECAY),
        "AdamW, b2 0.999": functools.partial(gradtx.adamw, b2=0.999, **DECAY),
        "Muon": functools.partial(gradtx.muon, **MUON),
    }

    def losses(case):
        (wrap, dtype), make = modes[case[0]], optimizers[case[1]]
        wrapped = lambda rate: wrap(make(rate))  # noqa: E731
        rate = 5e-3 if case[1] == "Muon" else 2e-3
        return [final_loss(wrapped, rate, LONGEST, seed, dtype, 8, width=64) for seed in SEEDS]

    ends = list(modes)[:: len(modes) - 1]
    cases = [(mode, name) for mode in modes for name in optimizers]
    cases = [(mode, name) for mode, name in cases if name != "Muon" or mode in ends]
    results = dict(zip(cases, each(losses, cases), strict=True))

    def cell(mode, name):
        if (mode, name) not in results:
            return "-"
        own, base = results[mode, name], results["float32", name]
        change = np.mean(own) / np.mean(base) - 1
        return f"{np.mean(own):.3f} ± {np.std(own, ddof=1):.3f} ({change:+.2%})"

    timing.header("Validation loss: mean ± standard deviation of 3 seeds", "Mode", *optimizers)
    for mode in modes:
        timing.row(mode, *(cell(mode, name) for name in optimizers))


def accumulation():
    """AdamW over windows of 4 batches. With a quarter of the steps, it needs more seeds."""

    def losses(wrap):
        def make(rate):
            adamw = gradtx.adamw(lambda step: rate(4 * step), b2=0.95, **DECAY)
            return wrap(gradtx.accumulate(adamw, 4))

        dtype = "bfloat16" if wrap is lean else "float32"
        return np.array([final_loss(make, 4e-3, LONGEST, s, dtype, 8, width=64) for s in range(12)])

    plain, small = each(losses, [lambda tx: tx, lean])
    changes = small / plain - 1
    error = np.std(changes, ddof=1) / len(changes) ** 0.5
    names = "float32", "bfloat16 weights and mean, int8 state", "Change ± standard error"
    timing.header("Validation loss: mean of 12 seeds", *names)
    timing.row(f"{plain.mean():.3f}", f"{small.mean():.3f}", f"{changes.mean():+.2%} ± {error:.2%}")
