"""Accumulation, the guard and loss scaling, alone and nested."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, random_tree, scan, step, updates_for

SCHEDULED = g.chain(g.clip_by_global_norm(1.0), g.adamw(g.linear_schedule(0.1, 0.0, 5)))


@pytest.mark.parametrize(
    "tx",
    [
        SCHEDULED,
        g.shampoo(0.1, max_dim=8),
        g.chain(optax.adam(0.1)),
        g.polyak_sgd(),
        g.packed(SCHEDULED),
    ],
)
def test_accumulation_equals_one_large_batch(tx):
    params, micro = random_tree(), random_tree(seed=1, steps=(4, 3))
    means = jax.tree.map(lambda x: x.mean(1), micro)
    stream = jax.tree.map(lambda x: x.reshape(12, *x.shape[2:]), micro)
    result, state = scan(g.accumulate(tx, 3), params, stream, value=2.0)
    expected, expected_state = scan(tx, params, means, value=2.0)
    assert_close(result, expected, 1e-4)
    assert_close(g.metrics(state), g.metrics(expected_state))


def test_weights_and_the_mean_loss():
    tx = g.accumulate(g.polyak_sgd(max_learning_rate=9.0), 3)
    state = tx.init(0.0)
    for grad, value, weight in [(1.0, 2.0, 3), (jnp.nan, jnp.nan, 0), (5.0, 10.0, 1)]:
        update, state = tx.update(grad, state, weight=weight, value=value)
    assert_close(update, -4 / 2**2 * 2)


def test_costly_stages_run_once_per_window():
    calls = []

    def spy(updates, state, params=None):
        jax.debug.callback(lambda: calls.append(1))
        return updates, state

    scan(g.accumulate(g.GradientTransformation(lambda p: (), spy), 4), 0.0, jnp.ones(8))
    jax.effects_barrier()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (g.accumulate(g.skip_nonfinite(g.sgd(1.0)), 2), [0, 0, 0, -1, 0, -1]),
        (g.skip_nonfinite(g.accumulate(g.sgd(1.0), 2)), [0, 0, -1, 0, -1, 0]),
        (
            g.chain(g.skip_nonfinite(g.identity()), g.accumulate(g.sgd(1.0), 2)),
            [0, 0, -1, 0, -1, 0],
        ),
    ],
)
def test_a_bad_micro_batch_does_not_spoil_later_windows(tx, expected):
    gradients = [jnp.nan] + [1.0] * 5
    assert_same(updates_for(tx, gradients), expected)
    _, state = scan(tx, 0.0, jnp.array(gradients))
    assert (state["step"], state["skipped_steps"]) == (2, 1)


def test_later_stages_wait_for_the_window():
    tx = g.chain(
        g.accumulate(g.accumulate(g.identity(), 2), 2), g.add_decayed_weights(1.0), g.sgd(1.0, 0.5)
    )
    assert_same(updates_for(tx, [1.0] * 8, 1.0), [0, 0, 0, -2, 0, 0, 0, -3])


@pytest.mark.parametrize(
    "inner",
    [
        SCHEDULED,
        g.compress(SCHEDULED, "int8"),
        g.accumulate(SCHEDULED, 2),
        g.accumulate(g.muon(0.1), 2),
        g.average_params(g.stochastic_rounding(g.prodigy())),
        optax.adam(0.1),
    ],
)
def test_a_skipped_step_changes_nothing(inner):
    tx, params = g.skip_nonfinite(inner), random_tree({"w": (64, 128), "b": (3,)}, "bfloat16")
    before = params, tx.init(params)
    for _ in range(3):
        before = step(tx, *before, params)
    after = before
    for bad in [jnp.nan, jnp.inf, -jnp.inf] * 5:
        after = step(tx, *after, params | {"b": params["b"].at[0].set(bad)})
    assert_same(after, (before[0], before[1] | {"skipped_steps": 15}))


def test_a_huge_finite_gradient_is_not_skipped():
    assert_same(
        updates_for(g.skip_nonfinite(g.sgd(1.0)), [jnp.full(2, 2.0**100)])[0], [-(2.0**100)] * 2
    )


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.skip_nonfinite])
def test_loss_scale_backs_off_and_grows(wrap):
    tx = wrap(g.dynamic_loss_scale(g.sgd(1.0), initial_scale=8.0, period=2))
    state, seen = tx.init(0.0), []
    for grad in [8.0, jnp.inf, 4.0, 4.0, 8.0]:
        update, state = tx.update(grad, state)
        seen.append((update, g.metrics(state)["loss_scale"]))
    assert_same(np.array(seen), [(-1, 8), (0, 4), (-1, 4), (-1, 8), (-1, 8)])


def test_loss_scale_rescues_float16_gradients():
    def loss(w):
        return 1e-9 * w.astype("float32") ** 2

    start, tx = jnp.float16(1), g.sgd(1e7)
    assert jax.grad(loss)(start) == 0
    run = g.minimize(loss, start, g.dynamic_loss_scale(tx, initial_scale=2.0**48), steps=54)
    assert run.status == "finished" and run.state["skipped_steps"] == 4
    assert_close(run.params, 0.98**50, 2e-3)


def test_a_missing_gradient_counts_as_zero_in_its_window():
    gradients = [{"a": 1.0, "b": 1.0}, {"a": None, "b": 1.0}]
    assert_close(updates_for(g.accumulate(g.sgd(1.0), 2), gradients)[1], {"a": -0.5, "b": -1.0})


def test_the_window_follows_its_schedule():
    tx = g.accumulate(g.sgd(1.0), lambda step: step + 1)
    assert_close(updates_for(tx, [1.0, 2.0, 4.0, 1.0, 2.0, 6.0]), [-1, 0, -3, 0, 0, -3])


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_the_loss_scale_recovers_in_every_nesting(order):
    wrappers = g.skip_nonfinite, lambda tx: g.accumulate(tx, 4), g.dynamic_loss_scale
    tx = functools.reduce(lambda tx, at: wrappers[at](tx), order, g.sgd(1.0))

    def body(state, _):
        grad = (30 * g.metrics(state)["loss_scale"]).astype("float16")
        return tx.update(grad, state, 0.0)[::-1]

    state, updates = jax.lax.scan(body, tx.init(0.0), length=24)
    assert g.metrics(state)["loss_scale"] == 2048
    assert_close(np.unique(updates), [-30, 0])


def spiked(norms, losses=None):
    tx = g.skip_spikes(g.sgd(1.0), window=16)

    def body(state, item):
        return tx.update(item[0], state, value=item[1])[::-1]

    state, updates = jax.lax.scan(body, tx.init(0.0), (norms, losses))
    assert g.metrics(state)["skipped_spikes"] == np.sum(updates == 0)
    return np.flatnonzero(updates == 0).tolist()


def test_spikes_of_the_norm_or_the_loss_are_skipped():
    level = 1 + 0.1 * jnp.sin(jnp.arange(80.0))
    assert spiked(level) == spiked(level, -level) == []
    assert spiked(level.at[30].set(1e4).at[33].set(4).at[50].set(np.nan)) == [30, 33, 50]
    assert spiked(level, level.at[40].add(2)) == [40]


def test_a_lasting_rise_becomes_the_new_level():
    skipped = spiked((1 + 0.1 * jnp.sin(jnp.arange(80.0))).at[30:].multiply(5))
    assert skipped[0] == 30 and skipped[-1] < 42


def skipped(norms):
    tx = g.skip_spikes(g.sgd(1.0))
    with jax.numpy_dtype_promotion("strict"):
        steps = jax.lax.scan(lambda s, x: tx.update(x, s)[::-1], tx.init(0.0), jnp.array(norms))[1]
    return np.flatnonzero(steps == 0).tolist()


def test_spikes_do_not_hide_each_other_and_a_rise_does_not_stop_the_run():
    level, steps = np.random.default_rng(0).lognormal(0, 0.1, 1900), np.arange(1900)
    for every in (20, 6):
        spikes = (steps >= 100) & (steps % every == 0)
        assert skipped(level * np.where(spikes, 100, 1)) == steps[spikes].tolist()
    assert skipped(level * np.select([steps == 0, steps == 100], [1000, 100], 1)) == [100]
    assert skipped(level * np.where(steps >= 500, 100, 1)) == [500, 501, 502, 503, 504]
