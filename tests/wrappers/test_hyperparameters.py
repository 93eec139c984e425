import chex
import jax
import jax.numpy as jnp
import pytest

import gradtx as g
from tests.support import assert_close, first_update, random_tree, scan, updates_for


def test_a_change_does_not_recompile():
    tx = g.inject_hyperparams(g.adam)(learning_rate=1)
    chex.clear_trace_counter()
    update, state = jax.jit(chex.assert_max_traces(lambda s: tx.update(1.0, s), n=1)), tx.init(0.0)
    for rate, b2 in [(1.0, 0.999), (0.25, 0.5), (3, 0.9)]:
        result, state = update(g.set_hyperparams(state, learning_rate=rate, b2=b2))
        assert_close(result, -rate)
        assert g.metrics(state)["learning_rate"] == rate


def own_factory(learning_rate, weight_decay, mask):
    return g.adamw(learning_rate, weight_decay=weight_decay, mask=mask)


@pytest.mark.parametrize("factory", [g.adamw, own_factory])
def test_a_mask_function_is_not_taken_for_a_schedule(factory):
    def mask(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    arguments = dict(learning_rate=g.linear_schedule(0.1, 0.0, 9), weight_decay=0.5, mask=mask)
    params, stream = random_tree(), random_tree(seed=1, steps=5)
    result, state = scan(g.inject_hyperparams(factory)(**arguments), params, stream)
    assert_close(result, scan(g.adamw(**arguments), params, stream)[0])
    assert_close(g.metrics(state)["learning_rate"], 0.1 * 5 / 9)


def test_groups_and_refusals():
    adjustable = g.inject_hyperparams(g.sgd)(0.1)
    tx, params = g.partition({"a": adjustable, "b": adjustable}, ["a", "b"]), [jnp.ones(())] * 2
    state = g.set_hyperparams(tx.init(params), **{"b/learning_rate": 2.0})
    assert_close(tx.update(params, state)[0], [-0.1, -2])
    with pytest.raises(ValueError, match=r"no hyperparameter 'learning_rate'.*a/learning_rate"):
        g.set_hyperparams(state, learning_rate=1.0)
    with pytest.raises(ValueError, match=r"learning_rate .* -1"):
        g.set_hyperparams(state, **{"a/learning_rate": -1})
    with pytest.raises(ValueError, match="follows a schedule"):
        g.set_hyperparams(g.inject_hyperparams(g.sgd)(lambda t: 0.1).init(1.0), learning_rate=1.0)


def test_a_key_is_not_a_hyperparameter():
    injected, plain = (
        f(0.1, key=jax.random.key(0)) for f in (g.inject_hyperparams(g.noisy_sgd), g.noisy_sgd)
    )
    assert_close(first_update(injected, 1.0), first_update(plain, 1.0))


def test_a_factory_gets_its_schedules_value():
    tx = g.inject_hyperparams(lambda lr: g.scale(-lr))(g.linear_schedule(1.0, 0.0, 4))
    assert_close(updates_for(tx, [1.0] * 3), [-1, -0.75, -0.5])


def test_the_constructors_own_ranges_decide():
    def factory(keep, max_norm):
        return g.chain(g.clip_by_global_norm(max_norm), g.rmsprop(0.1, keep))

    state = g.inject_hyperparams(factory)(0.9, 1.0).init(0.0)
    assert g.set_hyperparams(state, max_norm=float("inf"))["hyperparams"]["max_norm"] > 1e38
    with pytest.raises(ValueError, match=r"keep must be a number in \[0, 1\)"):
        g.set_hyperparams(state, keep=5)
