"""Prints the H100 compiler's counts beside Optax's, and fails if one passes its bound.

Counts repeat exactly. They are not times: arithmetic, launch gaps and caches are not in them.
"""

import argparse
import pathlib
import sys
import tomllib

import jax
import numpy as np
import optax

import gradtx
from benchmarks.audit import capacity, cases, h100, hlo, tricks

BOUNDS = tomllib.loads(pathlib.Path(__file__).with_name("bounds.toml").read_text())
_WHOLE = "kernels", "collectives"


def _apply(tx, params, state, grads):
    library = gradtx if type(tx) is gradtx.GradientTransformation else optax
    updates, state = tx.update(grads, state, params)
    return library.apply_updates(params, updates), state


def _start(case, tx, dtype):
    params = h100.placed(cases.TREES[case.tree](dtype), case.devices, case.spec_of)
    per_device = sum(x.size for x in jax.tree.leaves(params)) / np.prod(case.devices)
    state = h100.initial_state(tx.init, params)
    if not isinstance(tx, gradtx.GradientTransformation):  # its jitted `init` would be replicated
        state = h100.placed(state, case.devices, case.spec_of)
    return params, state, per_device


def optimizer_step(case, tx, dtype):
    params, state, size = _start(case, tx, dtype)
    program = h100.compile_step(lambda *args: (*_apply(tx, *args), None), params, state, params)
    work = hlo.Program(program.as_text()).work(costly_share=case.costly_share)
    held = sum(
        x.dtype.itemsize * jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype).size
        for x in jax.tree.leaves(state)
    )
    gathered = work.collectives["all-gather"] * np.prod(case.devices)
    return {
        "moved": work.moved / size,
        "kernels": work.kernels,
        "state": held / size,
        "temporaries": program.memory_analysis().temp_size_in_bytes / size,
        "collectives": work.exchanges,
        "sent": work.collectives.total() / size,
        "gathered": gathered / size,
        "products": work.arithmetic / size / 1e3,
    }, program


def training_step(case, tx, dtype):
    params, state, size = _start(case, tx, dtype)
    rows = jax.ShapeDtypeStruct(
        (case.devices * max(case.microbatches, 1), case.tokens + 1), "int32"
    )
    tokens = h100.placed(rows, case.devices, lambda x: jax.P("x"))

    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(case.loss)(params, tokens)
        return *_apply(tx, params, state, grads), loss

    if case.microbatches and tx is case.tx:
        options = {"microbatches": case.microbatches, "split": 0, "weight": "rows"}
        step = gradtx.update_in_backward(tx, case.loss, **options).step
    program = h100.compile_step(step, params, state, tokens)
    peak = h100.peak_bytes(program)
    counts = {"peak": peak / size, "GB": peak / 1e9}
    return counts | {
        "products": hlo.Program(program.as_text()).work().arithmetic / size / 1e3
    }, program


def _row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _cell(name, ours, theirs, bounds):
    text = " / ".join(
        f"{counts[name]:.{0 if name in _WHOLE else 2}f}" for counts in (ours, theirs) if counts
    )
    return text + (f" (≤ {bounds[name]})" if name in bounds else "")


def table(title, measure, chosen, options):
    """Prints the counts, and returns those that are over their bounds."""
    failures, has_header = [], False
    for case in chosen:
        label = case.label
        if options.only and not any(text in label for text in options.only):
            continue
        bounds = BOUNDS[label]
        ours, program = measure(case, case.tx, case.dtype)
        theirs = case.peer and measure(case, case.peer, "float32")[0]
        if not has_header:
            print(f"\n### {title} (gradtx / Optax)\n")
            _row("Work; tree; devices", *ours)
            _row(*["---"] * (len(ours) + 1))
            has_header = True
        _row(label, *(_cell(name, ours, theirs, bounds) for name in ours))
        if options.dump:
            options.dump.write(program.as_text())
        failures += [
            f"{label}: {name} is {ours[name]:.2f}, over its bound of {bound}"
            for name, bound in bounds.items()
            if ours[name] > bound
        ]
    return failures


def idle_tricks(options):
    """Prints what each trick saves, and returns those without which their row meets its bounds."""
    rows = {case.label: case for case in cases.optimizer_steps()}
    _row("Without", "Work; tree; devices", "Over its bound")
    _row(*["---"] * 3)
    failures = []
    for trick, (_, label) in tricks.TRICKS.items():
        if options.only and trick not in options.only:
            continue
        case, bounds = rows[label], BOUNDS[label]
        with tricks.without(trick):
            counts = optimizer_step(case, case.tx, case.dtype)[0]
        over = [f"{n} {_cell(n, counts, None, bounds)}" for n in bounds if counts[n] > bounds[n]]
        _row(trick, label, ", ".join(over))
        failures += [] if over else [f"{trick} saves nothing in {label}"]
    return failures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", help="only the rows whose label holds one of these texts")
parser.add_argument("--dump", type=argparse.FileType("w"), help="a file for the compiled programs")
parser.add_argument("--capacity", action="store_true", help="only the largest model for each card")
parser.add_argument("--tricks", action="store_true", help="only what each trick for XLA saves")
options = parser.parse_args()
if options.tricks:
    sys.exit("\n".join(idle_tricks(options)) or None)
if options.capacity:
    for cells in capacity.rows(training_step):
        _row(*cells)
    sys.exit()
over = table("Optimizer step", optimizer_step, cases.optimizer_steps(), options)
over += table("Whole training step", training_step, cases.training_steps(), options)
sys.exit("\n".join(over) or None)
