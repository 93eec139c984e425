"""A step that updates layer by layer equals an ordinary step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, mesh_of, random_tree, step

LAYERS = {"up": {"kernel": (3, 8, 12)}, "down": {"kernel": (3, 12, 8)}, "norm": {"scale": (3, 8)}}
SHAPES = {"embedding": (10, 8), "layers": LAYERS, "gain": (8,), "bias": (10,), "unused": (2,)}
TOKENS = np.random.default_rng(0).integers(10, size=(4, 6))
CLIP, RATE = g.clip_by_global_norm(0.1), g.linear_schedule(0.05, 0.01, 4)


def embed(params, tokens):
    return params["embedding"][tokens[:, :-1]]


def block(layer, x, params):
    hidden = jnp.tanh(x * layer["norm"]["scale"] @ layer["up"]["kernel"] / 4)
    return x + params["gain"] * (hidden @ layer["down"]["kernel"]) / 4


def head(params, x, tokens):
    logits = (x @ params["embedding"].T + params["bias"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def loss(params, tokens):
    x = embed(params, tokens)
    for index in range(3):
        x = block(jax.tree.map(lambda p, i=index: p[i], params["layers"]), x, params)
    return head(params, x, tokens)


def ordinary(tx, params, function=loss, steps=3, state=None):
    @jax.jit
    def advance(params, state):
        scale = g.metrics(state).get("loss_scale", 1.0)
        value, grads = jax.value_and_grad(lambda p: scale * function(p, TOKENS))(params)
        return *step(tx, params, state, grads, value=value / scale), value / scale

    now = params, tx.init(params) if state is None else state, None
    for _ in range(steps):
        now = advance(*now[:2])
    return now


def layerwise(trainer, params, steps=3, state=None, batch=TOKENS, **more):
    now = jax.tree.map(jnp.copy, params), trainer.init(params) if state is None else state, None
    for _ in range(steps):
        now = trainer.step(*now[:2], batch, **more)
    return now


EXACT = {
    "adamw": g.adamw(RATE, weight_decay=0.1, mask="*/kernel"),
    "clip and guard": g.skip_nonfinite(g.chain(CLIP, g.adam(RATE))),
    "groups": g.partition(
        {"a": g.chain(CLIP, g.sgd(1.0, 0.9)), "b": g.radam(RATE)}, where={"a": ["*/up", "bias"]}
    ),
    "freezing": g.freeze(g.freeze(g.chain(CLIP, g.adamw(RATE)), "*/norm"), "*/up", until=1),
    "muon": g.muon(RATE, ns_steps=9, row_decay=0.9),
    "dion3": g.dion3(RATE, 0.5),
    "soap": g.soap(RATE, max_dim=8),
    "three passes": g.chain(CLIP, g.lamb(RATE), g.project_onto_ball(20.0)),
    "novograd": g.novograd(RATE),
    "prodigy": g.prodigy(estim_lr0=0.01),
    "loss scale": g.dynamic_loss_scale(g.chain(CLIP, g.sgd(RATE)), period=2),
    "loss": g.skip_spikes(g.chain(g.polyak_sgd(), g.reduce_on_plateau(0.5, 1, rtol=0.9))),
    "accumulate": g.accumulate(g.chain(CLIP, g.average_params(g.adam(RATE))), 2),
    "by layer": g.chain(
        g.inject_hyperparams(g.adam)(0.01), g.scale_by_layer([0.0, 0.5, 1.0], "layers")
    ),
    "optax for the rest": g.partition(
        {"a": g.adam(RATE), "b": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, 0.5))},
        where={"a": "layers"},
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_equals_an_ordinary_step(name):
    # In float32, rounding errors decide the eigenvectors of SOAP's smallest eigenvalues.
    with jax.enable_x64(name == "soap"):
        tx, params = EXACT[name], random_tree(SHAPES, "float64" if name == "soap" else "float32")
        result = layerwise(g.update_in_backward(tx, embed, block, head), params)
        assert_close(result, ordinary(tx, params), 2e-3 if name == "dion3" else 1e-4)


def test_micro_batches_equal_one_large_batch():
    tx, params = EXACT["clip and guard"], random_tree(SHAPES)
    trainer = g.update_in_backward(tx, embed, block, head, microbatches=2)
    assert_close(layerwise(trainer, params), ordinary(tx, params), 1e-4)
    assert_close(trainer.loss(params, TOKENS), loss(params, TOKENS))


def test_micro_batches_are_summed_in_float32():
    trainer = g.update_in_backward(
        g.sgd(1.0),
        lambda p, batch: batch,
        lambda w, x: w * x,
        lambda p, x, _: x.mean(),
        microbatches=1024,
    )
    ones = jnp.ones(1024, "bfloat16")  # in bfloat16 their sum would stop at a quarter
    assert layerwise(trainer, {"layers": ones[:1]}, 1, batch=ones)[0]["layers"] == 0


def test_six_bytes_draw_the_same_roundings():
    def linear(layer, x):
        return x + (layer.astype("float32") * weights).sum()

    weights, tx = (
        random_tree((40, 64), "bfloat16"),
        g.stochastic_rounding(g.compress(g.adamw(1e-3), "int8")),
    )
    params = {"layers": random_tree((3, 40, 64), "bfloat16", 1)}
    trainer = g.update_in_backward(tx, lambda p, _: 0.0, linear, lambda p, x, _: x)
    result, expected = layerwise(trainer, params), ordinary(tx, params, trainer.loss)
    assert result[1]["m/momentum"]["layers"].dtype == "int8"
    for have, want in zip(*map(jax.tree.leaves, (result[:2], expected[:2])), strict=True):
        assert np.mean(have != want) < 1e-3  # one fused multiply-add may tip a rounding


def test_a_bad_layer_stops_all_layers():
    params = random_tree(SHAPES, "bfloat16")

    def poisoned(layer, x, params, index):
        scale = layer["norm"][
            "scale"
        ]  # the root of 0 has an infinite slope, in the first layer only
        return block(layer, x, params) + 0 * jnp.sqrt(
            scale - jax.lax.stop_gradient(scale) + index.astype(x.dtype)
        )

    tx = EXACT["clip and guard"]
    result, state, value = layerwise(g.update_in_backward(tx, embed, poisoned, head), params)
    assert np.isfinite(value)
    assert_same((result, state), (params, tx.init(params) | {"skipped_steps": 3}))


def test_masks_dropout_and_a_loss_of_the_blocks_own():
    def masked_embed(params, tokens, key):
        return {"x": embed(params, tokens) + jax.random.normal(key), "mask": tokens[:, :-1] > 2}

    def noisy_block(layer, flow, params, batch, index, key):
        x = block(layer, flow["x"], params) * jax.random.bernoulli(key, 0.8, flow["x"].shape)
        x = jnp.where(flow["mask"][..., None], x, batch[:, :1, None] / (index + 9))
        return flow | {"x": x}, jnp.mean(x**2)

    tx, params, key = EXACT["clip and guard"], random_tree(SHAPES), jax.random.key(0)
    functions = masked_embed, noisy_block, lambda p, flow, tokens: head(p, flow["x"], tokens)
    trainer = g.update_in_backward(tx, *functions, block_loss=True, microbatches=2)
    expected = ordinary(tx, params, lambda p, tokens: trainer.loss(p, tokens, key))
    assert_close(layerwise(trainer, params, key=key), expected, 1e-4)
    assert trainer.loss(params, TOKENS, key) != trainer.loss(params, TOKENS, jax.random.key(1))
    with pytest.raises(ValueError, match="masked_embed takes a key"):
        layerwise(trainer, params)


def test_a_state_moves_between_the_two_forms():
    tx, params = EXACT["clip and guard"], random_tree(SHAPES)
    trainer = g.update_in_backward(tx, embed, block, head, donate=False)
    moved, state, _ = ordinary(tx, params, steps=1)
    moved, state, _ = trainer.step(moved, state, TOKENS)
    assert_close(ordinary(tx, moved, steps=1, state=state), ordinary(tx, params), 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded(kind):
    mesh, tx = mesh_of(kind, (2,), ("x",)), EXACT["clip and guard"]
    whole = random_tree({"layers": {"kernel": (3, 8, 8), "bias": (3, 8)}, "gain": (8,)})
    functions = (
        lambda p, batch: jnp.ones(8) * p["gain"],
        lambda layer, x: jnp.tanh((layer["kernel"] * x).sum(0) + layer["bias"]),
        lambda p, x, batch: x.sum(),
    )
    trainer = g.update_in_backward(tx, *functions)
    expected = ordinary(tx, whole, trainer.loss)
    with jax.set_mesh(mesh):
        params = jax.tree.map(
            lambda x: jax.device_put(x, jax.P(*[None] * (x.ndim - 1), "x")), whole
        )
        result = layerwise(trainer, params)
    assert_close(result, expected, 1e-4)
    for tree in (result[0], result[1]["m/momentum"]):
        assert tree["layers"]["kernel"].addressable_shards[0].data.shape == (3, 8, 4)


def test_a_flax_model():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return x + nn.Dense(8)(nn.gelu(nn.Dense(12)(nn.LayerNorm()(x)))), None

    class Model(nn.Module):
        def setup(self):
            self.table = nn.Embed(10, 8)
            self.blocks = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )()

        def embed(self, tokens):
            return self.table(tokens[:, :-1])

        def head(self, x, tokens):
            return optax.softmax_cross_entropy_with_integer_labels(
                self.table.attend(x), tokens[:, 1:]
            ).mean()

        def __call__(self, tokens):
            return self.head(self.blocks(self.embed(tokens), None)[0], tokens)

    model, tx = Model(), g.chain(CLIP, g.muon(0.01, ns_steps=9))
    params = model.init(jax.random.key(0), TOKENS)
    trainer = g.update_in_backward(
        tx,
        lambda params, tokens: model.apply(params, tokens, method="embed"),
        lambda layer, x: Block().apply({"params": layer}, x)[0],
        lambda params, x, tokens: model.apply(params, x, tokens, method="head"),
        layers="params/blocks",
    )
    assert_close(layerwise(trainer, params), ordinary(tx, params, model.apply), 2e-3)


@pytest.mark.parametrize(
    ("tx", "name"),
    [
        (g.adafactor(0.1), "scale_by_factored_rms"),
        (g.muon(0.1, axes={"*/up": ((0, 1), 2)}), "orthogonalize|scale_by_shape"),
        (g.leafwise(lambda x: x / x.max()), "leafwise.*elementwise=True"),
        (g.noisy_sgd(0.1), "noise"),
        (g.chain(optax.adam(0.1)), "<chain>"),
        (optax.adam(0.1), "<chain>"),
        (g.packed(g.adam(0.1)), "packed"),
        (g.lbfgs(), "lbfgs"),
        (g.lbfgs(linesearch=None), "lbfgs"),
        (g.contrib.sam(g.sgd(0.1)), "sam"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(tx, name):
    with pytest.raises((ValueError, TypeError), match=name):
        layerwise(g.update_in_backward(tx, embed, block, head), random_tree(SHAPES), 1)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (SHAPES, dict(layers="blocks"), "nothing at 'blocks'"),
        (
            SHAPES | {"layers": {"a": (3, 2), "b": (4, 2)}},
            {},
            r"stacked.*'layers/b' has shape \(4, 2\)",
        ),
        (SHAPES, dict(microbatches=3), r"\(4, 6\) does not split into 3"),
    ],
)
def test_bad_input_is_named(params, options, message):
    with pytest.raises(ValueError, match=message):
        layerwise(
            g.update_in_backward(g.sgd(0.1), embed, block, head, **options), random_tree(params)
        )


def test_no_temporary_has_the_size_of_the_gradient():
    shapes = {"layers": jax.ShapeDtypeStruct((32, 256, 256), "float32")}
    functions = lambda p, batch: batch, lambda w, x: jnp.tanh(x @ w), lambda p, x, _: x.sum()
    trainer = g.update_in_backward(g.chain(CLIP, g.adamw(0.1)), *functions, microbatches=2)
    arguments = shapes, jax.eval_shape(trainer.init, shapes), jnp.ones((4, 256))
    program = jax.jit(trainer.step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * shapes["layers"].size / 4
