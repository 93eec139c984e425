"""Roles on models as their libraries write them. gradtx sees only scrambled names."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.experimental import pallas
lazy from flax import nnx

import gradtx as g
from benchmarks import llama
from examples import language_model
from gradtx import trees
from gradtx.scaling import reader
from tests.support import assert_close, first_update, random_tree

KEY, TOKENS = jax.random.key(0), jax.ShapeDtypeStruct((2, 9), "int32")


def read(loss, params, *args):
    """By real path: the role, "inputs>outputs", and the axes of experts (e) and layers (l)."""
    arrays = {p: x for p, x in trees.present(params).items() if hasattr(x, "dtype")}
    order = np.random.default_rng(0).permutation(len(arrays))
    names = {path: f"bias_{at}x" for path, at in zip(arrays, order, strict=True)}

    def scrambled(flat, *args):
        return loss(trees.replace(params, {p: flat[name] for p, name in names.items()}), *args)

    rows = g.roles(scrambled, {names[p]: x for p, x in arrays.items()}, *args).rows

    def words(role):
        inputs, outputs, experts, layers = ("".join(map(str, x)) for x in role[2:6])
        parts = inputs and f"{inputs}>{outputs}", experts and f"e{experts}", layers and f"l{layers}"
        return " ".join(
            filter(None, [role.kind, *parts, "tied" * role.is_tied, "end" * role.ends_branch])
        )

    return {path: words(rows[name]) for path, name in names.items()}


def assert_roles(found, expected):
    """All that are not listed are plain vectors."""
    assert {path: x for path, x in found.items() if x not in ("vector", "vector l0")} == expected


def test_fused_attention_in_a_list():
    layer = {
        "qkv": "hidden 0>1",
        "proj": "hidden 0>1 end",
        "up": "hidden 0>1",
        "down": "hidden 0>1 end",
    }
    expected = {f"blocks/{at}/{name}/kernel": x for at in (0, 1) for name, x in layer.items()}
    expected |= {
        "embedding": "embedding 0>1",
        "positions": "embedding 0>1",
        "head/kernel": "head 0>1",
    }
    assert_roles(read(language_model.loss, language_model.init(0), TOKENS), expected)


def test_layers_on_axis_1():
    shapes = llama.shapes("bfloat16", 3, 256, 512, 1, 99)
    params = llama.rearranged(shapes, lambda x: (x[1], x[0], *x[2:]))
    found = read(lambda p, tokens: llama.loss(p, tokens, axis=1), params, TOKENS)
    assert found["layers/q"] == "hidden 0>2 l1" and found["layers/down"] == "hidden 0>2 l1 end"
    assert found["layers/mlp_norm"] == "vector l1" and found["head"] == "head 0>1"


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        attention = linen.MultiHeadDotProductAttention(2, dropout_rate=0.1, name="attention")
        x += attention(linen.LayerNorm()(x), deterministic=False)
        return x + linen.RMSNorm(name="last")(linen.Dense(8, name="mlp")(x)), None


class Tied(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        table, rngs = linen.Embed(11, 8, name="table"), {"params": True, "dropout": True}
        stack = linen.scan(
            linen.remat(Block), variable_axes={"params": 0}, split_rngs=rngs, length=3
        )
        return table.attend(stack(name="s")(table(tokens), None)[0])


def test_linen_with_head_axes_and_a_tied_embedding():
    params = jax.eval_shape(Tied().init, KEY, TOKENS)["params"]
    found = read(
        lambda p, x: Tied().apply({"params": p}, x, rngs={"dropout": KEY}).sum(), params, TOKENS
    )
    expected = {
        f"s/attention/{name}/kernel": "hidden 1>23 l0" for name in ("query", "key", "value")
    }
    expected |= {"s/attention/out/kernel": "hidden 12>3 l0 end", "s/mlp/kernel": "hidden 1>2 l0"}
    expected |= dict.fromkeys(["s/attention/out/bias", "s/last/scale"], "vector l0 end")
    assert_roles(found, expected | {"table/embedding": "embedding 0>1 tied"})


def test_linen_convolutions():
    layers = [linen.Conv(8, (3, 3)), linen.Conv(8, (3, 3), feature_group_count=8), linen.relu]
    layers += [linen.ConvTranspose(6, (2, 2)), lambda x: x.mean((1, 2)), linen.Dense(1)]
    model, images = linen.Sequential(layers), jax.ShapeDtypeStruct((2, 5, 5, 3), "float32")
    found = read(
        lambda p, x: model.apply(p, x).sum(), jax.eval_shape(model.init, KEY, images), images
    )
    expected = {0: "input 012>3", 3: "hidden 012>3", 5: "head 0>1"}
    assert_roles(found, {f"params/layers_{at}/kernel": x for at, x in expected.items()})


def test_equinox():
    model = {
        "stem": eqx.nn.Conv1d(3, 8, 3, key=KEY),
        "attention": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        "cell": eqx.nn.GRUCell(8, 5, key=KEY),
        "mlp": eqx.nn.MLP(5, 2, 7, 1, key=KEY),
    }

    def one(model, x):
        x = model["stem"](x).T
        x = model["attention"](x, x, x)
        return model["mlp"](
            jax.lax.scan(lambda h, x: (model["cell"](x, h), None), jnp.zeros(5), x)[0]
        )

    found = read(lambda m, xs: jax.vmap(lambda x: one(m, x))(xs).sum(), model, jnp.ones((4, 3, 9)))
    found = {path: x.removesuffix(" end") for path, x in found.items()}
    hidden = [f"attention/{x}_proj/weight" for x in ("query", "key", "value", "output")]
    hidden += ["cell/weight_ih", "cell/weight_hh", "mlp/layers/0/weight"]
    ends = {"stem/weight": "input 12>0", "mlp/layers/1/weight": "head 1>0"}
    assert_roles(found, dict.fromkeys(hidden, "hidden 1>0") | ends)


@pytest.mark.nnx
def test_nnx_with_lora_on_a_frozen_model():
    rngs = nnx.Rngs(0)
    layers = [nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs) for _ in range(2)]
    model = nnx.Sequential(nnx.Embed(11, 8, rngs=rngs), *layers, nnx.Linear(8, 11, rngs=rngs))
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)

    def loss(adapters, rest, tokens):
        return nnx.merge(graph, adapters, rest)(tokens).sum()

    found = read(loss, adapters, rest, TOKENS)
    assert len(found) == 4 and {x.removesuffix(" end") for x in found.values()} == {"hidden 0>1"}
    tx = g.muon(0.1, roles=g.roles(loss, adapters, rest, TOKENS))
    assert nnx.Optimizer(model, tx, wrt=nnx.LoRAParam).opt_state["other/m/momentum"] is None


def between(layer, shapes):
    """The roles of a layer that stands between an input layer and a head."""
    shapes = shapes | {"first": (3, 8), "last": (8, 2)}
    found = read(
        lambda p, x: (layer(p, x @ p["first"]) @ p["last"]).sum(),
        random_tree(shapes),
        jnp.ones((6, 3)),
    )
    assert (found.pop("first"), found.pop("last")) == ("input 0>1", "head 0>1")
    return found


@pytest.mark.parametrize("how", ["dense", "picked", "ragged", "mapped"])
def test_experts(how):
    def layer(p, x):
        share, chosen = jax.lax.top_k(x @ p["router"], 1)
        ways = {
            "dense": lambda: jnp.einsum("td,edf->tef", x, p["w"]).sum(1),
            "picked": lambda: jnp.einsum("td,tdf->tf", x, p["w"][chosen[:, 0]]),
            "ragged": lambda: jax.lax.ragged_dot(x, p["w"], jnp.bincount(chosen[:, 0], length=4)),
            "mapped": lambda: jax.lax.map(lambda w: x @ w, p["w"]).sum(0),
        }
        return share * ways[how]()

    assert between(layer, {"router": (8, 4), "w": (4, 8, 8)}) == {
        "router": "head 0>1",
        "w": "hidden 1>2 e0",
    }


@pytest.mark.parametrize(
    ("layer", "shapes", "expected"),
    [
        (lambda p, x: x @ jnp.split(p["w"], 3)[1].T, {"w": (24, 8)}, "hidden 1>0"),
        (
            lambda p, x: jnp.einsum("td,dhk->thk", x, p["w"].reshape(8, 3, 8)).sum(1),
            {"w": (8, 24)},
            "hidden 0>1",
        ),
        (lambda p, x: x @ p["w"].reshape(8, 8), {"w": (8, 2, 4)}, "hidden 0>12"),
        (lambda p, x: jnp.tanh(x @ p["w"][0]) @ p["w"][1], {"w": (2, 8, 8)}, "hidden 1>2 l0"),
        (
            lambda p, x: jax.lax.fori_loop(0, jnp.int32(x[0, 0]), lambda i, x: x @ p["w"][i], x),
            {"w": (2, 8, 8)},
            "hidden 1>2 l0",
        ),
        (
            lambda p, x: x @ (p["w"] / jnp.linalg.norm(p["w"], axis=0) * np.tri(8)),
            {"w": (8, 8)},
            "hidden 0>1",
        ),
        (
            lambda p, x: x @ (np.eye(8) + 2 * p["w"] @ p["b"]),
            {"w": (8, 2), "b": (2, 8)},
            "hidden 0>1",
        ),
        (lambda p, x: (x[..., None] * -jnp.exp(p["w"])).sum(-1), {"w": (8, 5)}, "vector"),
        (lambda p, x: x + 0 * jnp.sum(p["w"] ** 2), {"w": (8, 8)}, "unused"),
        (lambda p, x: x @ p["w"].reshape(8, 8), {"w": (64,)}, "unknown"),
    ],
)
def test_a_weight_is_followed_to_its_use(layer, shapes, expected):
    assert set(between(layer, shapes).values()) == {expected}


def test_what_cannot_be_read_is_named_and_can_be_said():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    def loss(params, x):
        return pallas.pallas_call(kernel, x, interpret=True)(x, params["<w>"]).sum()

    params, x = {"<w>": jnp.ones((8, 8))}, jnp.ones((8, 8))
    roles = g.roles(loss, params, x)
    assert "goes into pallas_call" in repr(roles) and "&lt;w&gt;" in roles._repr_html_()
    with pytest.raises(ValueError, match=r"'<w>' goes into pallas_call\n.*known="):
        g.muon(0.1, roles=roles)
    tx = g.muon(0.1, roles=g.roles(loss, params, x, known={"<w>": ("hidden", 1, 0)}))
    assert g.describe(tx, params).rows["<w>"].axes == "in 1 out 0"
    with pytest.raises(ValueError, match="read from other parameters"):
        tx.init({"params": params})


@pytest.mark.parametrize("make", [g.muon, g.dion3, g.soap, g.shampoo, g.contrib.galore])
def test_matrix_methods_take_roles(make):
    def loss(p, x):
        return (jnp.einsum("td,hkd->thk", x @ p["a"], p["embedding"]).reshape(6, 8) @ p["c"]).sum()

    shapes = {"a": (3, 5), "embedding": (2, 4, 5), "c": (8, 8)}
    params, grads = random_tree(shapes), random_tree(shapes, seed=1)
    roles = g.roles(loss, params, jnp.ones((6, 3)))
    updates = first_update(make(0.1, roles=roles), grads, params)
    flat = [{"kernel": x["embedding"].reshape(8, 5).T} for x in (grads, params)]
    alone = first_update(make(0.1), *flat)["kernel"].T.reshape(2, 4, 5)
    assert_close(updates["embedding"], alone, 1e-4)
    assert_close(updates["c"], -0.1 * jnp.sign(grads["c"]), 1e-4)


def test_groups_are_selectors():
    params = language_model.init(0, layers=1)
    roles = g.roles(language_model.loss, params, TOKENS)
    tx = g.chain(
        g.adamw(0.1, weight_decay=0.5, mask=roles.matrices), g.scale_by_path({roles.heads: 0.25})
    )
    rows = g.describe(g.freeze(tx, [roles.embeddings, roles.inputs]), params).rows
    assert [rows[x].decay for x in ("head/kernel", "blocks/0/up/kernel", "norm/scale")] == [
        0.5,
        0.5,
        0,
    ]
    assert rows["head/kernel"].multiplier == 0.25 and rows["positions"].rule == "frozen"


def test_the_work_grows_linearly():
    def work(layers):
        def loss(weights, x):
            for w in weights:
                x += jax.nn.relu(x @ w)
            return x.sum()

        square = jax.ShapeDtypeStruct((4, 4), "float32")
        found = reader.Reader(
            jax.make_jaxpr(loss)([square] * layers, square), [*map(str, range(layers))]
        )
        return sum(map(len, found.parents)) + len(found.branch_ends)

    assert work(1000) <= 10.1 * work(100)
