"""What a piece declares decides how it is treated, and its names do not."""

import collections
import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import (
    assert_close,
    assert_same,
    first_update,
    mesh_of,
    random_tree,
    scan,
    shard,
    updates_for,
)

ONE = jnp.ones((), "bfloat16")


@pytest.mark.parametrize("name", ["step", "master", "hyperparams_2", "a:scales"])
def test_gradtxs_own_names_are_refused(name):
    with pytest.raises(ValueError, match=f"cannot keep an entry named '{name}'"):
        g.leafwise(lambda x, kept: (x, kept), {name: 0.0})


@pytest.mark.parametrize(
    ("tx", "moved"),
    [
        (g.leafwise(lambda x, lr: -lr * x, lr=1e-4), 0.15),
        (g.scale_by_schedule(lambda step: jnp.where(step > 1000, -1e-3, 0.0)), 0.499),
        (
            g.inject_hyperparams(lambda lr: g.scale(-lr))(
                lambda step: jnp.where(step > 1000, 1e-3, 0.0)
            ),
            0.499,
        ),
        (g.chain(optax.chain(optax.clip(1.0), optax.scale(-1e-4))), 0.15),
    ],
)
def test_whatever_may_be_a_step_trains_low_precision_weights(tx, moved):
    assert_close(scan(tx, ONE, jnp.ones(1500))[0], 1 - moved, 4e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: g.chain(optax.clip_by_global_norm(1.0)),
        lambda k: g.chain(optax.zero_nans(), optax.trace(0.0)),
        lambda k: g.scale(k),
        lambda k: g.scale_by_schedule(lambda step: k),
        lambda k: g.inject_hyperparams(g.scale)(1.0),
        lambda k: g.leafwise(lambda x: x, makes_step=False),
    ],
)
def test_a_direction_is_not_rounded_as_a_step(make):
    run = jax.jit(lambda k: updates_for(make(k), [ONE * 1e-3] * 6, ONE))
    assert_close(jnp.stack(run(1.0)), np.full(6, 1e-3), 2**-8, atol=0)


@pytest.mark.parametrize("in_a_fork", [False, True])
def test_a_users_second_moment_survives_a_spike(in_a_fork):
    def squares(x, v):
        return (v := 0.9 * v + 0.1 * x * x), v

    def whole(x, v):
        return x / jnp.sqrt(squares(x, v)[0]), squares(x, v)[1]

    def forked(moment):
        return g.chain(g.fork(m=g.identity(), v=moment), g.divide_by_root(0.0))

    own = forked(g.leafwise(squares, {"v": 0.0})) if in_a_fork else g.leafwise(whole, {"v": 0.0})
    results = [updates_for(tx, [1e21, 1.0]) for tx in (own, forked(g.second_moment(0.9)))]
    assert_close(*results, atol=0)
    assert results[0][1] > 0


def test_compress_takes_what_a_buffer_allows_and_says_if_that_is_nothing():
    def keeping(buffer):
        return g.compress(g.leafwise(lambda x, half: (x, half + x[:64]), {"half": buffer}), "int8")

    def zeros(param):
        return jnp.zeros_like(param[:64])

    x = random_tree((128, 128))
    tx = keeping(g.Buffer(zeros, narrowest="int8"))
    state = tx.update(x, tx.init(x))[1]
    assert state["half"]["param"].dtype == "int8"
    with pytest.warns(UserWarning, match="saves nothing.*half"):
        plain = keeping(zeros)
        assert_close(g.carry_over(state, plain, x)["half"]["param"], x[:64], 0.13, atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.packed])
def test_statistics_keywords_and_scalars(wrap):
    def rule(x, *, own, total, extra, calls):
        return x / own + total + extra + calls

    tx = g.leafwise(
        rule,
        scalars={"calls": 0},
        prepare=lambda calls: ({"calls": calls}, calls + 1),
        elementwise=True,
        own=g.Statistic("rms", over="leaf"),
        total=g.Statistic("sum", lambda x, param: x * param),
        extra=g.Keyword("extra", per_leaf=True),
    )
    grads, params, extra = (random_tree([(3,), (3,), (5,)], seed=seed) for seed in range(3))
    total = sum(x @ p for x, p in zip(grads, params, strict=True))
    expected = [
        x / np.sqrt(np.mean(x**2)) + total + e + 1 for x, e in zip(grads, extra, strict=True)
    ]
    assert_close(updates_for(wrap(tx), [grads] * 2, params, extra=extra)[1], expected)
    with pytest.raises(ValueError, match="needs extra"):
        first_update(tx, grads)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_rule_for_whole_arrays_gets_its_scalars_on_a_mesh(kind):
    def rule(x, size, limit, more):
        return jnp.where(more["on"], jnp.where(size > limit, x.cumsum(0), x), 0)

    declared = {"size": g.Statistic("norm"), "more": g.Keyword("more")}
    tx = g.leafwise(rule, limit=lambda step: 1.0 + step, **declared)
    grads = shard(random_tree(), mesh_of(kind))
    result = first_update(tx, grads, more={"on": grads["hidden"]["bias"].max() > 0})
    assert_close(result, jax.tree.map(lambda x: x.cumsum(0), random_tree()))


def test_a_rule_is_few_frames_deep():
    def rule(x):
        depths.append(sum("/gradtx/" in frame.filename for frame in inspect.stack(0)))
        return x

    depths = []
    first_update(
        g.chain(g.clip_by_global_norm(1.0), g.fork(m=g.leafwise(rule)), g.join(lambda m: m)), 1.0
    )
    assert 0 < max(depths) <= 12


def test_the_last_step_that_int32_counts():
    tx = g.chain(g.skip_nonfinite(g.identity()), g.sgd(1.0))
    update, state = tx.update(1.0, tx.init(0.0) | {"step": jnp.int32(2**31 - 1)})
    assert update == -1 and state["step"] == 2**31 - 1


def test_steps_without_params_stay_wide():
    tx = g.sgd(1e-4, 0.9)
    assert_close(tx.update(jnp.float16(1e-4), tx.init(jnp.ones(())))[0], -1e-8, 1e-3, atol=0)


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.stochastic_rounding])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_weights(dtype, wrap):
    start = jnp.array([256, 448, 2], dtype)
    result, _ = scan(wrap(g.sgd(1.0)), start, jnp.array([[0, -1e3 * (dtype[-1] == "n"), 0.5]] * 2))
    assert_same(result, [256, 448, 1])


def test_none_where_optax_allows_it():
    assert g.apply_updates({"a": None}, {"a": 1.0}) == {"a": None}
    tx, params = g.chain(optax.rmsprop(0.1)), {"a": jnp.ones(2), "b": jnp.ones(2)}
    _, before = tx.update(params, tx.init(params), params)
    updates, after = tx.update({"a": params["a"], "b": None}, before, params)
    assert updates["b"] is None and np.all(updates["a"] < 0)
    assert_same(after["chain"][0].nu["b"], before["chain"][0].nu["b"])


@pytest.mark.parametrize("params", [{}, {"a": None}, {"a": jnp.zeros(0)}, {"frozen": 1.0}])
@pytest.mark.parametrize("make", [g.prodigy, g.polyak_sgd, g.lamb, g.muon, g.lbfgs, g.ssbroyden])
def test_nothing_to_train(make, params):
    tx = g.freeze(make(1.0), lambda tree: jax.tree.map(lambda _: True, tree))
    updates = first_update(tx, params, params, value=1.0, value_fn=lambda p: 1.0)
    assert not any(np.any(x) for x in jax.tree.leaves(updates))


def test_a_literal_name_wins_over_a_glob():
    grads = {"h[0]": 1.0, "h0": 1.0}
    assert_same(first_update(g.masked(g.scale(2.0), "h[0]"), grads), {"h[0]": 2, "h0": 1})


def test_an_argument_that_nothing_reads_is_an_error():
    with pytest.raises(TypeError, match=r"no argument 'decya'.*'decay'"):
        g.leafwise(lambda x, decay=0.5: decay * x, decya=0.9)
    with pytest.raises(TypeError, match=r"takes \*\* keywords"):
        g.leafwise(lambda x, **options: x, decay=0.9)


def test_annotations_that_only_a_type_checker_can_read():
    def halved(x: Missing, decay: Missing) -> Missing:  # noqa: F821
        return decay * x

    type Unknown = Missing  # noqa: F821
    type Rate = g.extend.Decay | None

    @g.piece
    def build(decay: Rate, other: Unknown = 0, quoted: "g.extend.Decay" = 0.0) -> Missing:  # noqa: F821, UP037
        return g.leafwise(halved, decay=decay)

    assert first_update(build(0.5), 4.0) == 2
    for arguments in ({"decay": 2}, {"decay": 0.5, "quoted": 2}):
        with pytest.raises(ValueError, match=r"must be a number in \[0, 1\)"):
            build(**arguments)


@pytest.mark.parametrize(
    "kind", [dict, frozendict, functools.partial(collections.defaultdict, str)]
)
def test_the_order_of_any_mapping_counts(kind):
    tx = g.partition({"a": g.sgd(1.0), "z": g.sgd(2.0)}, where=kind({"z": "w", "a": "*"}))
    assert first_update(tx, {"w": 1.0, "b": 1.0}) == {"w": -2, "b": -1}


def test_declarations_decide_what_is_shown_and_what_may_be_dropped():
    def counting(**scalars):
        return g.leafwise(lambda x: x, scalars=scalars, prepare=lambda n: ({}, n + 1))

    for name, scalar, is_shown, may_go in [
        ("calls", g.Scalar(shared=True, report=True), True, True),
        ("calls", g.Scalar(shared=True, metric=True), True, False),
        ("grad_norm", g.Scalar(shared=True), False, False),
    ]:
        tx = g.named("mine", counting(**{name: scalar}))
        state = tx.update(1.0, tx.init(0.0))[1]
        assert g.metrics(state) == {"step": 1} | ({f"mine/{name}": 1} if is_shown else {})
        with contextlib.nullcontext() if may_go else pytest.raises(ValueError, match=name):
            g.carry_over(state, g.sgd(0.1), 0.0)


def test_no_name_of_an_argument_has_a_meaning():
    named = g.leafwise(lambda x, learning_rate: -learning_rate * x, learning_rate=0.5)
    declared = g.leafwise(lambda x, lr: -lr * x, lr=g.Hyperparameter(0.5, "learning_rate"))
    assert g.metrics(named.init(0.0)) == {"step": 0}
    assert g.metrics(declared.init(0.0)) == {"step": 0, "learning_rate": 0.5}


def test_a_rule_gets_strings_and_says_how_to_get_functions():
    def rule(x, count, lmo, side):
        return lmo(x) * (count + 1) * {"left": -1}[side]

    bound = g.leafwise(functools.partial(rule, lmo=jnp.sign), side="left")
    assert updates_for(bound, [3.0, 3.0]) == [-1, -2]
    for function in (jnp.sign, jnp.linalg.inv):
        with pytest.raises((TypeError, ValueError), match=r"functools.partial\(rule, lmo="):
            first_update(g.leafwise(rule, lmo=function, side="left"), 3.0)


@pytest.mark.parametrize("kind", ["norm", "rms", "sum", "max"])
@pytest.mark.parametrize(("over", "axis"), [("tree", None), ("leaf", None), ("layer", (1, 2))])
def test_each_statistic_over_each_extent(kind, over, axis):
    x = np.random.default_rng(0).normal(size=(3, 4, 5))
    expected = {
        "norm": np.sqrt(np.sum(x**2, axis, keepdims=True)),
        "rms": np.sqrt(np.mean(x**2, axis, keepdims=True)),
        "sum": np.sum(x, axis, keepdims=True),
        "max": np.max(np.abs(x), axis, keepdims=True),
    }[kind]
    tx = g.leafwise(lambda x, size: x / size, size=g.Statistic(kind, over=over))
    assert_close(first_update(tx, jnp.array(x)), x / expected, 1e-4)
