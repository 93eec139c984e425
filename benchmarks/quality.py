"""What storing fewer bits does to the loss. It takes about a quarter of an hour on two cores."""

import functools
import importlib.util

import jax
import numpy as np
import optax
from jax.experimental import io_callback

import gradtx
from benchmarks import timing
from benchmarks.steps import lean
from benchmarks.training import DECAY, LONGEST, MUON, each, final_loss

TASK = dict(steps=3 * LONGEST, batch_size=4, width=64, vocabulary=2048)
SEEDS = (1, 2, 3, 4)  # seed 0 chooses the rate
ADAMW = functools.partial(gradtx.adamw, b2=0.99, **DECAY)


def torchao_adamw(schedule):
    """torchao's own AdamW4bit, with the settings of ADAMW. Its state lives on the host."""
    import torch
    from torchao.optim import AdamW4bit

    run = {}

    def on_host(count, rate, grads, params):
        if count == 0:
            run["weights"] = jax.tree.map(lambda x: torch.tensor(np.array(x)), params)
            pairs = zip(*map(jax.tree.leaves, (run["weights"], DECAY["mask"](params))), strict=True)
            groups = [dict(params=[w], weight_decay=DECAY["weight_decay"] * on) for w, on in pairs]
            run["optimizer"] = AdamW4bit(groups, betas=(0.9, ADAMW.keywords["b2"]))
        for group, grad in zip(run["optimizer"].param_groups, jax.tree.leaves(grads), strict=True):
            group["params"][0].grad = torch.tensor(np.array(grad))
            group["lr"].fill_(float(rate))
        with torch.compiler.set_stance("force_eager"):
            run["optimizer"].step()
        return jax.tree.map(lambda w, p: w.numpy() - np.asarray(p), run["weights"], params)

    def update(grads, count, params):
        return io_callback(on_host, params, count, schedule(count), grads, params), count + 1

    return optax.GradientTransformation(lambda params: 0, update)


def at_its_best_rate(make, rate, dtype):
    """Walks a grid with steps of 2x until a rate beats both its neighbours."""
    tuning = functools.cache(lambda rate: final_loss(make, rate, seed=0, dtype=dtype, **TASK))
    while (best := min((rate, rate / 2, rate * 2), key=tuning)) != rate:
        rate = best
    return rate, np.array([final_loss(make, rate, seed=s, dtype=dtype, **TASK) for s in SEEDS])


def quality():
    """Each format at its own best rate, against float32. It includes torchao if installed."""

    def stored(make, storage):
        return lambda rate: gradtx.compress(make(rate), storage)

    muon = functools.partial(gradtx.muon, **MUON)
    cases = {
        ("AdamW", "float32"): ADAMW,
        ("AdamW", "int4"): stored(ADAMW, "int4"),
        ("AdamW", "torchao's 4 bits"): torchao_adamw,
        ("AdamW", "int8"): stored(ADAMW, "int8"),
        ("AdamW", "bfloat16 weights"): lambda rate: gradtx.stochastic_rounding(ADAMW(rate)),
        ("Muon", "float32"): muon,
        ("Muon", "int4"): stored(muon, "int4"),
        ("Muon", "int8"): stored(muon, "int8"),
    }
    if not importlib.util.find_spec("torchao"):
        del cases["AdamW", "torchao's 4 bits"]

    names = "Optimizer", "Storage", "Best rate", "Loss", "Change ± standard error"
    timing.header(f"Validation loss: mean of {len(SEEDS)} paired seeds", *names)
    results = {}
    for (name, mode), make in cases.items():
        dtype = "bfloat16" if mode == "bfloat16 weights" else "float32"
        start = 8e-3 if mode == "float32" else results[name, "float32"][0]
        rate, losses = results[name, mode] = at_its_best_rate(make, start, dtype)
        changes = losses / results[name, "float32"][1] - 1
        change = f"{changes.mean():+.2%} ± {changes.std(ddof=1) / len(SEEDS) ** 0.5:.2%}"
        timing.row(name, mode, f"{rate:g}", f"{losses.mean():.3f}", change)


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
