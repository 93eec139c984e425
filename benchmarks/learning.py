"""How well each optimizer trains. `tune` and `quality` take about ten minutes each on two cores."""

import concurrent.futures
import functools
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import timing
from examples import digits, language_model

RESULTS = pathlib.Path(__file__).with_name("time_to_loss.json")
LONGEST, SEEDS = 600, (0, 1, 2)
BUDGETS = [120, 180, 240, 360, 480, LONGEST]
BASELINE = "Optax AdamW"


def _kernels(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _hidden_axes(params):
    def axes(path, x):
        is_hidden = path[0].key == "blocks" and x.ndim > 1
        return optax.contrib.MuonDimensionNumbers(range(x.ndim - 1), -1) if is_hidden else None

    return jax.tree.map_with_path(axes, params)


def _optax_muon(rate):
    """Routed by hand, and scaled so that one rate serves its two halves."""
    options = dict(consistent_rms=0.2, muon_weight_dimension_numbers=_hidden_axes, adam_b2=0.95)
    return optax.contrib.muon(rate, weight_decay=0.1, **options)


DECAY = dict(weight_decay=0.1, mask=_kernels)
MUON = dict(weight_decay=0.1, weight_decay_mask="blocks/*/kernel", adam_b2=0.95)
OPTIMIZERS = {
    BASELINE: functools.partial(optax.adamw, b2=0.95, **DECAY),
    "Optax Muon": _optax_muon,
    "Muon": functools.partial(gradtx.muon, **MUON),
    "NorMuon": functools.partial(gradtx.muon, row_decay=0.95, **MUON),
    "Dion3": functools.partial(gradtx.dion3, adam_b2=0.95, **DECAY),
    "SOAP": functools.partial(gradtx.soap, **DECAY),
    "Shampoo": functools.partial(gradtx.shampoo, **DECAY),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(loss, make, params, rate, steps, batches, validation):
    """Clipping at 1, 10% warmup and a cosine to 0. The length is traced, so it compiles once."""

    def schedule(step):
        done = step / steps
        return rate * jnp.minimum(
            done / 0.1, jnp.cos(jnp.pi / 2 * jnp.maximum(done - 0.1, 0) / 0.9) ** 2
        )

    inner = make(schedule)
    library = gradtx if isinstance(inner, gradtx.GradientTransformation) else optax
    tx = library.chain(library.clip_by_global_norm(1.0), inner)

    def body(index, carry):
        grads = jax.grad(loss)(carry[0], jax.tree.map(lambda x: x[index], batches))
        updates, state = tx.update(grads, carry[1], carry[0])
        return library.apply_updates(carry[0], updates), state

    return loss(jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0], validation)


def _stacked_batches(data, size, seed):
    stream = gradtx.batches(data, size, epochs=None, replace=True, seed=seed)
    return jax.tree.map(
        lambda *xs: jnp.array(np.stack(xs)), *(next(stream) for _ in range(LONGEST))
    )


@functools.cache
def _text(size, seed):
    train, validation = language_model.corpus()
    return _stacked_batches(train, size, seed), validation


def final_loss(make, rate, steps, seed=0, dtype="float32", batch_size=32):
    params = language_model.init(seed, dtype=dtype)
    return float(_train(language_model.loss, make, params, rate, steps, *_text(batch_size, seed)))


def _each(function, items):
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def quality():
    """Compressed state and narrow weights against float32."""

    def lean(tx):
        return gradtx.stochastic_rounding(gradtx.compress(tx, "int8"))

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
        "Muon": OPTIMIZERS["Muon"],
    }

    def losses(case):
        (wrap, dtype), make = modes[case[0]], optimizers[case[1]]
        wrapped = lambda rate: wrap(make(rate))  # noqa: E731
        return [final_loss(wrapped, 5e-3, LONGEST, seed, dtype, batch_size=8) for seed in SEEDS]

    ends = list(modes)[:: len(modes) - 1]
    cases = [(mode, name) for mode in modes for name in optimizers]
    cases = [(mode, name) for mode, name in cases if name != "Muon" or mode in ends]
    results = dict(zip(cases, _each(losses, cases), strict=True))

    def cell(mode, name):
        if (mode, name) not in results:
            return "-"
        own, base = results[mode, name], results["float32", name]
        change = np.mean(own) / np.mean(base) - 1
        return f"{np.mean(own):.3f} ± {np.std(own, ddof=1):.3f} ({change:+.2%})"

    timing.header("Validation loss: mean ± standard deviation of 3 seeds", "Mode", *optimizers)
    for mode in modes:
        timing.row(mode, *(cell(mode, name) for name in optimizers))


def _conv_loss(params, batch):
    x = batch[0].reshape(-1, 8, 8, 1)
    for layer in [params["stem"], *params["blocks"]]:
        # As a product of patches: XLA's CPU convolution is very slow inside a loop.
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        patches = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
        x = jax.nn.relu(
            jnp.concatenate(patches, -1) @ layer["kernel"].reshape(-1, 16) + layer["bias"]
        )
    return digits.cross_entropy(x.mean((1, 2)) @ params["head"]["kernel"], batch[1])


def _conv_net(name, rate):
    """A four-layer convolutional net's held-out loss after 100 steps on digits."""
    train, held_out = digits.load()

    def run(seed):
        normal = np.random.default_rng(seed).standard_normal

        def conv(inputs):
            return {
                "kernel": np.float32(normal((3, 3, inputs, 16)) * (4.5 * inputs) ** -0.5),
                "bias": jnp.zeros(16),
            }

        params = {
            "stem": conv(1),
            "blocks": [conv(16) for _ in range(3)],
            "head": {"kernel": jnp.zeros((16, 10))},
        }
        batches = _stacked_batches(train, 32, seed)
        return float(_train(_conv_loss, OPTIMIZERS[name], params, rate, 100, batches, held_out))

    return np.mean([run(seed) for seed in SEEDS])


def _search(name):
    """Four rates each, and more only until the best one has a worse one on either side."""
    steps = LONGEST if name == BASELINE else BUDGETS[2]
    grid = {rate: final_loss(OPTIMIZERS[name], rate, steps) for rate in (8e-3, 16e-3, 32e-3)}
    while True:
        best, second, *_ = sorted(grid, key=grid.get)
        beyond = {min(grid): best / 2, max(grid): best * 2}.get(best)
        if not beyond and len(grid) > 3:
            break
        rate = beyond or round((best * second) ** 0.5, 4)
        grid[rate] = final_loss(OPTIMIZERS[name], rate, steps)
    rate = min(grid, key=grid.get)
    others = [final_loss(OPTIMIZERS[name], rate, steps, seed) for seed in SEEDS[1:]]
    print(name, grid, flush=True)
    return {"grid": grid, "rate": rate, "losses": {steps: [grid[rate], *others]}}


def tune():
    """Finds each optimizer's rate and the steps that it needs, and rewrites the results file."""
    results = dict(zip(OPTIMIZERS, _each(_search, OPTIMIZERS), strict=True))
    target = np.mean(results[BASELINE]["losses"][LONGEST])

    def finish(name):
        run = results[name]

        def excess(at):
            if (steps := BUDGETS[at]) not in run["losses"]:
                losses = [final_loss(OPTIMIZERS[name], run["rate"], steps, seed) for seed in SEEDS]
                run["losses"][steps] = losses
            return np.mean(run["losses"][steps]) - target

        # From the tuning length, up or down to the two lengths on either side of the target.
        at = len(BUDGETS) - 1 if name == BASELINE else 2
        while excess(at) > 0 and at < len(BUDGETS) - 1:
            at += 1
        while name != BASELINE and at > 1 and excess(at - 1) <= 0:
            at -= 1
        run["steps"] = LONGEST if excess(at) == 0 else None
        if excess(at) < 0:
            run["steps"] = round(
                np.interp(0, [excess(at), excess(at - 1)], [BUDGETS[at], BUDGETS[at - 1]])
            )
        run["conv net"] = _conv_net(name, run["rate"])
        print(name, run, flush=True)

    _each(finish, OPTIMIZERS)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


def time_to_loss(picture="time_to_loss.png"):
    """Times each optimizer's whole training step here, and multiplies by the steps from `tune`."""
    from matplotlib import pyplot

    results = json.loads(RESULTS.read_text())
    params, (batches, validation) = language_model.init(0), _text(32, 0)

    def runner(name):
        arguments = (language_model.loss, OPTIMIZERS[name], params, results[name]["rate"])
        return lambda steps: _train(*arguments, steps, batches, validation[:1]).block_until_ready()

    # Twenty steps include two refreshes. Shampoo's first ten all refresh, which overstates it.
    per_step = dict(
        zip(results, timing.race(*map(runner, results), multiple=20, rounds=5), strict=True)
    )
    seconds = {name: (run["steps"] or np.nan) * per_step[name] for name, run in results.items()}
    columns = ["Best rate", "Steps", "Step, ms", "Time, s", "Against AdamW", "Against Optax Muon"]
    timing.header("Time to tuned AdamW's final loss", "Optimizer", *columns, "Conv net's loss")
    figure, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for name, run in results.items():
        ratios = (f"{seconds[peer] / seconds[name]:.2f}x" for peer in (BASELINE, "Optax Muon"))
        times = map(timing.figure, (per_step[name] * 1e3, seconds[name]))
        timing.row(name, run["rate"], run["steps"], *times, *ratios, f"{run['conv net']:.3f}")
        steps, losses = np.array(sorted((int(n), np.mean(x)) for n, x in run["losses"].items())).T
        ax.plot(steps * per_step[name], losses, "o--" if "Optax" in name else "o-", label=name)
    ax.axhline(np.mean(results[BASELINE]["losses"][str(LONGEST)]), color="0.6", linewidth=0.8)
    ax.set_xlabel(f"seconds on {jax.default_backend().upper()}; each point is a whole run")
    ax.set_ylabel("final validation loss, mean of 3 seeds")
    ax.legend()
    figure.savefig(picture, dpi=120)
