"""`fit` and its relatives on awkward nestings, and on data as pandas users hold it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gradtx as g
from tests.support import assert_close, random_tree

X = np.asarray(random_tree((1001, 3)))
TRUE = np.float32([1, -2, 3])
DATA, START = (X, X @ TRUE + 0.1 * np.asarray(random_tree((1001,), seed=1))), jnp.zeros(3)


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def first(rows):
    return jax.tree.map(lambda x: x[:rows], DATA)


@pytest.mark.parametrize("plateau", [g.reduce_on_plateau, optax.contrib.reduce_on_plateau])
def test_a_short_batch_is_no_record_for_the_plateau(plateau):
    run = g.fit(loss, START, g.chain(g.sgd(0.02), plateau()), DATA, batch_size=100, epochs=30)
    assert loss(run.params, DATA) < 0.012


def suggestion(optimizer, function=loss):
    return g.find_learning_rate(function, START, optimizer, DATA, batch_size=32).suggestion


def test_the_finder_sees_through_accumulation_and_offsets():
    plain, start = suggestion(g.sgd), float(loss(START, DATA))
    for every in (2, 4):
        assert 1 / 3 < suggestion(lambda r, k=every: g.accumulate(g.sgd(r), k)) / plain < 3
    assert_close(suggestion(g.sgd, lambda w, batch: loss(w, batch) - start), plain, 0.1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: g.named("inner", g.dynamic_loss_scale(tx)),
        lambda tx: g.partition({"w": g.dynamic_loss_scale(tx), "b": tx}, where={"w": "w"}),
        lambda tx: g.chain(g.clip_by_global_norm(1e3), g.dynamic_loss_scale(tx)),
    ],
)
def test_a_loss_scale_counts_wherever_it_stands(wrap):
    def trained(tx):
        start = {"w": START, "b": 1.0}
        return g.minimize(lambda p: loss(p["w"], DATA) + p["b"] ** 2, start, tx, steps=5).params

    assert_close(trained(wrap(g.sgd(0.1))), trained(g.sgd(0.1)))


def test_a_loader_is_read_again_and_validated():
    class Loader:
        def __iter__(self):
            return g.batches(first(110), 10)

    run = g.fit(loss, START, g.sgd(0.05), Loader(), steps=250, validation=DATA)
    assert run.step == 250 and list(run.history["validation_step"]) == [100, 200, 250]
    table = pd.DataFrame(run.table())
    assert len(table) == 250 and list(table.dropna()["step"]) == [99, 199, 249]


@pytest.mark.parametrize(
    "tx", [optax.lbfgs(), g.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20))]
)
def test_optaxs_line_searches(tx):
    assert_close(g.minimize(lambda w: jnp.sum((w - TRUE) ** 2), START, tx, steps=9).params, TRUE)


def test_an_integer_start_is_named():
    with pytest.raises(ValueError, match=r"'b'.*0\.0"):
        g.minimize(lambda p: p["b"] ** 2.0, {"w": jnp.zeros(1), "b": 0}, g.sgd(0.1), steps=1)


def test_frames_give_what_arrays_give():
    frame = pd.DataFrame({"x": pd.array(X[:20, 0], "Float64"), "kind": list("ab" * 10)})
    frame, y = pd.get_dummies(frame), pd.Series(DATA[1][:20], index=range(20, 0, -1))

    def trained(function, data):
        return g.fit(function, START, g.sgd(0.1), data, batch_size=8, epochs=2).params

    def by_name(w, batch):
        columns = [batch[name] for name in ("x", "kind_a", "kind_b")]
        return loss(w, (jnp.stack(columns, 1), batch["y"]))

    expected = trained(loss, (frame.to_numpy(np.float32), y.to_numpy()))
    assert_close(trained(loss, (frame, y)), expected)
    assert_close(trained(by_name, frame.assign(y=y.to_numpy())), expected)
    with pytest.raises(TypeError, match="'kind'"):
        trained(loss, (frame.assign(kind="a"), y))


def test_aux_for_each_example_with_a_short_batch():
    def with_errors(w, batch):
        return loss(w, batch), batch[0] @ w - batch[1]

    run = g.fit(with_errors, START, g.sgd(0.1), first(10), batch_size=4, epochs=1, has_aux=True)
    assert np.isfinite(run.history["aux"]).sum(1).tolist() == [4, 4, 2]


def test_sweep_validates_as_fit_does_and_the_plot_shows_the_good_runs():
    options = dict(batch_size=10, epochs=6, validation=DATA)
    runs = g.sweep(loss, START, g.sgd, first(100), rates=[0.05, 3.0], **options)
    alone = g.fit(loss, START, g.sgd(0.05), first(100), **options)
    assert_close(runs[0.05].history["validation_loss"], alone.history["validation_loss"], 1e-4)
    assert runs[3.0].status == "diverged"
    for how in ({}, {"smooth": 10}, {"name": "validation_loss"}):
        assert g.plots.convergence(runs, **how).get_ylim()[1] < 1e3


def test_a_continued_run_takes_a_new_injected_rate():
    sgd = g.inject_hyperparams(g.sgd)
    run = g.minimize(lambda x: x, 0.0, sgd(1.0), steps=1)
    assert_close(g.minimize(lambda x: x, run, sgd(0.25), steps=1).params, -1.25)
