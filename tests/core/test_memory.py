"""A transformation reads its arguments when it is built, and remembers nothing of any other."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, first_update, random_tree


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("kind", ["schedule", "rule", "mask"])
def test_a_new_transformation_sees_todays_values(kind, jitted):
    def rate(step):
        return size

    def rule(x):
        return -size * x

    def mask(params):
        return size == 0.1

    build = {
        "schedule": lambda: g.sgd(rate),
        "rule": lambda: g.leafwise(rule),
        "mask": lambda: g.chain(g.masked(g.scale(10.0), mask), g.scale(-0.01)),
    }[kind]
    kept = []
    for size in (0.1, 0.01):
        kept.append(tx := build())
        assert_close((jax.jit(tx.update) if jitted else tx.update)(1.0, tx.init(0.0))[0], -size)
    assert kept[0] != kept[1] and kept[0] == kept[0]


def test_arguments_are_read_when_it_is_built():
    mask, grads = {"a": True, "b": False}, {"a": 1.0, "b": 1.0}
    first = g.masked(g.scale(2.0), mask)
    mask["b"] = True
    for tx in (first, g.masked(g.scale(2.0), {"a": True, "b": False})):
        assert_same(first_update(tx, grads), {"a": 2, "b": 1})
    assert_same(first_update(g.masked(g.scale(2.0), mask), grads), {"a": 2, "b": 2})


def test_a_schedule_may_read_a_traced_attribute():
    class Trainer:
        def rate(self, step):
            return self.size

    trainer = Trainer()
    tx = g.sgd(trainer.rate)

    def run(size):
        trainer.size = size
        return first_update(tx, 1.0)

    for sizes in (jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])):
        assert_same(jax.vmap(run)(sizes), -sizes)


def test_compiled_steps_do_not_pile_up():
    def live_programs(rates):
        for rate in rates:
            first_update(g.sgd(float(rate)), 1.0)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    before = live_programs(np.linspace(0.1, 0.2, 12))
    assert live_programs(np.linspace(0.3, 0.4, 24)) <= before


def test_what_a_rule_holds_dies_with_the_transformation():
    class Rule:
        def __call__(self, x):
            return x

    rule = Rule()
    first_update(g.leafwise(rule), 1.0)
    reference, rule = weakref.ref(rule), None
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("state", [None, (), optax.EmptyState()])
def test_a_stage_that_remembers_nothing_needs_no_state(state):
    updates, same = g.clip_by_global_norm(1.0).update(jnp.array([3.0, 4.0]), state)
    assert_close(updates, [0.6, 0.8])
    assert same is state
    for remembers in (g.adam(0.1), g.sgd(lambda step: 0.1), g.skip_nonfinite(g.identity())):
        with pytest.raises(TypeError, match=r"tx\.init"):
            remembers.update(random_tree(), state)
