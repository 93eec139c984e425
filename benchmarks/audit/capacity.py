"""The deepest model of Llama-3-8B's width whose whole training step fits on a card."""

import dataclasses

import jax

from benchmarks import llama
from benchmarks.audit import cases

CARDS = (24, 40, 80)  # in units of 10⁹ bytes, which leaves 7% of each card to CUDA
SETUPS = (
    "clip + AdamW",
    "clip + AdamW, 8 bytes",
    "clip + AdamW, 6 bytes",
    "clip + Muon, 5 bytes",
    "in backward: clip + AdamW, 4 bytes",
    "in backward: clip + Muon, 3 bytes",
)


def _largest(case, training_step):
    def shapes(layers):
        return lambda dtype: llama.shapes(dtype, **llama.LLAMA_8B | {"layers": layers})

    def peak(layers):
        cases.TREES["trial"] = shapes(layers)
        return training_step(dataclasses.replace(case, tree="trial"), case.tx, case.dtype)[0]["GB"]

    low, high = peak(8), peak(32)
    for card in CARDS:
        layers = int(8 + 24 * (card - low) / (high - low))  # a guess from the line, then compiled
        while layers > 0 and peak(layers) > card:
            layers -= 1
        size = sum(x.size for x in jax.tree.leaves(shapes(max(layers, 0))("float32")))
        yield f"{size / 1e9:.1f}B" if layers > 0 else "none"


def rows(training_step):
    yield "Set-up", *(f"{card} GB" for card in CARDS)
    yield ["---"] * (len(CARDS) + 1)
    by_name = {case.name: case for case in cases.training_steps() if case.devices == 1}
    for name in SETUPS:
        yield name, *_largest(by_name[name], training_step)
