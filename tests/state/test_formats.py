"""States that released versions saved."""

import pickle

import jax
import numpy as np
import pytest
from flax import serialization

import gradtx as g
from gradtx import trees
from gradtx.storage import codecs, layouts
from tests.fixtures import format_1, format_2, format_3, format_3_galore
from tests.support import assert_close, assert_same, scan

CASES = [(each, name) for each in (format_1, format_2, format_3) for name in each.OPTIMIZERS]
IDS = [f"{each.FILE.stem}-{name}" for each, name in CASES]
# These keep more bits or fewer than they did, so their next steps differ by that noise.
RECODED = {"int8 centered", "int8 accumulation"}


def load(fixture, name):
    saved = serialization.msgpack_restore(fixture.FILE.read_bytes())[name]
    params = trees.replace(fixture.PARAMS, trees.present(saved["params"]))
    return fixture.OPTIMIZERS[name], params, saved


def assert_goes_on(fixture, tx, params, state, expected):
    result, _ = scan(tx, params, fixture.STREAM, state, **format_2.EXTRA)
    for path, want in trees.present(expected).items():
        have, start = (np.float64(trees.present(tree)[path]) for tree in (result, params))
        # Not equality: one fused multiply-add more or less may tip a stochastic rounding.
        assert np.linalg.norm(have - np.float64(want)) <= 0.05 * np.linalg.norm(have - start), path


@pytest.mark.parametrize(("fixture", "name"), CASES, ids=IDS)
def test_carry_over_opens_it_whole(fixture, name):
    tx, params, saved = load(fixture, name)
    state = g.carry_over(saved["state"], tx, params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    buffers = (key for key, buffer in tx.init.stage.names.items() if buffer)
    for key in () if name == "late optax" else buffers:
        old, new = (
            layouts.expand(each, key, trees.flatten(params)) for each in (saved["state"], state)
        )
        decoded = ({path: codecs.decode(slot) for path, slot in x.items()} for x in (new, old))
        assert_close(*decoded, 2**-7 if key == "mean_gradient" else 0, atol=0)
    if name not in RECODED or fixture is format_3:
        assert_goes_on(fixture, tx, params, state, saved["later"])


@pytest.mark.parametrize("name", ["int8 muon", "groups", "loss scale", "spikes", "optax"])
def test_format_3_goes_on_from_flax_with_no_migration(name):
    tx, params, saved = load(format_3, name)
    state = serialization.from_state_dict(tx.init(params), saved["state"])
    assert_goes_on(format_3, tx, params, state, saved["later"])


@pytest.mark.parametrize(
    ("fixture", "name"), [(format_1, "plain"), (format_2, "late"), (format_2, "int8 centered")]
)
def test_earlier_formats_ask_for_it(fixture, name):
    tx, params, saved = load(fixture, name)
    with pytest.raises(ValueError, match="carry_over"):
        tx.update(params, serialization.from_state_dict(tx.init(params), saved["state"]), params)


@pytest.mark.parametrize("name", format_3.SWITCHED)
def test_a_switched_state_of_format_3_becomes_optaxs(name):
    tx, start = format_3.SWITCHED[name], format_3.switched_params(name)
    saved = serialization.msgpack_restore(format_3.FILE.read_bytes())["switched"][name]
    params = trees.replace(start, trees.present(saved["params"]))
    state = g.carry_over(saved["state"], tx, params)
    assert jax.tree.map(jax.numpy.shape, state) == jax.tree.map(jax.numpy.shape, tx.init(params))
    result, _ = scan(tx, params, format_3.SWITCHED_STREAM, state, **format_2.EXTRA)
    assert_close(result, saved["later"], 0.05 if name.endswith("bfloat16") else 1e-3)
    for pickled in filter(None, [pickle.loads(format_3.PICKLE.read_bytes()).get(name)]):
        assert_same(g.carry_over(pickled, tx, params), state)


def test_the_late_counts_are_not_dropped():
    _, params, saved = load(format_2, "late")
    with pytest.raises(ValueError, match="bias_correction:from_3"):
        g.carry_over(saved["state"], format_2.small(g.radam(0.2)), params)


def test_an_old_average_is_still_evaluated():
    tx, params, saved = load(format_2, "average")
    expected = saved["state"]["average"]["a"]["kernel"].astype("bfloat16")
    for state in (saved["state"], g.carry_over(saved["state"], tx, params)):
        assert_same(g.eval_params(state, params)["a"]["kernel"], expected)


@pytest.mark.parametrize("tx", [g.lars(0.1), g.rmsprop(0.01, momentum=0.9)])
def test_an_old_momentum_of_steps_opens_with_no_option(tx):
    params, state = scan(tx, format_2.PARAMS, format_2.STREAM)
    old = {key.removesuffix("_of_steps"): x for key, x in state.items()}
    assert_same(g.carry_over(old, tx, params), state)


def test_a_momentum_of_gradients_is_not_taken_for_one():
    params, state = scan(g.sgd(0.1, 0.9), format_2.PARAMS, format_2.STREAM)
    with pytest.raises(ValueError, match=r"rename=\{'trace': 'trace_of_steps'\}"):
        g.carry_over(state, g.lars(0.1), params)
    renamed = g.carry_over(state, g.lars(0.1), params, rename={"trace": "trace_of_steps"})
    assert_same(renamed["trace_of_steps"], state["trace"])


def test_galores_longer_sides_and_stacks_keep_their_momentum():
    saved = serialization.msgpack_restore(format_3_galore.FILE.read_bytes())
    tx, params = format_3_galore.OPTIMIZER, format_3_galore.PARAMS
    state = g.carry_over(saved, tx, params)
    old, new = (
        [x[f"low_rank/{key}"] for key in ("projector", "m/momentum")] for x in (saved, state)
    )
    assert_close(new[1]["tall"] @ new[0]["tall"].T, old[0]["tall"] @ old[1]["tall"])
    assert_close(new[0]["wide"] @ new[1]["wide"], old[1]["wide"] @ old[0]["wide"].T)
    assert_close(new[1]["stack"], new[0]["stack"].mT @ saved["full/m/momentum"]["stack"])
    assert_same(state["low_rank/m/bias_correction"][1], saved["full/m/bias_correction"][1])
    assert_same(state["full/m/momentum"]["bias"], saved["full/m/momentum"]["bias"])
    moved = scan(tx, params, format_3_galore.STREAM, state)[0]
    assert all(0.01 < abs(moved[name] - x).max() < 2 for name, x in params.items())


@pytest.mark.parametrize("name", ["int8 muon", "int8 centered"])
def test_int8_loaded_into_a_plain_optimizer_is_an_error(name):
    tx, params, saved = load(format_2, name)
    plain = g.stochastic_rounding(tx.init.call.args[0].init.call.args[0])
    with pytest.raises(ValueError, match="int8"):
        plain.update(
            params, serialization.from_state_dict(plain.init(params), saved["state"]), params
        )
