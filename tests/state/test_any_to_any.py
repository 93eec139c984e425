"""`carry_over` between all pairs: a state keeps its meaning, or an error names it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, random_tree, scan, step
from tests.test_contract import EXTRA, OPTIMIZERS

SHAPES = {"kernel": (4, 6), "bias": (6,)}
PARAMS = random_tree(SHAPES)
ONES = jax.tree.map(jnp.ones_like, PARAMS)
RATE = g.linear_schedule(0.1, 0.0, 50)
ALL = {name: make(1e-3) for name, make in OPTIMIZERS.items() if name not in ("noisy_sgd", "sam")}


@functools.cache
def trained(name):
    stream = jax.tree.map(lambda x: jnp.stack([x] * 12), ONES)
    return jax.device_get(scan(ALL[name], PARAMS, stream, **EXTRA))


@pytest.mark.parametrize("target", ALL)
def test_the_next_step_is_never_uphill(target):
    tx = ALL[target]
    for source in ALL:
        params, state = trained(source)
        moved = g.carry_over(state, tx, params, drop=True)
        updates = tx.update(ONES, moved, params, **EXTRA)[0]
        if source == target:
            assert_same(moved, state)
        if target not in ("lookahead", "schedule_free"):  # these also pull towards their copies
            assert all(np.sum(u) <= 0 for u in jax.tree.leaves(updates)), source


def groups(tx):
    return g.partition({"a": tx, "b": tx}, where={"a": "kernel"})


WRAPPERS = {
    "plain": lambda tx: tx,
    "named": lambda tx: g.named("inner", tx),
    "groups": groups,
    "a guard in one group": lambda tx: g.partition(
        {"a": g.skip_nonfinite(tx), "b": tx}, where={"a": "bias"}
    ),
    "guard": g.skip_nonfinite,
    "spikes": g.skip_spikes,
    "clip": lambda tx: g.chain(g.clip_by_global_norm(1e9), tx),
    "packed": g.packed,
    "accumulate": lambda tx: g.accumulate(tx, 1),
    "average": g.average_params,
    "late": lambda tx: g.freeze(tx, "bias", until=0),
}
OWN_ENTRIES = ["*skipped_*", "recent_*", "window", "mean_gradient", "average*"]


@pytest.mark.parametrize(
    "inner", [g.adam(RATE), g.sgd(RATE, 0.9), g.adafactor(RATE, 2, momentum=0.5)]
)
def test_the_same_algorithm_goes_on_in_any_wrapper(inner):
    stream, wrapped = random_tree(SHAPES, seed=1, steps=8), [f(inner) for f in WRAPPERS.values()]
    expected = step(inner, *scan(inner, PARAMS, stream), ONES)[0]
    for source in wrapped:
        params, state = scan(source, PARAMS, stream)
        for tx in wrapped:
            moved = g.carry_over(state, tx, params, drop=OWN_ENTRIES)
            assert_close(step(tx, params, moved, ONES)[0], expected)


def test_adams_moments_go_into_cautious_and_into_muons_adamw():
    params, state = scan(g.adam(RATE), PARAMS, random_tree(SHAPES, seed=1, steps=8))
    moved = g.carry_over(state, g.cautious(g.adam(RATE)), params)
    for key in ("m/momentum", "v/second_moment", "m/bias_correction"):
        assert_same(moved[f"cautious/{key}"], state[key])
    with pytest.raises(ValueError, match="'v/second_moment', for 'kernel'"):
        g.carry_over(state, g.muon(RATE), params)
    moved = g.carry_over(state, g.muon(RATE), params, drop="v/second_moment")
    assert_close(
        step(g.muon(RATE), params, moved, ONES)[0]["bias"],
        step(g.adam(RATE), params, state, ONES)[0]["bias"],
    )


@pytest.mark.parametrize(
    ("source", "target", "lost"),
    [
        ("nesterov", "centered rmsprop", "trace"),
        ("nesterov", "lars", "trace"),
        ("lars", "nesterov", "trace_of_steps"),
        ("nesterov", "novograd", "trace"),
        ("nesterov", "prodigy", "trace"),
        ("rmsprop", "adam", "v/second_moment"),
        ("signum", "laprop", "momentum"),
        ("adam", "sgd", "m/momentum"),
        ("soap", "shampoo", "matrix/kronecker"),
        ("shampoo", "soap", "matrix/direction/kronecker"),
        ("adam", "soap", "v/second_moment"),
    ],
)
def test_what_would_change_its_meaning_is_named(source, target, lost):
    params, state = trained(source)
    with pytest.raises(ValueError, match=f"\n    '{lost}'"):
        g.carry_over(state, ALL[target], params)


def test_freezing_a_trained_leaf_for_a_while_keeps_its_steps_whole():
    params, ones = {"a": 0.0, "b": 0.0}, {"a": jnp.ones(100), "b": jnp.ones(100)}
    _, state = scan(g.adam(1.0), params, ones)
    tx = g.freeze(g.adam(1.0), "b", until=160)
    assert_close(
        scan(tx, params, ones, g.carry_over(state, tx, params))[0], {"a": -100, "b": -40}, 1e-4
    )


def test_counts_follow_their_parameters_into_another_tree():
    tx, ones = g.adam(1.0), jnp.ones(30)
    _, state = scan(tx, {"b": 0.0, "c": 0.0}, {"b": ones, "c": None})
    params = {"a": 0.0, "b": 0.0, "c": 0.0}
    result, _ = scan(tx, params, dict.fromkeys(params, ones), g.carry_over(state, tx, params))
    assert_close(result, dict.fromkeys(params, -30), 1e-4)
    with pytest.raises(ValueError, match="'m/momentum', for 'b'"):
        g.carry_over(state, tx, {"c": 0.0})


def test_the_caller_chooses_between_injected_values():
    make = g.inject_hyperparams(g.sgd)
    state = make(1e-3).init(1.0)
    with pytest.raises(ValueError, match=r"learning_rate is 0.001 there and 1e-05 here"):
        g.carry_over(state, make(1e-5), 1.0)
    for choice, rate in [("saved", 1e-3), ("new", 1e-5)]:
        moved = g.carry_over(state, make(1e-5), 1.0, hyperparams=choice)
        assert_close(make(1e-5).update(1.0, moved)[0], -rate, atol=0)


@pytest.mark.parametrize("tx", [g.adam(0.1), g.muon(0.1)])
@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_a_format_into_itself_keeps_every_bit(tx, storage):
    tx, shapes = g.compress(tx, storage), {"kernel": (64, 128)}
    params, state = scan(tx, random_tree(shapes), random_tree(shapes, steps=3))
    assert_same(g.carry_over(state, tx, params), state)


def test_what_is_not_a_state_is_refused():
    state = g.adam(0.1).init(PARAMS)
    for wrong in ({"step": 3, "params": PARAMS, "state": state}, optax.adam(0.1).init(PARAMS)):
        with pytest.raises(TypeError, match="not a gradtx state"):
            g.carry_over(wrong, g.adam(0.1), PARAMS)


@pytest.mark.parametrize(
    ("source", "target"), [("soap", "adam"), ("soap", "shampoo"), ("shampoo", "soap")]
)
def test_a_moment_stays_in_its_basis(source, target):
    params, state = trained(source)
    with pytest.raises(ValueError, match="'matrix/v/second_moment', for 'kernel'"):
        g.carry_over(state, ALL[target], params, drop="*kronecker*")
