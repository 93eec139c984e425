"""Checkpoints, carrying state over, and coming from Optax."""

import itertools

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx as g
from tests.fixtures import format_1
from tests.support import assert_close, assert_same, random_tree, scan

SHAPES = {
    "large": (64, 128),
    "a": {"kernel": (4, 4), "bias": (4,)},
    "b": {"kernel": (4, 4), "bias": (4,)},
}
PARAMS, STREAM = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=5)
ADAMW = g.adamw(g.linear_schedule(0.01, 0.0, 20))


def through_orbax(tree, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", target)


def through_msgpack(tree, target, folder):
    data = serialization.to_bytes(tree)
    return (
        serialization.msgpack_restore(data)
        if target is None
        else serialization.from_bytes(target, data)
    )


@pytest.mark.parametrize("through", [through_orbax, through_msgpack])
@pytest.mark.parametrize("name", ["plain", "compact", "groups"])
def test_a_resumed_run_is_bit_identical(name, through, tmp_path):
    tx, params, stream = format_1.OPTIMIZERS[name], format_1.PARAMS, format_1.STREAM
    halfway = scan(tx, params, stream)
    restored = through(halfway, (params, tx.init(params)), tmp_path)
    assert_same(
        scan(tx, restored[0], stream, restored[1]), scan(tx, halfway[0], stream, halfway[1])
    )


def test_adding_and_removing_stages():
    params, state = scan(ADAMW, PARAMS, STREAM)
    more = g.skip_nonfinite(
        g.chain(g.clip_by_global_norm(1e9), g.named("new", g.trace(0.0)), ADAMW)
    )
    continued = scan(more, params, STREAM, g.carry_over(state, more, params))
    expected = scan(ADAMW, params, STREAM, state)
    assert_close(continued[0], expected[0])
    assert_close(
        g.carry_over(continued[1], ADAMW, params, drop=["new/*", "skipped_steps"]), expected[1]
    )


LAYOUTS = [
    ADAMW,
    g.packed(ADAMW),
    g.compress(ADAMW, "bfloat16"),
    g.compress(g.packed(ADAMW), "int8"),
]


@pytest.mark.parametrize("through", [through_orbax, through_msgpack])
def test_conversion_between_layouts(through, tmp_path):
    params, plain = scan(ADAMW, PARAMS, STREAM)
    for index, (first, second) in enumerate(itertools.pairwise(LAYOUTS * 2)):
        (folder := tmp_path / str(index)).mkdir()
        saved = through(g.carry_over(plain, first, params), None, folder)
        converted = g.carry_over(saved, second, params)
        assert jax.tree.map(jax.typeof, converted) == jax.tree.map(jax.typeof, second.init(params))
        assert_close(
            g.carry_over(converted, ADAMW, params), plain, 0.14 if index else 0.0, atol=1e-5
        )


def test_stacked_buffers_of_other_shapes_convert():
    tx = g.adafactor(0.1, min_dim_size_to_factor=2)
    _, packed = scan(g.packed(tx), PARAMS, STREAM)
    assert_close(g.carry_over(packed, tx, PARAMS), scan(tx, PARAMS, STREAM)[1])


def test_carry_over_refusals():
    with pytest.raises(ValueError, match=r"\(64, 128\) at 'large'.*\(2, 2\)"):
        g.carry_over(ADAMW.init(PARAMS), ADAMW, PARAMS | {"large": jnp.ones((2, 2))})
    with pytest.raises(ValueError, match=r"gradtx\.named"):
        g.carry_over(g.trace(0.9).init(1.0), g.chain(g.trace(0.1), g.trace(0.9)), 1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.adam(0.01),
        lambda lib: lib.chain(
            lib.clip_by_global_norm(1.0), lib.adamw(lib.linear_schedule(0.1, 0.0, 20))
        ),
        lambda lib: lib.nadamw(0.01, mask={"large": True, "a": False, "b": False}),
        lambda lib: lib.sgd(0.01, 0.9, nesterov=True),
        lambda lib: lib.sgd(lib.linear_schedule(0.1, 0.0, 20)),
        lambda lib: lib.rmsprop(0.01, centered=True, momentum=0.5),
        lambda lib: lib.adagrad(0.1),
        lambda lib: lib.inject_hyperparams(lib.amsgrad)(0.01),
        lambda lib: lib.partition(
            {"x": lib.adam(0.1), "y": lib.adam(0.2)}, {"large": "x", "a": "y", "b": "y"}
        ),
    ],
)
def test_switching_from_optax_mid_run(build):
    ours, theirs = build(g), build(optax)
    params, state = scan(theirs, PARAMS, STREAM)
    result, _ = scan(ours, params, STREAM, g.from_optax(state, ours, params))
    assert_close(result, scan(theirs, params, STREAM, state)[0], 1e-4)
    restored = through_msgpack(state, None, None)
    assert_same(g.from_optax(restored, ours, params), g.from_optax(state, ours, params))


RATE = optax.linear_schedule(0.1, 0.0, 20)
LABELS = {"large": "x", "a": "y", "b": "y"}
PLATEAU = dict(factor=0.5, patience=1, accumulation_size=2)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optax.sgd(RATE), g.chain(optax.scale_by_schedule(RATE), g.scale(-1.0))),
        (optax.MultiSteps(optax.adam(RATE), 3), g.accumulate(g.adam(RATE), 3)),
        (optax.apply_if_finite(optax.adam(RATE), 3), g.skip_nonfinite(g.adam(RATE))),
        (
            optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(**PLATEAU)),
            g.chain(g.sgd(0.1), g.reduce_on_plateau(**PLATEAU)),
        ),
        (
            optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(**PLATEAU)),
            g.chain(g.sgd(0.1), optax.contrib.reduce_on_plateau(**PLATEAU)),
        ),
        (
            optax.partition({"x": optax.adam(RATE), "y": optax.sgd(RATE)}, LABELS),
            g.partition({"x": g.skip_nonfinite(g.adam(RATE)), "y": g.sgd(RATE)}, LABELS),
        ),
    ],
)
def test_counts_windows_and_cuts_come_over_from_optax(theirs, ours):
    params, state = scan(theirs, PARAMS, STREAM, value=1.0)
    result, _ = scan(ours, params, STREAM, g.from_optax(state, ours, params), value=1.0)
    assert_close(result, scan(theirs, params, STREAM, state, value=1.0)[0], 1e-4)


def test_a_lowered_rate_and_a_scalars_window_come_over_from_optax():
    state = optax.inject_hyperparams(optax.sgd)(0.1).init(jnp.ones(()))
    state.hyperparams["learning_rate"] = 1e-3
    tx = g.inject_hyperparams(g.sgd)(0.1)
    assert_close(tx.update(1.0, g.from_optax(state, tx, 1.0))[0], -1e-3)
    theirs, tx = optax.MultiSteps(optax.sgd(1.0), 2), g.accumulate(g.sgd(1.0), 2)
    _, state = theirs.update(jnp.float32(3), theirs.init(jnp.ones(())))
    assert tx.update(1.0, g.from_optax(state, tx, 1.0))[0] == -2


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (optax.sgd(0.1), g.adam(0.1), "needs a momentum"),
        (optax.adam(0.1), g.sgd(0.1), "would drop"),
        (optax.rprop(0.1), g.rprop(0.1), "does not know"),
        (optax.sgd(0.1), g.sgd(lambda step: 0.1), "step="),
        (optax.inject_hyperparams(optax.sgd)(1e-3), g.sgd(0.1), "learning_rate=0.001"),
        (optax.sgd(0.1), g.chain(optax.scale_by_adam()), "scale_by_adam"),
        (optax.MultiSteps(optax.adam(0.1), 2), g.adam(0.1), "acc_grads"),
    ],
)
def test_from_optax_refusals(theirs, ours, message):
    with pytest.raises(ValueError, match=message):
        g.from_optax(theirs.init(PARAMS), ours, PARAMS)


def test_a_cooldown_starts_now_or_is_refused():
    params, cooldown = jnp.ones(2), g.linear_schedule(1.0, 0.0, 4)
    state = scan(g.adamw(1.0), params, jnp.ones((5, 2)))[1]
    with pytest.raises(ValueError, match=r"join_schedules\(\[the old one, this one\], \[5\]\)"):
        g.carry_over(state, g.adamw(cooldown), params)
    tx = g.adamw(g.join_schedules([g.constant_schedule(1.0), cooldown], [5]))
    state = scan(tx, params, jnp.ones((4, 2)), g.carry_over(state, tx, params))[1]
    assert state["learning_rate"] == 0.25
    assert_same(g.carry_over(state, tx, params), state)  # a run that ends as planned still opens
