"""The contributed optimizers against Optax's and the papers'. The contract table has them too."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, random_tree, scan, step

SHAPES = {"tall": (9, 5), "wide": (4, 7), "bias": (7,)}


def problem(steps=25):
    return random_tree(SHAPES, "float64"), random_tree(SHAPES, "float64", 1, steps)


def test_galore_follows_the_paper(x64):
    shapes = {"tall": (9, 5), "wide": (4, 7), "stack": (2, 6, 3)}
    params, stream = random_tree(shapes, "float64"), random_tree(shapes, "float64", 1, 4)
    ours = scan(g.contrib.galore(0.01, rank=2, scale=0.5, weight_decay=0.1), params, stream)[0]
    for name, p in jax.device_get(params).items():
        turn = (lambda x: x.mT) if p.shape[-2] > p.shape[-1] else (lambda x: x)
        p, m, v, grads = turn(p), 0, 0, turn(np.array(stream[name]))
        basis = np.linalg.svd(grads[0])[0][..., :2]  # on the shorter side
        for t, low in enumerate(basis.mT @ grads, 1):
            m, v = 0.9 * m + 0.1 * low, 0.999 * v + 0.001 * low**2
            ratio = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            p = p - 0.01 * (0.5 * basis @ ratio + 0.1 * p)
        assert_close(ours[name], turn(p), 1e-9)


def test_galore_equals_optax_on_square_matrices():
    shapes = {"square": (6, 6), "bias": (7,)}
    params, stream = random_tree(shapes), random_tree(shapes, seed=1, steps=12)
    options = dict(rank=2, update_proj_gap=5, scale=0.5, weight_decay=0.1)
    # Adam's first step is a sign, which would magnify the rounding errors of a diagonal matrix.
    ours = g.contrib.galore(0.01, base_optimizer=g.scale_by_adam(eps=1e-2), **options)
    theirs = optax.contrib.galore(0.01, base_optimizer=optax.scale_by_adam(eps=1e-2), **options)
    assert_close(scan(ours, params, stream)[0], scan(theirs, params, stream)[0], 1e-4)


def test_galores_bytes_fall_with_int8():
    params, tx = jax.ShapeDtypeStruct((2048, 2048), "float32"), g.contrib.galore(1e-3, rank=128)
    plain, small = (g.describe(each, params).rows["param"] for each in (tx, g.compress(tx, "int8")))
    assert plain.state_bytes == 12 * 128 * 2048 and plain.rule == "galore"
    assert small.state_bytes == 4 * 128 * 2048 + 4 * 128


def test_dadapt_equals_optax(x64):
    options = dict(estim_lr0=1e-2, weight_decay=0.1)
    rate = lambda step: 1 / (1 + step.astype(float) / 50)  # noqa: E731
    ours, state = scan(g.contrib.dadapt_adamw(rate, **options), *problem(80), pull=3.0)
    theirs, expected = scan(optax.contrib.dadapt_adamw(rate, **options), *problem(80), pull=3.0)
    assert_close((ours, state["distance"]), (theirs, expected.estim_lr), 1e-8)
    assert state["distance"] > 0.02
    bias = (1 - 0.999**80) ** 0.5 / (1 - 0.9**80)
    assert_close(g.metrics(state)["learning_rate"], state["distance"] * bias / (1 + 79 / 50), 0.02)


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.packed])
def test_sam_equals_optax(wrap, x64):
    def loss(params):
        return sum(jnp.sum(jnp.sin(x) * x) for x in jax.tree.leaves(params))

    uphill = optax.chain(optax.contrib.normalize(), optax.sgd(0.3))
    theirs = optax.contrib.sam(optax.adam(0.1), uphill, opaque_mode=True)
    now = params = problem()[0]
    state = theirs.init(params)
    for _ in range(5):
        now, state = step(
            theirs, now, state, jax.grad(loss)(now), grad_fn=lambda p, _: jax.grad(loss)(p)
        )
    assert_close(
        g.minimize(loss, params, wrap(g.contrib.sam(g.adam(0.1), 0.3)), steps=5).params, now, 1e-9
    )


@pytest.mark.parametrize("flagged", [False, True])
def test_sophia_follows_the_paper(flagged, x64):
    tx, p = g.contrib.sophia(0.01, gamma=2.0), random_tree((20,), "float64")
    now, p, m, h = (p, tx.init(p)), np.array(p), 0, 0
    for t, (grad, hessian) in enumerate(np.array(random_tree((2, 20), "float64", 1, 30))):
        is_new, hessian = t % 4 == 0, 5 * hessian + 5
        given = (
            dict(hessian=hessian, hessian_is_new=is_new)
            if flagged
            else dict(hessian=hessian if is_new else None)
        )
        now = step(tx, *now, grad, **given)
        m, h = 0.965 * m + 0.035 * grad, 0.99 * h + 0.01 * hessian if is_new else h
        p = p - 0.01 * (0.1 * p + np.clip(m / np.maximum(2 * h, 1e-12), -1, 1))
    assert_close(now[0], p, 1e-10)


def test_hutchinson_is_unbiased():
    matrix, keys = random_tree((5, 5)), jax.random.split(jax.random.key(0), 20_000)
    estimate = lambda key: g.contrib.hutchinson(lambda x: x @ matrix @ x, jnp.ones(5), key)  # noqa: E731
    assert_close(jax.vmap(estimate)(keys).mean(0), 2 * np.diag(matrix), 0, atol=0.1)
