"""L-BFGS, L-BFGS-B and self-scaled Broyden beside SciPy, by result and by evaluations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import gradtx as g
from gradtx.transforms import line_search
from tests.optimizers.problems import (
    DECAYING,
    FEATURES,
    LABELS,
    PROBLEMS,
    coupled,
    decay_fit,
    logistic,
    rosenbrock,
    to_the_edge,
    torsion,
    wood,
)
from tests.support import assert_close, assert_same, random_tree, step

pytestmark = pytest.mark.usefixtures("x64")


def by_scipy(function, start, lower=None, upper=None):
    bounds = scipy.optimize.Bounds(
        -np.inf if lower is None else lower, np.inf if upper is None else upper
    )
    both, options = jax.jit(jax.value_and_grad(function)), dict(gtol=1e-6, ftol=0)
    start = np.array(start, float)
    return scipy.optimize.minimize(
        both, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )


def watched(function, points):
    def recording(x):
        bits = x.view(jnp.uint32)  # the callback's thread does not have float64 switched on
        jax.debug.callback(lambda bits: points.append(np.array(bits).view(float)), bits)
        return function(x)

    return recording


def test_the_optimum_of_scipy_in_as_few_evaluations():
    ours = theirs = 0
    for name, (function, start, lower, upper) in PROBLEMS.items():
        expected, points = by_scipy(function, start, lower, upper), []
        tx = g.lbfgs(lower=lower, upper=upper)
        run = g.minimize(watched(function, points), np.array(start, float), tx, steps=1000)
        jax.effects_barrier()
        print(f"{name}: {len(points)} evaluations; SciPy took {expected.nfev}")
        assert run.status == "converged", name
        reached = jax.jit(function)(run.params)
        assert reached == pytest.approx(expected.fun, rel=1e-8, abs=1e-8), name
        assert len(points) == run.state["line_search"]["evaluations"] + 1
        assert lower is None or np.all(np.array(points) >= np.array(lower)), name
        assert upper is None or np.all(np.array(points) <= np.array(upper)), name
        ours, theirs = ours + len(points), theirs + expected.nfev
    print(f"In all {ours}; SciPy took {theirs}")
    assert ours <= 1.2 * theirs


@pytest.mark.parametrize(
    ("method", "name"),
    [("bfgs", "Wood"), ("ssbfgs", "helical valley")]
    + [("ssbroyden", name) for name in ("Rosenbrock 20", "Brown badly scaled", "flat directions")],
)
def test_the_broyden_family_finds_it_too(method, name):
    function, start, *_ = PROBLEMS[name]
    run = g.minimize(function, np.array(start, float), g.ssbroyden(method=method), steps=300)
    assert run.status == "converged" and function(run.params) < 1e-10


@pytest.mark.parametrize("method", ["ssbroyden", "ssbfgs", "bfgs"])
def test_the_broyden_update_is_the_papers(method):
    def parts(p):
        return wood(jnp.append(p["a"], p["b"]))

    start = {"a": np.array([-3.0, -1, -3]), "b": -1.0}
    run = g.minimize(parts, start, g.ssbroyden(method=method), steps=12, record_path=True)
    path = np.column_stack([run.history["path"]["a"], run.history["path"]["b"]])
    grads, matrix = np.array(jax.vmap(jax.grad(wood))(path)), np.eye(4)
    for s, y in zip(np.diff(path, axis=0), np.diff(grads, axis=0), strict=True):
        hy = matrix @ y
        b, h = s @ np.linalg.solve(matrix, s) / (y @ s), y @ hy / (y @ s)
        a = h * b - 1
        least = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((least - 1) / a, min(1 / least, (1 - b) / b)) * (method == "ssbroyden")
        sigma, most = 1 + a * theta, min(1, 1 / b)
        mean = sigma ** (-1 / 3)
        tau = most * min(mean, 1 / theta) if theta > 0 else min(most * mean, sigma)
        v = np.sqrt(y @ hy) * (s / (y @ s) - hy / (y @ hy))
        matrix = matrix - np.outer(hy, hy) / (y @ hy) + (1 - theta) / sigma * np.outer(v, v)
        matrix = matrix / (1 if method == "bfgs" else tau) + np.outer(s, s) / (y @ s)
    assert_close(run.state["step/inverse_hessian"], matrix, 1e-5, atol=1e-9)


def test_the_products_over_the_free_parameters_are_kept_exactly():
    edge = to_the_edge(15)
    run = g.minimize(
        torsion, np.zeros(225), g.lbfgs(memory_size=3, lower=-edge, upper=edge), steps=7
    )
    state = {key.rpartition("/")[2]: x for key, x in run.state.items()}
    turns, moves, is_free = jax.tree.leaves([state[x] for x in ("turns", "moves", "is_free")])
    rows = np.concatenate([turns, moves]) * is_free
    assert 0 < is_free.sum() < 225
    assert_close(state["products"]["free"], rows @ rows.T, 1e-10, atol=1e-14)


def test_guessing_the_size_saves_evaluations(monkeypatch):
    def evaluations():
        function, start, *_ = PROBLEMS["Rosenbrock 20"]
        run = g.minimize(function, np.array(start, float), g.ssbroyden(), steps=300)
        assert run.converged
        return run.state["line_search"]["evaluations"]

    guessing = evaluations()
    monkeypatch.setattr(line_search, "_next_guess", lambda guess, *_: guess)  # it stays 1
    assert guessing < 0.9 * evaluations()


def test_too_many_parameters_for_a_dense_matrix():
    with pytest.raises(ValueError, match=r"1,000,000 parameters that takes 8,000\.0 GB"):
        g.ssbroyden().init(jnp.zeros((1000, 1000)))


def test_bounds_as_trees():
    def loss(p):
        return (
            jnp.sum((p["w"] - jnp.array([-1.0, 2, 5])) ** 2) + (p["b"] - 7) ** 2 + (p["c"] + 9) ** 2
        )

    start, upper = {"w": jnp.ones(3), "b": 0.0, "c": 0.0}, {"w": [None, None, 3], "b": 4}
    expected = {"w": jnp.array([0.0, 2, 3]), "b": 4.0, "c": -9.0}
    box = dict(lower={"w": np.zeros(3)}, upper=upper)
    for tx in (g.lbfgs(**box), g.packed(g.chain(g.sgd(0.3), g.project_onto_box(**box)))):
        run = g.minimize(loss, start, tx, steps=100, gtol=1e-7)
        assert run.converged and run.step < 100
        assert_close(run.params, expected)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        (dict(lower={"v": 0}), "'v' that the parameters lack"),
        (dict(upper=np.ones(2)), r"shape \(2,\) for 'w'"),
        (dict(lower=[0, 0, 0]), "'0|1|2' that the parameters lack"),
        (dict(lower=jnp.arange(3), upper=1), "'w' exceeds"),
        (dict(lower={"w": np.nan}), "NaN"),
    ],
)
def test_bad_bounds_are_named(box, message):
    with pytest.raises(ValueError, match=message):
        g.minimize(lambda p: p["w"] @ p["w"], {"w": jnp.ones(3)}, g.lbfgs(**box), steps=3)


def test_a_chain_that_would_defeat_the_search_is_refused():
    with pytest.raises(ValueError, match=r"lbfgs\(lower="):
        g.chain(g.lbfgs(), g.project_onto_box(0))
    with pytest.raises(ValueError, match="add a penalty"):
        g.chain(g.add_decayed_weights(0.1), g.skip_nonfinite(g.ssbroyden()))
    assert_close(g.minimize(coupled, jnp.ones(2), g.lbfgs(lower=0), steps=50).params, [1.1, 0])


def test_update_alone_comes_in_from_outside():
    tx, points = g.lbfgs(lower=0.1, upper=0.3), []
    loss, now = watched(lambda x: jnp.sum(jnp.log(x)), points), jnp.array([-7.7, 1e3 / 3])
    state = tx.init(now)
    for _ in range(4):
        value, grad = jnp.sum(jnp.log(now)), jnp.where(now > 0, 1 / now, jnp.nan)
        now, state = step(tx, now, state, grad, value=value, value_fn=jax.tree_util.Partial(loss))
        assert np.all((now >= 0.1) & (now <= 0.3))
    assert now.tolist() == [0.1, 0.1] and np.min(points) >= 0.1 and np.max(points) <= 0.3


@pytest.mark.parametrize(
    ("function", "start", "steps", "status"),
    [
        (rosenbrock, [-1.2, 1.0], 5, "out_of_steps"),
        (lambda x: 1e-12 * rosenbrock(x), [-1.2, 1.0], 200, "converged"),
        (lambda x: 1e12 * rosenbrock(x), [-1.2, 1.0], 200, "converged"),
        (lambda x: 1e6 + rosenbrock(x), [-1.2, 1.0], 200, "converged"),
        (rosenbrock, [1.0, 1.0], 0, "converged"),
        (lambda x: jnp.sum(2 * jax.lax.stop_gradient(x) - x), [0.5, 0.5], 200, "search_failed"),
        (lambda x: jnp.maximum(x, -3 * x).sum(), [0.3, -0.7], 500, "search_failed"),
    ],
)
def test_it_says_why_it_stopped(function, start, steps, status):
    run = g.minimize(function, start, g.lbfgs(), steps=steps)
    assert run.status == status and len(run.history.get("loss", ())) == run.step
    assert not run.converged or np.allclose(run.params, 1, atol=1e-4)


def test_a_start_that_is_not_finite():
    with pytest.warns(RuntimeWarning, match="Diverged at step 0"):
        assert g.minimize(jnp.log, -1.0, g.lbfgs(), steps=9).status == "diverged"


def test_what_float32_reaches():
    start = np.zeros(20, np.float32)
    with jax.enable_x64(False):
        run = g.minimize(logistic, start, g.lbfgs(), steps=2000)
    assert run.converged and run.step < 2000
    assert_close(run.params, by_scipy(logistic, start).x, 0, atol=1e-3)


def test_under_vmap_with_bounds_of_their_own():
    def fit(observed, most):
        tx = g.lbfgs(lower=0, upper=jnp.array([3, most, 1]))
        return g.minimize(
            functools.partial(decay_fit, observed=observed), jnp.full(3, 0.1), tx, steps=99
        )

    observed, most = np.outer([1, 0.5, np.nan], DECAYING), np.array([1.0, 2, 2])
    runs = jax.jit(jax.vmap(fit))(observed, most)
    assert runs.status.tolist() == ["converged", "converged", "diverged"]
    assert_same(runs.converged, jax.jit(lambda runs: runs.converged)(runs))
    for at in (0, 1):
        loss = functools.partial(decay_fit, observed=observed[at])
        assert_close(runs.params[at], by_scipy(loss, [0.1] * 3, 0, [3, most[at], 1]).x)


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
