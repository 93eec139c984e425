import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, first_update, random_tree, scan, updates_for

LABELS = {"hidden": "body", "head": "top"}
PARAMS, STREAM = random_tree(), random_tree(seed=1, steps=12)


@pytest.mark.parametrize(
    "options",
    [
        dict(param_labels=LABELS),
        dict(param_labels=lambda params: LABELS),
        dict(where={"top": "head"}),
        dict(where={"top": "head/*", "body": "*"}),
    ],
)
def test_partition_equals_optax(options):
    ours = g.partition({"top": g.adamw(0.1), "body": g.sgd(0.01, 0.9)}, **options)
    theirs = optax.partition({"top": optax.adamw(0.1), "body": optax.sgd(0.01, 0.9)}, LABELS)
    result, state = scan(ours, PARAMS, STREAM)
    assert_close(result, scan(theirs, PARAMS, STREAM)[0], 1e-4)
    assert_close(
        g.metrics(state), {"step": 12, "top/learning_rate": 0.1, "body/learning_rate": 0.01}
    )
    assert state["body/trace"]["head"]["kernel"] is None


def test_a_group_that_accumulates_counts_its_own_steps():
    rate = lambda step: step + 1.0  # noqa: E731
    tx = g.partition({"a": g.accumulate(g.sgd(rate), 2), "b": g.sgd(rate)}, {"a": "a", "b": "b"})
    result, state = scan(tx, {"a": 0.0, "b": 0.0}, {"a": jnp.ones(4), "b": jnp.ones(4)})
    assert_same(result, {"a": -3, "b": -10})
    assert (state["a/step"], state["step"]) == (2, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(where={"top": "haed"}), "'haed' matches no parameter. Nearest"),
        (dict(param_labels={"hidden": "body", "head": "tpo"}), "'head/kernel' has the label 'tpo'"),
        (dict(where={"top": "head", "body": "*/bias"}), "'hidden/kernel' is in no group"),
        (dict(where={"tpo": "head"}), "tpo"),
        (dict(where={}), "Only one group"),
        ({}, "either"),
    ],
)
def test_partition_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        g.partition({"top": g.sgd(0.1), "body": g.sgd(0.1)}, **options).init(PARAMS)


CLIP, DECAYING = g.clip_by_global_norm(1.0), g.chain(g.add_decayed_weights(0.5), g.sgd(1.0, 0.9))


@pytest.mark.parametrize(
    "tx",
    [
        g.freeze(g.chain(CLIP, DECAYING), "frozen"),
        g.chain(CLIP, g.freeze(DECAYING, "frozen")),
        g.chain(g.freeze({"frozen": True, "free": False}), CLIP, DECAYING),
        g.skip_nonfinite(g.freeze(g.chain(CLIP, DECAYING), "frozen", until=5)),
    ],
)
@pytest.mark.parametrize("frozen_gradient", [1000.0, jnp.nan])
def test_frozen_is_unchanged_and_outside_the_norm(tx, frozen_gradient):
    update = first_update(
        tx, {"frozen": frozen_gradient, "free": 1.0}, {"frozen": 7.0, "free": 0.0}
    )
    assert_same(update, {"frozen": 0, "free": -1})


def test_frozen_leaves_have_no_buffers():
    state = g.freeze(g.accumulate(g.adamw(0.1), 2), "hidden").init(random_tree(dtype="bfloat16"))
    assert {x.shape for x in jax.tree.leaves(state)} == {(), (3,), (12, 4)}  # 3 counts


@pytest.mark.parametrize(
    "tx", [g.adam(1.0), g.radam(1.0), g.packed(g.nadam(1.0)), g.adafactor(1.0)]
)
def test_an_unfrozen_leaf_starts_as_in_a_fresh_run(tx):
    shapes = {"late": [(3,), (3,)], "early": (3,)}
    params, stream = random_tree(shapes), random_tree(shapes, seed=1, steps=5010)
    result, _ = scan(g.freeze(tx, "late", until=5000), params, stream)
    fresh, _ = scan(tx, params, jax.tree.map(lambda x: x[5000:], stream))
    assert_close(result["late"], fresh["late"], 1e-4)


@pytest.mark.parametrize("tx", [g.adam(1.0), g.freeze(g.adam(1.0), "late", until=5000)])
def test_unfreezing_by_a_new_transformation(tx):
    params, ones = {"late": 0.0, "early": 0.0}, {"late": jnp.ones(5000), "early": jnp.ones(5000)}
    _, state = scan(g.freeze(g.adam(1.0), "late"), params, ones)
    result, _ = scan(
        tx, params, jax.tree.map(lambda x: x[:20], ones), g.carry_over(state, tx, params)
    )
    assert_close(result, {"late": -20, "early": -20}, 1e-4)


def test_an_optax_stage_with_a_count_cannot_start_late():
    with pytest.raises(ValueError, match=r"one count for all parameters.*'b'"):
        g.freeze(optax.adam(1.0), "b", until=3).init({"a": 0.0, "b": 0.0})


def test_late_steps_are_of_the_usual_size_in_any_nesting():
    tx = g.freeze(g.partition({"all": g.accumulate(g.adam(1.0), 2)}, "all"), "b", until=3000)
    params, ones = {"a": 0.0, "b": 0.0}, {"a": jnp.ones(3000), "b": jnp.ones(3000)}
    frozen, state = scan(tx, params, ones)
    later, _ = scan(tx, params, jax.tree.map(lambda x: x[:20], ones), state)
    assert frozen["b"] == 0
    assert_close(later["b"], later["a"], 1e-4)


@pytest.mark.parametrize("tx", [g.adam(1.0), g.packed(g.adam(1.0)), g.radam(1.0), g.adopt(1.0)])
@pytest.mark.parametrize("with_params", [False, True])
def test_a_leaf_with_no_gradient_keeps_its_own_count(tx, with_params):
    params, ones = {"a": jnp.zeros(2), "b": jnp.zeros(2)}, jnp.ones(2)
    given = params if with_params or "packed" in repr(tx) else None
    idle = lambda state, _: (tx.update({"a": ones, "b": None}, state, given)[1], None)  # noqa: E731
    state, _ = jax.lax.scan(idle, tx.init(params), length=3000)
    stream = {"a": jnp.ones((9, 2)), "b": jnp.ones((9, 2))}
    assert_close(scan(tx, params, stream, state)[0]["b"], scan(tx, params, stream)[0]["b"])


def test_a_group_may_be_empty():
    tx = g.partition({"top": g.sgd(1.0), "unused": g.accumulate(g.prodigy(), 2)}, "top")
    assert_same(first_update(tx, {"w": 2.0}), {"w": -2})


def test_set_to_zero_as_in_optax():
    tx = g.partition({"top": g.sgd(1.0), "body": g.set_to_zero()}, LABELS)
    assert not updates_for(tx, [PARAMS])[0]["hidden"]["kernel"].any()


def test_the_state_of_many_groups_grows_linearly():
    def built(count, wrap=g.chain):
        params = {f"g{at}": [jnp.full(2, at + 1.0)] * 2 for at in range(count)}
        groups = {name: wrap(g.adam(0.1, at / count)) for at, name in enumerate(params)}
        return g.partition(groups, {name: name for name in params}), params

    few, many = (jax.eval_shape(tx.init, params) for tx, params in map(built, (20, 200)))
    assert sum(x.size for x in jax.tree.leaves(many)) <= 10 * sum(
        x.size for x in jax.tree.leaves(few)
    )

    tx, params = built(7, lambda tx: g.average_params(tx, 0.5))
    stream = jax.tree.map(lambda x: jnp.stack([x, -x, x]), params)
    now, state = scan(tx, params, stream)
    assert state["g3/m/bias_correction"].shape == (2,)
    alone, its_state = scan(g.average_params(g.adam(0.1, 3 / 7), 0.5), params["g3"], stream["g3"])
    assert_close(g.eval_params(state, now)["g3"], g.eval_params(its_state, alone))
    assert_close(g.carry_over(state, tx, params), state, 0)
    whole = g.carry_over(state, g.average_params(g.adam(0.1), 0.5), params, drop=True)
    assert_close(whole["m/bias_correction"][6:8], its_state["m/bias_correction"])
