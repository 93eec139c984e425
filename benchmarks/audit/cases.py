"""The programs that the audit compiles. bounds.toml has the most that each may take."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import optax

import gradtx
import gradtx.optax
from benchmarks import llama

SMALL = dict(width=1024, hidden=2048, key_heads=2, vocabulary=4096)
STACKED = optax.contrib.MuonDimensionNumbers(-2, -1)


def _large(dtype):
    return llama.shapes(dtype, **llama.LLAMA_8B)


def _two_stacks(dtype):
    params = llama.rearranged(_large(dtype), lambda shape: (shape[0] // 2, *shape[1:]))
    return params | {"layers": [params["layers"]] * 2}


TREES = {
    "unstacked": lambda dtype: llama.as_list(llama.shapes(dtype, layers=2, **SMALL)),
    "stacked": lambda dtype: llama.shapes(dtype, layers=8, **SMALL),
    "experts": lambda dtype: {"experts": jax.ShapeDtypeStruct((64, 1024, 2048), dtype)},
    "stacked experts": lambda dtype: {"experts": jax.ShapeDtypeStruct((4, 16, 1024, 2048), dtype)},
    "16 wide in a list": lambda dtype: [{"up": jax.ShapeDtypeStruct((4096, 14336), dtype)}] * 16,
    "16 wide": lambda dtype: {"up": jax.ShapeDtypeStruct((16, 4096, 14336), dtype)},
    "aspect 4": lambda dtype: {"up": jax.ShapeDtypeStruct((1, 2048, 8192), dtype)},
    "8B": _large,
    "8B in two stacks": _two_stacks,
    "8B on axis 1": lambda dtype: llama.rearranged(_large(dtype), lambda x: (x[1], x[0], *x[2:])),
    "8B in a list": lambda dtype: llama.as_list(_large(dtype)),
}


@dataclasses.dataclass
class Case:
    name: str
    tx: object
    peer: object = None  # Optax's, on float32 weights
    tree: str = "unstacked"
    dtype: str = "float32"
    devices: int | tuple[int, int] = 1
    microbatches: int = 0  # of `update_in_backward`; 0 is an ordinary step
    tokens: int = 1024  # for each device and micro-batch
    loss: Callable = llama.loss
    costly_share: float = 1.0  # how often a branch takes its costliest way
    spec_of: Callable = lambda x: jax.P(*[None] * (x.ndim - 2), *["x"] * (x.ndim > 1))

    @property
    def label(self):
        return f"{self.name}; {self.tree}; {self.devices}"


def adamw(library):
    return library.adamw(1e-3)


def clipped(library):
    return library.chain(library.clip_by_global_norm(1.0), adamw(library))


def lean(tx, storage="int8"):
    return gradtx.stochastic_rounding(gradtx.compress(tx, storage))


def optimizer_steps():
    ours, theirs, narrow = clipped(gradtx), clipped(optax), {"dtype": "bfloat16"}
    guarded = gradtx.skip_nonfinite(ours), optax.apply_if_finite(theirs, 5)
    int8 = gradtx.compress(ours, "int8")
    for tree in ("unstacked", "stacked"):
        yield Case("AdamW", adamw(gradtx), adamw(optax), tree)
        yield Case("clip + AdamW", ours, theirs, tree)
        yield Case("guard + clip + AdamW", *guarded, tree)
        yield Case("clip + AdamW, int8 state", int8, None, tree)
        yield Case("AdamW, 6 bytes", lean(adamw(gradtx)), None, tree, **narrow)
        yield Case("clip + AdamW, 6 bytes", lean(ours), None, tree, **narrow)
        yield Case("AdamW, int4 state", lean(adamw(gradtx), "int4"), None, tree, **narrow)
    yield Case("monitor every 10 + AdamW", gradtx.monitor(adamw(gradtx), 10), costly_share=0.1)
    yield Case("monitor + clip + AdamW", gradtx.monitor(ours, stacked="layers"), None, "stacked")
    yield Case("monitor + AdamW", gradtx.monitor(adamw(gradtx)))
    watched = gradtx.monitor(ours, stacked="layers")
    yield Case("monitor + clip + AdamW", watched, None, "stacked", devices=8)
    watched = gradtx.monitor(lean(ours), stacked="layers")
    yield Case("monitor, 6 bytes", watched, None, "stacked", **narrow)
    rarely = gradtx.monitor(ours, 10, stacked="layers")
    yield Case("monitor every 10 + clip + AdamW", rarely, None, "stacked", costly_share=0.1)
    rarely = gradtx.monitor(lean(ours), 10, stacked="layers")
    yield Case("monitor every 10, 6 bytes", rarely, None, "stacked", costly_share=0.1, **narrow)
    switched = clipped(gradtx.optax)
    yield Case("switched clip + AdamW", switched, theirs)
    yield Case(
        "switched guard + clip + AdamW", gradtx.optax.apply_if_finite(switched, 5), guarded[1]
    )
    yield Case(
        "switched MultiSteps 4", gradtx.optax.MultiSteps(switched, 4), optax.MultiSteps(theirs, 4)
    )
    yield Case("switched muon", gradtx.optax.contrib.muon(1e-3), optax.contrib.muon(1e-3))
    yield Case(
        "muon with Optax's choice of matrices", gradtx.chain(gradtx.optax.contrib.muon(1e-3))
    )
    yield Case("switched clip + AdamW, 8 bytes", switched, **narrow)
    yield Case("switched clip + AdamW, 6 bytes", gradtx.compress(switched, "int8"), **narrow)
    yield Case("clip + AdamW, 8 bytes", lean(ours, "bfloat16"), **narrow)
    yield Case("clip + AdamW, master copy", ours, **narrow)
    windows = gradtx.accumulate(ours, 4), optax.MultiSteps(theirs, 4)
    yield Case("accumulate 4", *windows, costly_share=0.25)
    for name in ("lamb", "adafactor", "lion"):
        yield Case(name, getattr(gradtx, name)(1e-3), getattr(optax, name)(1e-3))
    yield Case("muon", gradtx.muon(1e-3), optax.contrib.muon(1e-3))
    yield Case("clip + AdamW", ours, theirs, devices=8)
    yield Case("clip + AdamW, int8 state", int8, devices=8)
    yield Case("clip + AdamW, 6 bytes", lean(ours), None, "stacked", devices=8, **narrow)
    yield Case("clip + AdamW, int4 state", lean(ours, "int4"), None, "stacked", devices=8, **narrow)
    yield Case("muon", gradtx.muon(1e-3), None, "experts", devices=8, spec_of=lambda x: jax.P("x"))
    every = gradtx.muon(1e-3, matrices=True, axes={True: (-2, -1)})
    yield Case(
        "muon", every, optax.contrib.muon(1e-3, muon_weight_dimension_numbers=STACKED), "aspect 4"
    )
    yield Case(
        "muon", every, None, "stacked experts", devices=8, spec_of=lambda x: jax.P(None, "x")
    )
    on_both = {"spec_of": lambda x: jax.P(*[None] * (x.ndim - 2), "x", "y")}
    for tree, devices in [("16 wide in a list", (4, 2)), ("16 wide", (4, 2)), ("16 wide", (8, 8))]:
        yield Case("muon", every, None, tree, devices=devices, **on_both)
    yield Case(
        "shard_state(AdamW)",
        gradtx.shard_state(adamw(gradtx)),
        devices=8,
        spec_of=lambda x: jax.P(),
    )
    for make in (gradtx.soap, gradtx.shampoo):
        yield Case(make.__name__, make(1e-3), None, "stacked", devices=8, costly_share=0.1)


def training_steps():
    ours, narrow = clipped(gradtx), {"tree": "8B", "dtype": "bfloat16"}
    muon = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.muon(1e-3))
    for devices in (1, 8):
        yield Case("clip + AdamW", ours, clipped(optax), "8B", devices=devices)
        yield Case("clip + AdamW, 6 bytes", lean(ours), devices=devices, **narrow)
        yield Case("clip + Muon, 5 bytes", lean(muon), devices=devices, **narrow)
    yield Case("clip + AdamW, 8 bytes", lean(ours, "bfloat16"), **narrow)
    yield Case("accumulate, 6 bytes", lean(gradtx.accumulate(ours, 4)), **narrow)
    layerwise = {"microbatches": 1, **narrow}
    yield Case("in backward: AdamW, 4 bytes", lean(adamw(gradtx)), **layerwise)
    yield Case("in backward: clip + AdamW, 4 bytes", lean(ours), **layerwise)
    yield Case("in backward: clip + AdamW, 4 bytes", lean(ours), devices=8, **layerwise)
    yield Case("in backward: the same, 8 micro-batches", lean(ours), microbatches=8, **narrow)
    yield Case("in backward: clip + Muon, 3 bytes", lean(muon), **layerwise)
    yield Case("in backward: clip + Muon, 3 bytes", lean(muon), devices=8, **layerwise)
    yield Case("in backward: clip + AdamW, int4 state", lean(ours, "int4"), **layerwise)
    yield Case("in backward: clip + Muon, int4 state", lean(muon, "int4"), **layerwise)
    name, on_axis_1 = "in backward: clip + AdamW, 4 bytes", functools.partial(llama.loss, axis=1)
    yield Case(name, lean(ours), **layerwise | {"tree": "8B in two stacks"})
    yield Case(name, lean(ours), **layerwise | {"tree": "8B on axis 1"}, loss=on_axis_1)
    yield Case(name, lean(ours), **layerwise | {"tree": "8B in a list"})
    yield Case(f"{name}, 8,192 tokens", lean(ours), tokens=8192, **layerwise)
    yield Case(
        f"{name}, 8,192 tokens in chunks",
        lean(ours),
        tokens=8192,
        loss=llama.chunked_loss,
        **layerwise,
    )
    yield Case(f"{name}, switched", gradtx.compress(clipped(gradtx.optax), "int8"), **layerwise)
    recent = gradtx.chain(gradtx.clip_by_recent_norm(stacked="layers"), adamw(gradtx))
    yield Case("in backward: recent norm + AdamW, 4 bytes", lean(recent), **layerwise)
    yield Case(
        "in backward: Adafactor, 2 bytes",
        gradtx.stochastic_rounding(gradtx.adafactor(1e-3)),
        **layerwise,
    )
    yield Case("in backward: AdamW", adamw(gradtx), tree="8B", microbatches=1)
    yield Case("in backward: clip + AdamW", ours, tree="8B", microbatches=1)
