"""200 steps beside Optax, and the same signatures."""

import inspect

import jax
import optax
import pytest

import gradtx
from tests.support import assert_close, random_tree, scan

MASK = {"hidden": {"kernel": True, "bias": False}, "head": True}
PLAIN = """sgd adagrad rmsprop adam adamw nadam nadamw amsgrad adamax adamaxw adabelief radam yogi
adadelta lion lamb lars novograd adafactor sm3 fromage sign_sgd signum optimistic_gradient_descent
optimistic_adam_v2 ademamix adopt polyak_sgd"""
CASES = [(name, (0.01,), {}) for name in PLAIN.split()] + [
    ("sgd", (0.01, 0.9), {}),
    ("sgd", (0.01, 0.9, True), {}),
    ("sgd", (lambda step: 0.1 * 0.5 ** (step > 50), 0.5), {}),
    ("rmsprop", (0.01,), dict(centered=True, momentum=0.9, initial_scale=1.0)),
    (
        "rmsprop",
        (0.01,),
        dict(eps_in_sqrt=False, bias_correction=True, momentum=0.5, nesterov=True),
    ),
    ("adam", (0.01, 0.0, 0.9, 1e-3, 1e-4), {}),
    ("adamw", (0.01,), dict(weight_decay=0.3, mask=MASK)),
    ("amsgrad", (0.01,), dict(bias_correction_mu=False, bias_correction_nu=False)),
    ("adabelief", (0.01,), dict(nesterov=True, weight_decay=0.1)),
    ("lars", (0.5,), dict(weight_decay=0.1, trust_ratio_mask=MASK, nesterov=True)),
    ("novograd", (0.01,), dict(weight_decay=0.01)),
    ("adopt", (0.01,), dict(nesterov=True, use_clipping=False)),
    ("prodigy", (0.1,), dict(estim_lr0=1e-3, weight_decay=0.01)),
    ("polyak_sgd", (1.0, 0.5), dict(eps=0.1)),
    ("prodigy", (0.1,), dict(safeguard_warmup=True)),
    ("adafactor", (0.01, 4), dict(weight_decay_rate=1e-3)),
    ("ema", (0.9,), {}),
    ("trace", (0.9,), {}),
    ("clip", (0.5,), {}),
    ("clip_by_global_norm", (12.0,), {}),
    ("clip_by_block_rms", (1.0,), {}),
    ("adaptive_grad_clip", (0.5,), {}),
    ("adaptive_grad_clip", (0.5,), dict(axis=-1)),
    ("scale_by_rms", (), {}),
    ("scale_by_rss", (), {}),
    ("scale_by_adam", (), {}),
    ("scale_by_trust_ratio", (0.1, 0.1, 0.1), {}),
    ("centralize", (), {}),
]


def in_optax(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name, None)


def trajectories(ours, theirs, dtype):
    params, stream = random_tree(dtype=dtype), random_tree(dtype=dtype, seed=1, steps=200)
    return [scan(tx, params, stream, pull=0.5, value=2.0)[0] for tx in (ours, optax.chain(theirs))]


def built(library, name, args, kwargs):
    make = getattr(gradtx, name) if library is gradtx else in_optax(name)
    is_optimizer = ".optimizers." in getattr(gradtx, name).__module__
    tx = make(*args, **kwargs)
    return tx if is_optimizer else library.chain(tx, library.scale(-0.01))


@pytest.mark.parametrize(("name", "args", "kwargs"), CASES)
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.tuned), "float64"])
def test_same_trajectory(name, args, kwargs, dtype):
    tolerance = 1e-4 if dtype == "float32" else 1e-10
    if name == "adafactor":  # Optax works its decay out in float32, also for float64 parameters
        tolerance = max(tolerance, 1e-6)
    with jax.enable_x64(dtype == "float64" or name == "radam"):  # its float32 rectifier is 2% off
        ours, theirs = (built(library, name, args, kwargs) for library in (gradtx, optax))
        assert_close(*trajectories(ours, theirs, dtype), tolerance)


@pytest.mark.parametrize("name", ["lamb", "lars", "adafactor"])
def test_large_leaves_whose_norms_take_another_path(name):
    shapes = {"by eights": (136, 130), "by fives": (135, 130), "prime": (137, 130)}
    params, stream = random_tree(shapes), random_tree(shapes, seed=1, steps=5)
    ours, theirs = (
        library.chain(library.clip_by_global_norm(1.0), getattr(library, name)(0.1))
        for library in (gradtx, optax)
    )
    assert_close(scan(ours, params, stream)[0], scan(theirs, params, stream)[0])


def test_complex_adam(x64):
    assert_close(*trajectories(gradtx.adamw(0.01), optax.adamw(0.01), "complex128"), 1e-10)


def test_adan_with_optaxs_weight(x64):
    ours = gradtx.adan(0.01, difference_weight=1 - 0.92)
    assert_close(*trajectories(ours, optax.adan(0.01), "float64"), 1e-10)


def test_lbfgs_without_a_search(x64):
    def loss(x):
        return (x**4).sum() + (x.cumsum() ** 2).sum()

    params, optimizers = random_tree((6,), "float64"), [gradtx.lbfgs, optax.lbfgs]
    runs = [
        gradtx.minimize(loss, params, make(0.5, 3, linesearch=None), steps=12)
        for make in optimizers
    ]
    assert_close(runs[0].params, runs[1].params, 1e-10)


LEFT_OUT = {
    "add_noise": {"seed"},
    "noisy_sgd": {"seed"},
    "partition": {"mask_compatible_extra_args"},
    "masked": {"mask_compatible_extra_args"},
    "inject_hyperparams": {"hyperparam_dtype"},
    "lookahead": {"reset_state"},
    "schedule_free": {"state_dtype"},
}
DIFFERENT = {
    "muon",
    "monitor",
    "freeze",
    "bias_correction",
    "chain",
    "GradientTransformation",
}  # see docs/porting.md
FUNCTIONS = [name for name in gradtx.__all__ if inspect.isfunction(getattr(gradtx, name))]


@pytest.mark.parametrize("name", [n for n in FUNCTIONS if in_optax(n) and n not in DIFFERENT])
def test_same_arguments_and_defaults(name):
    ours, theirs = (
        inspect.signature(f).parameters for f in (getattr(gradtx, name), in_optax(name))
    )
    kept = [argument for argument in theirs if argument not in LEFT_OUT.get(name, ())]
    assert list(ours)[: len(kept)] == kept
    for argument in set(kept) - {"linesearch", "clip_value_fn", "decay_rate_fn", "param_labels"}:
        assert ours[argument].default == theirs[argument].default
