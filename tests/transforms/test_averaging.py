import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, random_tree, scan

LAYOUTS = pytest.mark.parametrize("layout", [lambda tx: tx, g.packed])


@LAYOUTS
def test_average_is_bias_corrected_and_counts_optimizer_steps(layout):
    tx = layout(g.average_params(g.accumulate(g.sgd(1.0), 2), 0.9))
    params, state = scan(tx, [0.0, 0.0], [jnp.ones(10)] * 2)
    expected = np.average(-np.arange(1, 6), weights=0.9 ** np.arange(4, -1, -1))
    assert_close(g.eval_params(state, params), [expected] * 2)


@LAYOUTS
def test_lookahead_equals_optax(layout, x64):
    params, stream = random_tree(dtype="float64"), random_tree(dtype="float64", seed=1, steps=53)
    fast, state = scan(layout(g.lookahead(g.adam(0.01), 5, 0.4)), params, stream)
    both = optax.LookaheadParams.init_synced(params)
    expected, _ = scan(optax.lookahead(optax.adam(0.01), 5, 0.4), both, stream)
    assert_close((fast, g.eval_params(state, fast)), tuple(expected), 1e-10)


@LAYOUTS
def test_schedule_free_equals_optax(layout, x64):
    def rate(step):
        return 0.01 * jnp.minimum(step.astype(float) / 10, 1)

    params, stream = random_tree(dtype="float64"), random_tree(dtype="float64", seed=1, steps=200)
    ours = scan(layout(g.schedule_free(g.rmsprop(rate), rate)), params, stream, pull=0.5)
    # Optax weights each step by the next one's rate, and the paper by its own.
    peer = optax.contrib.schedule_free(optax.rmsprop(rate), lambda step: rate(step - 1))
    theirs = scan(peer, params, stream, pull=0.5)
    assert_close(ours[0], theirs[0], 1e-10)
    expected = optax.contrib.schedule_free_eval_params(*theirs[::-1])
    assert_close(g.eval_params(*ours[::-1]), expected, 1e-10)


def test_eval_params_keeps_dtypes_and_uncovered_leaves():
    params = {"a": jnp.ones(2, "bfloat16"), "frozen": jnp.ones(2), "count": 3}
    for tx in (g.adam(0.1), g.freeze(g.schedule_free(g.sgd(0.1), 0.1), "frozen")):
        result = g.eval_params(tx.init(params), params)
        assert_same(result, params)
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, params)


def test_schedule_free_weights_as_in_the_paper():
    rate = g.linear_schedule(0.0, 1.0, 4)
    params, state = scan(g.schedule_free(g.sgd(rate), rate), jnp.zeros(()), jnp.ones(5))
    rates = np.arange(5) / 4
    assert_close(g.eval_params(state, params), np.average(-np.cumsum(rates), weights=rates**2))


def test_a_slow_average_follows_a_small_move():
    tx, gradients = g.average_params(g.sgd(1.0), 0.9999), jnp.zeros(45_000).at[5000].set(-0.005)
    params, state = scan(tx, jnp.ones(()), gradients)
    expected = 0.005 * (1 - 0.9999**40_000) / (1 - 0.9999**45_000)
    assert_close(g.eval_params(state, params) - 1, expected, 2e-3, atol=0)


@pytest.mark.parametrize(
    "tx",
    [
        g.schedule_free(g.sgd(0.1), 0.1),
        g.lookahead(g.sgd(0.1), 2, 0.5),
        g.average_params(g.sgd(0.1)),
        g.prodigy(estim_lr0=0.1),
    ],
)
def test_weights_loaded_after_init_win(tx):
    loaded, state = jnp.full(2, 5.0), tx.init(jnp.zeros(2))
    assert_same(g.eval_params(state, loaded), loaded)
    stream = jnp.ones((5, 2))
    assert_same(scan(tx, loaded, stream, state), scan(tx, loaded, stream))


@pytest.mark.parametrize("name", ["average", "slow", "iterate"])
def test_a_buffers_name_does_not_make_it_an_average(name):
    tx = g.leafwise(lambda x, kept, count: (x, kept + 1), {name: 7.0})
    params, state = scan(tx, jnp.zeros(2), jnp.ones((2, 2)))
    assert_same(g.eval_params(state, params), params)


def test_eval_params_of_a_state_in_host_memory():
    tx, params = g.average_params(g.sgd(0.1), 0.5), jnp.ones(3, jnp.bfloat16)
    params, state = scan(tx, params, jnp.ones((3, 3)))
    away = jax.device_put(state, params.sharding.with_memory_kind("pinned_host"))
    assert_close(g.eval_params(away, params), g.eval_params(state, params), 0)
