"""Whether the best learning rate stays put as the transformer grows."""

import functools
import itertools

import numpy as np

import gradtx
from benchmarks import timing, training
from examples import language_model

STEPS, BATCH, SEEDS = 400, 8, (0, 1, 2)
TUNING_SEEDS = range(3, 9)  # the small model is cheap, and its best rate is hard to tell from noise
SMALL = (2, 32)  # layers and width
LARGE = {"width 256": (2, 256), "8 layers": (8, 32)}
ROLES = ("embeddings", "heads", "vectors")
OPTIMIZERS = {
    "AdamW": (gradtx.adamw, dict(b2=0.95), "mask", 2.0**-7),
    "Muon": (gradtx.muon, dict(adam_b2=0.95), "weight_decay_mask", 2.0**-6),
}


@functools.cache
def _roles(size):
    rows = training.text(BATCH, 0)[0][0]
    return gradtx.roles(language_model.loss, language_model.init(0, *size), rows)


def _transfer(name, size, seed=0):
    return gradtx.transfer(OPTIMIZERS[name][0], language_model.init(seed, *SMALL), _roles(size))


@functools.cache
def _maker(name, size, transfers):
    """From a schedule, and the factors of `ROLES`, to the optimizer."""
    (plain, options, mask, _), roles = OPTIMIZERS[name], _roles(size)
    plain = functools.partial(plain, roles=roles) if plain is gradtx.muon else plain
    optimizer = _transfer(name, size) if transfers else plain

    def make(rate, *factors):
        own = {getattr(roles, role): x for role, x in zip(ROLES, factors, strict=True)}
        tx = optimizer(rate, weight_decay=0.1, **{mask: roles.hidden}, **options)
        return gradtx.chain(tx, gradtx.scale_by_path(own))

    return make


def _loss(name, size, transfers, factors, rate, seed=0):
    params = language_model.init(seed, *size)
    params = _transfer(name, size, seed).rescale(params) if transfers else params
    make, text = _maker(name, size, transfers), training.text(BATCH, seed)
    return float(training.train(language_model.loss, make, params, rate, STEPS, *text, *factors))


def _tuned(name):
    """The rate and the factors of the roles, one after another, on the small model."""

    @functools.cache
    def loss(rate, *factors):
        return np.mean([_loss(name, SMALL, False, factors, rate, seed) for seed in TUNING_SEEDS])

    best = (OPTIMIZERS[name][3], 1.0, 1.0, 1.0)
    for at in range(4):
        tries = [(*best[:at], best[at] * x, *best[at + 1 :]) for x in (0.25, 0.5, 1, 2, 4)]
        best = min(tries, key=lambda each: loss(*each))
    # The bottom of the curve is flat, so the rate is read from a parabola through it.
    powers = np.linspace(-1.5, 1.5, 7)
    a, b, _ = np.polyfit(powers, [loss(best[0] * 2**x, *best[1:]) for x in powers], 2)
    return best[0] * 2 ** float(np.clip(-b / (2 * a), -1.5, 1.5)), best[1:]


def _curve(name, size, transfers, factors, rate):
    """The mean loss at each rate. The grid grows until the best is inside it."""

    @functools.cache
    def loss(power):
        return np.mean([_loss(name, size, transfers, factors, rate * 2.0**power, s) for s in SEEDS])

    powers = [-1, 0, 1]
    while (best := min(powers, key=loss)) in (powers[0], powers[-1]):
        powers = sorted([*powers, best + int(np.sign(best))])
    return {rate * 2.0**power: loss(power) for power in powers}


def transfer(picture="transfer.png"):
    """Tunes a small transformer, and sweeps larger ones. It takes an hour on one core."""
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 2, figsize=(8, 6), layout="constrained")
    columns = "Tuned rate", "Best rate", "Loss at the tuned rate", "Loss at the best"
    timing.header("With transfer / without", "Optimizer", "Model", *columns)
    for name, axes in zip(OPTIMIZERS, panels, strict=True):
        rate, factors = _tuned(name)
        print(name, dict(zip(ROLES, factors, strict=True)))
        small = _curve(name, SMALL, False, factors, rate)
        for (model, size), ax in zip(LARGE.items(), axes, strict=True):
            both = [_curve(name, size, transfers, factors, rate) for transfers in (True, False)]
            cells = [(min(x, key=x.get), x[rate], min(x.values())) for x in both]
            pairs = (f"{a:.4g} / {b:.4g}" for a, b in zip(*cells, strict=True))
            timing.row(name, model, f"{rate:.4g}", *pairs)
            labels = "2 layers of width 32", f"{model}, transfer", f"{model}, plain"
            for label, curve in zip(labels, [small, *both], strict=True):
                ax.semilogx(list(curve), list(curve.values()), "o-", label=label, base=2)
            ax.set(title=name, xlabel="learning rate", ylabel="validation loss")
            ax.legend(fontsize="small")
    figure.savefig(picture, dpi=100)


def coordinates():
    """How much three steps' change of each layer's output varies from width 32 to 1,024."""
    rows, spreads = training.text(BATCH, 0)[0][0], {}
    for name, transfers in itertools.product(OPTIMIZERS, (True, False)):
        models = {}
        for width in (32, 128, 1024):
            make, params = _transfer(name, (2, width)), language_model.init(0, 2, width)
            plain = params, OPTIMIZERS[name][0](2e-3)
            models[width] = (make.rescale(params), make(2e-3)) if transfers else plain
        for layer, sizes in gradtx.coordinate_check(language_model.loss, models, rows).items():
            spreads.setdefault(layer, []).append(max(sizes.values()) / min(sizes.values()))
    timing.header("Largest change over the least, with transfer / without", "Layer", *OPTIMIZERS)
    for layer, each in spreads.items():
        timing.row(layer, timing.pair(*each[:2]), timing.pair(*each[2:]))
