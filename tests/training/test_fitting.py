import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close, assert_finite, assert_same, random_tree, step

X = np.asarray(random_tree((23, 3)))
DATA, START = (X, X @ np.float32([1, -2, 3])), jnp.zeros(3)


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def noisy(w, batch, key):
    noise = jax.random.normal(key)
    return loss(w, batch) + 0.1 * noise * w.sum(), {"noise": noise}


def test_each_epoch_is_a_new_seeded_permutation():
    def rows(**options):
        return np.concatenate(list(g.batches(np.arange(10), 4, epochs=2, **options)))

    first, second = rows().reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10)) and list(first) != list(second)
    assert list(rows()) == list(rows(seed=0)) != list(rows(seed=1))
    assert len(rows(replace=True)) == 24 and len(set(rows(replace=True)[:10])) < 10
    assert_same(list(g.batches(np.arange(3))), [np.arange(3)])


@pytest.mark.parametrize(
    "options", [{}, dict(batch_size=1), dict(batch_size=5), dict(batch_size=5, replace=True)]
)
def test_equals_a_loop_over_optax(options):
    tx = optax.adam(0.1)
    now, losses = (START, tx.init(START)), []
    for batch in g.batches(DATA, epochs=2, seed=3, **options):
        value, grads = jax.value_and_grad(loss)(now[0], batch)
        share = len(batch[0]) / options.get("batch_size", 23)
        now = step(tx, *now, share * grads)
        losses.append((value, jnp.linalg.norm(grads)))
    for each in (tx, g.adam(0.1)):
        run = g.fit(loss, START, each, DATA, epochs=2, seed=3, **options)
        assert_close(run.params, now[0], 1e-4)
    assert_close(np.stack([run.history["loss"], run.history["grad_norm"]], 1), losses, 1e-3)
    assert_close(run.history["learning_rate"], np.full(len(losses), 0.1))


def test_every_example_weighs_the_same():
    def linear(w, x):
        return w * x.mean()

    values = np.float32([1, 10, 100, 1000, 10000])
    assert_close(g.fit(linear, 0.0, g.sgd(1.0), values, batch_size=4, epochs=1).params, -11111 / 4)
    accumulated = g.accumulate(g.sgd(1.0), 2)
    assert_close(g.fit(linear, 0.0, accumulated, values, batch_size=4, epochs=1).params, -11111 / 5)


def test_numpy_jax_and_lists_agree_and_stay_valid():
    forms = [DATA, jax.tree.map(jnp.asarray, DATA), list(DATA), tuple(x.tolist() for x in DATA)]
    runs = [g.fit(loss, START, g.adam(0.1), data, batch_size=5, steps=9) for data in forms]
    runs.append(g.fit(loss, [0.0, 0.0, 0.0], g.adam(0.1), DATA, batch_size=5, steps=9))
    for run in runs:
        assert_same(run.params, runs[0].params)
    assert not START.is_deleted() and not forms[1][0].is_deleted()


def test_resumes_exactly_with_keys_and_aux():
    options = dict(batch_size=5, key=jax.random.key(0), has_aux=True)
    tx = g.adam(g.cosine_decay_schedule(0.1, 5000))
    whole = g.fit(noisy, START, tx, DATA, steps=5000, **options)
    part = g.fit(noisy, START, tx, DATA, steps=1237, **options)
    resumed = g.fit(noisy, part, tx, DATA, steps=5000 - 1237, **options)
    assert_same(
        (resumed.params, resumed.state, resumed.history), (whole.params, whole.state, whole.history)
    )
    assert len(part.history["loss"]) == 1237 and len(set(whole.history["aux"]["noise"][:50])) == 50


def test_each_call_sees_todays_values():
    def scaled(w, batch):
        return size * loss(w, batch)

    firsts = []
    for size in (1.0, 3.0):  # noqa: B007
        runs = g.sweep(scaled, START, g.sgd, DATA, rates=[0.01], steps=1, validation=DATA)
        for run in (g.fit(scaled, START, g.sgd(0.01), DATA, steps=1, validation=DATA), runs[0.01]):
            firsts.append(run.history["loss"][0])
            assert_close(run.history["validation_loss"], [scaled(run.params, DATA)])
    assert_close(np.array(firsts) / loss(START, DATA), [1, 1, 3, 3])


def test_validation_and_early_stopping(capsys):
    def good_enough(run):
        return run.history["validation_loss"][-1] < 1.0

    tx = g.average_params(g.sgd(0.02), 0.5)
    run = g.fit(
        loss,
        START,
        tx,
        DATA,
        batch_size=5,
        epochs=99,
        validation=DATA,
        stop=good_enough,
        progress=True,
    )
    assert run.status == "stopped" and run.history["validation_loss"][-2] >= 1
    assert_same(run.history["validation_step"], np.arange(5, run.step + 1, 5))
    assert_close(
        run.history["validation_loss"][-1], loss(g.eval_params(run.state, run.params), DATA)
    )
    assert f"{run.step}/495" in capsys.readouterr().err


def test_an_iterator_with_changing_shapes_and_a_reused_buffer():
    def stream():
        buffers = {}
        for x, y in g.batches(DATA, 5, epochs=3):
            buffer = buffers.setdefault(x.shape, np.empty_like(x))
            buffer[:] = x
            yield buffer, y

    now = START, g.adam(0.1).init(START)
    for batch in g.batches(DATA, 5, epochs=3):
        now = step(g.adam(0.1), *now, jax.grad(loss)(now[0], batch))
    run = g.fit(loss, START, g.adam(0.1), stream())
    assert run.step == 15
    assert_close(run.params, now[0])
    batches = stream()
    assert g.fit(loss, START, g.adam(0.1), batches, steps=7).step == 7 and len(list(batches)) == 8


def test_ctrl_c_keeps_the_progress():
    def interrupted():
        yield from itertools.repeat(DATA, 150)
        raise KeyboardInterrupt

    run = g.fit(loss, START, g.sgd(0.001), interrupted())
    assert run.status == "interrupted" and 0 < run.step == len(run.history["loss"]) <= 150
    assert_close(run.params, g.fit(loss, START, g.sgd(0.001), DATA, steps=run.step).params)


@pytest.mark.parametrize("check_every", [1, 7, 1000])
def test_divergence_is_reported_with_the_last_finite_parameters(check_every):
    with pytest.warns(RuntimeWarning, match="Diverged at step 64"):  # (2**64)**2 overflows
        run = g.minimize(
            jnp.square, 1.0, g.sgd(1.5), steps=200, stop=lambda run: False, check_every=check_every
        )
    assert (run.status, run.diverged_at, run.step, run.state["step"]) == ("diverged", 64, 63, 63)
    assert run.params == -(2.0**63) and len(run.history["loss"]) == 63


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.skip_nonfinite])
@pytest.mark.parametrize("steps", [4, 30])
def test_parameters_that_overflow(wrap, steps):
    with pytest.warns(RuntimeWarning, match="Diverged at step 4"):
        run = g.minimize(lambda x: x, 0.0, wrap(g.sgd(1e38)), steps=steps)
    assert_close(run.params, -3e38)


def test_a_guarded_run_survives_a_bad_example():
    data = X, np.where(np.arange(23) == 4, np.nan, DATA[1])
    run = g.fit(loss, START, g.skip_nonfinite(g.sgd(0.1)), data, batch_size=1, epochs=3)
    assert run.status == "finished" and run.state["skipped_steps"] == 3
    assert_finite(run.params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(data=(X, X[:5, 0])), r"differ in length.*23.*5"),
        (dict(data=(X[:0], X[:0, 0])), "data is empty"),
        (dict(data=[]), "data is empty"),
        (dict(data=iter([])), "data is empty"),
        (dict(data=(X, 3.0)), "one row per example"),
        (dict(batch_size=0), "batch_size .* 0"),
        (dict(loss_fn=lambda w, batch: batch[0] @ w), r"scalar, but has shape \(23,\)"),
        (dict(has_aux=True), "has_aux"),
        (dict(steps=None), "steps= or epochs="),
        (dict(data=iter([DATA]), batch_size=2), "own batches"),
        (dict(params=1), "nothing to train"),
        (dict(validation=(X, X[:5, 0])), "validation differ"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        g.fit(**dict(loss_fn=loss, params=START, tx=g.sgd(0.1), data=DATA, steps=2) | changes)
