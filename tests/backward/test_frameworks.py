"""Models as their libraries' documentation writes them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
lazy from flax import nnx

import gradtx as g
from tests.backward.support import GUARDED, check, ordinary
from tests.support import assert_close, random_tree

X, KEY = random_tree((4, 5, 8)), jax.random.key(0)


class Block(nn.Module):
    normalizes_batch: bool

    @nn.compact
    def __call__(self, x, memory):
        norm = nn.BatchNorm(use_running_average=False) if self.normalizes_batch else nn.LayerNorm()
        x += nn.MultiHeadAttention(2)(norm(x), memory)
        return x + nn.Dropout(0.2, deterministic=False)(nn.gelu(nn.Dense(8)(x))), None


class Translator(nn.Module):
    axis: int
    normalizes_batch: bool = True

    @nn.compact
    def __call__(self, x):
        stack = nn.scan(
            nn.remat(Block),
            variable_axes={"params": self.axis, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=3,
        )
        memory = stack(self.normalizes_batch, name="encoder")(nn.Dense(8)(x), x)[0]
        return stack(self.normalizes_batch, name="decoder")(x, memory)[0]


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_with_batch_statistics_and_dropout(axis):
    def loss(params, statistics, x, rng):
        variables = {"params": params, "batch_stats": statistics}
        y, changed = model.apply(variables, x, rngs={"dropout": rng}, mutable="batch_stats")
        return jnp.mean(y**2), changed

    model = Translator(axis)
    variables = jax.jit(model.init)(KEY, X)
    report = check(
        GUARDED, loss, variables["params"], variables["batch_stats"], X, KEY, has_aux=True
    )
    assert report.whole.keys() == {"Dense_0/kernel", "Dense_0/bias"}
    assert set(report.by_layer.values()) == {axis}


def test_linen_in_micro_batches():
    def loss(params, x, rng):
        return jnp.mean(model.apply(params, x, rngs={"dropout": rng}) ** 2)

    model = Translator(1, normalizes_batch=False)
    trainer = g.update_in_backward(GUARDED, loss, microbatches=2, split=0, weight="rows")
    params = jax.jit(model.init)(KEY, X)
    assert len(trainer.describe(params, GUARDED.init(params), X, KEY).whole) == 2


def test_lora_on_frozen_stacks():
    def loss(lora, base, x):
        def layer(x, item):
            return jnp.tanh(x @ item[0] + x @ item[1]["a"] @ item[1]["b"]), None

        return jax.lax.scan(layer, x, (base, lora))[0].mean()

    lora, base = random_tree({"a": (3, 8, 2), "b": (3, 2, 8)}), random_tree((3, 8, 8)) / 3
    assert not check(GUARDED, loss, lora, base, X).whole


def test_equinox():
    def loss(model, x, key):
        stack, dropout = model
        arrays, rest = eqx.partition(stack, eqx.is_array)
        y = jax.lax.scan(lambda x, own: (eqx.combine(own, rest)(x), None), x, arrays)[0]
        return jnp.mean(dropout(y, key=key) ** 2)

    make = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 6, 1, jnp.tanh, key=key))
    model = make(jax.random.split(KEY, 3)), eqx.nn.Dropout(0.25)
    params, rest = eqx.partition(model, eqx.is_array)
    expected = ordinary(GUARDED, lambda p: loss(eqx.combine(p, rest), X[0, 0], KEY), params)
    trainer = g.update_in_backward(GUARDED, loss, donate=False)
    now = model, trainer.init(model), None
    assert not trainer.describe(*now[:2], X[0, 0], KEY).whole
    for _ in range(3):
        now = trainer.step(*now[:2], X[0, 0], KEY)
    assert now[0][1].p == 0.25 and now[0][0].activation is model[0].activation
    assert_close(jax.tree.leaves(eqx.filter(now, eqx.is_array)), jax.tree.leaves(expected), 1e-4)


def nnx_model():
    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            return nnx.gelu(self.dropout(self.norm(self.linear(x))))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.split_rngs(splits=3)(nnx.vmap(Layer))(rngs)
            self.head = nnx.Linear(8, 1, rngs=rngs)

        def __call__(self, x):
            forward = nnx.scan(
                lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            return jnp.mean(self.head(forward(x, self.layers)) ** 2)

    return Model(nnx.Rngs(0))


@pytest.mark.nnx
def test_nnx_with_its_optimizers_state():
    def loss(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    (model, optimizer), (twin, reference) = (
        (each, nnx.Optimizer(each, GUARDED, wrt=nnx.Param)) for each in (nnx_model(), nnx_model())
    )
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    trainer = g.update_in_backward(GUARDED, loss, has_aux=True)
    assert len(trainer.describe(params, optimizer.opt_state, rest, X).by_layer) == 4
    for _ in range(3):
        params, optimizer.opt_state, (_, rest) = trainer.step(params, optimizer.opt_state, rest, X)
        reference.update(twin, nnx.grad(lambda model: model(X))(twin))
    nnx.update(model, params, rest)
    for each in (model, optimizer), (twin, reference):  # and both go on in the usual way
        each[1].update(each[0], nnx.grad(lambda model: model(X))(each[0]))
    floats = nnx.Any(nnx.Param, nnx.BatchStat)
    assert_close(*(jax.tree.leaves(nnx.state(x, floats)) for x in (model, twin)), 1e-4)
    assert_close(*(jax.tree.leaves(x.opt_state) for x in (optimizer, reference)), 1e-4)
