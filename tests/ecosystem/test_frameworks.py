"""gradtx inside other libraries."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
from flax.training.train_state import TrainState
lazy from flax import nnx

import gradtx as g
from tests.support import assert_close, assert_same, mesh_of, random_tree, scan

X = random_tree((16, 4))
STEPS = 200


def with_linen(tx, dtype):
    model = nn.Sequential(
        [
            nn.Dense(
                4,
                param_dtype=dtype,
                kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)),
            ),
            nn.Dense(4, param_dtype=dtype),
        ]
    )
    params = jax.tree.map(jnp.ones_like, model.init(jax.random.key(0), X))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    advance = jax.jit(lambda s: s.apply_gradients(grads=jax.tree.map(jnp.ones_like, s.params)))
    for _ in range(STEPS):
        state = advance(state)
    layer = nn.unbox(state.params)["params"]["layers_0"]
    return layer["kernel"], layer["bias"], state.opt_state


def with_nnx(tx, dtype):
    model = nnx.Sequential(
        *(nnx.Linear(4, 4, param_dtype=dtype, rngs=nnx.Rngs(0)) for _ in range(2))
    )
    nnx.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)), value=1.0)

    for _ in range(STEPS):
        advance(model, optimizer)
    return model.layers[0].kernel[...], model.layers[0].bias[...], optimizer.opt_state


def with_equinox(tx, dtype):
    model = eqx.nn.MLP(4, 4, 4, 1, dtype=dtype, key=jax.random.key(0))
    model = jax.tree.map(lambda x: jnp.ones_like(x) if eqx.is_array(x) else x, model)
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def advance(model, state):
        grads = jax.tree.map(jnp.ones_like, eqx.filter(model, eqx.is_array))
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(STEPS):
        model, state = advance(model, state)
    return model.layers[0].weight, model.layers[0].bias, state


FRAMEWORKS = pytest.mark.parametrize(
    "train", [with_linen, pytest.param(with_nnx, marks=pytest.mark.nnx), with_equinox]
)


@FRAMEWORKS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", [g.all_but("*/bias"), g.leaves_where(lambda leaf: leaf.ndim >= 2)])
def test_one_selector_and_small_steps_everywhere(train, dtype, mask):
    kernel, bias, state = train(g.adamw(1e-3, weight_decay=0.5, mask=mask), jnp.dtype(dtype))
    assert kernel.dtype == dtype and g.metrics(state)["step"] == STEPS
    assert_close(bias, np.full(4, 0.8), 2e-3)
    assert_close(kernel, np.full((4, 4), 3 * 0.9995**STEPS - 2), 2e-3)


@FRAMEWORKS
def test_wrappers_everywhere(train):
    groups = {"vectors": g.adam(1e-3), "matrices": g.adafactor(1e-3, min_dim_size_to_factor=2)}
    inner = g.packed(g.compress(g.partition(groups, where={"vectors": "*/bias"}), "bfloat16"))
    kernel, bias, state = train(g.skip_nonfinite(g.accumulate(inner, 2)), jnp.bfloat16)
    assert_close(bias, np.full(4, 0.9), 5e-3)
    assert_close(kernel, np.full((4, 4), 0.999**100), 5e-3)
    assert g.metrics(state)["step"] == STEPS // 2


@pytest.mark.nnx
def test_nnx_sharding_metadata_reaches_only_full_shape_buffers():
    with jax.set_mesh(mesh_of("Auto")):
        init = nnx.with_partitioning(nnx.initializers.ones, ("x", "y"))
        model = nnx.Linear(64, 128, kernel_init=init, rngs=nnx.Rngs(0))
        tx = g.compress(g.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.5), "int8")
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert optimizer.opt_state["momentum"]["kernel"][...].sharding.spec == jax.P("x", "y")
    assert_close(model.kernel[...].mean(), 0.95, 0.01)


@pytest.mark.nnx
def test_nnx_state_can_be_read_and_changed():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    tx = g.average_params(g.inject_hyperparams(g.sgd)(1.0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.opt_state = nnx.data(g.set_hyperparams(optimizer.opt_state, learning_rate=2.0))
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(g.eval_params(optimizer.opt_state, model).bias[...], [-2, -2])


def test_an_equinox_module_of_labels_is_data():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    labels = jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "vector", model)
    tx = g.partition({"matrix": g.sgd(1.0), "vector": g.sgd(2.0)}, labels)
    tx = g.chain(g.masked(g.scale(3.0), jax.tree.map(lambda x: x.ndim == 1, model)), tx)
    updates, _ = tx.update(model, tx.init(model))
    assert_close((updates.weight, updates.bias), (-model.weight, -6 * model.bias))


def test_fit_takes_an_equinox_model():
    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x) - x) ** 2)

    run = g.fit(loss, eqx.nn.MLP(4, 4, 32, 1, key=jax.random.key(0)), g.muon(0.02), X, steps=300)
    assert loss(run.params, X) < 0.01


@pytest.mark.parametrize("tx", [g.sgd(0.1, momentum=0.5), g.lbfgs()])
def test_optimistix(tx):
    solver = optimistix.OptaxMinimiser(tx, rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(
        lambda y, _: jnp.sum((y - 3) ** 2), solver, jnp.zeros(2), max_steps=999
    )
    assert_close(solution.value, [3, 3], 1e-3)


def test_numpyro():
    def model():
        mean = numpyro.param("mean", 0.0)
        numpyro.sample("x", numpyro.distributions.Normal(mean), obs=jnp.array([1.0, 3.0]))

    svi = numpyro.infer.SVI(
        model, lambda: None, g.to_optax(g.adam(0.1)), numpyro.infer.Trace_ELBO()
    )
    assert_close(svi.run(jax.random.key(0), 300, progress_bar=False).params["mean"], 2, 1e-3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip(0.5), make(0.1)),
        lambda make: optax.MultiSteps(make(0.1), 2),
        lambda make: optax.apply_if_finite(make(0.1), 3),
        lambda make: optax.masked(make(0.1), {"hidden": True, "head": False}),
        lambda make: optax.partition(
            {"a": make(0.1), "b": make(0.2)}, {"hidden": "a", "head": "b"}
        ),
        lambda make: optax.inject_hyperparams(make)(learning_rate=0.1),
        lambda make: optax.flatten(make(0.1)),
    ],
)
def test_inside_optax_wrappers(wrap):
    params, stream = random_tree(), random_tree(seed=1, steps=6)
    assert_close(*(scan(wrap(make), params, stream)[0] for make in (g.adamw, optax.adamw)), 1e-4)


def test_to_optax_gets_keywords_through_optax_wrappers():
    tx = optax.chain(g.to_optax(g.polyak_sgd()))
    assert_same(tx.update(2.0, tx.init(0.0), value=1.0)[0], -0.5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_optax_tree_map_params(dtype):
    tx = g.chain(g.adafactor(0.1, 2, momentum=0.9, weight_decay_rate=0.1, weight_decay_mask="head"))
    state = tx.init(random_tree(dtype=dtype))
    marked = optax.tree_map_params(tx, lambda _: "like a parameter", state)
    assert set(jax.tree.leaves(marked["momentum"])) == {"like a parameter"}
    assert_same((marked["factored"], marked["step"]), (state["factored"], state["step"]))


@pytest.mark.nnx
def test_nnx_with_refs():
    def trained(**defaults):
        with nnx.var_defaults(**defaults):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, g.adamw(0.1), wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, nnx.state(model))
        return model.kernel[...], optimizer.opt_state["m/momentum"]["kernel"][...]

    assert_close(trained(ref=True), trained(ref=False))
