"""`monitor` against norms that NumPy takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from gradtx.transforms import monitoring
from tests.pairs.properties import BATCHES, PARAMS, loss
from tests.support import assert_close, assert_same, mesh_of, shard, step

ROLES = g.roles(loss, PARAMS, BATCHES[0])
INNER = g.chain(g.clip_by_global_norm(0.1), g.adam(0.1))


def expected(before, after, grads):
    numbers = {}
    for path in before:
        for at in ("/0", "/1") if path == "layers" else ("",):
            p, q, x = (
                np.array(tree[path])[int(at[1]) if at else ...] for tree in (before, after, grads)
            )
            sizes = {
                "gradient_norm": x,
                "weight_norm": p,
                "relative_step": (q - p) / np.linalg.norm(p),
            }
            numbers |= {f"{name}/{path}{at}": np.linalg.norm(x) for name, x in sizes.items()}
    return numbers


@pytest.mark.parametrize("mode", ["plain", "sharded", "packed", "in backward"])
def test_it_records_each_layer_and_the_step_that_is_taken(mode):
    tx = g.chain(g.monitor(INNER, roles=ROLES), g.scale(0.5))
    tx = g.packed(tx) if mode == "packed" else tx
    params = shard(PARAMS, mesh_of("Explicit")) if mode == "sharded" else PARAMS
    grads = jax.grad(loss)(PARAMS, BATCHES[0])
    if mode == "in backward":
        trainer = g.update_in_backward(tx, loss, donate=False)
        assert "layer by layer" in repr(trainer.describe(params, tx.init(params), BATCHES[0]))
        after, state, _ = trainer.step(params, tx.init(params), BATCHES[0])
    else:
        placed = jax.device_put(grads, jax.tree.map(lambda x: x.sharding, params))
        after, state = jax.jit(step, static_argnums=0)(tx, params, tx.init(params), placed)
    numbers = expected(PARAMS, after, grads)
    assert_close({name: x for name, x in g.metrics(state).items() if "/" in name}, numbers, 1e-4)
    assert_close(jax.jit(g.metrics)(state), g.metrics(state))
    assert_same(g.carry_over(state, INNER, params)["step"], 1)  # the records may be dropped
    assert_same(g.carry_over(g.carry_over(state, INNER, params), tx, params)["step"], 1)


def test_every_few_steps_through_fit():
    run = g.fit(loss, PARAMS, g.monitor(INNER, 3, stacked="layers"), BATCHES[0], steps=7)
    assert_same(run.params, g.fit(loss, PARAMS, INNER, BATCHES[0], steps=7).params)
    changes = np.diff(run.table()["weight_norm/layers/1"]) != 0
    assert np.flatnonzero(changes).tolist() == [2, 5]
    assert len(g.plots.layers(run, "gradient_norm").lines) == 4


def test_zeros_have_no_relative_step():
    tx = g.monitor(g.sgd(1.0))
    assert (
        g.metrics(step(tx, jnp.zeros(2), tx.init(jnp.zeros(2)), jnp.ones(2))[1])[
            "relative_step/param"
        ]
        == 0
    )


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_an_accelerators_way_neither_overflows_nor_underflows(size):
    x = np.float64(PARAMS["layers"]) * [[0], [1], [1], [1]] * size
    (sizes,), (slopes,) = jax.jvp(
        lambda x: monitoring._sizes_in_passing((x,), (-3,)), *[(jnp.float32(x),)] * 2
    )
    np.testing.assert_allclose([sizes, slopes], [np.linalg.norm(x, axis=(1, 2))] * 2, 1e-5)
