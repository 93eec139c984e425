"""An ordinary rematerialized step beside one that updates in the backward pass."""

import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import llama, timing
from benchmarks.interfaces import step_of
from benchmarks.steps import adamw, clipped, lean

TIMED = dict(layers=8, width=512, hidden=1536, key_heads=2, vocabulary=4096)
MEASURED = dict(layers=24, width=1024, hidden=4096, key_heads=2, vocabulary=8192)
FORMS = "in backward", "ordinary"
OPTIMIZERS = {
    "AdamW": (adamw(gradtx), "float32"),
    "clip + AdamW": (clipped(gradtx), "float32"),
    "clip + AdamW, int8 state": (gradtx.compress(clipped(gradtx), "int8"), "float32"),
    "clip + AdamW, bfloat16 weights, int8 state": (lean(clipped(gradtx)), "bfloat16"),
}


def start(tx, dtype, size, tokens, length=128):
    def fill(x):
        return (
            (0.02 * jnp.sin(jnp.arange(x.size, dtype="float32") ** 1.5))
            .astype(dtype)
            .reshape(x.shape)
        )

    params = jax.jit(lambda: jax.tree.map(fill, llama.shapes(dtype, **size)))()
    rows = np.random.default_rng(0).integers(
        size["vocabulary"], size=(tokens // length, length + 1)
    )
    return (params, jax.jit(tx.init)(params)), jnp.array(rows)


def whole_step(tx, form):
    if form == "ordinary":
        return lambda carry, rows: step_of(tx)(carry, jax.grad(llama.loss)(carry[0], rows))
    trainer = gradtx.update_in_backward(tx, llama.loss)
    return lambda carry, rows: trainer.step(*carry, rows)[:2]


def _count(size):
    return sum(x.size for x in jax.tree.leaves(llama.shapes("float32", **size)))


def backward():
    """A whole step that updates in the backward pass, beside an ordinary one."""
    title = f"In backward / ordinary, {_count(TIMED) / 1e6:.0f}M parameters, 1,024 tokens"
    timing.header(title, "Work", "Step, ms", "Ratio", "Trace + compile, s")
    for work, (tx, dtype) in OPTIMIZERS.items():
        pair = [
            timing.compiled(whole_step(tx, form), *start(tx, dtype, TIMED, 1024)) for form in FORMS
        ]
        ours, theirs = timing.race(*(each.run for each in pair))
        seconds = timing.pair(*(each.compile_seconds for each in pair))
        timing.row(work, timing.pair(ours, theirs, 1e3), f"{ours / theirs:.2f}", seconds)


def peaks():
    """The real peak memory of a process that takes one such step."""
    timing.header(
        f"In backward / ordinary, {_count(MEASURED) / 1e6:.0f}M parameters",
        "Work",
        "Peak, GB",
        "Peak, B",
    )
    for work in list(OPTIMIZERS)[1:]:
        command = [sys.executable, "-m", "benchmarks.backward", work]
        peaks = [int(subprocess.check_output([*command, form])) for form in FORMS]
        timing.row(work, timing.pair(*peaks, 1e-9), timing.pair(*peaks, 1 / _count(MEASURED)))


if __name__ == "__main__":
    tx, dtype = OPTIMIZERS[sys.argv[1]]
    step = jax.jit(whole_step(tx, sys.argv[2]), donate_argnums=0)
    jax.block_until_ready(step(*start(tx, dtype, MEASURED, 128)))
    # Not getrusage, whose peak is inherited from the parent.
    print(
        int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
    )
