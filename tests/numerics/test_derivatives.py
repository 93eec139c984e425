"""Derivatives through a few steps, by the start and the hyperparameters, are exact or refused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from gradtx.arguments.calls import signature
from gradtx.arguments.checks import range_of
from tests.support import assert_close, random_tree, step
from tests.test_contract import NO_DERIVATIVE, OPTIMIZERS, RATE

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"kernel": (4, 4), "bias": (4,)}


def outcome(tx, params):
    inputs = random_tree((9, 4), "float64", 1)

    def loss(params):
        return jnp.mean(jax.nn.softplus(inputs @ params["kernel"] + params["bias"]) ** 2)

    def advance(now, _):
        value, grads = jax.value_and_grad(loss)(now[0])
        hessian = jax.tree.map(jnp.cosh, now[0])
        return step(tx, *now, grads, value=value, value_fn=loss, hessian=hessian), None

    return loss(jax.lax.scan(advance, (params, tx.init(params)), length=5)[0][0])


def slopes(function, one_sided=False):
    """At 0: by automatic differentiation, and by finite differences."""
    both, gap = jax.jit(jax.value_and_grad(function)), 1e-7 if one_sided else 1e-6
    before = 0.0 if one_sided else -gap
    return both(0.0)[1], (both(gap)[0] - both(before)[0]) / (gap - before)


def real_arguments(make):
    """The defaults that may be traced, other than zeros."""
    function, given = getattr(make, "func", make), getattr(make, "keywords", {})
    return {
        name: given.get(name, each.default)
        for name, each in signature(function).parameters.items()
        if (allowed := range_of(each.annotation)) and not (allowed.whole or allowed.static)
        if isinstance(each.default, float) and each.default and not name.endswith("learning_rate")
        if name != "clipping_threshold"  # Adafactor's first step is right on its kink
    }


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_along_the_start_and_all_hyperparameters_at_once(name):
    start, direction = (random_tree(SHAPES, "float64", seed) for seed in (0, 2))
    make = OPTIMIZERS[name]
    arguments = real_arguments(make) if inspect.signature(make).parameters.keys() - {"rate"} else {}

    def along(t):
        moved = {n: x * (1 - t * (1 + at) / 9) for at, (n, x) in enumerate(arguments.items())}
        params = jax.tree.map(lambda x, d: x + t * d, start, direction)
        return outcome(make(RATE * (1 + t), **moved), params)

    if name in NO_DERIVATIVE:
        with pytest.raises(TypeError, match="has no derivative"):
            slopes(along)
    else:
        assert_close(*slopes(along), 1e-5, atol=1e-8)


@pytest.mark.parametrize("make", [g.adam, g.nadam])
def test_by_a_decay_of_zero(make):
    start = random_tree(SHAPES, "float64")
    assert_close(*slopes(lambda b1: outcome(make(0.1, b1), start), one_sided=True), 1e-4)
    with jax.enable_x64(False):  # the first step does not depend on b1 at all
        assert_close(
            jax.grad(lambda b1: g.adam(1.0, b1).update(3.0, g.adam(1.0).init(0.0))[0])(0.0), 0
        )


def test_shampoo_at_equal_eigenvalues():
    start = {"kernel": np.zeros((4, 6))}

    def along(t):
        grads = {"kernel": jnp.eye(4, 6) + t * random_tree((4, 6), "float64")}
        tx = g.chain(g.fork(m=g.identity(), g=g.identity()), g.scale_by_shampoo())
        return tx.update(grads, tx.init(start), start)[0]["kernel"][0].sum()

    assert_close(*slopes(along), 1e-4)
