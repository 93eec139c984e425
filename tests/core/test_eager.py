"""Outside `jit`, `update` sees today's values, and compiles only when it has to."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close

SETTINGS = types.SimpleNamespace(factor=0.0)


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, seconds, **_):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def from_settings(x):
    return -SETTINGS.factor * x


class Scaling(g.Wrapper):
    def update(self, updates, runner):
        return jax.tree.map(from_settings, updates)


@g.piece
def own_sgd(rate):
    return g.sgd(rate)


READERS = {
    "schedule": lambda config: g.sgd(lambda _: config[0]),
    "joined": lambda config: g.sgd(g.join_schedules([lambda _: config[0]], [])),
    "in a piece": lambda config: own_sgd(lambda _: config[0]),
    "injected": lambda config: g.inject_hyperparams(g.sgd)(lambda _: config[0]),
    "optax": lambda config: g.chain(optax.sgd(lambda _: config[0])),
    "rule": lambda config: g.leafwise(functools.partial(lambda c, g: -c[0] * g, config)),
    "global": lambda config: g.chain(g.clip(9.0), g.leafwise(lambda g: from_settings(g))),
    "wrapper": lambda config: g.piece(Scaling)(),
}


@pytest.mark.parametrize("name", READERS)
def test_a_changed_variable_is_seen(name):
    tx = READERS[name](config := np.array([0.1]))
    state = tx.init(1.0)
    for rate in (0.1, 0.001):
        config[0] = SETTINGS.factor = rate
        assert_close(tx.update(1.0, state)[0], -rate)
    with compilations() as found:
        tx.update(1.0, state)
    assert not found


def test_a_changed_mask_is_seen():
    chosen, grads = {"a": True, "b": False}, {"a": 1.0, "b": 1.0}
    tx = g.masked(g.scale(2.0), lambda _: chosen)
    assert tx.update(grads, tx.init(grads))[0]["b"] == 1
    chosen["b"] = True
    assert tx.update(grads, tx.init(grads))[0]["b"] == 2


def test_a_new_rate_needs_no_compilation():
    def update(rate):
        tx = g.chain(g.clip_by_global_norm(rate), g.adamw(lambda _: rate, weight_decay=rate))
        return tx.update(ones, state, ones)[0]

    ones = jnp.ones(3)
    state = g.chain(g.clip_by_global_norm(1.0), g.adamw(1.0)).init(ones)
    update(0.5)
    with compilations() as found:
        result = update(0.25)
    assert not found
    assert_close(result, np.full(3, -0.25 * 1.25))


def test_many_optimizers_in_turn_compile_once_each():
    ones = jnp.ones(3)
    runs = [(tx := g.trace(decay), tx.init(ones)) for decay in np.linspace(0.1, 0.9, 10).tolist()]
    for _ in range(2):
        with compilations() as found:
            for tx, state in runs:
                tx.update(ones, state)
    assert not found


def test_each_group_reads_a_schedule_at_its_own_step():
    def rate(step):
        return 1.0 + step

    tx = g.partition({"a": g.accumulate(g.sgd(rate), 2), "b": g.sgd(rate)}, where={"a": "a"})
    grads = {"a": 1.0, "b": 1.0}
    state = tx.init(grads)
    for _ in range(4):
        updates, state = tx.update(grads, state)
    assert_close(updates, {"a": -2.0, "b": -4.0})
