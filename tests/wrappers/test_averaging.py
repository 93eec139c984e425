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
    theirs = scan(optax.contrib.schedule_free(optax.rmsprop(rate), rate), params, stream, pull=0.5)
    assert_close(ours[0], theirs[0], 1e-10)
    expected = optax.contrib.schedule_free_eval_params(*theirs[::-1])
    assert_close(g.eval_params(*ours[::-1]), expected, 1e-10)


def test_eval_params_keeps_dtypes_and_uncovered_leaves():
    params = {"a": jnp.ones(2, "bfloat16"), "frozen": jnp.ones(2), "count": 3}
    for tx in (g.adam(0.1), g.freeze(g.schedule_free(g.sgd(0.1), 0.1), "frozen")):
        result = g.eval_params(tx.init(params), params)
        assert_same(result, params)
        assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, params)
