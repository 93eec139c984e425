"""Comparisons, sweeps, the rate finder, diagnostics and plots."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import gradtx as g
from tests.support import assert_close, assert_same, random_tree

X = np.asarray(random_tree((203, 3)))
DATA, START = (
    (X, X @ np.float32([1, -2, 3]) + np.asarray(random_tree((203,), seed=1))),
    jnp.zeros(3),
)


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def test_compare_gives_all_the_same_batches():
    optimizers = {"ours": g.sgd(0.05), "theirs": optax.sgd(0.05)}
    for data, options in [(DATA, dict(batch_size=8, steps=9)), (g.batches(DATA, 8), {})]:
        runs = g.compare(loss, START, optimizers, data, **options)
        assert_close(runs["ours"].history["loss"], runs["theirs"].history["loss"])


@pytest.mark.filterwarnings("ignore:Diverged")
def test_sweep_equals_separate_runs_also_where_one_diverges():
    runs = g.sweep(loss, START, g.sgd, DATA, rates=[0.01, 0.1, 30.0], batch_size=8, steps=1100)
    for rate, run in runs.items():
        alone = g.fit(loss, START, g.sgd(rate), DATA, batch_size=8, steps=1100)
        assert (run.status, run.step, run.diverged_at) == (
            alone.status,
            alone.step,
            alone.diverged_at,
        )
        assert_close(
            (run.params, run.state, run.history), (alone.params, alone.state, alone.history), 1e-3
        )
    assert runs[30.0].status == "diverged"


def test_sweep_over_seeds_and_rates():
    def init(key):
        return jax.random.normal(key, (3,))

    runs = g.sweep(
        loss, init, g.adam, DATA, rates=[0.01, 0.1], seeds=[4, 5], batch_size=8, epochs=1
    )
    alone = g.fit(loss, init(jax.random.key(5)), g.adam(0.1), DATA, batch_size=8, epochs=1, seed=5)
    assert_close(runs[0.1, 5].params, alone.params)
    assert list(g.sweep(loss, START, g.adam(0.1), DATA, seeds=[4, 5], steps=2)) == [4, 5]


def test_finder_turns_up_near_the_stability_limit():
    limit = 1 / np.linalg.eigvalsh(X.T @ X / len(X)).max()
    curve = g.find_learning_rate(loss, START, g.sgd, DATA, batch_size=32)
    assert limit / 100 < curve.suggestion < limit / 3
    assert curve.rates[-1] < 5 * limit and len(curve.rates) == len(curve.smoothed) < 300


@pytest.mark.parametrize("optimizer", [g.sgd, g.adam, optax.adam])
def test_finder_suggests_a_rate_that_trains_also_for_a_negative_loss(optimizer):
    def shifted(w, batch):
        return loss(w, batch) - 100

    rate = g.find_learning_rate(shifted, START, optimizer, DATA, batch_size=32).suggestion
    run = g.fit(loss, START, optimizer(rate), DATA, batch_size=32, steps=300)
    assert loss(run.params, DATA) < 1.1 * np.linalg.lstsq(*DATA)[1][0] / len(X)


def test_finder_says_when_the_range_is_wrong():
    with pytest.raises(ValueError, match="lower min_rate"):
        g.find_learning_rate(loss, START, g.sgd, DATA, min_rate=10.0)
    with pytest.warns(RuntimeWarning, match="still falling"):
        g.find_learning_rate(loss, START, g.sgd, DATA, max_rate=1e-3)
    with pytest.raises(TypeError, match="function of the rate"):
        g.find_learning_rate(loss, START, g.sgd(0.1), DATA)


def test_spikes():
    norms = np.geomspace(10, 0.1, 400) * np.random.default_rng(0).uniform(0.7, 1.4, 400)
    norms[[50, 51, 300]] *= 20
    norms[200] = np.nan
    assert list(g.find_spikes(norms)) == [50, 51, 200, 300]
    assert not len(g.find_spikes([]))


def test_variance_and_noise_scale_have_their_closed_forms():
    each = 2 * (X @ START - DATA[1])[:, None] * X
    spread = each.var(axis=0).sum()
    noise = g.gradient_noise(loss, START, DATA, (1, 4, 16), samples=3000)
    assert_close(noise.variances, spread / np.array([1, 4, 16]), 0.12)
    assert_close(noise.noise_scale, spread / np.sum(each.mean(axis=0) ** 2), 0.07)


@pytest.mark.filterwarnings("ignore:Diverged")
def test_plots_draw_the_data_on_the_given_axes():
    def valley(p):
        return p["x"] ** 2 + 10 * p["y"] ** 2

    optimizers = {"sgd": g.sgd(0.05), "wild": g.sgd(1e3)}
    runs = g.compare(valley, {"x": 3.0, "y": 1.0}, optimizers, steps=20, record_path=True)
    spiky = g.Run(None, {}, 30, {"grad_norm": np.where(np.arange(30) == 20, 99.0, 1.0)})
    curve = g.find_learning_rate(loss, START, g.sgd, DATA, batch_size=32)
    figure = Figure()
    axes = figure.subplots(5)
    assert g.plots.paths(valley, runs, ax=axes[0]) is axes[0]
    assert_close(axes[0].lines[0].get_xydata()[:2], [[3, 1], [2.7, 0]])
    assert axes[0].get_xlim()[1] < 4
    assert_same(
        g.plots.convergence(runs, ax=axes[1]).lines[0].get_ydata(), runs["sgd"].history["loss"]
    )
    assert axes[1].lines[1].get_label() == "wild (diverged)"
    assert (
        g.plots.schedules(g.linear_schedule(1, 0, 9), 9, ax=axes[2]).lines[0].get_ydata()[-1] == 0
    )
    assert g.plots.rate_curve(curve, ax=axes[3]).lines[2].get_xdata()[0] == curve.suggestion
    assert_same(
        np.array(g.plots.gradient_norms(spiky, ax=axes[4]).collections[0].get_offsets()), [[20, 99]]
    )
    with pytest.raises(ValueError, match="record_path=True"):
        g.plots.paths(valley, spiky, ax=axes[0])


def test_the_finder_on_data_with_no_noise():
    x = np.random.default_rng(0).standard_normal((256, 5))

    def loss(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    for y in (x.sum(1), x @ np.linspace(-1, 1, 5)):
        curve = g.find_learning_rate(loss, jnp.zeros(5), g.sgd, (x, y), batch_size=32)
        assert 0.05 < curve.suggestion < 0.2


def test_sweep_over_other_hyperparameters():
    def loss(w, x):
        return jnp.mean((w - x) ** 2)

    data, grid = jnp.arange(8.0), {"b1": [0.0, 0.5], "weight_decay": [0.0, 0.3]}
    runs = g.sweep(
        loss, 1.0, g.adamw, data, rates=[0.1, 0.2], grid=grid, seeds=[3], steps=5, batch_size=2
    )
    alone = g.fit(
        loss, 1.0, g.adamw(0.2, 0.5, weight_decay=0.3), data, seed=3, steps=5, batch_size=2
    )
    assert len(runs) == 8
    assert_close(runs[0.2, 0.5, 0.3, 3].params, alone.params)
    by_rate = g.sweep(loss, 1.0, g.sgd, data, grid={"learning_rate": [0.5]}, steps=1)
    assert_close(by_rate[0.5].params, 3.5)
