"""The cost of one optimizer step."""

import functools
import importlib.util

import jax
import numpy as np
import optax

import gradtx
import gradtx.optax
from benchmarks import timing
from benchmarks.interfaces import eager, in_torch, jitted, scanned, step_of
from benchmarks.timing import ON_GPU, step_header, step_row
from examples import language_model

LARGE = "124M" if ON_GPU else "28M"
HAS_TORCH = importlib.util.find_spec("torch") is not None


def adamw(library):
    return library.adamw(1e-3)


def clipped(library):
    return library.chain(library.clip_by_global_norm(1.0), adamw(library))


def lean(tx):
    """With bfloat16 weights and gradients, 6 bytes per parameter in all."""
    return gradtx.stochastic_rounding(gradtx.compress(tx, "int8"))


def versus(work, tree, make, interface=jitted, multiple=1):
    step_row(work, tree, *(interface(make(library), tree) for library in (gradtx, optax)), multiple)


def fused_adamw(optim, params):
    return optim.AdamW(params, fused=True)


def core():
    """AdamW with and without clipping, on every tree."""
    step_header("Jitted")
    for tree in ["tiny MLP", "1,000 leaves", "ResNet-50", "28M", "124M"]:
        versus("clip + AdamW", tree, clipped)
    for tree in ["tiny MLP", "1,000 leaves", "28M"]:
        versus("AdamW", tree, adamw)
        versus("SGD", tree, lambda library: library.sgd(0.1))


def switched():
    """The same program under `gradtx.optax` and under Optax."""
    step_header("Switched")
    for work, tree, make, multiple in [
        ("clip + AdamW", "tiny MLP", clipped, 1),
        ("clip + AdamW", LARGE, clipped, 1),
        ("guard + clip + AdamW", LARGE, lambda lib: lib.apply_if_finite(clipped(lib), 5), 1),
        ("MultiSteps 4, clip + AdamW", LARGE, lambda lib: lib.MultiSteps(clipped(lib), 4), 4),
        ("Muon", f"{LARGE} matrices", lambda lib: lib.contrib.muon(1e-3), 1),
    ]:
        pair = (jitted(make(library), tree) for library in (gradtx.optax, optax))
        step_row(work, tree, *pair, multiple)


def interfaces():
    """Outside `jit`, in a scan, and as part of a whole training step."""
    step_header("Other interfaces")
    for tree in ["tiny MLP", "1,000 leaves", "28M"]:
        versus("clip + AdamW, eager", tree, clipped, eager)
        versus("AdamW, eager", tree, adamw, eager)
    versus("clip + AdamW, 20 steps scanned", "tiny MLP", clipped, scanned)

    def whole_step(tx, tree):
        params = language_model.init(0, layers=6, width=512, vocabulary=8192)
        rows = np.random.default_rng(0).integers(8192, size=(128 if ON_GPU else 8, 65))

        def step(carry, rows):
            return step_of(tx)(carry, jax.grad(language_model.loss)(carry[0], rows))

        return timing.compiled(step, (params, tx.init(params)), jax.numpy.array(rows))

    versus("clip + AdamW, with forward and backward", "28M", clipped, whole_step)


def torch():
    """Against PyTorch's fused AdamW."""
    step_header("Jitted", "PyTorch fused")
    for tree in ["1,000 leaves", LARGE] if HAS_TORCH else []:
        wrap = gradtx.packed if tree == "1,000 leaves" else lambda tx: tx
        work = "packed AdamW" if tree == "1,000 leaves" else "AdamW"
        step_row(work, tree, jitted(wrap(adamw(gradtx)), tree), in_torch(fused_adamw, tree))
        step_row(
            f"clip + {work}",
            tree,
            jitted(wrap(clipped(gradtx)), tree),
            in_torch(fused_adamw, tree, True),
        )


def compact():
    """Fewer bytes, against float32 Optax."""
    step_header("Compact state", "float32 Optax")
    for work, make in [("AdamW", adamw), ("clip + AdamW", clipped)]:
        tx, peer = make(gradtx), jitted(make(optax), LARGE)
        modes = {"6 bytes": (lean(tx), "bfloat16")}
        if make is clipped:
            modes["bfloat16 state"] = gradtx.compress(tx, "bfloat16"), "float32"
            modes["int8 state"] = gradtx.compress(tx, "int8"), "float32"
            modes["bfloat16 weights"] = tx, "bfloat16"
        for mode, (each, dtype) in modes.items():
            step_row(f"{work}, {mode}", LARGE, jitted(each, LARGE, dtype), peer)


def packed():
    """A thousand small leaves."""
    step_header("Packed leaves")
    tree = "1,000 leaves"
    ours = jitted(gradtx.packed(clipped(gradtx)), tree)
    step_row("packed clip + AdamW", tree, ours, jitted(clipped(optax), tree))
    step_row("the same / optax.flatten", tree, ours, jitted(optax.flatten(clipped(optax)), tree))
    step_row("the same / plain SGD, the floor", tree, ours, jitted(optax.sgd(0.1), tree))
    tree = "1,000 mixed leaves"
    ours = jitted(gradtx.packed(clipped(gradtx)), tree)
    step_row("packed clip + AdamW", tree, ours, jitted(clipped(optax), tree))


def matrix():
    """Muon and its relatives on a transformer's blocks."""
    tree = f"{LARGE} matrices"
    step_header("Matrix methods", "Optax's Muon")
    peer, muon = jitted(optax.contrib.muon(1e-3), tree), jitted(gradtx.muon(1e-3), tree)
    step_row("Muon", tree, muon, peer)
    step_row("Dion3", tree, jitted(gradtx.dion3(1e-3), tree), peer)
    step_row("Muon, 5 bytes", tree, jitted(lean(gradtx.muon(1e-3)), tree, "bfloat16"), peer)
    if ON_GPU and HAS_TORCH:
        theirs = in_torch(
            lambda optim, params: optim.Muon(params), tree, keep=lambda x: x.ndim == 2
        )
        step_row("Muon / PyTorch's", tree, muon, theirs)
    deep = "12 narrow layers"
    peer = jitted(optax.contrib.muon(1e-3), deep)
    soap = functools.partial(gradtx.soap, refresh_every=10)  # the default, past its first 50 steps
    for work, make in [("Muon", gradtx.muon), ("SOAP", soap), ("Shampoo", gradtx.shampoo)]:
        step_row(work, deep, jitted(make(1e-3), deep), peer, multiple=10)
    step_row(
        "Muon, eager", deep, eager(gradtx.muon(1e-3), deep), eager(optax.contrib.muon(1e-3), deep)
    )
