"""Every kind of optimizer gives an ordinary step's result, and holds whole only what it must."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.backward.support import (
    CLIP,
    GUARDED,
    RATE,
    SHAPES,
    STACKS,
    TOKENS,
    check,
    layerwise,
    loss,
    ordinary,
)
from tests.support import assert_same, random_tree

ADAM, SGD, NORMS = g.adam(RATE, eps=1e-4), g.sgd(RATE), {"layers/norm/scale"}


def by_size(kind, over):
    normalized = g.leafwise(lambda x, size: x / (size + 1e-3), size=g.Statistic(kind, over=over))
    return g.masked(g.chain(normalized, SGD), ["layers", "embedding"])


# The optimizer, its number of backward passes, and the stacks that it has to hold whole.
CASES = {
    "adamw": (g.adamw(RATE, eps=1e-4, weight_decay=0.1, mask="*/kernel"), 1, set()),
    "clip and guard": (GUARDED, 2, set()),
    "recent norm": (g.chain(g.clip_by_recent_norm(0.9, stacked="layers"), ADAM), 1, set()),
    "groups": (
        g.partition(
            {"a": g.chain(CLIP, g.sgd(1.0, 0.9)), "b": ADAM}, where={"a": ["*/up", "bias"]}
        ),
        2,
        set(),
    ),
    "freezing": (g.freeze(g.freeze(g.chain(CLIP, ADAM), "gain"), "*/up", until=1), 2, set()),
    "muon": (g.muon(RATE, ns_steps=9, eps=1e-4, row_decay=0.9), 1, set()),
    "dion3": (g.freeze(g.dion3(RATE, 0.5), "embedding"), 1, set()),
    "soap": (g.soap(RATE, max_dim=8), 1, set()),
    "shampoo": (g.shampoo(RATE), 2, set()),
    "four passes": (g.chain(CLIP, g.lamb(RATE, eps=1e-4), g.project_onto_ball(20.0)), 4, set()),
    "novograd": (g.novograd(RATE), 2, set()),
    "prodigy": (g.prodigy(estim_lr0=0.01, eps=1e-4), 2, set()),
    "adafactor": (g.adafactor(RATE, 8, eps=1e-12), 2, set()),
    "adafactor across layers": (g.adafactor(RATE, 2, eps=1e-12), 3, set()),
    "sm3": (g.sm3(RATE), 1, set()),
    "noise": (g.noisy_sgd(RATE), 1, set()),
    "centralize": (g.chain(g.centralize(), SGD), 1, set()),
    "adaptive clip": (g.chain(g.adaptive_grad_clip(0.01), SGD), 2, set()),
    "galore": (g.freeze(g.contrib.galore(RATE, 1), "embedding"), 1, NORMS),
    "loss scale": (g.dynamic_loss_scale(g.chain(CLIP, SGD), period=2), 2, set()),
    "loss": (g.skip_spikes(g.chain(g.polyak_sgd(), g.reduce_on_plateau(0.5, 1, 0.9))), 2, set()),
    "accumulate": (g.accumulate(g.chain(CLIP, g.average_params(ADAM)), 2), 2, set()),
    "by layer": (
        g.chain(g.inject_hyperparams(g.sgd)(0.1, 0.9), g.scale_by_layer([0, 0.5, 1], "layers")),
        1,
        set(),
    ),
    "rms of the tree": (by_size("rms", "tree"), 2, set()),
    "maximum of a layer": (by_size("max", "layer"), 1, set()),
    "a rule that reads its shape": (g.leafwise(lambda x: -x / len(x)), 1, set()),
    "a rule that mixes layers": (g.leafwise(lambda x: -x[::-1] / 9), 1, STACKS),
    "optax": (optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01, eps=1e-4)), 2, set()),
    "packed": (g.packed(ADAM), 1, STACKS),
    "lbfgs": (g.lbfgs(), 1, STACKS),
    "sam": (g.contrib.sam(SGD), 1, STACKS),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_an_ordinary_step(name):
    tx, passes, whole = CASES[name]
    # In float32, rounding errors decide the eigenvectors of the smallest eigenvalues.
    with jax.enable_x64(is_wide := name in ("soap", "shampoo", "galore")):
        params = random_tree(SHAPES, "float64" if is_wide else "float32")
        report = check(tx, loss, params, TOKENS, tolerance=2e-3 if name == "dion3" else 1e-4)
    assert (report.passes, report.by_layer.keys()) == (passes, STACKS - whole)


def test_the_report_says_why():
    tx, params = g.contrib.galore(RATE, 1), jax.eval_shape(lambda: random_tree(SHAPES))
    report = g.update_in_backward(tx, loss).describe(
        params, jax.eval_shape(tx.init, params), TOKENS
    )
    assert "all its layers at once" in report.whole["layers/norm/scale"]
    assert "along axis 0 (576 parameters):\n    layers/down/kernel, layers/up/kernel" in str(report)
    assert report.peak_bytes > 4 * 600 * 8


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_six_bytes_draw_the_same_roundings(storage, axis):
    def linear(params):
        def layer(x, w):
            return x + (w.astype("float32") * weights).sum(), None

        return jax.lax.scan(layer, 0.0, jnp.swapaxes(params, 0, axis))[0]

    weights = random_tree((40, 64), "bfloat16")
    tx = g.stochastic_rounding(g.compress(g.adamw(1e-3), storage))
    params = jnp.swapaxes(random_tree((3, 40, 64), "bfloat16", 1), 0, axis)
    trainer = g.update_in_backward(tx, linear)
    assert trainer.describe(params, tx.init(params)).by_layer == {"param": axis}
    result, expected = layerwise(trainer, params), ordinary(tx, linear, params)
    assert result[1]["m/momentum"].dtype.itemsize == 1
    for have, want in zip(*map(jax.tree.leaves, (result[:2], expected[:2])), strict=True):
        assert np.mean(have != want) < 1e-3  # one fused multiply-add may tip a rounding


def test_a_bad_layer_stops_all_layers():
    def poisoned(params):
        def layer(x, item):  # the root of 0 has an infinite slope, in the first layer only
            w, index = item
            return x * w + 0 * jnp.sqrt(w - jax.lax.stop_gradient(w) + index), None

        return jax.lax.scan(layer, 1.0, (params, jnp.arange(3.0)))[0]

    params = jnp.ones(3, "bfloat16")
    result, state, value = layerwise(g.update_in_backward(GUARDED, poisoned), params)
    assert value == 1
    assert_same((result, state), (params, GUARDED.init(params) | {"skipped_steps": 3}))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (ADAM.init(jnp.ones((2, 4))), r"has shape \(3, 4\), but the state's"),
        (SGD.init(jnp.ones((3, 4))), "no entry 'm/"),
        (optax.adam(0.1).init(jnp.ones((3, 4))), "from_optax"),
    ],
)
def test_another_state_gets_the_error_of_update(state, message):
    trainer = g.update_in_backward(ADAM, lambda p: jax.lax.map(jnp.prod, p).sum())
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.step(jnp.ones((3, 4)), state)
