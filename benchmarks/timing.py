"""Timing contestants in turn, so that all of them meet the same machine."""

import dataclasses
import functools
import gc
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks import shapes

ON_GPU = jax.default_backend() == "gpu"


@dataclasses.dataclass
class Contestant:
    """`run(n)` takes n steps, waits for them, and returns the seconds that launching them took.

    The other figures are None where unknown.
    """

    run: Callable[[int], float]
    trace_seconds: float | None = None
    compile_seconds: float | None = None  # tracing included
    state_bytes: int | None = None
    temporary_bytes: int | None = None
    peak_bytes: int | None = None
    moved_bytes: int | None = None  # the least that one step must read and write


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def race(*runs, rounds=9, multiple=1):
    """The median seconds per step of each run. A sample is 30 ms of steps, `multiple` at least."""
    for run in runs:
        run(2 * multiple)
    estimates = [timed(run, multiple)[0] for run in runs]
    counts = [multiple * max(1, round(0.03 / seconds)) for seconds in estimates]

    def sample(run, count):
        getattr(run, "move", lambda: None)()
        return timed(run, count)[0] / count

    samples = [
        [sample(run, count) for run, count in zip(runs, counts, strict=True)]
        for _ in range(rounds if max(estimates) < 0.5 else 3)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _copy(tree):
    return jax.device_put(tree, may_alias=False)


def repeated(step, carry, *args):
    """A `run` that feeds the result of `step` back in."""

    def run(count):
        nonlocal carry
        start = time.perf_counter()
        for _ in range(count):
            carry = step(carry, *args)
        launching = time.perf_counter() - start
        jax.block_until_ready(carry)
        return launching

    def move():
        """Where large arrays happen to lie changes a step by up to 40%, so they do not stay."""
        nonlocal carry, args
        if nbytes(carry) > 2**24 and not ON_GPU:
            carry, args = jax.block_until_ready(_copy((carry, args)))

    run.move = move
    return run


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def compiled(step, carry, *args):
    """`step` under `jit` with its carry donated, and what compiling it cost."""
    jax.clear_caches()
    gc.collect()
    jitted = jax.jit(step, donate_argnums=0)
    tracing, traced = timed(jitted.trace, carry, *args)
    compiling, program = timed(lambda: traced.lower().compile())
    memory = program.memory_analysis()
    not_reused = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Contestant(
        repeated(program, carry, *args),
        trace_seconds=tracing,
        compile_seconds=tracing + compiling,
        temporary_bytes=memory.temp_size_in_bytes,
        peak_bytes=memory.argument_size_in_bytes + memory.temp_size_in_bytes + not_reused,
    )


@functools.cache
def copy_bandwidth():
    """Bytes per second, read and written, of the simplest pass over an array in place."""
    x = jnp.ones(2**29 if ON_GPU else 2**26)
    size = x.nbytes
    (seconds,) = race(repeated(jax.jit(lambda x: x + 1, donate_argnums=0), x))
    return 2 * size / seconds


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *names):
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


def pair(ours, theirs, scale=1.0):
    """Two figures as "ours / theirs"."""
    return " / ".join("-" if x is None else figure(x * scale) for x in (ours, theirs))


def figure(x):
    return f"{x:.0f}" if x >= 100 else f"{x:.2f}" if 0.1 <= x < 10 or x == 0 else f"{x:.3g}"


def step_header(title, peer="Optax"):
    columns = ["Step, ms", "Speed-up", "Trace, s", "Trace + compile, s"]
    memory = ["State, B", "Temporaries, B", "Peak, B", "Of bandwidth"]
    header(f"{title} (gradtx / {peer})", "Work", "Tree", *columns, *memory)


def step_row(work, tree, ours, theirs, multiple=1):
    mine, other = race(ours.run, theirs.run, multiple=multiple)
    per_parameter = 1 / shapes.size(tree)
    memory = [
        " / ".join("-" if x is None else f"{x * per_parameter:.2f}" for x in both)
        for name in ("state_bytes", "temporary_bytes", "peak_bytes")
        for both in [(getattr(ours, name), getattr(theirs, name))]
    ]
    row(
        work,
        tree,
        pair(mine, other, 1e3),
        f"**{other / mine:.2f}x**",
        pair(ours.trace_seconds, theirs.trace_seconds),
        pair(ours.compile_seconds, theirs.compile_seconds),
        *memory,
        f"{ours.moved_bytes / mine / copy_bandwidth():.0%}" if ours.moved_bytes else "-",
    )
