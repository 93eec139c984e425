import jax
import optax
import pytest

import gradtx as g
from tests.support import assert_close, random_tree, scan, step

LAYER = {"kernel": (4, 4), "bias": (4,), "gain": ()}
SHAPES = {"layers": [LAYER] * 3, "odd": (5,), "large": (80, 80)}
GROUPS = {"first": g.lamb(0.1, weight_decay=0.1), "rest": g.sgd(0.1, 0.9)}


@pytest.mark.parametrize(
    "tx",
    [
        g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1, weight_decay=0.5, mask="*/kernel")),
        g.chain(g.adaptive_grad_clip(0.1), g.clip_by_block_rms(0.05), g.centralize(), g.sgd(0.1)),
        g.partition(GROUPS, where={"first": "layers/[01]"}),
        g.freeze(g.chain(g.adam(0.1), g.scale_by_path({"layers/1": 0.1})), "layers/0"),
        g.leafwise(lambda x: x / x.size),
    ],
)
def test_equals_unpacked(tx):
    params, stream = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=5)
    result, state = scan(g.packed(tx), params, stream)
    assert_close(result, scan(tx, params, stream)[0])
    assert state["packs"] and not any("large" in members for members in state["packs"].values())


@pytest.mark.parametrize("tx", [g.adamw(0.1, weight_decay=0.5), g.lamb(0.1, weight_decay=0.5)])
def test_a_member_with_no_gradient_is_left_alone(tx):
    params = random_tree([(3,)] * 3)

    def run(tx):
        now = params, tx.init(params)
        for grads in (params, [None, *params[1:]], params):
            now = step(tx, *now, grads)
        return now[0]

    assert_close(run(g.packed(tx)), run(tx))


def test_a_thousand_leaves_make_few_buffers():
    state = jax.eval_shape(
        g.packed(g.adam(0.1)).init, [jax.ShapeDtypeStruct((7,), "float32")] * 1000
    )
    assert len(jax.tree.leaves(state["m/momentum:packed"])) == 32


def test_refuses_optax():
    with pytest.raises(ValueError, match="Optax"):
        g.packed(optax.adam(0.1))


def test_an_accelerator_looks_up_no_element():
    tx, params = g.packed(g.adam(0.1)), random_tree({"a": (3,), "b": (500,), "c": (7, 7)})
    traced = jax.jit(tx.update).trace(params, tx.init(params))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert not [line for line in text.splitlines() if "gather" in line and "552x" in line]
    assert "552x" in text
