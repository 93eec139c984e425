"""Every optimizer and wrapper beside its Optax counterpart."""

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import shapes, timing
from benchmarks.interfaces import eager, in_nnx, jitted
from benchmarks.steps import LARGE, adamw, clipped

SAME_NAME = """sgd adagrad rmsprop adam adamw nadam nadamw amsgrad adamax adamaxw adabelief radam
yogi adan ademamix adopt lamb lars fromage novograd adafactor sm3 sign_sgd signum lion rprop
adadelta polyak_sgd prodigy noisy_sgd optimistic_gradient_descent optimistic_adam_v2 lbfgs"""
OPTIONS = {"sgd": {"momentum": 0.9}, "noisy_sgd": {"key": 0}, "lbfgs": {"linesearch": None}}


def _same_name(name):
    makers = getattr(gradtx, name), getattr(optax, name, None) or getattr(optax.contrib, name)
    return [make(1e-3, **OPTIONS.get(name, {})) for make in makers]


def _both(make):
    return make(gradtx), make(optax)


# Optax lacks the next three, or has them for another kind of parameters. Its users write these.
def _optax_cautious(tx):
    def keep(u, g):
        kept = u * g < 0
        return u * kept / jnp.maximum(kept.mean(), 1e-3)

    def update(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return jax.tree.map(keep, updates, grads), state

    return optax.GradientTransformation(tx.init, update)


def _optax_average(tx):
    def update(grads, state, params):
        updates, inner = tx.update(grads, state[0], params)
        mean = optax.incremental_update(optax.apply_updates(params, updates), state[1], 1e-3)
        return updates, (inner, mean)

    return optax.GradientTransformation(lambda params: (tx.init(params), params), update)


def _optax_lookahead(tx):
    tx = optax.lookahead(tx, 5, 0.5)

    def update(grads, state, params):
        updates, inner = tx.update(grads, state[0], optax.LookaheadParams(params, state[1]))
        return updates.fast, (inner, optax.apply_updates(state[1], updates.slow))

    return optax.GradientTransformation(
        lambda params: (tx.init(optax.LookaheadParams.init_synced(params)), params), update
    )


def _kernels(params):
    return jax.tree.map(lambda x: "kernels" if x.ndim > 1 else "rest", params)


def _first_half(params):
    structure = jax.tree.structure(params)
    return structure.unflatten([2 * i < structure.num_leaves for i in range(structure.num_leaves)])


def _laprop():
    scaling = optax.scale_by_rms(0.999, 1e-15, eps_in_sqrt=False, bias_correction=True)
    return gradtx.laprop(1e-3), optax.chain(scaling, optax.ema(0.9), optax.scale(-1e-3))


def _wrappers():
    (ours, theirs), (plain, peer) = _both(clipped), _both(adamw)
    return {
        "clip + AdamW": (ours, theirs),
        "guard + clip + AdamW": (gradtx.skip_nonfinite(ours), optax.apply_if_finite(theirs, 5)),
        "accumulate 4, clip + AdamW": (gradtx.accumulate(ours, 4), optax.MultiSteps(theirs, 4)),
        "accumulate 4, AdamW": (gradtx.accumulate(plain, 4), optax.MultiSteps(peer, 4)),
        "two groups": _both(
            lambda lib: lib.partition({"kernels": adamw(lib), "rest": lib.adam(1e-2)}, _kernels)
        ),
        "freeze half, clip + AdamW": (
            gradtx.freeze(ours, _first_half),
            optax.partition({False: theirs, True: optax.set_to_zero()}, _first_half),
        ),
        "inject_hyperparams": _both(lambda lib: lib.inject_hyperparams(lib.adamw)(1e-3)),
        "schedule_free SGD": (
            gradtx.schedule_free(gradtx.sgd(0.1), 0.1),
            optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
        ),
        "lookahead AdamW": (gradtx.lookahead(plain, 5, 0.5), _optax_lookahead(peer)),
        "average_params AdamW": (gradtx.average_params(plain), _optax_average(peer)),
        "cautious AdamW": (gradtx.cautious(plain), _optax_cautious(peer)),
        "packed AdamW": (gradtx.packed(plain), peer),
    }


def wrappers():
    """Guards, accumulation and the layer-wise optimizers on a transformer."""
    timing.step_header("On a transformer")
    pairs = {name: pair for name, pair in _wrappers().items() if name.startswith(("guard", "acc"))}
    for work, pair in (pairs | {n: _same_name(n) for n in ("lamb", "lars", "adafactor")}).items():
        timing.step_row(work, LARGE, *(jitted(tx, LARGE) for tx in pair), multiple=4)


def _table(*interfaces):
    columns = [interface.__name__.removeprefix("in_") for interface in interfaces]
    timing.header("Speed-up over Optax", "Work", *columns, "Trace + compile, s", "Peak, B")
    pairs = {name: _same_name(name) for name in SAME_NAME.split()} | {"laprop": _laprop()}
    for work, optimizers in (pairs | _wrappers()).items():
        extra = {"value": 1.0} if work == "polyak_sgd" else {}
        cells, multiple = [], 4 if work.startswith("accumulate") else 1
        for interface in interfaces:
            pair = [interface(tx, "large odd", **extra) for tx in optimizers]
            rounds = 3 if interface is eager else 9
            ours, theirs = timing.race(
                *(each.run for each in pair), rounds=rounds, multiple=multiple
            )
            cells.append(f"{theirs / ours:.2f}x")
        seconds = timing.pair(*(each.compile_seconds for each in pair))
        peaks = timing.pair(*(each.peak_bytes for each in pair), 1 / shapes.size("large odd"))
        timing.row(work, *cells, seconds, peaks)


def catalogue():
    """Every optimizer and wrapper, eager and jitted, on a tree of odd sizes."""
    _table(eager, jitted)


def nnx():
    """The same inside `nnx.Optimizer`."""
    _table(in_nnx)
