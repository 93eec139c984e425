"""Narrow floats, and numbers at the ends of float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.numerics import rounding
from gradtx.numerics.norms import norm, stored_norm
from tests.support import assert_close, assert_finite, assert_same, first_update, scan, step

pytestmark = pytest.mark.tuned

NARROW = ["bfloat16", "float16"]
ADDITIONS = [g.apply_updates, optax.apply_updates, jnp.add]


def trained(tx, start, gradient, steps, add=g.apply_updates):
    def body(_, carry):
        updates, state = tx.update(jnp.full_like(start, gradient), carry[1], carry[0])
        return add(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, body, (start, tx.init(start)))[0]


def test_float16_gradients_are_widened():
    grads = jnp.array([1e-3, 5e-3, 300], "float16")
    assert_close(first_update(g.adam(1e-3), grads, jnp.zeros(3)), [-1e-3] * 3, 1e-4, atol=0)


@pytest.mark.parametrize("add", ADDITIONS)
@pytest.mark.parametrize("dtype", NARROW)
def test_small_steps_add_up(dtype, add):
    one = jnp.ones(3, dtype)
    assert_close(trained(g.sgd(1e-3), one, 1, 500, add), [0.5] * 3, 0)
    assert_close(trained(g.adamw(1e-3, weight_decay=0.1), one, 0, 1000, add), [0.905] * 3, 2e-3)


@pytest.mark.parametrize(
    "tx",
    [
        g.chain(g.adamw(2e-3, weight_decay=0.0), g.scale(0.5)),
        g.chain(g.scale_by_adam(), g.scale(-1e-3)),
        g.chain(g.scale_by_adam(), g.scale_by_schedule(lambda step: -1e-3)),
        g.leafwise(lambda x, learning_rate: -learning_rate * x, learning_rate=1e-3),
        g.chain(g.clip(1.0), optax.sgd(1e-3)),
    ],
)
def test_hand_built_chains_keep_small_steps(tx):
    assert_close(trained(tx, jnp.ones((), "bfloat16"), 1, 500), 0.5, 0)


def test_float16_subnormals_train():
    start = jnp.full((), 5e-5, "float16")
    assert_close(trained(g.sgd(1e-8), start, 1, 3000), 2e-5, 0.01, atol=0)


def test_a_direction_has_no_master_copy():
    tx, one = g.scale_by_adam(), jnp.ones((), "bfloat16")
    body = lambda state, _: tx.update(one, state)[::-1]  # noqa: E731
    state, updates = jax.lax.scan(body, tx.init(one), length=5000)
    assert updates[-1] == 1 and state["master"] is None
    assert g.adam(1.0).init(jnp.ones(3))["master"] is None


def test_narrow_steps_need_params():
    one = jnp.ones(2, "bfloat16")
    for tx in (g.sgd(0.1), g.stochastic_rounding(g.sgd(0.1))):
        with pytest.raises(ValueError, match=r"bfloat16.*tx.update\(grads, state, params\)"):
            tx.update(one, tx.init(one))


def test_parameters_changed_by_the_caller_win_over_the_master_copy():
    tx = g.sgd(0.25)
    state, loaded = tx.init(jnp.zeros(2, "bfloat16")), jnp.array([0, 8], "bfloat16")
    assert_same(step(tx, loaded, state, jnp.ones(2))[0], [-0.25, 7.75])


@pytest.mark.parametrize("dtype", NARROW)
def test_parameter_is_always_the_rounded_master_copy(dtype):
    generator = np.random.default_rng(0)
    params, grads = generator.standard_normal((2, 50_000)) * 10 ** generator.uniform(
        -6, 2, (2, 50_000)
    )
    tx, params = g.sgd(1.0), jnp.asarray(params, dtype)
    moved, state = step(tx, params, tx.init(params), jnp.float32(grads))
    assert_same(moved, state["master"].astype(dtype))
    error = np.abs(np.float64(state["master"]) - (np.float64(params) - grads))
    assert np.all(error <= 2**-6 * np.abs(grads) + 1e-7 * np.abs(np.float64(params)) + 1e-7)
    assert_same(step(tx, moved, state, jnp.zeros(50_000))[0], moved)


@pytest.mark.parametrize("dtype", NARROW)
def test_nearest_is_the_cast(dtype):
    x = np.float32(np.geomspace(1e-9, 1e5, 5000) * np.tile([1, -1], 2500))
    with np.errstate(over="ignore"):
        assert_same(
            jax.jit(rounding.nearest, static_argnums=1)(x, dtype), x.astype(jnp.dtype(dtype))
        )


def test_decay_close_to_one():
    tx = g.adam(1.0, b2=1 - 1e-7)
    assert_close(first_update(tx, 1.0), -1, 1e-6)
    assert_close(trained(tx, jnp.zeros(()), 1, 1000), -1000, 1e-4)


def test_bias_correction_under_a_scheduled_decay():
    decay = g.linear_schedule(0.0, 0.99, 10)
    assert_close(scan(g.ema(decay), jnp.zeros(()), jnp.ones(30))[0], 30)


@pytest.mark.parametrize("size", [1e20, 3e38])
def test_one_huge_gradient_moves_adam_by_ordinary_steps(size):
    params, state = scan(g.adam(1.0), jnp.zeros(()), jnp.array([size, 1.0]))
    assert_finite(state)
    assert_close(params, -1 - (0.09 / 0.19) / np.sqrt(0.000999 / 0.001999), 1e-4)


def test_an_infinite_gradient_is_not_hidden():
    assert np.isnan(first_update(g.adam(1.0), jnp.inf))


def test_derivative_at_zero_gradient():
    assert_close(jax.grad(lambda x: first_update(g.adam(1e-3), x))(0.0), -1e-3 / 1e-8)
    assert_same(jax.grad(g.global_norm)(jnp.zeros(3)), [0, 0, 0])
    assert_close(jax.grad(g.global_norm)(jnp.array([3e19, 4e19])), [0.6, 0.8])
    assert_close(jax.grad(norm)(jnp.array([3e-30, 4e-30])), [0.6, 0.8])


@pytest.mark.parametrize("shape", [(), (7,), (300, 200), (301, 59), (40_000,), (3, 100, 100)])
def test_norms_over_the_whole_range(shape):
    base = np.random.default_rng(0).uniform(0.5, 1, shape)
    for size in [0, 1e-36, 1e-22, 1e-11, 1, 1e17, 1e19, 1e35]:
        x = jnp.float32(base * size)
        for function in (g.global_norm, norm, stored_norm):
            assert_close(jax.jit(function)(x), np.linalg.norm(base.ravel()) * size, 1e-5, atol=0)


def test_global_norm_of_mixed_leaves():
    tree = [jnp.full(2, 300, "float16"), jnp.array(400j), jnp.int32(9), None, *[jnp.ones(1)] * 70]
    assert_close(g.global_norm(tree), np.sqrt(2 * 300**2 + 400**2 + 70))
    assert g.global_norm({}) == 0
    assert np.isnan(g.global_norm([jnp.nan, 1.0])) and np.isinf(g.global_norm([jnp.inf, 1.0]))
