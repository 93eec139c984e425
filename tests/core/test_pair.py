"""Composition, state keys, and errors."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import (
    assert_close,
    assert_same,
    first_update,
    random_tree,
    scan,
    step,
    updates_for,
)

ADAM_KEYS = {"step", "master", "learning_rate", "m/momentum", "v/second_moment"}
ADAM_KEYS |= {"m/bias_correction", "v/bias_correction"}


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_update(self):
        tx = g.adam(0.5)
        updates, _ = self.variant(tx.update)(
            jnp.array([2.0, -3.0]), self.variant(tx.init)(jnp.ones(2))
        )
        assert_close(updates, [-0.5, 0.5])


@pytest.mark.parametrize(
    "tx",
    [
        g.adam(0.1),
        g.nadamw(g.linear_schedule(1.0, 0.0, 9), b1=lambda step: 0.9, mask="*/kernel"),
        g.chain(g.chain(g.clip(1.0), g.scale_by_adam()), g.chain(g.sgd(0.1), g.scale(2.0))),
    ],
)
def test_keys_depend_on_no_position_and_no_schedule(tx):
    state = tx.init(random_tree())
    assert state.keys() == ADAM_KEYS
    assert jax.tree.structure(state["m/momentum"]) == jax.tree.structure(random_tree())


def test_repeated_stages_are_numbered_however_they_nest():
    a, b, c = g.trace(0.5), g.trace(0.25), g.trace(0.125)
    states = [
        scan(tx, 0.0, jnp.ones(3))[1]
        for tx in (g.chain(a, g.chain(b, c)), g.chain(g.chain(a, b), c))
    ]
    assert states[0].keys() == {"step", "master", "trace", "trace_2", "trace_3"}
    assert_same(*states)
    assert states[0]["trace"] == 1.75


def test_prints_as_its_composition():
    tx = g.skip_nonfinite(g.sgd(g.cosine_decay_schedule(0.1, 9), 0.9))
    assert "".join(repr(tx).split()) == (
        "skip_nonfinite(chain(trace(0.9),"
        "scale_by_learning_rate(learning_rate=cosine_decay_schedule(0.1,9))),)"
    )


def test_optax_stages_and_plain_pairs_join_a_chain():
    halve = g.GradientTransformation(
        lambda p: (), lambda u, s, p=None: (jax.tree.map(lambda x: x / 2, u), s)
    )
    mixed = g.chain(
        optax.clip(0.5), optax.scale_by_adam(), g.add_decayed_weights(0.1), halve, optax.scale(-0.2)
    )
    params, stream = random_tree(), random_tree(seed=1, steps=10)
    result, state = scan(mixed, params, stream, unused="text")
    assert_close(
        result, scan(g.chain(g.clip(0.5), g.adamw(0.1, weight_decay=0.1)), params, stream)[0]
    )
    assert state["scale_by_adam"].count == 10


def test_a_rule_gets_buffers_param_count_and_schedules():
    def rule(x, total, largest, param, count, factor):
        total, largest = total + x, jnp.maximum(largest, x.max())
        return factor * (total + param + count), total, largest

    tx = g.leafwise(
        rule, {"total": 10.0, "largest": lambda p: jnp.zeros(())}, factor=lambda t: t + 1
    )
    params = {"w": jnp.array([100.0, 200.0])}
    assert_same(updates_for(tx, [{"w": jnp.ones(2)}] * 2, params)[1]["w"], [226, 426])
    assert_same(tx.init(params)["largest"], {"w": 0})


def test_a_rule_may_use_any_names():
    def rule(x, twin, setting, leaf_id):
        return x + twin * setting + leaf_id, twin

    tx = g.leafwise(rule, {"twin": 10.0}, setting=2.0, leaf_id=300.0)
    assert first_update(tx, 1.0) == 321


def test_eager_update_traces_a_rule_once_for_all_calls_and_equal_leaves():
    traces = []

    def rule(x):
        traces.append(x)
        return x

    updates_for(g.chain(g.leafwise(rule), g.sgd(0.1)), [[jnp.ones(2)] * 50] * 3, unused=object())
    assert len(traces) == 1


def test_empty_and_abstract_trees():
    assert first_update(g.adamw(0.1), {}) == {}
    assert g.adam(0.1).init(jax.ShapeDtypeStruct((2,), "bfloat16"))["m/momentum"].dtype == "float32"


def test_traced_hyperparameters_do_not_leak():
    with jax.checking_leaks():
        slope = jax.grad(lambda rate: first_update(g.sgd(rate), 3.0))(0.1)
    assert slope == -3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: g.adam(0.1, b1=1), "b1 must be .* got 1"),
        (lambda: g.adam(0.1, b2=1.5), "b2 must be .* got 1.5"),
        (lambda: g.adam(np.nan), "learning_rate .* nan"),
        (lambda: g.adam(jnp.float32(-1)), "learning_rate .* -1"),
        (lambda: g.adam(0.1, eps=-1), "eps .* -1"),
        (lambda: g.adam("0.1"), "learning_rate .* '0.1'"),
        (lambda: g.adam(jnp.ones(2)), r"learning_rate .* \(2,\)"),
        (lambda: g.adam(0.1, beta=0.9), "adam.*beta"),
        (lambda: g.adamw(0.1, weight_decay=-1), "weight_decay .* -1"),
        (lambda: g.clip_by_global_norm(-1), "max_norm .* -1"),
        (lambda: g.sgd(0.1, nesterov=True), "nesterov.*momentum=None"),
        (lambda: g.accumulate(g.sgd(0.1), 0), "every .* 0"),
        (lambda: g.accumulate(g.sgd(0.1), 2.5), "every .* 2.5"),
        (lambda: g.chain(g.adam), r"Call it: adam\("),
        (lambda: g.chain(g.adam(0.1), g.add_decayed_weights(0.1)), "would grow. The order is"),
        (lambda: g.fork(), "at least one branch"),
        (lambda: g.masked(g.accumulate(g.sgd(0.1), 2), True), "partition"),
        (lambda: first_update(g.fork(m=g.momentum(0.9)), 1.0), "branches m of a fork"),
        (lambda: first_update(g.divide_by_root(), 1.0), "m, v, but follows no fork"),
        (
            lambda: first_update(g.leafwise(lambda x: x.sum()), jnp.ones(2)),
            "must return the update",
        ),
        (
            lambda: g.adamw(0.1).update(1.0, g.adamw(0.1).init(1.0)),
            "add_decayed_weights.*needs the p",
        ),
        (lambda: g.adam(0.1).update(1.0, g.sgd(0.1).init(1.0)), "no entry 'm/.*carry_over"),
        (lambda: g.adam(0.1).update(1.0, {"w": 1.0}), r"tx.update\(grads, state, params\)"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": {"w": jnp.ones((3, 1))}, "b": 1.0}, r"'a/w'.*\(3, 1\)"),
        ({"a": {"w": 1.0}, "b": 1.0}, r"'a/w'.*\(\)"),
        ({"b": 1.0}, "no leaf 'a/w'"),
        ({"a": {"w": jnp.ones(3)}, "b": 1.0, "c": 1.0}, "'c'"),
    ],
)
def test_mismatched_trees_are_named(grads, message):
    tx, params = g.adam(0.1), {"a": {"w": jnp.ones(3)}, "b": 1.0}
    for given in (params, None):
        with pytest.raises(ValueError, match=message):
            tx.update(grads, tx.init(params), given)
    with pytest.raises(ValueError, match=message):
        g.apply_updates(params, grads)


def test_maximizing_with_decay_is_allowed():
    assert first_update(g.chain(g.scale(-1.0), g.adamw(0.5)), 1.0) > 0


def test_import_loads_no_optional_library():
    optional = {"optax", "flax", "equinox", "orbax", "matplotlib", "tqdm"}
    code = f"import sys, gradtx; print(sorted(set(sys.modules) & {optional}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_parameters_and_gradients_in_refs():
    tx, values = g.adamw(0.1), {"w": jnp.ones(2)}
    expected = step(tx, values, tx.init(values), values)
    for wrap in (lambda f: f, jax.jit):
        params, grads = (jax.tree.map(jax.new_ref, values) for _ in range(2))
        state = wrap(lambda params, grads: step(tx, params, tx.init(params), grads)[1])(
            params, grads
        )
        assert_close((params["w"][...], state), (expected[0]["w"], expected[1]))


def test_a_leaf_that_cannot_be_trained_is_named():
    class Tensor:
        shape, dtype = (2,), "float32"

    with pytest.raises(TypeError, match="'w' is a Tensor"):
        g.sgd(0.1).init({"w": Tensor()})
    with pytest.raises(TypeError, match="'n' has dtype int32"):
        first_update(g.sgd(0.1), {"n": 0.5}, {"n": 1})
    with pytest.raises(ValueError, match="'b' is the integer 0"):
        g.minimize(lambda p: p["w"] + p["b"], {"w": 1.0, "b": jnp.array(0)}, g.sgd(0.1), steps=1)


@pytest.mark.parametrize("wrap", [g.chain, g.skip_nonfinite, lambda tx: g.compress(tx, "bfloat16")])
def test_export_with_symbolic_shapes(wrap):
    tx, shape = (
        wrap(g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1))),
        jax.export.symbolic_shape("a, b"),
    )
    run, x = jax.jit(lambda p: step(tx, p, tx.init(p), p)[0]), jnp.arange(6.0).reshape(2, 3)
    assert_close(jax.export.export(run)(jax.ShapeDtypeStruct(shape, "float32")).call(x), run(x))
