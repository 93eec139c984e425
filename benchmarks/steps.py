"""The cost of one optimizer step."""

import importlib.util

import jax
import numpy as np
import optax

import gradtx
from benchmarks import shapes, timing
from benchmarks.interfaces import eager, in_nnx, in_torch, jitted, scanned, step_of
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


def wrappers():
    """Guards, accumulation, groups and the rest."""
    step_header("Wrappers")

    def kernels(params):
        return jax.tree.map(lambda x: "kernels" if x.ndim > 1 else "rest", params)

    frozen = {
        "embedding": True,
        "blocks": [True] * 3 + [False] * (len(shapes.TREES[LARGE]["blocks"]) - 3),
        "norm": False,
    }
    ours, theirs = clipped(gradtx), clipped(optax)
    groups = [
        lib.partition({"kernels": adamw(lib), "rest": lib.adam(1e-2)}, kernels)
        for lib in (gradtx, optax)
    ]
    pairs = {
        "guard + clip + AdamW": (gradtx.skip_nonfinite(ours), optax.apply_if_finite(theirs, 5)),
        "accumulate 4, clip + AdamW": (gradtx.accumulate(ours, 4), optax.MultiSteps(theirs, 4)),
        "accumulate 4, AdamW": (
            gradtx.accumulate(adamw(gradtx), 4),
            optax.MultiSteps(adamw(optax), 4),
        ),
        "two groups": groups,
        "freeze, clip + AdamW": (
            gradtx.freeze(ours, frozen),
            optax.selective_transform(theirs, freeze_mask=frozen),
        ),
        "inject_hyperparams": [lib.inject_hyperparams(lib.adamw)(1e-3) for lib in (gradtx, optax)],
        "schedule_free SGD": (
            gradtx.schedule_free(gradtx.sgd(0.1), 0.1),
            optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
        ),
    }
    for work, pair in pairs.items():
        step_row(work, LARGE, *(jitted(tx, LARGE) for tx in pair), multiple=4)


def compact():
    """Fewer bytes, against float32 Optax and PyTorch."""
    for tree in ["124M", "1B"] if ON_GPU else ["28M"]:
        step_header(f"Compact state, {tree}", "float32 Optax")
        for work, make in [("AdamW", adamw), ("clip + AdamW", clipped)]:
            tx, peer = make(gradtx), jitted(make(optax), tree)
            modes = {"float32": (tx, "float32")} if ON_GPU else {}
            modes["6 bytes"] = lean(tx), "bfloat16"
            if tree != "1B" and make is clipped:
                modes["bfloat16 state"] = gradtx.compress(tx, "bfloat16"), "float32"
                modes["int8 state"] = gradtx.compress(tx, "int8"), "float32"
                modes["bfloat16 weights"] = tx, "bfloat16"
            for mode, (each, dtype) in modes.items():
                ours = jitted(each, tree, dtype)
                step_row(f"{work}, {mode}", tree, ours, peer)
                if ON_GPU and HAS_TORCH and mode in ("float32", "6 bytes"):
                    step_row(
                        "the same / PyTorch",
                        tree,
                        ours,
                        in_torch(fused_adamw, tree, make is clipped),
                    )
                del ours
            del peer


def packed():
    """A thousand small leaves."""
    step_header("Packed leaves")
    tree = "1,000 leaves"
    ours = jitted(gradtx.packed(clipped(gradtx)), tree)
    step_row("packed clip + AdamW", tree, ours, jitted(clipped(optax), tree))
    step_row("the same / optax.flatten", tree, ours, jitted(optax.flatten(clipped(optax)), tree))


def matrix():
    """Muon and its relatives on a transformer's blocks."""
    tree = f"{LARGE} matrices"
    step_header("Matrix methods", "Optax's Muon")
    peer, muon = jitted(optax.contrib.muon(1e-3), tree), jitted(gradtx.muon(1e-3), tree)
    step_row("Muon", tree, muon, peer)
    step_row("Muon, 4 steps", tree, jitted(gradtx.muon(1e-3, ns_steps=4), tree), peer)
    step_row("Dion3", tree, jitted(gradtx.dion3(1e-3), tree), peer)
    step_row("Muon, 5 bytes", tree, jitted(lean(gradtx.muon(1e-3)), tree, "bfloat16"), peer)
    if ON_GPU and HAS_TORCH:
        theirs = in_torch(
            lambda optim, params: optim.Muon(params), tree, keep=lambda x: x.ndim == 2
        )
        step_row("Muon / PyTorch's", tree, muon, theirs)
        step_row("SOAP", tree, jitted(gradtx.soap(1e-3), tree), peer, multiple=10)
    else:
        deep = "12 narrow layers"
        step_row(
            "Muon", deep, jitted(gradtx.muon(1e-3), deep), jitted(optax.contrib.muon(1e-3), deep)
        )


CATALOGUE = """sgd adagrad rmsprop adam adamw nadam nadamw amsgrad adamax adamaxw adabelief radam
yogi adan ademamix adopt lamb lars fromage novograd adafactor sm3 sign_sgd signum lion rprop
adadelta polyak_sgd prodigy noisy_sgd optimistic_gradient_descent optimistic_adam_v2"""


def _catalogue(cases):
    columns = [f"{interface.__name__.removeprefix('in_')}, {tree}" for interface, tree in cases]
    timing.header("Speed-up over Optax", "Optimizer", *columns, "Trace + compile, s", "Peak, B")
    for name in CATALOGUE.split():
        options = {"sgd": {"momentum": 0.9}, "noisy_sgd": {"key": 0}}.get(name, {})
        extra = {"value": 1.0} if name == "polyak_sgd" else {}
        makers = getattr(gradtx, name), getattr(optax, name, None) or getattr(optax.contrib, name)
        cells = []
        for interface, tree in cases:
            pair = [interface(make(1e-3, **options), tree, **extra) for make in makers]
            ours, theirs = timing.race(*(each.run for each in pair), rounds=7)
            cells.append(f"{theirs / ours:.2f}x")
        seconds = timing.pair(*(each.compile_seconds for each in pair))
        peaks = timing.pair(*(each.peak_bytes for each in pair), 1 / shapes.size(tree))
        timing.row(name, *cells, seconds, peaks)


def catalogue():
    """Every optimizer that Optax also has, on trees that nothing was tuned on."""
    _catalogue([(eager, "small odd"), (jitted, "small odd"), (jitted, "large odd")])


def nnx():
    """The same optimizers inside `nnx.Optimizer`."""
    _catalogue([(in_nnx, "large odd")])
