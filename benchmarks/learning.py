"""How well each optimizer trains. These take minutes on a GPU, and hours on two CPU cores."""

import bisect
import concurrent.futures
import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import timing
from examples import digits, language_model

RESULTS = pathlib.Path(__file__).with_name("time_to_loss.json")
BATCH, LONGEST, SEEDS = 32, 800, (0, 1, 2)
RATES = [1e-3 * 2**i for i in range(7)]
BUDGETS = range(100, LONGEST + 1, 25)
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


def _stacked_batches(data, seed):
    stream = gradtx.batches(data, BATCH, epochs=None, replace=True, seed=seed)
    return jax.tree.map(
        lambda *xs: jnp.array(np.stack(xs)), *(next(stream) for _ in range(LONGEST))
    )


@functools.cache
def _text(seed):
    train, validation = language_model.corpus()
    return _stacked_batches(train, seed), validation


def final_loss(make, rate, steps, seed=0, dtype="float32"):
    params = language_model.init(seed, dtype=dtype)
    return float(_train(language_model.loss, make, params, rate, steps, *_text(seed)))


def _each(function, items):
    """In threads on a GPU, where compiling takes longer than training."""
    with concurrent.futures.ThreadPoolExecutor(16 if timing.ON_GPU else 1) as pool:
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
        return [final_loss(wrapped, 8e-3, LONGEST, seed, dtype) for seed in SEEDS]

    cases = [(mode, name) for mode in modes for name in optimizers]
    results = dict(zip(cases, _each(losses, cases), strict=True))
    timing.header("Validation loss: mean ± standard deviation of 3 seeds", "Mode", *optimizers)
    for mode in modes:
        cells = [
            f"{np.mean(own):.3f} ± {np.std(own, ddof=1):.3f} ({np.mean(own) / np.mean(base) - 1:+.1%})"
            for name in optimizers
            for own, base in [(results[mode, name], results["float32", name])]
        ]
        timing.row(mode, *cells)


def _conv_loss(params, batch):
    x = batch[0].reshape(-1, 8, 8, 1)
    for layer in [params["stem"], *params["blocks"]]:
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["bias"])
    return digits.cross_entropy(x.mean((1, 2)) @ params["head"]["kernel"], batch[1])


def _conv_net(name, rate):
    """Held-out loss of a four-layer convolutional net on digits, at the transformer's rate."""
    train, held_out = digits.load()

    def run(seed, steps):
        normal = np.random.default_rng(seed).standard_normal

        def conv(inputs):
            return {
                "kernel": np.float32(normal((3, 3, inputs, 32)) * (4.5 * inputs) ** -0.5),
                "bias": jnp.zeros(32),
            }

        params = {
            "stem": conv(1),
            "blocks": [conv(32) for _ in range(3)],
            "head": {"kernel": jnp.zeros((32, 10))},
        }
        batches = _stacked_batches(train, seed)
        return float(_train(_conv_loss, OPTIMIZERS[name], params, rate, steps, batches, held_out))

    return {steps: np.mean([run(seed, steps) for seed in SEEDS]) for steps in (100, 400)}


def tune():
    """Finds each optimizer's rate and the steps that it needs, and rewrites the results file."""

    def search(name):
        steps = LONGEST if name == BASELINE else LONGEST // 2
        grid = {rate: final_loss(OPTIMIZERS[name], rate, steps) for rate in RATES}
        return {"grid": grid, "rate": RATES[np.nanargmin(list(grid.values()))], "losses": {}}

    results = dict(zip(OPTIMIZERS, _each(search, OPTIMIZERS), strict=True))

    def mean_loss(name, steps):
        known, rate = results[name]["losses"], results[name]["rate"]
        if steps not in known:
            known[steps] = [final_loss(OPTIMIZERS[name], rate, steps, seed) for seed in SEEDS]
        return np.mean(known[steps])

    target = mean_loss(BASELINE, LONGEST)

    def finish(name):
        for steps in (100, 450):
            mean_loss(name, steps)
        at = len(BUDGETS) - 1
        if name != BASELINE:
            at = bisect.bisect(BUDGETS, False, key=lambda steps: mean_loss(name, steps) <= target)
        results[name]["steps"] = BUDGETS[at] if at < len(BUDGETS) else None
        results[name]["conv net"] = _conv_net(name, results[name]["rate"])

    _each(finish, OPTIMIZERS)
    RESULTS.write_text(
        json.dumps({"device": jax.devices()[0].device_kind, "runs": results}, indent=1) + "\n"
    )


def time_to_loss(picture="time_to_loss.png"):
    """Times each optimizer's whole training step here, and multiplies by the steps from `tune`."""
    from matplotlib import pyplot

    results = json.loads(RESULTS.read_text())["runs"]
    params, (batches, validation) = language_model.init(0), _text(0)

    def runner(name):
        # Warm-up steps and initialization are in it, as they are in a real run.
        arguments = (params, results[name]["rate"], results[name]["steps"] or LONGEST)
        steps = arguments[2] if timing.ON_GPU else 40

        def run():
            return _train(
                language_model.loss,
                OPTIMIZERS[name],
                *arguments[:2],
                steps,
                batches,
                validation[:1],
            )

        return lambda: timing.timed(lambda: run().block_until_ready())[0] / steps

    runners = [runner(name) for name in results]
    per_step = dict(
        zip(
            results,
            np.median([[run() for run in runners] for _ in range(4)][1:], axis=0),
            strict=True,
        )
    )
    seconds = {name: (run["steps"] or np.nan) * per_step[name] for name, run in results.items()}
    columns = ["Best rate", "Steps", "Step, ms", "Time, s", "Against AdamW", "Against Optax Muon"]
    timing.header(
        "Time to tuned AdamW's final loss", "Optimizer", *columns, "Conv net, 100 / 400 steps"
    )
    figure, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for name, run in results.items():
        ratios = (f"{seconds[peer] / seconds[name]:.2f}x" for peer in (BASELINE, "Optax Muon"))
        times = map(timing.figure, (per_step[name] * 1e3, seconds[name]))
        conv = " / ".join(f"{loss:.3f}" for loss in run["conv net"].values())
        timing.row(name, run["rate"], run["steps"], *times, *ratios, conv)
        steps, losses = np.array(sorted((int(n), np.mean(x)) for n, x in run["losses"].items())).T
        ax.plot(steps * per_step[name], losses, ".--" if "Optax" in name else ".-", label=name)
    ax.axhline(np.mean(results[BASELINE]["losses"][str(LONGEST)]), color="0.6", linewidth=0.8)
    ax.set(
        xlabel=f"seconds on {jax.default_backend().upper()}; each point is a whole run",
        ylabel="final validation loss",
    )
    ax.legend()
    figure.savefig(picture, dpi=120)
