"""What must hold for any two pieces together. No property needs a model of what they compute."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import gradtx as g
from gradtx.core.driver import root_scope
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.pair import stage_of
from gradtx.selectors import Tree
from tests.pairs.entries import ENTRIES, RATE
from tests.support import mesh_of, random_tree, shard

STEPS = 4
PARAMS = jax.tree.map(
    lambda x: x / 2, random_tree({"layers": (2, 4, 4), "head": (4, 4), "bias": (4,)})
)
PARAMS["layers"] = PARAMS["layers"].clip(-0.7)  # inside the bounds of L-BFGS-B
BATCHES = np.array(random_tree((STEPS, 16, 2, 4), seed=1))


class Refused(Exception):
    """The composition was refused with a clear error before any step, which is a right answer."""


def loss(params, batch, size=1.0):
    hidden = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), batch[:, 0], params["layers"])[
        0
    ]
    return size * jnp.mean((hidden @ params["head"] + params["bias"] - batch[:, 1]) ** 2)


def curvature(batch):
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.mean(batch**2)), PARAMS)


_value_and_grad = jax.jit(jax.value_and_grad(loss))


def step(tx, params, state, batch, size=1.0, spoil=None):
    """`size` multiplies the gradient. `spoil` names an input that gets a NaN."""
    scaling = LossScaling(root_scope(stage_of(tx), Tree(params)), state)
    with jax.disable_jit(False):
        value, grads = _value_and_grad(params, batch, size * scaling.scale)
    given = {
        "grads": scaling.expected(grads),
        "value": value / (size * scaling.scale),
        "hessian": curvature(batch),
    }
    given["value_fn"] = jax.tree_util.Partial(loss, batch=batch, size=size)
    if spoil:
        given[spoil] = jax.tree.map(lambda x: x * jnp.nan, given[spoil])
    updates, state = tx.update(given.pop("grads"), state, params, **given)
    return g.apply_updates(params, updates), state


def started(build, params=PARAMS):
    try:
        tx = build()
        return tx, tx.init(params)
    except ValueError as error:
        raise Refused from error


def run(build, batches=BATCHES, spoils=None, size=1.0):
    """The last parameters, those to evaluate, and the state. Nothing is compiled."""
    with jax.disable_jit():
        params, (tx, state) = PARAMS, started(build)
        for at, batch in enumerate(batches):
            params, state = step(tx, params, state, batch, size, (spoils or {}).get(at))
        return params, g.eval_params(state, params), state


def assert_alike(actual, expected, tx, share=3e-3):
    """To within a share of the distance moved."""
    share = 0.1 if "bfloat16" in repr(tx) else share
    for got, want in zip(actual[:2], expected[:2], strict=True):
        got = jax.device_get(got)
        error, moved = (g.global_norm(jax.tree.map(jnp.subtract, x, want)) for x in (got, PARAMS))
        assert error <= share * moved + 1e-6, f"off by {error} of {moved}"


def a_held_leaf_does_not_move(tx, plain):
    for hold in (
        lambda: g.chain(tx, g.scale_by_path({"layers": 0.0})),
        lambda: g.freeze(tx, "layers"),
    ):
        for params in run(hold)[:2]:
            np.testing.assert_allclose(params["layers"], PARAMS["layers"], 0, 1e-6)


def a_guard_hides_a_bad_batch(tx, plain):
    reads = {"value", "hessian"} & stage_of(tx).keywords
    spoils = dict(enumerate(["grads", *sorted(reads)], 1))
    batches = np.insert(BATCHES, [1] * len(spoils), BATCHES[0], 0)
    result = run(lambda: g.skip_nonfinite(tx), batches, spoils)
    assert_alike(result, plain, tx)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(result[2]))


def a_clip_hides_the_size_of_the_gradient(tx, plain):
    small, large = (
        run(lambda: g.chain(g.clip_by_global_norm(1.0), tx), size=x) for x in (2.0**8, 2.0**20)
    )
    assert_alike(large, small, tx)


def a_loss_scale_changes_nothing(tx, plain):
    assert_alike(run(lambda: g.dynamic_loss_scale(tx, 1024.0, period=2)), plain, tx)


def a_window_is_one_large_batch(tx, plain):
    assert_alike(run(lambda: g.accumulate(tx, 2), BATCHES.reshape(-1, 8, 2, 4)), plain, tx)


def bounds_hold(tx, plain):
    """On bounds that the start lies on, so that any step across them shows."""
    bounded = run(lambda: g.chain(tx, g.project_onto_box(lower=PARAMS)))
    for params in bounded[:2]:
        assert all((params[name] >= PARAMS[name] - 1e-6).all() for name in PARAMS)


def _looped(tx, take, params=PARAMS):
    state = tx.init(params)
    for batch in BATCHES:
        params, state = take(params, state, batch)[:2]
    return params, g.eval_params(state, params)


def eager_agrees(tx, plain):
    assert_alike(_looped(tx, functools.partial(step, tx)), plain, tx)


def jitted_and_sharded_agree(tx, plain):
    take = jax.jit(functools.partial(step, tx))
    assert_alike(_looped(tx, take, shard(PARAMS, mesh_of("Auto"))), plain, tx)


def in_backward_agrees(tx, plain):
    trainer = g.update_in_backward(tx, loss, donate=False)
    assert_alike(
        _looped(tx, lambda *args: trainer.step(*args, hessian=curvature(args[2]))), plain, tx
    )


MEANINGS = [
    a_held_leaf_does_not_move,
    a_guard_hides_a_bad_batch,
    a_clip_hides_the_size_of_the_gradient,
    a_loss_scale_changes_nothing,
    a_window_is_one_large_batch,
    bounds_hold,
]
MODES = [eager_agrees, jitted_and_sharded_agree, in_backward_agrees]


def check(outer, inner, properties):
    """Returns the number of properties that held. The others were refused."""
    held = 0
    with contextlib.suppress(Refused):
        tx = started(lambda: ENTRIES[outer](ENTRIES[inner](g.sgd(RATE, 0.5))))[0]
        plain = run(lambda: tx)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(plain[:2]))
        for each in properties:
            try:
                with contextlib.suppress(Refused):
                    each(tx, plain)
                    held += 1
            except Exception as error:
                error.add_note(f"{each.__name__}: {outer} around {inner}")
                raise
    return held
