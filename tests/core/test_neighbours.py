"""Pieces that look at the loss again, take more inputs or track the parameters, among others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.contrib import sam, sophia
from tests.support import assert_close, assert_same, first_update, scan, step


def sam_step(tx, loss, params, scale=1.0):
    grads = jax.grad(lambda p: scale * loss(p).astype(jnp.float32))(params)
    return jax.jit(lambda: tx.update(grads, tx.init(params), params, value_fn=loss))()


def test_sam_is_clipped_and_decayed():
    def loss(p):
        return 50 * p**2

    assert_close(sam_step(g.chain(g.clip_by_global_norm(1), sam(g.sgd(1))), loss, 1.0)[0], -1)
    assert_close(sam_step(g.chain(g.add_decayed_weights(2), sam(g.sgd(1))), loss, 1.0)[0], -107)


@pytest.mark.parametrize("outer", [True, False])
def test_sam_is_under_the_loss_scale(outer):
    def loss(p):
        return (p.astype(jnp.float16) ** 2 / 2).astype(jnp.float32) * 1e-8

    scaled = g.dynamic_loss_scale
    tx = scaled(sam(g.sgd(1e8))) if outer else sam(scaled(g.sgd(1e8)))
    assert_close(sam_step(tx, loss, 1.0, 2.0**15)[0], -1.05, 2e-3)


@pytest.mark.parametrize("guard", [g.skip_nonfinite, g.skip_spikes, g.dynamic_loss_scale])
def test_a_guard_sees_the_uphill_point(guard):
    update, state = sam_step(guard(sam(g.sgd(1))), lambda p: -jnp.sqrt(1.01 - p), 1.0)
    assert update == 0 and state["step"] == 0
    assert state.get("loss_scale", 2**14) == 2**14


def test_sams_shift_is_not_rounded_away():
    ones = jnp.ones(4096, jnp.bfloat16)
    _, state = sam_step(sam(g.sgd(1)), lambda p: jnp.sum(p**4 / 4, dtype=jnp.float32), ones)
    assert_close(1 - state["master"].mean(), 1.00235, 0, atol=4e-4)


def test_a_guard_ignores_a_hessian_that_is_not_new():
    tx, bad = g.skip_nonfinite(sophia(0.1)), jnp.float32(jnp.nan)
    for is_new, steps in ((True, 0), (False, 1)):
        _, state = tx.update(1.0, tx.init(1.0), 1.0, hessian=bad, hessian_is_new=is_new)
        assert state["step"] == steps and state["hessian"] == 0


@pytest.mark.parametrize("flagged", [False, True])
def test_a_rare_hessian_survives_accumulation(flagged):
    tx = g.accumulate(sophia(0.1, b2=0.5), 4)
    params, state = 1.0, tx.init(1.0)
    for call in range(24):
        is_new = call % 10 == 0
        given = dict(hessian=4.0 if is_new else jnp.nan, hessian_is_new=is_new)
        params, state = step(
            tx, params, state, 1.0, **given if flagged else dict(hessian=4.0 if is_new else None)
        )
    assert_close(state["hessian"], 4 * (1 - 0.5**3))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ((g.accumulate(g.sgd(1), 2), g.reduce_on_plateau()), "inside accumulate"),
        ((g.accumulate(g.identity(), 2), sam(g.sgd(1))), "inside accumulate"),
        ((g.project_onto_ball(), g.sgd(1)), "has to come after"),
        ((g.schedule_free(g.sgd(1), 1), g.project_onto_box(0)), "other weights"),
        ((optax.clip(1.0), g.lbfgs()), "would not see"),
    ],
)
def test_orders_that_cannot_be_right(pieces, message):
    with pytest.raises(ValueError, match=message):
        g.chain(*pieces)


TRACKERS = {
    "schedule_free": lambda tx: g.schedule_free(tx, 0.1),
    "average": lambda tx: g.average_params(tx, 0.9),
    "lookahead": lambda tx: g.lookahead(tx, 3, 0.5),
}


@pytest.mark.parametrize("name", TRACKERS)
@pytest.mark.parametrize("wrap", [g.chain, lambda tx: g.packed(g.skip_nonfinite(tx))])
def test_a_copy_follows_the_steps_that_are_taken(name, wrap):
    params = {"layers": jnp.ones((2, 3)), "a": jnp.ones(3), "b": jnp.ones(3)}
    stream, track = jax.tree.map(lambda x: jnp.stack([x] * 20), params), TRACKERS[name]
    later = g.chain(g.scale_by_layer([0, 1], "layers"), g.scale_by_path({"a": 0.5}))
    both = g.chain(wrap(track(g.sgd(0.1))), later), track(g.chain(g.sgd(0.1), later))
    ours, inside = ((p, g.eval_params(s, p)) for p, s in (scan(tx, params, stream) for tx in both))
    assert_close(ours, inside)
    assert_same(ours[1]["layers"][0], np.ones(3))


def test_an_average_outside_or_inside_lookahead_is_the_same():
    pull, mean, stream = TRACKERS["lookahead"], TRACKERS["average"], jnp.ones(7)
    a, b = (scan(tx, 1.0, stream)[1] for tx in (pull(mean(g.sgd(1))), mean(pull(g.sgd(1)))))
    assert_same(a, b)


def test_an_optax_count_is_not_shared_with_a_leaf_that_waits():
    params, grads = {"a": 1.0, "b": 1.0}, {"a": 1.0, "b": None}
    with pytest.raises(ValueError, match=r"'b', which have no gradient.*freeze"):
        first_update(g.chain(optax.adam(1)), grads, params)
    for tx in (g.freeze(optax.adam(1), "b"), g.chain(optax.sgd(lambda t: 1.0, 0.9))):
        assert_close(first_update(tx, grads, params)["a"], -1, 1e-4)
