"""A 1B model on an accelerator: the time that the device works, apart from the time to launch it.

Device time is the union of the kernels' intervals in a profiler's trace, which is read in the same
way for JAX and for PyTorch. Dispatch time is how long the call takes to return on an idle device.
On a CPU this runs a small model, and XLA's operations stand in for kernels.
"""

import gzip
import json
import pathlib
import statistics
import tempfile

import jax
import optax

import gradtx
from benchmarks import backward, llama, timing
from benchmarks.interfaces import in_torch, jitted
from benchmarks.steps import HAS_TORCH, adamw, clipped, fused_adamw, lean
from benchmarks.timing import ON_GPU

TREE = "1B" if ON_GPU else "12 narrow layers"
MODEL = dict(layers=16, width=2048, hidden=8192, key_heads=4, vocabulary=32768)
MODEL, TOKENS = (MODEL, 4096) if ON_GPU else (backward.TIMED | {"layers": 2}, 128)
STEPS = 5


def _busy_seconds(events):
    total, reached = 0.0, 0.0
    for start, end in sorted((x["ts"], x["ts"] + x["dur"]) for x in events):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total / 1e6


def _jax_kernels(run, folder):
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        run(STEPS)
    trace = json.loads(gzip.decompress(next(folder.rglob("perfetto_trace.json.gz")).read_bytes()))
    return [x for x in trace["traceEvents"] if "dur" in x and "hlo_op" in x.get("args", {})]


def _torch_kernels(run, folder):
    import torch

    with torch.profiler.profile() as profile:
        run(STEPS)
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [x for x in events if x.get("cat") == ("kernel" if ON_GPU else "cpu_op")]


def _row(work, contestant, kernels=_jax_kernels, peer=None):
    """Prints a row, and returns the device time. Contestants come one by one, to fit in memory."""
    (whole,) = timing.race(contestant.run)
    with tempfile.TemporaryDirectory() as folder:
        device = _busy_seconds(kernels(contestant.run, pathlib.Path(folder))) / STEPS
    dispatch = statistics.median(contestant.run(1) for _ in range(9))
    times = (timing.figure(seconds * 1e3) for seconds in (whole, device, dispatch))
    peak = contestant.peak_bytes and timing.figure(contestant.peak_bytes / 1e9)
    timing.row(work, *times, f"{peer / device:.2f}x" if peer else "-", peak or "-")
    return device


def accelerator():
    """Device time and dispatch time, for the optimizer's step and for a whole training step."""
    columns = "Step, ms", "Device, ms", "Dispatch, ms", "Device time against Optax", "Peak, GB"
    timing.header(f"Optimizer step, {TREE}", "Work", *columns)
    for work, make in [("AdamW", adamw), ("clip + AdamW", clipped)]:
        tx, peer = make(gradtx), _row(f"{work}, Optax", jitted(make(optax), TREE))
        if HAS_TORCH:
            fused = in_torch(fused_adamw, TREE, make is clipped)
            _row(f"{work}, PyTorch fused", fused, _torch_kernels, peer)
            del fused
        eight = gradtx.stochastic_rounding(gradtx.compress(tx, "bfloat16"))
        _row(work, jitted(tx, TREE), peer=peer)
        _row(f"{work}, 8 bytes", jitted(eight, TREE, "bfloat16"), peer=peer)
        _row(f"{work}, 6 bytes", jitted(lean(tx), TREE, "bfloat16"), peer=peer)
    blocks = "1B matrices" if ON_GPU else TREE
    peer = _row("Muon, Optax", jitted(optax.contrib.muon(1e-3), blocks))
    _row("Muon", jitted(gradtx.muon(1e-3), blocks), peer=peer)

    def whole(tx, dtype, form="ordinary"):
        step = backward.whole_step(tx, form)
        return timing.compiled(step, *backward.start(tx, dtype, MODEL, TOKENS))

    timing.header(f"Whole training step with clip + AdamW, {TOKENS:,} tokens", "Work", *columns)
    peer = _row("Optax, float32", whole(clipped(optax), "float32"))
    _row("float32", whole(clipped(gradtx), "float32"), peer=peer)
    for form in backward.FORMS:
        _row(f"6 bytes, {form}", whole(lean(clipped(gradtx)), "bfloat16", form), peer=peer)


def large():
    """Real steps of an 8B model. Run it alone, since a process's peak memory only grows."""
    size, clip = llama.LLAMA_8B if ON_GPU else MODEL, gradtx.clip_by_global_norm(1.0)
    columns = "Step, ms", "Compiler's peak, GB", "Real peak, GB", "Compile, s"
    timing.header("Whole step on 1,024 tokens, with bfloat16 weights", "Work", *columns)
    for work, tx, form in [
        ("Adafactor", gradtx.stochastic_rounding(gradtx.adafactor(1e-3)), "in backward"),
        ("clip + int8 Muon", lean(gradtx.chain(clip, gradtx.muon(1e-3))), "in backward"),
        ("clip + int8 AdamW", lean(clipped(gradtx)), "in backward"),
        ("clip + int8 AdamW", lean(clipped(gradtx)), "ordinary"),
    ]:
        start = backward.start(tx, "bfloat16", size, 1024, 1024)
        step = timing.compiled(backward.whole_step(tx, form), *start)
        del start
        (seconds,) = timing.race(step.run, rounds=3)
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
        figures = seconds * 1e3, step.peak_bytes / 1e9, peak / 1e9, step.compile_seconds
        timing.row(f"{work}, {form}", *map(timing.figure, figures))
        del step
