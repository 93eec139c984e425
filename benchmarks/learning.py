"""How soon each optimizer reaches tuned AdamW's loss. `tune` takes over an hour on one core."""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import timing, training
from benchmarks.training import DECAY, LONGEST, MUON, final_loss
from examples import digits, language_model

RESULTS = pathlib.Path(__file__).with_name("time_to_loss.json")
BUDGETS = [180, 230, 280, 340, 400, 560, LONGEST]
BASELINE = "Optax AdamW"
SEEDS = (1, 2, 3, 4)  # seed 0 chooses the rate and the momentum


def _hidden_axes(params):
    def axes(path, x):
        is_hidden = path[0].key == "blocks" and x.ndim > 1
        return optax.contrib.MuonDimensionNumbers(range(x.ndim - 1), -1) if is_hidden else None

    return jax.tree.map_with_path(axes, params)


def _optax_muon(rate, beta):
    """Routed by hand, and scaled so that one rate serves its two halves."""
    options = dict(consistent_rms=0.2, muon_weight_dimension_numbers=_hidden_axes, adam_b2=0.95)
    return optax.contrib.muon(rate, beta=beta, weight_decay=0.1, **options)


def _soap(rate, beta, **options):
    return gradtx.soap(rate, beta, nesterov=True, kl=True, orthogonal=True, **DECAY, **options)


QKV = {"blocks/*/qkv/kernel": (0, 1, 3)}  # queries, keys and values are three matrices
NORMUON = MUON | dict(row_decay=0.95, adam_nesterov=True)  # Optax's Adam half has Nesterov too
# From a rate, a momentum and any `axes` to the optimizer; and the rate that the search starts from.
OPTIMIZERS = {
    BASELINE: (lambda rate, beta, axes: optax.adamw(rate, beta, 0.95, **DECAY), 4e-3),
    "Optax Muon": (lambda rate, beta, axes: _optax_muon(rate, beta), 24e-3),
    "Muon": (functools.partial(gradtx.muon, **NORMUON), 24e-3),
    "Orthogonal SOAP": (_soap, 24e-3),
    "Orthogonal SOAP, fresh basis": (functools.partial(_soap, refresh_every=1), 24e-3),
}


@functools.cache
def maker(name, momentum, has_attention=True):
    """A function of the rate alone. It is cached, so that each compiles once."""
    axes = QKV if has_attention else None
    return functools.partial(OPTIMIZERS[name][0], beta=momentum, axes=axes)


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


def _conv_net(make, rate):
    """A four-layer convolutional net's held-out loss after 400 steps on digits."""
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
        batches = training.stacked_batches(train, 32, seed)
        return float(training.train(_conv_loss, make, params, rate, 400, batches, held_out))

    return np.mean([run(seed) for seed in SEEDS])


def _search(name):
    """Momentum 0.8 or 0.9, and then rates in steps of 1.5x until one beats both its neighbours."""
    steps, start = LONGEST if name == BASELINE else BUDGETS[2], OPTIMIZERS[name][1]
    tried = {}

    def loss(momentum, power):
        if (key := f"{momentum}, {start * 1.5**power:.3g}") not in tried:
            tried[key] = final_loss(maker(name, momentum), start * 1.5**power, steps)
        return tried[key]

    momentum, power = min((0.8, 0.9), key=lambda each: loss(each, 0)), 0
    while (best := min((power, power - 1, power + 1), key=lambda x: loss(momentum, x))) != power:
        power = best
    print(name, tried, flush=True)
    return dict(tried=tried, rate=start * 1.5**power, momentum=momentum)


def _losses(name, run, steps):
    return [final_loss(maker(name, run["momentum"]), run["rate"], steps, seed) for seed in SEEDS]


def _losses_around(name, run, target):
    """From the tuning length, up or down to the two lengths on either side of the target."""
    found, at = {}, 2

    def mean_loss(at):
        if (key := str(BUDGETS[at])) not in found:
            found[key] = _losses(name, run, BUDGETS[at])
        return np.mean(found[key])

    while mean_loss(at) > target and at < len(BUDGETS) - 1:
        at += 1
    while at > 0 and mean_loss(at - 1) <= target:
        at -= 1
    return found


def _target(results):
    return np.mean(results[BASELINE]["losses"][str(LONGEST)])


def tune():
    """Finds the rate and the steps of each optimizer that the results file lacks."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in [name for name in OPTIMIZERS if name not in results]:
        run = results[name] = _search(name)
        if name == BASELINE:
            run["losses"] = {str(LONGEST): _losses(name, run, LONGEST)}
        else:
            run["losses"] = _losses_around(name, run, _target(results))
        run["conv net"] = _conv_net(maker(name, run["momentum"], False), run["rate"])
        print(name, run, flush=True)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


def _steps(run, target):
    """For each seed, the length of run that would end at `target`, by interpolation."""
    lengths = sorted(run["losses"], key=int, reverse=True)
    by_seed = np.transpose([run["losses"][n] for n in lengths])
    return np.array([np.interp(target, losses, np.float64(lengths)) for losses in by_seed])


def time_to_loss(picture="time_to_loss.png"):
    """Times each optimizer's whole training step here, and multiplies by the steps from `tune`."""
    from matplotlib import pyplot

    results = json.loads(RESULTS.read_text())
    params, (batches, validation) = language_model.init(0, width=128), training.text(32, 0)

    def runner(name):
        run = results[name]
        arguments = (language_model.loss, maker(name, run["momentum"]), params, run["rate"])
        return lambda steps: float(training.train(*arguments, steps, batches, validation[:1]))

    # The cost of steps 50 to 90. That of starting, and of the first 50, is added back.
    def turn(run):
        return [timing.timed(run, steps)[0] for steps in (50, 90)]

    runners = list(map(runner, results))
    first, all_90 = np.min([list(map(turn, runners)) for _ in range(6)], axis=0).T
    per_step = dict(zip(results, (all_90 - first) / 40, strict=True))
    start = dict(zip(results, first, strict=True))

    def duration(name, steps):
        return start[name] + (steps - 50) * per_step[name]

    target = _target(results)
    needed = {name: _steps(run, target) for name, run in results.items()}
    seconds = {name: duration(name, steps.mean()) for name, steps in needed.items()}
    columns = [
        "Best rate",
        "Momentum",
        "Steps",
        "Steps against Optax Muon",
        "Step, ms",
        "Time, s",
        "Against AdamW",
        "Against Optax Muon",
    ]
    timing.header("Time to tuned AdamW's final loss", "Optimizer", *columns, "Conv net's loss")
    figure, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for name, run in results.items():
        ratios = (f"{seconds[peer] / seconds[name]:.2f}x" for peer in (BASELINE, "Optax Muon"))
        changes = needed[name] / needed["Optax Muon"] - 1
        times = map(timing.figure, (per_step[name] * 1e3, seconds[name]))
        timing.row(
            name,
            f"{run['rate']:.3g}",
            run["momentum"],
            round(needed[name].mean()),
            f"{changes.mean():+.1%} ± {changes.std(ddof=1) / len(SEEDS) ** 0.5:.1%}",
            *times,
            *ratios,
            f"{run['conv net']:.3f}",
        )
        steps, losses = np.array(sorted((int(n), np.mean(x)) for n, x in run["losses"].items())).T
        ax.plot(duration(name, steps), losses, "o--" if "Optax" in name else "o-", label=name)
    ax.axhline(target, color="0.6", linewidth=0.8)
    ax.set_xlabel(f"seconds on {jax.default_backend().upper()}; each point is a whole run")
    ax.set_ylabel(f"final validation loss, mean of {len(SEEDS)} seeds")
    ax.legend()
    figure.savefig(picture, dpi=120)
