"""L-BFGS beside SciPy's, by result and by the number of evaluations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import gradtx as g
from tests.support import assert_close, random_tree, step

pytestmark = pytest.mark.usefixtures("x64")
GENERATOR = np.random.default_rng(0)
FEATURES = GENERATOR.standard_normal((300, 20)) * np.geomspace(0.2, 5, 20)
LABELS = np.sign(FEATURES @ GENERATOR.standard_normal(20) + 3 * GENERATOR.standard_normal(300))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(w, batch=(FEATURES, LABELS)):
    return jnp.mean(jax.nn.softplus(-batch[1] * (batch[0] @ w))) + 1e-3 * w @ w


@pytest.mark.parametrize(
    ("function", "start"),
    [(rosenbrock, np.array([-1.2, 1.0])), (rosenbrock, np.zeros(20)), (logistic, np.zeros(20))],
)
def test_as_good_as_scipy(function, start):
    options = dict(gtol=1e-6, ftol=0, maxcor=10)
    both = jax.jit(jax.value_and_grad(function))
    expected = scipy.optimize.minimize(both, start, jac=True, method="L-BFGS-B", options=options)
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return function(x)

    run = g.minimize(
        counted, start, g.lbfgs(), steps=500, stop=lambda run: abs(both(run.params)[1]).max() < 1e-6
    )
    jax.effects_barrier()
    print(f"{len(calls)} evaluations; SciPy took {expected.nfev}")
    assert run.status == "stopped" and len(calls) <= 1.2 * expected.nfev
    assert len(calls) == run.state["line_search"]["evaluations"] + 1
    assert_close(run.params, expected.x, 1e-3)


def test_each_step_meets_the_strong_wolfe_conditions():
    path = g.minimize(
        rosenbrock, np.array([-1.2, 1.0]), g.lbfgs(), steps=25, record_path=True
    ).history["path"]
    values, grads = jax.vmap(jax.value_and_grad(rosenbrock))(path)
    before, after = (
        np.sum(np.diff(path, axis=0) * each, axis=1) for each in (grads[:-1], grads[1:])
    )
    assert np.all(np.diff(values) <= 1e-4 * before) and np.all(abs(after) <= -0.9 * before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_through_fit_and_long_past_convergence(dtype):
    data = FEATURES.astype(dtype), LABELS.astype(dtype)
    run = g.fit(logistic, np.zeros(20, dtype), g.lbfgs(), data, steps=300)
    assert run.status == "finished" and g.global_norm(jax.grad(logistic)(run.params)) < 1e-3
    partial = g.fit(logistic, np.zeros(20, dtype), g.lbfgs(), data, batch_size=200, steps=20)
    assert logistic(partial.params) < 1.3 * logistic(run.params)


def test_backs_out_of_a_region_where_the_loss_is_nan():
    run = g.minimize(lambda x: 20 * x - jnp.log(x), 0.3, g.lbfgs(), steps=20)
    assert_close(run.params, 0.05)


def test_complex_parameters():
    target = random_tree((4,), "complex128")
    run = g.minimize(
        lambda z: jnp.sum(jnp.arange(1, 5) * abs(z - target) ** 2),
        0.1 * target,
        g.lbfgs(),
        steps=20,
    )
    assert_close(run.params, target)


@pytest.mark.parametrize(
    "tx",
    [
        g.lbfgs(),
        g.lbfgs(linesearch=optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")),
    ],
)
def test_optaxs_calling_convention(tx):
    @jax.jit
    def advance(x, state):
        value, grad = jax.value_and_grad(rosenbrock)(x)
        return step(tx, x, state, grad, value=value, grad=grad, value_fn=rosenbrock)

    now = jnp.zeros(2), tx.init(jnp.zeros(2))
    for _ in range(40):
        now = advance(*now)
    assert_close(now[0], [1, 1])


def test_a_stored_gradient_is_reused_only_where_it_was_measured():
    def f(x):
        return jnp.sum(x**4)

    tx, start = g.lbfgs(), jnp.array([1.0, 2.0])
    update, state = tx.update(4 * start**3, tx.init(start), start, value=f(start), value_fn=f)
    shifted = g.value_and_grad_from_state(lambda x: f(x) + 100)  # shows when it is called
    assert_close(shifted(start + update, state=state)[0], f(start + update))
    assert_close(shifted(start + update / 2, state=state)[0], f(start + update / 2) + 100)
