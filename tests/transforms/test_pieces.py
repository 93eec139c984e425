import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, first_update, random_tree, scan, updates_for


@pytest.mark.parametrize(
    "grads", [jnp.array([300, 400], "float16"), jnp.array([3e19, 4e19]), jnp.array([3e30, 4e30])]
)
def test_clipping_does_not_overflow(grads):
    tx = g.clip_by_global_norm(1.0)
    assert_close(tx.update(grads, tx.init(grads))[0], [0.6, 0.8], 1e-3)
    assert_close(first_update(g.clip_by_block_rms(0.5**0.5), grads), [0.6, 0.8], 1e-3)
    unit = jnp.array([1.0, 0.0], grads.dtype)
    assert_close(first_update(g.adaptive_grad_clip(1.0), grads, unit), [0.6, 0.8], 1e-3)


def test_clipping_at_its_limits():
    assert_same(first_update(g.clip_by_global_norm(0.0), jnp.zeros(2)), [0, 0])
    assert_same(first_update(g.clip_by_global_norm(np.inf), jnp.ones(2)), [1, 1])
    assert_close(first_update(g.clip(1.0), jnp.array([3 + 4j])), [0.6 + 0.8j])


def test_noise_has_the_stated_variance_and_differs_by_leaf_step_and_key():
    zeros = {"a": jnp.zeros(20_000), "b": jnp.zeros(20_000)}
    first, second = updates_for(g.add_noise(4.0, 1.0, 3), [zeros] * 2)
    other = first_update(g.add_noise(4.0, 1.0, jax.random.PRNGKey(4)), zeros)
    draws = np.array([first["a"], first["b"], second["a"], other["a"]])
    assert_close(np.cov(draws), np.diag([4.0, 4, 2, 4]), 0, atol=0.12)
    assert_same(first_update(g.add_noise(4.0, 1.0, jax.random.key(3)), zeros), first)


@pytest.mark.parametrize(
    ("projection", "answer"),
    [(g.project_onto_box(0.0, 2.0), [2, 0]), (g.project_onto_ball(1.0), [0.6, -0.8])],
)
def test_projected_descent_finds_the_nearest_point(projection, answer):
    def loss(p):
        return (p["a"] - 3) ** 2 + (p["b"] + 4) ** 2

    run = g.minimize(loss, {"a": 0.5, "b": 0.5}, g.chain(g.sgd(0.1), projection), steps=100)
    assert_close(list(run.params.values()), answer)


def test_graft():
    tx = g.chain(g.fork(direction=g.scale_by_sign(), size=g.identity()), g.graft())
    assert_close(first_update(tx, jnp.array([1.0, -7.0])), [5, -5])


@pytest.mark.parametrize("options", [{}, dict(cooldown=2, accumulation_size=2, min_scale=0.2)])
def test_plateau_equals_optax(options):
    values = np.float32(np.maximum(np.linspace(5, -20, 40), 1) + np.arange(40) % 3 * 0.01)

    def scales(tx):
        body = lambda state, value: tx.update(1.0, state, value=value)[::-1]  # noqa: E731
        return jax.lax.scan(body, tx.init(jnp.ones(())), values)[1]

    ours = scales(g.reduce_on_plateau(0.5, 2, **options))
    assert_close(ours, scales(optax.contrib.reduce_on_plateau(0.5, 2, **options)))
    assert ours[-1] <= 0.25


def test_plateau_at_a_negative_loss():
    tx = g.reduce_on_plateau(0.5, patience=2)
    assert_same(updates_for(tx, [1.0] * 3, value=-5.0), [1, 1, 0.5])
    with pytest.raises(ValueError, match="needs value"):
        first_update(tx, 1.0)


def test_layerwise_decay():
    params = {"layers": [jnp.ones(2)] * 12, "head": jnp.ones(2)}
    factors = {f"layers/{i}": 0.5 ** (12 - i) for i in range(12)}
    updates = first_update(g.chain(g.sgd(1.0), g.scale_by_path(factors)), params)
    assert_same(
        [u[0] for u in [*updates["layers"], updates["head"]]], -(0.5 ** np.arange(12, -1, -1))
    )


def test_mu_dtype_halves_the_momentum_only():
    params, stream = random_tree(), random_tree(seed=1, steps=20)
    result, state = scan(g.adam(0.01, mu_dtype=jnp.bfloat16), params, stream)
    assert state["m/momentum"]["head"]["kernel"].dtype == "bfloat16"
    assert state["v/second_moment"]["head"]["kernel"].dtype == "float32"
    assert_close(result, scan(optax.adam(0.01), params, stream)[0], 2e-3)
    assert g.sgd(0.1, 0.9, accumulator_dtype="bfloat16").init(1.0)["trace"].dtype == "bfloat16"


def test_cautious_decay_never_works_against_the_step():
    params, grads = random_tree((50,)), random_tree((50,), seed=1)
    tx = g.chain(g.scale_by_sign(), g.add_decayed_weights(0.3, cautious=True), g.scale(-1.0))
    expected = -np.sign(grads) - 0.3 * params * (np.sign(grads) == np.sign(params))
    assert_close(first_update(tx, grads, params), expected)


def test_each_layer_of_a_stack_has_its_own_rate():
    rates, grads = [0.0, 0.5, 2.0], random_tree({"stack": (3, 2, 4), "head": (4,)})
    update = first_update(g.chain(g.sgd(1.0), g.scale_by_layer(rates, "stack")), grads)
    assert_close(update["stack"], -np.einsum("i,ijk->ijk", rates, grads["stack"]))
    assert_close(update["head"], -grads["head"])
    with pytest.raises(ValueError, match=r"3 layers.*'head'"):
        first_update(g.scale_by_layer(rates, "*"), grads)


def test_radam_waits_for_its_variance_in_float32_too():
    updates = updates_for(g.radam(1.0, b2=0.9999), [1.0] * 6)
    assert_close(updates[:5], [-1.0] * 5)
    assert -0.1 < updates[5] < 0


@pytest.mark.parametrize("axis", [0, 1])
def test_each_layer_is_clipped_against_its_own_recent_norm(axis):
    stream = np.random.default_rng(0).normal(size=(30, 3, 3)) * [[1], [10], [100]]
    stream[[5, 20], 1] *= 1000
    stream[[0, 9], 2] = 0
    expected, recent = stream.copy(), np.zeros(3)
    for step, layer in np.ndindex(30, 3):
        if size := np.linalg.norm(stream[step, layer]):
            kept = min(size, 2 * recent[layer] or size)
            expected[step, layer] *= kept / size
            recent[layer] += (kept - recent[layer]) * (
                max(0.1, 1 / (step + 1)) if recent[layer] else 1
            )
    tx = g.clip_by_recent_norm(decay=0.9, stacked="*", axis=axis)
    result = updates_for(tx, list(jnp.swapaxes(stream, 1, 1 + axis)))
    assert_close(jnp.swapaxes(jnp.stack(result), 1, 1 + axis), expected, 1e-4)


@pytest.mark.parametrize("impl", ["unsafe_rbg", "rbg"])
def test_noise_is_fresh_for_any_kind_of_key(impl):
    tx, params = g.add_noise(1.0, 0.0, jax.random.key(0, impl=impl)), {"a": 0.0, "b": jnp.zeros(9)}
    first, second = updates_for(tx, [{"a": None, "b": jnp.zeros(9)}] * 2, params)
    assert np.all(first["b"] != second["b"])


def test_prodigy_moves_weights_whose_last_bit_is_larger_than_its_first_step():
    run = g.minimize(lambda x: jnp.sum((x - 101) ** 2), jnp.full(3, 100.0), g.prodigy(), steps=300)
    assert_close(run.params, [101] * 3, 0, atol=0.01)
