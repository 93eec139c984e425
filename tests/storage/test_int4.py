"""The 4-bit format: its codes, and its way through checkpoints and other formats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from safetensors import flax as safetensors

import gradtx as g
import gradtx.optax as switched
from gradtx.storage import codecs
from tests.support import assert_close, assert_same, mesh_of, random_tree, scan, step

INT4 = codecs.CODECS["int4"]
SHAPES = {"kernel": (48, 256), "odd": (100, 65), "narrow": (600, 8), "bias": (256,)}
PARAMS, STREAM = random_tree(SHAPES), random_tree(SHAPES, steps=4, seed=1)
ADAMW = g.adamw(1e-2)
SMALL = g.compress(ADAMW, "int4")


def restored(x):
    return np.float64(codecs.decode(codecs.convert(x, INT4)))


def test_codes_decode_as_documented():
    codes = np.uint8([*range(16), *reversed(range(16))])
    values = jnp.array([codes[::2] | codes[1::2] << 4] * 2)
    decoded = codecs.decode(codecs.Slot(values, jnp.int16([[-127 * 128], [127 * 2]])))  # both 1.0
    k = np.arange(8)
    signed = np.append(k * (k + 5) / 84, -k * (k + 5) / 84)
    unsigned = np.array([2.0 ** (n // 2) * (1 + n % 2 / 2) for n in range(-15, 1)])
    assert_close(decoded, [np.append(row, row[::-1]) for row in (signed, unsigned)], 1e-6)


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_rounding_is_unbiased_within_the_range(size):
    for row in (np.linspace(-1, 0.9, 64), np.geomspace(0.01, 1, 64)):
        result = restored(jnp.tile(np.float32(row * size), (10_000, 1))) / size
        assert_close(result.mean(0), row, 0.01, atol=0.003 * (row.min() < 0))
        widest_gap = 18.2 / 84 if row.min() < 0 else row / 2
        assert np.all(np.abs(result - row) <= widest_gap)


def test_a_second_moment_never_becomes_zero_and_zero_stays_zero():
    assert restored(jnp.float32([np.geomspace(1e-30, 1, 64)])).min() > 2.0**-8
    assert not restored(jnp.zeros((3, 64))).any()


def test_an_outlier_or_a_nan_stays_in_its_block():
    x = random_tree((2, 256))
    result = restored(x.at[0, 0].set(1e9).at[1, 0].set(jnp.nan))
    assert_same(result[:, 128:], restored(x)[:, 128:])
    assert not np.isfinite(result[1, 0])


def test_what_does_not_fit_stays_wider_and_describe_says_so():
    dtypes = {path: x.dtype.name for path, x in SMALL.init(PARAMS)["m/momentum"].items()}
    assert dtypes == {"kernel": "uint8", "odd": "int8", "narrow": "bfloat16", "bias": "float32"}
    description = g.describe(SMALL, {"kernel": jax.ShapeDtypeStruct((512, 512), "float32")})
    assert description.state_bytes / 512**2 < 1.04 and "int4" in str(description)


def test_it_resumes_exactly_through_flax_and_safetensors(tmp_path):
    params, state = scan(SMALL, PARAMS, STREAM)
    arrays = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    safetensors.save_file(arrays, tmp_path / "state")
    arrays, saved = safetensors.load_file(tmp_path / "state"), serialization.to_bytes(state)
    for each in (
        jax.tree.map_with_path(lambda path, _: arrays[jax.tree_util.keystr(path)], state),
        serialization.from_bytes(SMALL.init(PARAMS), saved),
        g.carry_over(serialization.msgpack_restore(saved), SMALL, params),
    ):
        assert_same(step(SMALL, params, each, PARAMS), step(SMALL, params, state, PARAMS))


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8"])
def test_conversion_in_both_directions(storage):
    other = g.compress(ADAMW, storage)
    params, exact = scan(ADAMW, PARAMS, STREAM)
    small = g.carry_over(g.carry_over(exact, other, params), SMALL, params)
    assert jax.tree.map(jax.typeof, small) == jax.tree.map(jax.typeof, SMALL.init(params))
    back = g.carry_over(g.carry_over(small, other, params), ADAMW, params)
    for key in ("m/momentum", "v/second_moment"):
        have, want = back[key]["kernel"], exact[key]["kernel"]
        assert jnp.linalg.norm(have - want) < 0.2 * jnp.linalg.norm(want)
    with pytest.raises(ValueError, match=r"is int4.*carry_over"):
        other.update(PARAMS, small, params)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [jax.P("x", "y"), jax.P(None, ("x", "y"))], ids=str)
def test_split_rows_give_one_devices_result(kind, spec):
    whole = random_tree([(16, 1024)] * 2)
    params, grads = jax.device_put(whole, jax.NamedSharding(mesh_of(kind), spec))

    @jax.jit
    def two_steps(params, state, grads):
        return step(SMALL, *step(SMALL, params, state, grads), grads)

    result, state = two_steps(params, SMALL.init(params), grads)
    expected = two_steps(whole[0], SMALL.init(whole[0]), whole[1])[0]
    assert np.mean(abs(np.array(result) - np.array(expected)) > 1e-5) < 1e-3
    assert state["m/momentum"].sharding.is_equivalent_to(params.sharding, 2)
    assert "all-gather" not in two_steps.lower(params, state, grads).compile().as_text()


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (g.accumulate(g.average_params(ADAMW), 2), "bfloat16, float32, int4"),
        (g.adamax(0.1), "int8"),
        (g.amsgrad(0.1), "float32, int8"),
        (g.adadelta(1.0), "bfloat16, int8"),
    ],
)
def test_an_exact_denominator_keeps_its_numerator_wider(tx, expected):
    assert g.describe(g.compress(tx, "int4"), PARAMS).rows["kernel"].stored_as == expected


def test_a_switched_optimizer_is_as_near_to_float32():
    exact = scan(ADAMW, PARAMS, STREAM)[0]["kernel"]
    params, state = scan(g.compress(switched.adamw(1e-2), "int4"), PARAMS, STREAM)
    assert sum(x.nbytes for x in jax.tree.leaves(state[0].mu["kernel"])) == 48 * (128 + 4)
    native = scan(SMALL, PARAMS, STREAM)[0]
    assert_close(*(jnp.linalg.norm(each["kernel"] - exact) for each in (params, native)), 0.05)
