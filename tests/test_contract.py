"""What every optimizer promises. A new optimizer gets a row in OPTIMIZERS."""

import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.support import (
    assert_close,
    assert_finite,
    assert_same,
    mesh_of,
    random_tree,
    scan,
    shard,
    step,
)

PLAIN = """sgd adagrad rmsprop adam adamw nadam nadamw amsgrad adamax adamaxw adabelief radam yogi
adan ademamix adopt laprop lamb lars fromage novograd sm3 sign_sgd signum lion rprop adadelta
polyak_sgd noisy_sgd optimistic_gradient_descent optimistic_adam_v2 dion3"""
OPTIMIZERS = {name: getattr(g, name) for name in PLAIN.split()} | {
    "nesterov": functools.partial(g.sgd, momentum=0.9, nesterov=True),
    "centered rmsprop": functools.partial(g.rmsprop, centered=True, momentum=0.9),
    "adafactor": functools.partial(g.adafactor, min_dim_size_to_factor=4, momentum=0.9),
    "prodigy": functools.partial(g.prodigy, estim_lr0=1.0),
    "muon": functools.partial(g.muon, row_decay=0.95),
    "soap": functools.partial(g.soap, refresh_every=2, max_dim=8),
    "shampoo": functools.partial(g.shampoo, refresh_every=2, max_dim=8),
    "lbfgs": functools.partial(g.lbfgs, memory_size=2, linesearch=None),
    "ssbroyden": functools.partial(g.ssbroyden, linesearch=None),
    "galore": functools.partial(g.contrib.galore, rank=2, base_optimizer=g.scale_by_adam(eps=0.1)),
    "sophia": g.contrib.sophia,
    "dadapt_adamw": functools.partial(g.contrib.dadapt_adamw, estim_lr0=1.0),
    "sam": lambda rate: g.contrib.sam(g.adam(rate)),
    "cautious": lambda rate: g.cautious(g.adam(rate)),
    "lookahead": lambda rate: g.lookahead(g.adam(rate), 2, 0.5),
    "schedule_free": lambda rate: g.schedule_free(g.sgd(rate), rate),
}
NO_DERIVATIVE = {"soap", "galore"}  # numerics/test_derivatives.py checks that they refuse one
MATRIX = {"muon", "dion3", "soap", "shampoo"}
SHAPES = {"kernel": (8, 12), "bias": (12,)}
RATE, STEPS = 0.05, 4


def bowl(params):
    floats = (x for x in jax.tree.leaves(params) if jnp.issubdtype(x.dtype, jnp.inexact))
    return sum(jnp.sum((x.conj() * x).real) for x in floats)


EXTRA = {"value": 100.0, "value_fn": jax.tree_util.Partial(bowl), "hessian": None}

pytestmark = pytest.mark.parametrize("name", OPTIMIZERS)


def tolerance(name):
    # Accelerators orthogonalize in half precision, where a different fusion rounds differently.
    return 1e-2 if name in MATRIX and jax.default_backend() != "cpu" else 2e-5


def problem(shapes=SHAPES, dtype="float32"):
    """A start that bfloat16 holds exactly, and a float32 stream of gradients."""
    start = jax.tree.map(lambda x: x.astype(dtype), random_tree(shapes, "bfloat16"))
    return start, random_tree(shapes, seed=1, steps=STEPS)


def loop(run, params, state, stream):
    for index in range(STEPS):
        params, state = run(params, state, jax.tree.map(lambda x, i=index: x[i], stream))
    return params, state


@functools.cache
def reference(name):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        return scan(OPTIMIZERS[name](RATE), *problem(), **EXTRA)


def test_is_a_value(name):
    tx, twin = OPTIMIZERS[name](RATE), OPTIMIZERS[name](RATE)
    assert len(tx) == 2 and tx == twin and hash(tx) == hash(twin)
    assert tx != OPTIMIZERS[name](2 * RATE)
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert repr(eval(repr(tx), vars(g) | vars(g.contrib))) == repr(tx)


def test_eager_is_pure_and_equals_scan(name):
    tx, (params, stream) = OPTIMIZERS[name](RATE), problem()
    state, run = tx.init(params), functools.partial(step, tx, **EXTRA)
    before = jax.device_get((params, state))
    result = loop(run, params, state, stream)
    assert_same((params, state), before)
    assert_same(loop(run, *before, stream), result)  # from NumPy arrays, as msgpack restores them
    assert_close(result, reference(name), tolerance(name))
    assert not np.allclose(result[0]["kernel"], params["kernel"])


def test_jit_compiles_once_with_donation(name):
    tx, (params, stream) = OPTIMIZERS[name](RATE), problem()
    state = tx.init(params)
    kinds = jax.tree.map(jax.typeof, state)
    chex.clear_trace_counter()
    run = chex.assert_max_traces(lambda *args: step(tx, *args, **EXTRA), n=1)
    result = loop(jax.jit(run, donate_argnums=(0, 1)), params, state, stream)
    assert jax.tree.map(jax.typeof, result[1]) == kinds
    assert_close(result, reference(name), tolerance(name))


def test_every_dtype_and_odd_leaf(name, x64):
    tx = OPTIMIZERS[name](RATE)
    dtypes = ["float16", "bfloat16", "float64", "complex64"]
    params = {dtype: random_tree((4, 6), dtype) for dtype in dtypes}
    params |= {"scalar": jnp.float32(1), "python": 2.0, "numpy": np.ones(3, np.float32)}
    alone = {"empty": jnp.zeros((0, 3)), "int": jnp.int32(100), "flag": jnp.array(True)}
    alone |= {"no gradient": jnp.ones(2), "float0": jnp.ones(2), "none": None}
    grads = jax.tree.map(lambda p: p / 2, params) | {"empty": alone["empty"], "int": jnp.int32(1)}
    grads |= {"no gradient": None, "none": None, "float0": np.zeros(2, jax.dtypes.float0)}
    grads |= dict.fromkeys(["flag", "key"], np.zeros((), jax.dtypes.float0))
    start = params | alone | {"key": jax.random.key(7)}

    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args, **EXTRA), n=1))
    now, state = start, tx.init(start)
    for size in (0, 1, 1, 1):
        scaled = {path: grad * size for path, grad in grads.items() if path in params}
        now, state = run(now, state, grads | scaled)
    assert now.pop("key") == start["key"]
    assert_finite((now, state))
    assert_same({path: now[path] for path in alone}, alone)
    assert all(x.size for x in jax.tree.leaves(state))
    for path, before in params.items():
        assert jax.typeof(now[path]).dtype == jax.typeof(before).dtype
        assert np.any(state["master"][path] != before if "16" in path else now[path] != before)


def test_bfloat16_follows_float32(name):
    tx, (params, stream) = OPTIMIZERS[name](RATE), problem(dtype="bfloat16")
    narrow, state = scan(tx, params, stream, **EXTRA)
    assert_close(state["master"], reference(name)[0], 1e-2)
    assert_same(narrow, jax.tree.map(lambda x: x.astype("bfloat16"), state["master"]))


def test_rate_can_be_swept_and_differentiated(name):
    params, stream = problem()

    def outcome(rate):
        final, _ = scan(OPTIMIZERS[name](rate), params, stream, **EXTRA)
        return sum(
            jnp.sum(x * p) for x, p in zip(*map(jax.tree.leaves, (final, params)), strict=True)
        )

    rates = RATE * jnp.array([0.99, 1.0, 1.01])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(rates)
    expected = sum(jnp.sum(reference(name)[0][path] * p) for path, p in params.items())
    assert_close(values[1], expected, tolerance(name))
    assert_close(slopes[1], (values[2] - values[0]) / (rates[2] - rates[0]), 0.05)


def test_extreme_gradients_stay_finite_with_finite_derivatives(name):
    tx, (params, stream) = OPTIMIZERS[name](RATE), problem()

    @jax.jit
    def run(sizes):
        sized = jax.tree.map(lambda x: (x.T * sizes).T, stream)
        if name in NO_DERIVATIVE:
            return scan(tx, params, sized, **EXTRA), [()]
        return jax.jvp(lambda s: scan(tx, params, s, **EXTRA), (sized,), (stream,))

    assert_finite(run(jnp.array([1e-30, 1e20, 1.0, 0.0]))[0])
    assert_finite(run(jnp.zeros(STEPS))[0])
    assert_finite(run(jnp.zeros(STEPS))[1][0])


def test_packed_and_compressed(name):
    tx = OPTIMIZERS[name](RATE)
    if name in ("lbfgs", "ssbroyden"):
        for wrap in (g.packed, functools.partial(g.compress, storage="int8")):
            with pytest.raises(ValueError, match="L-BFGS"):
                wrap(tx)
        return
    # "int8" leaves small leaves in float32, so only packing can change their results.
    params, stream = problem({"first": (4, 6), "second": (4, 6), "large": (8, 600)})
    plain, _ = scan(tx, params, stream, **EXTRA)
    compact, state = scan(g.compress(g.packed(tx), "int8"), params, stream, **EXTRA)
    large, moved = compact.pop("large") - plain["large"], plain.pop("large") - params["large"]
    allowed = 0.15 if name == "dion3" else 0.1  # a near tie between rows can go the other way
    assert state["packs"] and np.linalg.norm(large) <= allowed * np.linalg.norm(moved)
    assert_close(compact, plain, 1e-2 if name == "prodigy" else tolerance(name))  # it shares its d


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_equals_one_device(name, kind):
    tx, mesh = OPTIMIZERS[name](RATE), mesh_of(kind)
    params, stream = problem()
    params = shard(params, mesh)
    state = tx.init(params)
    run = jax.jit(functools.partial(step, tx, **EXTRA))
    final, state = loop(lambda p, s, grads: run(p, s, shard(grads, mesh)), params, state, stream)
    assert_close(final, reference(name)[0], tolerance(name))
    for leaf in [final["kernel"], *jax.tree.leaves(state)]:
        if leaf.shape == SHAPES["kernel"]:
            assert leaf.sharding.is_equivalent_to(params["kernel"].sharding, 2)


def test_bad_rate_is_named(name):
    with pytest.raises(ValueError, match=r"learning_rate.*-0\.1"):
        OPTIMIZERS[name](-0.1)
    modules = {n: inspect.getmodule(getattr(g, n)).__name__ for n in g.__all__}
    assert {n for n, module in modules.items() if ".optimizers." in module} <= OPTIMIZERS.keys()
