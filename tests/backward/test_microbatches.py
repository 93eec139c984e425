"""Micro-batches equal one large batch, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradtx as g
from tests.backward.support import GUARDED, SHAPES, STACKS, TOKENS, check, layerwise, token_losses
from tests.support import assert_close, mesh_of, random_tree

ROWS = {"microbatches": 2, "split": 0, "weight": "rows"}
MASKED = ROWS | {"weight": lambda batch: batch["mask"].sum()}
X = random_tree((4, 3))


def first_step(loss, params, *args, **options):
    return layerwise(g.update_in_backward(g.sgd(1.0), loss, **options), params, *args, steps=1)


def test_a_masked_language_model():
    def masked(params, batch):
        losses = token_losses(params, batch["tokens"])
        penalty = sum(jnp.sum(x**2) for x in jax.tree.leaves(params)) / 999
        return (losses * batch["mask"]).sum() / batch["mask"].sum() + penalty, losses

    batch = {"tokens": TOKENS, "mask": np.tril(np.ones((4, 5)))}
    report = check(GUARDED, masked, random_tree(SHAPES), batch, has_aux=True, **MASKED)
    assert report.by_layer.keys() == STACKS


@pytest.mark.parametrize(("second", "expected"), [([1, 0, 0], -2), ([0, 0, 0], -1)])
def test_parts_count_by_their_weight_and_an_empty_one_not_at_all(second, expected):
    def masked(params, batch):
        x = lax.scan(lambda x, w: (x + w * batch["g"], None), 0 * batch["g"], params)[0]
        return (x * batch["mask"]).sum() / batch["mask"].sum()

    batch = {"g": jnp.array([[1.0] * 3, [5.0] * 3]), "mask": jnp.array([[1, 1, 1], second])}
    params, _, value = first_step(masked, jnp.zeros(2), batch, **MASKED)
    assert_close((params, value), (np.full(2, expected), 0.0))


def test_only_what_is_named_is_split():
    def weighted(w, batch):
        return jnp.mean(w * batch["classes"][batch["labels"]])

    batch = {"labels": jnp.array([0, 0, 0, 0, 0, 0, 1, 1]), "classes": jnp.array([1.0, 10.0])}
    assert first_step(weighted, 1.0, batch, **ROWS | {"split": "0/labels"})[2] == 3.25
    with pytest.raises(ValueError, match=r"'0/classes' has shape \(2,\), '0/labels' has shape"):
        first_step(weighted, 1.0, batch, **ROWS)


def test_gradients_are_summed_in_float32():
    ones = jnp.ones(1024, "bfloat16")  # in bfloat16 their sum would stop at a quarter
    options = ROWS | {"microbatches": 1024}
    assert first_step(lambda w, x: (w * x).mean(), ones[0], ones, **options)[0] == 0


def test_the_auxiliary_output():
    def loss(w, x):
        return (w * x).mean(), {"rows": 2 * x, "largest": x.max(), "weight": w, "name": "mse"}

    aux = first_step(loss, 3.0, X, has_aux=True, **ROWS)[2][1]
    assert aux.pop("name") == "mse"
    largest = np.array([X[::2].max(), X[1::2].max()])
    assert_close(aux, {"rows": 2 * X, "largest": largest, "weight": 3.0})


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_part_has_its_own_dropout_but_all_share_the_weights_noise(make_key):
    def dropped(w, x, rng):
        kept = jax.random.bernoulli(rng, 0.5, x.shape)
        return (w * x * kept).mean(), kept

    kept = first_step(dropped, 1.0, jnp.ones((2, 99)), make_key(0), has_aux=True, **ROWS)[2][1]
    assert 0.3 < np.mean(kept[0] != kept[1]) < 0.7

    def noisy(w, x, rng):
        return jnp.sin(x @ (w + jax.random.normal(rng, w.shape))).mean()

    check(g.sgd(1.0), noisy, jnp.ones(3), X, make_key(0), **ROWS)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w, x: jnp.sin(w * x - (w * x).mean(0)).mean(), "BatchNorm"),
        (lambda w, x: jnp.sin(w * (x - x.mean(0))).mean(), "BatchNorm"),
        (lambda w, x: jax.nn.logsumexp(w * x @ x.T, 1).mean(), "compares the rows"),
        (lambda w, x: jnp.sqrt(jnp.mean(w * x**2)), "`sqrt`"),
        (lambda w, x: (w * x).max(), "`reduce_max`"),
        (lambda w, x: jnp.sin(w * x).mean(0) @ jnp.cos(w * x).mean(0), "`dot_general`"),
        (
            lambda w, x: (w * x * jax.random.normal(jax.random.key(0), x.shape)).mean(),
            "same random",
        ),
    ],
)
def test_a_loss_that_is_no_mean_over_independent_rows_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        first_step(jax.jit(loss), 1.0, X, **ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 2}, "split=0"),
        (ROWS | {"weight": None}, 'weight="rows"'),
        (ROWS | {"microbatches": 3}, r"3 micro-batches, but '0' has shape \(4, 3\)"),
        (ROWS | {"split": 1}, "matches no"),
    ],
)
def test_unclear_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        first_step(lambda w, x: (w * x).mean(), 1.0, X, **options)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_that_is_sharded_by_rows(kind):
    def loss(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x * w), None), x, stack)[0].mean()

    with jax.set_mesh(mesh_of(kind, (2,), ("x",))):
        check(GUARDED, loss, random_tree((5, 3)), jax.device_put(X, jax.P("x")), **ROWS)


@pytest.mark.tuned
def test_a_list_of_layers_needs_no_sum_of_all_gradients():
    def loss(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x.mean()

    layers, tx = [jax.ShapeDtypeStruct((256, 256), "float32")] * 32, g.sgd(0.1, 0.9)
    arguments = layers, jax.eval_shape(tx.init, layers), jnp.ones((4, 256))
    peak = g.update_in_backward(tx, loss, **ROWS).describe(*arguments).peak_bytes
    assert peak < 9 * 32 * 256 * 256  # weights and momentum take 8 bytes
