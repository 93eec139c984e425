"""That a small model's leaves wait for each other must not show in any result or type."""

import jax
import jax.numpy as jnp
import pytest

import gradtx as g
from tests.support import assert_close, first_update, mesh_of, random_tree

ADAM, GRADS = g.adam(0.1), random_tree(dict.fromkeys("abcd", (4,)))


def test_a_batched_leaf_leaves_the_others_unbatched():
    axes = dict.fromkeys(GRADS) | {"a": 0}
    run = jax.vmap(lambda grads: first_update(ADAM, grads, GRADS), (axes,), axes)
    result = run(GRADS | {"a": jnp.stack([-GRADS["a"], GRADS["a"]])})
    assert_close(result | {"a": result["a"][1]}, first_update(ADAM, GRADS))


def test_a_leaf_that_differs_by_device_leaves_the_others_replicated():
    specs = dict.fromkeys(GRADS, jax.P()) | {"a": jax.P("x")}
    mesh = mesh_of("Auto", (1,), ("x",))
    run = jax.shard_map(
        lambda grads: first_update(ADAM, grads), mesh=mesh, in_specs=(specs,), out_specs=specs
    )
    assert_close(jax.jit(run)(GRADS), first_update(ADAM, GRADS))


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_a_bad_leaf_spoils_no_other_nor_its_derivative(bad):
    def moved(d):
        return first_update(g.adam(0.1, eps=1.0), GRADS | {"a": jnp.full(4, bad), "d": d})[
            "d"
        ].sum()

    value, slope = jax.value_and_grad(moved)(jnp.ones(4))
    assert_close(value, -0.2)
    assert_close(slope, [-0.025] * 4, 1e-4)
