import jax
import jax.numpy as jnp
import pytest

import gradtx as g
from tests.support import first_update

PARAMS = {"bias": jnp.ones(2), "layers": [{"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}]}
KERNEL, BIASES = {"layers/0/kernel"}, {"bias", "layers/0/bias"}


def selected(selector):
    updates = first_update(g.masked(g.scale(2.0), selector), PARAMS)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, x in jax.tree.leaves_with_path(updates)
        if x.max() == 2
    }


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("*/bias", BIASES),
        ("bias", {"bias"}),
        ("layers/0", {"layers/0/kernel", "layers/0/bias"}),
        (["bias", "*kernel"], {"bias"} | KERNEL),
        (g.leaves_where(lambda leaf: leaf.ndim >= 2), KERNEL),
        (g.all_but("*/bias"), KERNEL),
        (g.all_but(g.leaves_where(lambda leaf: leaf.ndim >= 2)), BIASES),
        ({"bias": True, "layers": False}, {"bias"}),
        (lambda params: jax.tree.map(lambda x: x.ndim == 1, params), BIASES),
        (g.all_but({"bias": True, "layers": False}), {"layers/0/bias"} | KERNEL),
        (True, BIASES | KERNEL),
        (False, set()),
    ],
)
def test_selects(selector, paths):
    assert selected(selector) == paths


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("*/kernal", "matches no parameter. Nearest paths: 'layers/0/kernel'"),
        (["bias", "nothing"], "'nothing' matches no"),
        (g.leaves_where(lambda leaf: leaf.ndim > 5), "matches no"),
        (g.all_but("*"), "matches no"),
        ({"bias": True}, "no entry for parameter 'layers/0/bias'"),
        ({"bias": True, "layers": True, "typo": True}, "entry 'typo'"),
        ({"bias": "yes", "layers": True}, "one boolean per leaf"),
        (lambda leaf: leaf.ndim > 1, "leaves_where"),
    ],
)
def test_refuses(selector, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        g.add_decayed_weights(0.1, selector).init(PARAMS)


def test_a_dotted_name_selects_its_subtree():
    grads = {f"model.layers.{at}.weight": 1.0 for at in (0, 1, 10)}
    for where in ("model.layers.1", "*.layers.1"):
        rows = g.describe(g.freeze(g.sgd(1.0), where), grads).rows
        assert [row.rule for row in rows.values()] == ["sgd", "frozen", "sgd"]
