"""Under `gradtx.optax` the state is Optax's own, and so is every step."""

import functools
import inspect
import io
import pickle
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax as real
import orbax.checkpoint as ocp
import pytest
from flax import serialization
lazy from flax import nnx

import gradtx
import gradtx.optax as switched
from gradtx.optax import computed, natives
from tests.support import assert_close, assert_same, random_tree

SHAPES = {"a": {"kernel": (4, 4), "bias": (4,)}, "b": (2, 4, 4), "c": (1,)}
PARAMS, STREAM = random_tree(SHAPES), [random_tree(SHAPES, seed=seed) for seed in range(1, 7)]
MASK, LABELS = (
    {"a": {"kernel": True, "bias": False}, "b": True, "c": False},
    {"a": "x", "b": "y", "c": "y"},
)
RATE = real.linear_schedule(0.2, 0.05, 8)
REQUIRED = {"learning_rate": RATE, "step_size_fn": RATE, "base_optimizer": real.sgd(RATE)}


def constructor(name):
    def build(optax):
        function = getattr(optax, name, None) or getattr(optax.contrib, name)
        needed = (
            n for n, x in inspect.signature(function).parameters.items() if x.default is x.empty
        )
        is_plain = name in ("sm3", "schedule_free_sgd", "schedule_free_adamw")
        return function(*(0.5 if is_plain else REQUIRED.get(each, 0.5) for each in needed))

    return build


def clipped(o):
    return o.chain(o.clip_by_global_norm(1.0), o.adamw(RATE, weight_decay=RATE, mask=MASK))


def muon_axes(o):
    numbers = {"a": {"kernel": o.contrib.MuonDimensionNumbers(), "bias": None}, "c": None}
    numbers["b"] = o.contrib.MuonDimensionNumbers(1, 2)
    options = {"weight_decay": 0.1, "adam_learning_rate": lambda t: 0.1 / (t + 1)}
    return o.contrib.muon(RATE, muon_weight_dimension_numbers=numbers, **options)


OPTIMIZERS = {name: constructor(name) for name in natives.NATIVES} | {
    "clipped": clipped,
    "factored": lambda o: o.adafactor(RATE, 2, momentum=0.5, weight_decay_rate=0.1),
    "centered": lambda o: o.rmsprop(
        RATE, eps=0.01, centered=True, momentum=0.5, bias_correction=True
    ),
    "lars with masks": lambda o: o.lars(RATE, 0.1, MASK, 0.5, trust_ratio_mask=lambda p: MASK),
    "nesterov": lambda o: o.sgd(RATE, 0.9, nesterov=True),
    "muon with axes": muon_axes,
    "guard": lambda o: o.apply_if_finite(clipped(o), 2),
    "windows": lambda o: o.MultiSteps(clipped(o), 2),
    "sums": lambda o: o.MultiSteps(o.adam(RATE), lambda step: step + 1, use_grad_mean=False),
    "rare muon": lambda o: o.apply_if_finite(o.MultiSteps(o.contrib.muon(RATE), 2), 1),
    "groups": lambda o: o.partition({"x": clipped(o), "y": o.sgd(RATE, 0.5)}, LABELS),
    "masked": lambda o: o.chain(o.masked(o.scale_by_adam(), MASK), o.scale(-0.1)),
    "selective": lambda o: o.selective_transform(o.adam(RATE), freeze_mask=MASK),
    "named": lambda o: o.named_chain(("z", o.scale_by_rms()), ("a", o.sgd(RATE, 0.5))),
    "injected": lambda o: o.MultiSteps(o.inject_hyperparams(o.adamw)(RATE, b1=0.5), 2),
}
# gradtx's own wrappers would count these steps differently, or refuse them.
ONLY_SWITCHED = {
    "after windows": lambda o: o.chain(
        o.scale_by_schedule(RATE), o.MultiSteps(o.sgd(1.0), 4), o.ema(0.5)
    ),
    "skipping": lambda o: o.MultiSteps(
        o.adam(RATE), 2, True, lambda u, *_, **__: (u["c"][0] > 0, ())
    ),
    "masked windows": lambda o: o.masked(o.MultiSteps(o.adam(RATE), 2), MASK),
    "conditional": lambda o: o.conditionally_mask(o.adam(RATE), lambda step: step % 2 == 0),
    "ascent": lambda o: o.chain(o.adam(-0.1), o.add_decayed_weights(0.1)),
    "mu_dtype": lambda o: o.adam(RATE, mu_dtype=jnp.bfloat16),
    "smooth lion": lambda o: o.chain(o.scale_by_lion(mode="smooth"), o.zero_nans()),
}
ALL = OPTIMIZERS | ONLY_SWITCHED


def outline(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


@functools.cache
def compiled(build, library):
    return jax.jit(real.with_extra_args_support(build(library)).update)


def run(libraries, build, params=PARAMS, stream=STREAM, state=None, between=lambda state: state):
    state = build(libraries[0]).init(params) if state is None else state
    for at, grads in enumerate(stream):
        optax = libraries[at % len(libraries)]
        updates, state = compiled(build, optax)(grads, between(state), params, value=3.0)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("name", ALL)
def test_a_run_can_change_libraries_at_every_step(name):
    build = ALL[name]
    expected, result = run([real], build), run([switched, switched, real], build)
    assert outline(result) == outline(expected)
    assert_close(result, expected, 2e-3 if "muon" in name else 1e-4)
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), PARAMS)
    first, tx = jax.eval_shape(build(real).init, narrow), build(switched)
    updates, state = jax.eval_shape(tx.update, narrow, first, narrow, value=narrow["c"][0])
    assert outline(jax.eval_shape(tx.init, narrow)) == outline(state) == outline(first)
    assert outline(updates) == outline(narrow)


@pytest.mark.parametrize(
    "name", sorted(OPTIMIZERS.keys() - natives.NOT_COMPUTED - natives.ONLY_COMPRESSED)
)
def test_gradtx_computes_it(name):
    tx = OPTIMIZERS[name](switched)
    state = jax.eval_shape(tx.init, PARAMS)
    with mock.patch.object(computed.HandedThrough, "update", autospec=True) as handed:
        handed.side_effect = lambda part, updates, state, *_: (
            jax.tree.map(jnp.zeros_like, updates),
            state,
        )
        jax.eval_shape(tx.update, PARAMS, state, PARAMS)
    assert {call.args[0].name for call in handed.call_args_list} <= {"set_to_zero"}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_from_optax_continues_it_with_gradtxs_own_state(name):
    build = OPTIMIZERS[name]
    params, state = run([real], build, stream=STREAM[:3])
    native = gradtx.chain(build(switched))
    # Flax cannot save the OrderedDict of named_chain.
    restored = (
        state if name == "named" else serialization.msgpack_restore(serialization.to_bytes(state))
    )
    converted = gradtx.from_optax(restored, native, params)
    result = run([gradtx], lambda _: gradtx.to_optax(native), params, STREAM[3:], converted)[0]
    assert_close(result, run([real], build, params, STREAM[3:], state)[0], 3e-3)
    assert_same(gradtx.from_optax(restored, build(switched), params), state)


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder, state, force=True)
        saver.wait_until_finished()
        return saver.restore(folder, jax.tree.map(jnp.zeros_like, state))


def through_equinox(state, _):
    eqx.tree_serialise_leaves(file := io.BytesIO(), state)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), state)


SAVERS = [through_orbax, through_equinox, lambda state, _: pickle.loads(pickle.dumps(state))]
SAVERS += [lambda state, _: serialization.from_bytes(state, serialization.to_bytes(state))]


@pytest.mark.parametrize("saver", SAVERS)
def test_checkpoints_cross_in_both_directions(saver, tmp_path):
    def build(o):
        return o.apply_if_finite(o.MultiSteps(OPTIMIZERS["groups"](o), 2), 3)

    result = run([real, switched, switched], build, between=lambda x: saver(x, tmp_path / "state"))
    assert_close(result, run([real], build), 1e-4)


@pytest.mark.nnx
def test_nnx_resumes_its_moments_from_a_partial_restore(tmp_path):
    def start(optax):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    model, optimizer = start(real)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", nnx.state(optimizer))
    model, optimizer = start(switched)
    arguments = ocp.args.PyTreeRestore(nnx.state(optimizer), partial_restore=True)
    nnx.update(optimizer, ocp.PyTreeCheckpointer().restore(tmp_path / "saved", arguments))
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    assert_close(nnx.state(optimizer)["opt_state"][0]["mu"]["bias"][...], [0.09, 0.09])


def test_each_stage_keeps_its_own_count_and_edits_count():
    def program(o):
        tx = o.inject_hyperparams(o.adam)(o.linear_schedule(1.0, 0.0, 10))
        state = run([o], lambda _: tx, 0.0, [1.0] * 9)[1]
        fresh = tx.update(1.0, state._replace(inner_state=tx.init(0.0).inner_state))[0]
        tx = o.adam(o.linear_schedule(1.0, 0.0, 10))
        by_hand = o.ScaleByAdamState(jnp.int32(0), 0.0, 0.0), o.ScaleByScheduleState(jnp.int32(5))
        state = real.tree.set(tx.update(1.0, by_hand)[1], mu=jnp.float32(0))
        return fresh, tx.update(1.0, by_hand)[0], tx.update(1.0, state)[0]

    assert_close(program(switched), program(real), 1e-4)
    assert_close(program(switched)[:2], (-0.1, -0.5), 1e-4)


def test_a_users_stage_sees_what_it_would_in_optax():
    def program(o):
        seen = []
        spy = real.stateless(lambda updates, _: seen.append(outline(updates)) or updates)
        tx = o.partition({"x": o.chain(o.scale_by_adam(), spy), "y": o.identity()}, LABELS)
        narrow = jax.tree.map(lambda x: x.astype("bfloat16"), PARAMS)
        tx.update(narrow, tx.init(narrow), narrow)
        return seen

    assert program(switched) == program(real)


@pytest.mark.parametrize(
    "program",
    [
        lambda o: o.join_schedules([o.constant_schedule(1.0), RATE], [2, 200])(5),
        lambda o: jnp.isnan(o.adam(0.1, b2=1.0).update(1.0, real.adam(0.1).init(1.0))[0]),
        lambda o: o.sgd(lambda t: 1.0 if t < 2 else 0.5).update(
            jnp.ones(()), real.sgd(RATE).init(1.0)
        )[0],
        lambda o: o.sgd(jnp.arange(3.0)).update(jnp.ones(3), real.sgd(1.0).init(1.0))[0],
        lambda o: o.adam(0.1).update(jnp.ones(()), real.adam(0.1).init(jnp.ones(3)))[0],
        lambda o: o.scale(2).update({"n": jnp.int32(3)}, None)[0],
    ],
)
def test_it_accepts_what_optax_accepts(program):
    assert_close(program(switched), program(real))


def test_norms_and_squares_do_not_overflow():
    huge, tx = jnp.array([3e19, 4e19]), switched.adam(1.0)
    assert_close(switched.clip_by_global_norm(1.0).update(huge, None)[0], [0.6, 0.8])
    assert_close(tx.update(huge, tx.init(huge))[0], [-1, -1], 1e-4)


@pytest.mark.parametrize("passes_params", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        lambda o: o.sgd(1e-3),
        lambda o: o.sgd(1e-5, 0.99),
        lambda o: o.chain(o.clip_by_global_norm(1.0), o.adam(1e-3)),
        lambda o: o.inject_hyperparams(o.adam)(1e-3),
        lambda o: o.MultiSteps(o.amsgrad(1e-3), 2),
        lambda o: o.rprop(1e-3, 1.0, 1.0),
    ],
)
def test_bfloat16_trains_as_float32_does_in_optaxs_own_bytes(build, passes_params):
    def distance(optax, dtype):
        def body(carry, _):
            params, state = carry
            updates, state = tx.update(ones, state, params if passes_params else None)
            return (optax.apply_updates(params, updates), state), None

        tx, ones = build(optax), jnp.ones(2048, dtype)
        return 1 - jax.lax.scan(body, (ones, tx.init(ones)), length=400)[0][0].astype(float).mean()

    assert_close(distance(switched, "bfloat16"), distance(real, "float32"), 0.05, atol=0)


@pytest.mark.parametrize("storage", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("build", "bytes_in_float32"),
    [
        (lambda o: o.inject_hyperparams(o.adamw)(0.1), 8),
        (lambda o: o.chain(o.clip(1.0), o.scale_by_lion(), o.scale(-0.01)), 4),
        (lambda o: o.apply_if_finite(o.contrib.muon(0.1), 3), 4),
    ],
)
def test_compress_keeps_optaxs_layout(build, bytes_in_float32, storage):
    params, stream = random_tree((96, 96)), [random_tree((96, 96), seed=n) for n in (1, 2, 3)]
    tx = gradtx.compress(build(switched), storage)
    assert (
        isinstance(tx, real.GradientTransformationExtraArgs)
        and pickle.loads(pickle.dumps(tx)) == tx
    )
    expected, plain = run([real], build, params, stream)
    result, state = run([switched], lambda _: tx, params, stream)
    assert type(state) is type(plain) and getattr(state, "hyperparams", 0) == getattr(
        plain, "hyperparams", 0
    )
    size = sum(x.nbytes for x in jax.tree.leaves(state)) / params.size
    assert_close(size, bytes_in_float32 * jnp.dtype(storage).itemsize / 4, 0.05)
    assert np.linalg.norm(result - expected) < 0.2 * np.linalg.norm(expected - params)
    converted = gradtx.carry_over(plain, tx, params)
    assert outline(converted) == outline(state)
    assert_close(gradtx.carry_over(converted, build(switched), params), plain, 0.15, atol=0.01)


@pytest.mark.parametrize("name", ["guard", "injected", "factored", "windows"])
def test_update_in_backward_keeps_optaxs_state(name):
    def loss(p):
        x = jax.lax.scan(
            lambda x, w: (jnp.tanh(x @ w), None), p["a"]["kernel"] + p["a"]["bias"], p["b"]
        )[0]
        return (p["c"] * x).sum()

    tx, theirs = OPTIMIZERS[name](switched), OPTIMIZERS[name](real)
    trainer, ours, expected = (
        gradtx.update_in_backward(tx, loss, donate=False),
        *[(PARAMS, tx.init(PARAMS))] * 2,
    )
    assert trainer.describe(*ours).by_layer == {"b": 0}
    for _ in range(2):
        ours, (updates, state) = (
            trainer.step(*ours)[:2],
            jax.jit(theirs.update)(jax.grad(loss)(expected[0]), *expected[::-1]),
        )
        expected = real.apply_updates(expected[0], updates), state
    assert_close(ours, expected, 1e-3)


def test_it_is_a_value():
    def build(rate):
        return switched.chain(
            switched.contrib.adopt(switched.linear_schedule(rate, 0.0, 9)),
            switched.MultiSteps(switched.clip(1.0), 2).gradient_transformation(),
        )

    assert switched.adam(0.1) == switched.adam(0.1) != switched.adam(0.2)
    assert hash(switched.adam(0.1)) == hash(switched.adam(0.1))
    copied = pickle.loads(pickle.dumps(build(0.1)))
    assert_same(run([switched], lambda _: copied), run([switched], lambda _: build(0.1)))
