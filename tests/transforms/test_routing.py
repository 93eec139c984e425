"""Muon's choice of leaves and axes on the parameter trees of real models, by shapes alone.

Each parameter has its shape, and then its axes as `describe` prints them, or ADAM, or ASKS.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import gradtx as g
from gradtx.matrices import layout
from tests.support import assert_close, first_update, random_tree

ADAM, ASKS = "", "asks"
KERNEL, WEIGHT, FILTER = "in 0 out 1", "in 1 out 0", "in 1,2,3 out 0"
STACKED = "stack 0 in 1 out 2"


def torch(name, outputs, inputs, axes=WEIGHT, bias=True):
    weight = {f"{name}.weight": ((outputs, inputs), axes)}
    return weight | ({f"{name}.bias": ((outputs,), ADAM)} if bias else {})


def flax(name, inputs, outputs, axes=KERNEL, names=("kernel", "bias")):
    shapes = ((inputs, outputs), axes), ((outputs,), ADAM)
    return {f"{name}.{own}": each for own, each in zip(names, shapes, strict=False)}


def adam(**shapes):
    return {name.replace("__", "."): (shape, ADAM) for name, shape in shapes.items()}


def under(prefix, *parts):
    prefixes = [prefix.format(i) for i in range(2 if "{}" in prefix else 1)]
    return {f"{each}.{name}": x for each in prefixes for part in parts for name, x in part.items()}


def conv1d(name, inputs, outputs):
    return flax(name, inputs, outputs, names=("weight", "bias"))


def encoder_layer(attention):
    return under(
        "encoder.layer.{}",
        *(torch(f"attention.{attention}.{n}", 768, 768) for n in ("query", "key", "value")),
        torch("attention.output.dense", 768, 768),
        torch("intermediate.dense", 3072, 768),
        torch("output.dense", 768, 3072),
        adam(output__LayerNorm__weight=(768,)),
    )


MODELS = {
    "GPT-2": under(
        "transformer.h.{}",
        conv1d("attn.c_attn", 768, 2304) | conv1d("attn.c_proj", 768, 768),
        conv1d("mlp.c_fc", 768, 3072) | conv1d("mlp.c_proj", 3072, 768),
        adam(attn__bias=(1, 1, 1024, 1024), ln_1__weight=(768,), ln_1__bias=(768,)),
    )
    | adam(transformer__wte__weight=(50257, 768), transformer__wpe__weight=(1024, 768))
    | adam(lm_head__weight=(50257, 768)),
    "Llama": under(
        "model.layers.{}",
        *(torch(f"self_attn.{n}_proj", 576 if n in "qo" else 192, 576, bias=False) for n in "qkvo"),
        *(torch(f"mlp.{n}_proj", 1536, 576, bias=False) for n in ("gate", "up")),
        torch("mlp.down_proj", 576, 1536, bias=False) | adam(input_layernorm__weight=(576,)),
    )
    | adam(model__embed_tokens__weight=(49152, 576), lm_head__weight=(49152, 576)),
    "Meta's Llama": under("layers.{}.attention", torch("wq_b", 96, 32, bias=False))
    | under("layers.{}.feed_forward", torch("w1", 128, 64, bias=False))
    | adam(tok_embeddings__weight=(999, 64), output__weight=(999, 64)),
    "T5": under(
        "encoder.block.{}.layer",
        *(torch(f"0.SelfAttention.{name}", 512, 512, bias=False) for name in "qkvo"),
        torch("0.SelfAttention.relative_attention_bias", 32, 8, ADAM, bias=False),
        torch("1.DenseReluDense.wi", 2048, 512, bias=False),
        torch("1.DenseReluDense.wo", 512, 2048, bias=False),
    )
    | adam(shared__weight=(32128, 512)),
    "BERT": under(
        "bert",
        encoder_layer("self") | torch("pooler.dense", 768, 768),
        adam(embeddings__word_embeddings__weight=(30522, 768)),
        adam(embeddings__position_embeddings__weight=(512, 768)),
        adam(embeddings__token_type_embeddings__weight=(2, 768)),
    )
    | torch("cls.predictions.transform.dense", 768, 768)
    | torch("cls.seq_relationship", 2, 768, ADAM),
    "ViT": under(
        "vit",
        encoder_layer("attention"),
        adam(embeddings__cls_token=(1, 1, 768), embeddings__position_embeddings=(1, 197, 768)),
        adam(embeddings__patch_embeddings__projection__weight=(768, 3, 16, 16)),
    )
    | torch("classifier", 1000, 768, ADAM),
    "ResNet": {
        "conv1.weight": ((64, 3, 7, 7), FILTER),
        "layer1.0.conv1.weight": ((64, 64, 3, 3), FILTER),
        "layer2.0.conv1.weight": ((512, 64, 3, 3), FILTER),
        "layer2.0.downsample.0.weight": ((512, 64, 1, 1), FILTER),
        **adam(bn1__weight=(64,), bn1__bias=(64,)),
        **torch("fc", 1000, 512, ADAM),
    },
    "Gemma": under(
        "layer_{}",
        {"attn.q_einsum.w": ((8, 2048, 256), ASKS), "attn.kv_einsum.w": ((2, 1, 2048, 256), ASKS)},
        {"attn.attn_vec_einsum.w": ((8, 256, 2048), ASKS)},
        {"mlp.gating_einsum": ((2, 2048, 16384), ASKS), "mlp.linear": ((16384, 2048), KERNEL)},
        adam(pre_attention_norm__scale=(2048,)),
    )
    | adam(embedder__input_embedding=(256128, 2048), final_norm__scale=(2048,)),
    "MaxText": under(
        "decoder.layers",
        {"mlp.wi_0.kernel": ((512, 6, 2048), "stack 1 in 0 out 2")},
        {"mlp.wo.kernel": ((2048, 6, 512), "stack 1 in 0 out 2")},
        {"self_attention.query.kernel": ((512, 6, 8, 64), "stack 1 in 0 out 2,3")},
        {"self_attention.out.kernel": ((8, 6, 64, 512), "stack 1 in 0,2 out 3")},
        adam(pre_self_attention_layer_norm__scale=(512, 6)),
    )
    | adam(token_embedder__embedding=(32000, 512), decoder__logits_dense__kernel=(512, 32000)),
    "scanned under any name": {"h.attn.q_proj.kernel": ((3, 16, 16), STACKED)}
    | adam(h__ln__scale=(3, 16), wte__embedding=(99, 16)),
    "scanned with no clue": {"h.attn.q_proj.kernel": ((3, 16, 16), ASKS)},
    "experts": under(
        "layers_{}.moe_block",
        {"wi": ((4, 16, 32), STACKED), "wo": ((4, 32, 16), STACKED)},
        adam(router__kernel=(16, 4)),
    ),
    "LoRA": under(
        "blocks.{}.proj",
        flax("base", 64, 64) | {"lora.lora_a": ((64, 4), KERNEL), "lora.lora_b": ((4, 64), KERNEL)},
    ),
    "Haiku": flax("mlp/~/linear_0", 20, 64, names="wb")
    | flax("mlp/~/linear_1", 64, 64, names="wb")
    | flax("mlp/~/linear_2", 64, 10, ADAM, names="wb"),
    "Equinox": torch("layers.0", 64, 20)
    | torch("layers.1", 64, 64)
    | torch("layers.2", 10, 64, ADAM),
    "odd names": under(
        "text_embedder.block_{}",
        flax("pos_ffn.dense", 32, 128) | flax("multi_head.query", 32, 32),
    )
    | flax("final_layer.linear", 32, 7, ADAM),
}


def abstract(model, nested):
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, (shape, _) in model.items()}
    return traverse_util.unflatten_dict(params, ".") if nested else params


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_leaf_is_right_or_asked_for(name, nested):
    params = abstract(MODELS[name], nested)
    expected = {n.replace(".", "/") if nested else n: x for n, (_, x) in MODELS[name].items()}
    unclear, given = [path for path, axes in expected.items() if axes == ASKS], {}
    if unclear:
        with pytest.raises(ValueError, match=r"axes=\{glob") as error:
            g.describe(g.muon(0.01), params)
        given = dict.fromkeys(re.findall(r"'(.*)', of shape", str(error.value)), (-2, -1))
    rows = g.describe(g.muon(0.01, axes=given), params).rows
    assert len(given) <= len(unclear)
    for path, axes in expected.items():
        assert rows[path].rule == ("muon" if axes else "adamw"), path
        assert axes == ASKS or rows[path].axes == axes, path


def rms(x, axes):
    return np.sqrt(np.mean(np.square(x), axes))


def test_a_quiet_expert_takes_a_step_of_the_same_size():
    grads = random_tree((4, 32, 16)).at[0].multiply(0.01)
    update = first_update(g.muon(1.0, ns_steps=8), {"moe_block": {"wo": grads}})
    assert_close(rms(update["moe_block"]["wo"], (1, 2)), [0.2] * 4, 0.01)


def test_a_fused_weight_is_cut_into_blocks():
    parts = random_tree(dict.fromkeys("kqv", (8, 8)))
    fused = {"qkv": jnp.hstack(list(parts.values()))}
    together = first_update(g.muon(1.0, axes={"qkv": (0, 1, 3)}), fused)["qkv"]
    assert_close(together, jnp.hstack(list(first_update(g.muon(1.0), parts).values())), 1e-4)


def test_gpt2s_rows_are_normalized_as_a_kernels_are():
    w, tx = random_tree({"w": (8, 24), "b": (24,)}), g.muon(1.0, row_decay=0.9)
    updates = [
        first_update(tx, {"c_attn": {name: w["w"], "bias": w["b"]}})["c_attn"][name]
        for name in ("weight", "kernel")
    ]
    assert_close(*updates)


def test_a_saved_run_with_other_matrices_says_how_to_go_on():
    params = random_tree({"wte.weight": (9, 4), "h.0.up.weight": (8, 4), "h.1.up.weight": (8, 4)})
    old = g.muon(0.01, matrices="*")
    state = old.init(params)
    for go_on in (
        lambda tx: tx.update(params, state, params),
        lambda tx: g.carry_over(state, tx, params),
    ):
        with pytest.raises(ValueError, match=r"wte\.weight") as error:
            go_on(g.muon(0.01))
        mended = g.muon(0.01, matrices=eval(re.search(r"matrices=(\[.*\])", str(error.value))[1]))
        assert_close(go_on(mended), go_on(old))


@pytest.mark.parametrize("pattern", ["blocks/block_{}/up", "Dense_{}"])
def test_the_work_grows_in_step_with_the_tree(pattern, monkeypatch):
    calls, plain = [], layout.Layout.own_shape
    monkeypatch.setattr(layout.Layout, "own_shape", lambda *x: calls.append(0) or plain(*x))

    def work(count):
        calls.clear()
        model = {n: x for i in range(count) for n, x in flax(pattern.format(i), 4, 4).items()}
        leaves = {name: np.zeros(shape) for name, (shape, _) in model.items()}
        found = layout.Layout(leaves)
        assert all(found.axes(path) for path in leaves if path.endswith("kernel"))
        return len(calls)

    assert work(1000) <= 10 * work(100)
