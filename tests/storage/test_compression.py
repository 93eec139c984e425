"""Compressed state and stochastic rounding, and the traps that they must avoid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.numerics import rounding
from gradtx.storage import codecs
from tests.support import assert_close, assert_finite, assert_same, first_update, random_tree, step
from tests.test_contract import EXTRA, OPTIMIZERS

pytestmark = pytest.mark.tuned

SHAPE, INT8, INT4 = (40, 128), codecs.CODECS["int8"], codecs.CODECS["int4"]
# The first two refuse. The others have nothing to compress, or only the buffers of another row.
LEFT_OUT = """lbfgs ssbroyden sgd sign_sgd fromage polyak_sgd noisy_sgd schedule_free
adamw nadamw adamaxw sam lookahead"""
SUBTRACTING = ("centered rmsprop", "adabelief", "adan", "yogi", "optimistic_adam_v2")
FORMATS = pytest.mark.parametrize("storage", ["bfloat16", "int8"])


def last_update(tx, gradient_at, steps):
    pool = random_tree((7 * steps + np.prod(SHAPE),))

    def body(index, carry):
        noise = jax.lax.dynamic_slice_in_dim(pool, index * 7, np.prod(SHAPE)).reshape(SHAPE)
        return tx.update(gradient_at(index, noise), carry[1])

    return jax.lax.fori_loop(0, steps, body, (jnp.zeros(SHAPE), tx.init(jnp.zeros(SHAPE))))[0]


@FORMATS
def test_a_slow_average_decays(storage):
    tx = g.compress(g.second_moment(0.999, initial_value=1.0), storage)
    assert_close(
        last_update(tx, lambda t, noise: 0 * noise, 2000).mean(), 0.999**2000, 0.02, atol=0
    )


TRAPS = {
    "outlier": lambda t, noise: noise.at[:, 0].multiply(1000),
    "tiny": lambda t, noise: 1e-6 * noise,
    "huge": lambda t, noise: 1e15 * noise,
    "rare rows": lambda t, noise: noise.at[1:].multiply((t < 10) | (t == 2999)),
}


def own_adam(x, m, v):
    m, v = 0.9 * m + 0.1 * x, 0.999 * v + 0.001 * x * x
    return m / (jnp.sqrt(v) + 1e-8), m, v


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize("tx", [g.adam(1.0), g.leafwise(own_adam, {"m": 0.0, "v": 0.0})])
def test_median_update_is_within_a_tenth(tx, trap):
    exact = last_update(tx, TRAPS[trap], 3000)
    for storage in ("bfloat16", "int8"):
        ratio = np.median(last_update(g.compress(tx, storage), TRAPS[trap], 3000) / exact)
        print(f"{trap}, {storage}: {ratio:.3f}")
        assert abs(ratio - 1) < 0.1


def test_int8_is_unbiased_within_its_range_and_keeps_zero():
    row = np.geomspace(1e-7, 1, 64, dtype=np.float32)
    for values in (row, row * np.tile(np.float32([1, -1]), 32), row * 1e30, row * 1e-25):
        x = jnp.tile(jnp.append(values, 0), (20_000, 1))
        restored = np.float64(codecs.decode(codecs.convert(x, INT8)))
        top = np.abs(values).max()
        assert_close(restored.mean(0), x[0], 0.003, atol=1e-7 * top * (values.min() < 0))
        assert_close(restored, x, 0.126, atol=5e-6 * top)
        assert not restored[:, -1].any()


def test_int8_never_rounds_a_second_moment_to_zero_or_a_value_twice():
    x = jnp.tile(jnp.float32(np.geomspace(1e-30, 1, 64)), (100, 1))
    once = codecs.decode(codecs.convert(x, INT8))
    assert np.all(once > 0)
    with_new_top = codecs.decode(codecs.convert(once.at[:, -1].set(2.0), INT8))
    assert_same(with_new_top[:, -15:-1], once[:, -15:-1])


@FORMATS
def test_nan_is_not_hidden_and_zero_stays_zero(storage):
    tx = g.compress(g.momentum(0.9), storage)
    assert not np.isfinite(first_update(tx, jnp.ones(SHAPE).at[0, 0].set(jnp.nan))[0, 0])
    assert not first_update(tx, jnp.zeros(SHAPE)).any()


@pytest.mark.parametrize(("storage", "size"), [("bfloat16", 4.001), ("int8", 2.05)])
def test_bytes_per_parameter(storage, size):
    params = {"kernel": jax.ShapeDtypeStruct((512, 512), "bfloat16"), "bias": jnp.zeros(512)}
    tx = g.stochastic_rounding(g.compress(g.adamw(1e-3), storage))
    assert g.describe(tx, params).state_bytes / (512 * 513) <= size


def test_refusals():
    with pytest.raises(ValueError, match="'int2'"):
        g.compress(g.adam(0.1), "int2")
    with pytest.raises(ValueError, match="Optax"):
        g.compress(optax.adam(0.1), "int8")
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: first_update(g.compress(g.adam(0.1), "int8"), x).sum())(jnp.ones(SHAPE))


@pytest.mark.parametrize("add", [g.apply_updates, optax.apply_updates, jnp.add])
@pytest.mark.parametrize(
    ("dtype", "start", "rate"),
    [("bfloat16", 1, 1e-4), ("float16", 1, 1e-4), ("float16", 4e-5, 4e-9)],
)
def test_stochastic_rounding_is_unbiased(dtype, start, rate, add):
    tx, params = (
        g.chain(g.stochastic_rounding(g.sgd(2 * rate)), g.scale(0.5)),
        jnp.full(SHAPE, start, dtype),
    )

    def body(_, carry):
        updates, state = tx.update(jnp.ones(SHAPE), carry[1], carry[0])
        return add(carry[0], updates), state

    final, state = jax.lax.fori_loop(0, 1000, body, (params, tx.init(params)))
    assert_close((np.float64(params) - np.float64(final)).mean(), 1000 * rate, 0.01, atol=0)
    assert state["master"] is None


def test_stochastic_rounding_is_seeded():
    params = random_tree({"a": SHAPE}, "bfloat16")
    params["b"] = params["a"]
    runs = [
        first_update(g.stochastic_rounding(g.sgd(1e-3), seed), params, params) for seed in (0, 0, 1)
    ]
    assert_same(runs[0], runs[1])
    assert np.any(runs[0]["a"] != runs[2]["a"]) and np.any(runs[0]["a"] != runs[0]["b"])


def test_random_bits_are_uniform_and_uncorrelated():
    def draw(step, path, stream):
        seed = rounding.leaf_seeds(jnp.int32(step), 0, [path])[path].value()
        return (
            np.float64(rounding.random_bits((256, 257), seed, rounding.name_hash(stream))) / 2**32
        )

    base = draw(0, "a", "m")
    others = [draw(1, "a", "m"), draw(0, "b", "m"), draw(0, "a", "v")]
    draws = np.array([base, np.roll(base, 1, 0), np.roll(base, 1, 1), *others]).reshape(6, -1)
    assert_close(np.corrcoef(draws), np.eye(6), 0, atol=0.02)
    assert_close(np.histogram(base, 16)[0] / base.size, np.full(16, 1 / 16), 0.06, atol=0)


def everything():
    inner = g.chain(g.clip_by_global_norm(1.0), g.adamw(1e-2, mask="large"))
    return g.accumulate(
        g.skip_nonfinite(g.stochastic_rounding(g.compress(g.packed(inner), "int8"))), 2
    )


def test_all_of_them_together():
    tx, params = everything(), random_tree({"large": SHAPE, "a": (3,), "b": (5,)}, "bfloat16")
    now, state = params, tx.init(params)
    for size in [1, 1, jnp.nan, 1] + [1] * 20:
        now, state = step(tx, now, state, jax.tree.map(lambda p, s=size: s * jnp.ones_like(p), now))
    assert_finite(now)
    assert (state["step"], state["skipped_steps"]) == (11, 1)
    assert_close(
        (np.float64(params["large"]) - np.float64(now["large"])).mean(), 0.11, 0.03, atol=0
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("tx", [everything(), g.adamw(0.1), g.muon(0.1), g.dion3(0.1), g.soap(0.1)])
def test_lowers_for_accelerators(tx, platform):
    params = random_tree({"large": SHAPE, "a": (3,), "b": (5,)}, "bfloat16")
    exported = jax.export.export(jax.jit(tx.update), platforms=[platform])(
        params, tx.init(params), params
    )
    assert exported.platforms == (platform,)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_fine_rows_are_unbiased_and_less_noisy(size):
    x = jnp.tile(random_tree((64, 256)) * size, (100, 1, 1))
    errors = [
        np.float64(codecs.decode(codecs.convert(x, INT8, fine)) - x) / size
        for fine in (False, True)
    ]
    assert errors[1].std() < 0.4 * errors[0].std()
    assert np.abs(errors[1]).max() < 0.13
    assert errors[1].mean(0).std() < 0.12 * errors[1].std()  # 0.1 for 100 independent roundings


def test_fine_rows_decode_as_documented():
    codes, top = np.array([[0, 127, 95, 127 + 128]], np.uint8).view(np.int8), 127 * 8  # 1.0
    lowest = 2.0**-4 * (1 + 1 / 32)
    decoded = codecs.decode(codecs.Slot(jnp.array(codes), jnp.array([-top - 4096], jnp.int16)))
    assert_close(decoded, [[0, 1 - lowest, 0.5 - lowest, lowest - 1]], 0)


def test_only_an_orthogonalized_momentum_gets_fine_rows():
    params = random_tree({"embedding": SHAPE, "hidden": SHAPE})
    tx = g.compress(g.muon(0.1), "int8")
    _, state = step(tx, params, tx.init(params), params)
    for each in (state, g.carry_over(g.muon(0.1).init(params), tx, params)):
        scales = {key: x for key, x in each.items() if key.endswith(":scales")}
        fine = {key for key, x in scales.items() if (min(x.values()) <= -4096).all()}
        assert len(scales) == 3 and fine == {"matrix/m/momentum:scales"}


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - set(LEFT_OUT.split())))
def test_every_optimizer_keeps_its_largest_step_and_its_distance(name):
    """The gradients have a mean of 0, 1 and 30 deviations."""
    tx, shape = OPTIMIZERS[name](1e-3), (16, 272)
    pool = np.asarray(random_tree((7 * 200 + np.prod(shape),)))

    def run(tx, mean):
        def body(carry, index):
            noise = jax.lax.dynamic_slice_in_dim(pool, index * 7, np.prod(shape)).reshape(shape)
            params, state = step(tx, *carry, {"kernel": mean + noise}, **EXTRA)
            return (params, state), jnp.abs(params["kernel"] - carry[0]["kernel"]).max()

        start = {"kernel": 0.1 * random_tree(shape, seed=1)}
        (end, _), largest = jax.lax.scan(body, (start, tx.init(start)), jnp.arange(200))
        return largest.max(), jnp.linalg.norm(end["kernel"] - start["kernel"])

    def outcomes(tx):
        return np.array(jax.lax.map(functools.partial(run, tx), jnp.array([0.0, 1.0, 30.0])))

    exact = outcomes(tx)
    for storage in ["int8"] + ["bfloat16"] * (name in SUBTRACTING):
        largest, distance = outcomes(g.compress(tx, storage)) / exact
        # Orthogonalizing magnifies the noise that lies under a gradient of almost rank 1.
        allowed = [0.03, 0.08, 0.3] if name in ("muon", "dion3") else 0.04
        assert np.all(largest < [1.25, 1.4, 1.8]) and np.all(abs(distance - 1) < allowed), storage
    largest, distance = outcomes(g.compress(tx, "int4")) / exact
    assert np.all(largest < 3.2) and np.all(abs(distance - 1) < 0.33)
