"""Any loss gives an ordinary step's result, and is updated layer by layer where it can be."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradtx as g
from tests.backward.support import (
    CLIP,
    GUARDED,
    SHAPES,
    STACKS,
    TOKENS,
    check,
    layerwise,
    loss,
    ordinary,
)
from tests.support import assert_close, mesh_of, random_tree

X, MOMENTUM = random_tree((5, 6)), g.chain(CLIP, g.sgd(1.0, 0.5))
PAIR = {"a": (4, 6, 6), "b": (4, 6, 6)}


def dense(x, w):
    return jnp.tanh(x @ w / 3), x


def through(x, stack, **options):
    return lax.scan(dense, x, stack, **options)[0]


def u_net(p):
    x, skips = lax.scan(dense, X, p["a"])
    return lax.scan(lambda x, y: dense(x + y[1], y[0]), x, (p["b"], skips), reverse=True)[0]


def nested(p):
    stages = p["a"].reshape(2, 2, 6, 6)
    return through(lax.scan(lambda x, stage: (through(x, stage), None), X, stages)[0], p["b"])


def recurrent(p):
    return lax.scan(lambda x, _: (through(x, p["a"]), None), through(X, p["b"]), length=2)[0]


def with_custom_derivative(p):
    reversed_gradient = jax.custom_vjp(lambda x: x)
    reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-2 * cotangent,))
    return through(reversed_gradient(through(X, p["a"])), reversed_gradient(p["b"]))


BOTH = {"a": 0, "b": 0}
# A model, and the axis of each stack that is updated layer by layer.
MODELS = {
    "two scans": (lambda p: through(through(X, p["a"]), p["b"], unroll=2), BOTH),
    "u-net": (u_net, BOTH),
    "nested": (nested, BOTH),
    "in a loop": (recurrent, {"b": 0}),
    "run twice": (lambda p: through(through(through(X, p["a"]), p["a"]), p["b"]), {"b": 0}),
    "tied to the input": (lambda p: through(through(X @ p["a"][0], p["a"]), p["b"]), {"b": 0}),
    "penalized": (lambda p: through(X, p["a"] + p["b"]) + jnp.sum(p["a"] ** 2) / 99, BOTH),
    "merged weights": (lambda p: through(X, p["a"] @ p["b"] / 2), BOTH),
    "normalized as a whole": (lambda p: through(X, p["a"] / p["a"].std() + p["b"]), {}),
    "sliced": (lambda p: through(through(X, p["a"][:2]), p["b"]), {"b": 0}),
    "last axis": (lambda p: through(X[:, :4], p["a"][:, :4].T) + p["b"].sum(), {"a": 2}),
    "called": (jax.checkpoint(jax.jit(lambda p: through(X, p["a"] * p["b"]))), BOTH),
    "in a branch": (lambda p: lax.cond(X[0, 0] > 0, through, through, X, p["a"] + p["b"]), {}),
    "custom derivative": (with_custom_derivative, BOTH),
    "no scan": (lambda p: X @ p["a"][0] @ p["b"][1], {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_equals_an_ordinary_step(name):
    model, by_layer = MODELS[name]
    report = check(MOMENTUM, lambda p: jnp.mean(jnp.cos(model(p))), random_tree(PAIR))
    assert report.by_layer == by_layer
    if name in ("run twice", "tied to the input"):
        assert report.whole["a"] == "its gradient is not complete inside one scan"


def generated(seed):
    """A random model of scans and single layers, whose parameters may be used more than once."""
    choose = random.Random(seed).choice
    shapes, parts = {"wide": (6, 700)}, []
    for at in range(choose([2, 3, 4])):
        name, axis = choose([f"p{at}", f"p{at}", "p0"]), choose([0, 1, 2])
        shapes.setdefault(name, tuple(np.insert([6, 6], axis, choose([1, 2, 3]))))
        kind = choose(["scan", "scan", "remat", "reverse", "map", "list", "shared"])
        parts.append((name, kind, choose([jnp.asarray, jnp.sin, lambda w: w * w[..., :1]])))

    def model(params, x):
        for name, kind, prepare in parts:
            stack = prepare(jnp.moveaxis(params[name], np.argmin(shapes[name]), 0))
            if kind == "list":
                for w in stack:
                    x = dense(x, w)[0]
            elif kind == "map":
                x = lax.map(lambda w, x=x: dense(x, w)[0], stack).mean(0)
            elif kind == "shared":
                x = lax.scan(lambda x, w: dense(x, w + params["wide"][:, :6]), x, stack)[0]
            else:
                body = jax.checkpoint(dense) if kind == "remat" else dense
                x, inputs = lax.scan(body, x, stack, reverse=kind == "reverse")
                x += inputs.mean(0)
        return jnp.mean(jnp.cos(x @ params["wide"])), x

    tx = choose([MOMENTUM, GUARDED, g.lars(1.0, trust_coefficient=0.1), g.sm3(0.1, eps=1e-4)])
    return tx, model, random_tree(shapes, seed=seed), choose([1, 1, 5])


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs(seed):
    tx, model, params, parts = generated(seed)
    check(tx, model, params, X, has_aux=True, microbatches=parts, split=0, weight="rows")


def test_a_list_of_layers_is_clipped_in_two_passes():
    def listed(params):
        x = jnp.ones(80)
        for w in params:
            x = jax.checkpoint(dense)(x, w / 3)[0]
        return x.sum()

    params = random_tree([(80, 80)] * 3)
    assert (check(GUARDED, listed, params).passes, check(g.sgd(0.1), listed, params).passes) == (
        2,
        1,
    )


def test_side_effects_happen_once():
    def noted(params, tokens):
        jax.debug.callback(calls.append, value := loss(params, tokens))
        return value

    calls, trainer = [], g.update_in_backward(GUARDED, noted)
    value = layerwise(trainer, random_tree(SHAPES), TOKENS, steps=1)[2]
    jax.effects_barrier()
    assert calls == [value]


def test_a_state_moves_between_the_two_forms():
    params, trainer = random_tree(SHAPES), g.update_in_backward(GUARDED, loss, donate=False)
    moved, state, _ = ordinary(GUARDED, loss, params, TOKENS, steps=1)
    moved, state, _ = trainer.step(moved, state, TOKENS)
    result = ordinary(GUARDED, loss, moved, TOKENS, steps=1, state=state)
    assert_close(result, ordinary(GUARDED, loss, params, TOKENS), 1e-4)


def test_one_array_under_two_paths_and_among_the_arguments():
    def distilled(params, teacher):
        return through(through(X, params["a"]), params["b"]).sum() * teacher.mean()

    w = random_tree((4, 6, 6))
    expected = ordinary(MOMENTUM, distilled, {"a": w, "b": w}, w, steps=1)
    trainer = g.update_in_backward(MOMENTUM, distilled)
    assert_close(trainer.step({"a": w, "b": w}, MOMENTUM.init({"a": w, "b": w}), w), expected)
    assert not w.is_deleted()


def test_arguments_that_are_not_arrays():
    def flexible(params, size, *settings):
        activation, is_doubled, name = settings
        return size * activation(params[name]).sum() * (2 if is_doubled else 1)

    trainer, params = g.update_in_backward(g.sgd(1.0), flexible), {"w": 3.0, "n": np.int32(7)}
    result = trainer.step(params, trainer.init(params), 0.5, jnp.square, True, "w")
    assert_close((result[0], result[2]), ({"w": -3.0, "n": 7}, 9.0))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("tx", [GUARDED, g.adafactor(0.1, 4), g.muon(0.1, ns_steps=9)])
def test_sharded(tx, kind):
    def model(p):
        def layer(x, own):
            return jnp.tanh((own["kernel"] * x).sum(0) + own["bias"]), None

        return lax.scan(layer, p["gain"], p["layers"])[0].sum()

    whole = random_tree({"layers": {"kernel": (3, 8, 8), "bias": (3, 8)}, "gain": (8,)})
    expected, trainer = ordinary(tx, model, whole), g.update_in_backward(tx, model)
    with jax.set_mesh(mesh_of(kind, (2,), ("x",))):
        params = jax.tree.map(
            lambda x: jax.device_put(x, jax.P(*[None] * (x.ndim - 1), "x")), whole
        )
        assert len(trainer.describe(params, tx.init(params)).by_layer) == 2
        result = layerwise(trainer, params)
    assert_close(result, expected, 1e-3)
    assert result[0]["layers"]["kernel"].addressable_shards[0].data.shape == (3, 8, 4)


def test_state_in_host_memory():
    def offloaded(x):
        return jax.device_put(x, x.sharding.with_memory_kind("pinned_host")) if x.ndim > 1 else x

    params, trainer = random_tree(SHAPES), g.update_in_backward(GUARDED, loss)
    state = jax.tree.map(offloaded, GUARDED.init(params))
    assert trainer.describe(params, state, TOKENS).by_layer.keys() == STACKS
    result = layerwise(trainer, params, TOKENS, state=state)
    assert result[1]["m/momentum"]["layers"]["up"]["kernel"].sharding.memory_kind == "pinned_host"
    assert_close(result, ordinary(GUARDED, loss, params, TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("function", "has_aux", "message"),
    [
        (lambda p: (p.sum(), 1), False, "has_aux is False"),
        (jnp.sum, True, "has_aux is True"),
        (jnp.sin, False, r"scalar, but has shape \(2,\)"),
    ],
)
def test_a_wrong_result_of_the_loss_is_named(function, has_aux, message):
    with pytest.raises(TypeError, match=message):
        layerwise(g.update_in_backward(g.sgd(0.1), function, has_aux=has_aux), jnp.ones(2))


@pytest.mark.tuned
@pytest.mark.parametrize(("axis", "parts"), [(0, 1), (1, 1), (0, 2)])
@pytest.mark.parametrize("tx", [g.chain(CLIP, g.adamw(0.1)), g.adafactor(0.1), g.noisy_sgd(0.1)])
def test_no_temporary_has_the_size_of_the_gradient(tx, axis, parts):
    def model(stack, x):
        return lax.scan(jax.checkpoint(dense), x, jnp.swapaxes(stack, 0, axis))[0].mean()

    stack = jax.ShapeDtypeStruct(np.insert([256, 256], axis, 64).tolist(), "float32")
    trainer = g.update_in_backward(tx, model, microbatches=parts, split=0, weight="rows")
    arguments = stack, jax.eval_shape(tx.init, stack), jnp.ones((4, 256))
    program = jax.jit(trainer.step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * stack.size / 4
