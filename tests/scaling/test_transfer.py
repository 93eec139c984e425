"""Transfer against its rules written out by hand, and by what it does to the activations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from benchmarks import llama
from examples import language_model
from tests.support import assert_close, random_tree, scan

ROWS = np.random.default_rng(0).integers(256, size=(4, 17))
SMALL, LARGE = language_model.init(0, 1, 32), language_model.init(1, 2, 128)
ROLES = g.roles(language_model.loss, LARGE, ROWS)
# CompleteP at 4 times the width and twice the depth: the rate, eps, and the initial size.
FACTORS = {
    "embedding": (1, 1 / 4, 1),
    "blocks/1/norm1/scale": (1, 1 / 8, 1),
    "blocks/1/up/kernel": (1 / 4, 1 / 8, 1 / 2),
    "blocks/1/down/kernel": (1 / 8, 1 / 4, 1 / 4),
    "norm/scale": (1, 1 / 4, 1),
    "head/kernel": (1 / 4, 1, 1 / 4),
}


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize("wrap", [g.chain, g.packed])
def test_each_parameter_gets_adamw_with_its_own_values(wrap):
    make, schedule = (
        g.transfer(g.adamw, SMALL, ROLES, batch_ratio=4),
        g.linear_schedule(0.1, 0.2, 3),
    )
    stream = random_tree(jax.tree.map(jnp.shape, LARGE), seed=1, steps=3)
    now, state = scan(wrap(make(schedule, eps=0.5, weight_decay=0.1)), LARGE, stream)
    assert wrap is g.packed or state.keys() == g.adamw(0.1).init(LARGE).keys()
    now, start, stream, small = map(g.trees.present, (now, LARGE, stream, SMALL))
    rescaled = g.trees.present(make.rescale(LARGE))
    for path, (rate, eps, size) in FACTORS.items():
        own = g.adamw(
            g.linear_schedule(0.2 * rate, 0.4 * rate, 3), eps=0.5 * eps, weight_decay=0.2 / rate
        )
        assert_close(now[path], scan(own, start[path], stream[path])[0])
        assert_close(rms(rescaled[path]), size * rms(small[path.replace("1/", "0/", 1)]))


def test_a_stack_counts_as_its_layers():
    small, large = (llama.shapes("float32", *x, 1, 99) for x in ((2, 128, 256), (8, 256, 512)))
    roles = g.roles(llama.loss, large, ROWS)
    rates = {path: row["rate"] for path, row in g.transfer(g.adamw, small, roles).cells().items()}
    assert (rates["layers/q"], rates["layers/o"], rates["head"]) == (1 / 2, 1 / 8, 1 / 2)
    scaled = g.transfer(g.adamw, small, roles, scaled_in_model=["logits", "branches"]).cells()
    assert (scaled["layers/o"]["rate"], scaled["head"]["rate"]) == (1 / 2, 1)


@pytest.mark.parametrize("optimizer", [g.adamw, g.muon])
def test_activations_move_alike_at_any_width(optimizer):
    def changes(transfers):
        models = {}
        for width in (32, 256):
            params = language_model.init(0, 1, width)
            make = g.transfer(optimizer, SMALL, g.roles(language_model.loss, params, ROWS))
            models[width] = (
                (make.rescale(params), make(2e-3)) if transfers else (params, optimizer(2e-3))
            )
        found = g.coordinate_check(language_model.loss, models, ROWS)
        assert len(found) == 6
        return np.array([x[256] / x[32] for x in found.values()])

    assert np.all(abs(np.log(changes(True))) < np.log(1.7)) and changes(False).max() > 3


def test_the_check_reaches_into_a_scan():
    def loss(params, x):
        return jax.lax.scan(lambda x, w: (x, (x @ w).sum()), x, params["stack"])[1].sum()

    models = {n: ({"stack": jnp.ones((3, n, 2))}, g.sgd(0.5)) for n in (4,)}
    assert_close(g.coordinate_check(loss, models, jnp.ones(4), steps=1), {"stack": {4: 2.0}})


def test_what_it_cannot_do_is_refused():
    def loss(p, tokens):
        return (jnp.tanh(p["table"][tokens] @ p["w"]) @ p["table"].T).sum()

    small, large = (random_tree({"table": (256, n), "w": (n, n)}) for n in (4, 16))
    roles = g.roles(loss, large, ROWS)
    with pytest.raises(ValueError, match="Divide them by 4 in the model"):
        g.transfer(g.adamw, small, roles)
    with pytest.raises(ValueError, match="stands for 'w'"):
        g.transfer(g.adamw, {"table": small["table"]}, roles)
    with pytest.raises(ValueError, match="rules for"):
        g.transfer(g.sgd, small, roles)
    with pytest.raises(ValueError, match="other parameters"):
        g.transfer(g.adam, small, roles, scaled_in_model=["logits"])(0.1).update(
            1.0, g.adam(0.1).init(1.0)
        )
