"""The training layer: `fit`, `sweep` and the learning-rate finder."""

import functools
import itertools
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import gradtx
from benchmarks import timing
from benchmarks.interfaces import step_of
from examples import digits, language_model

STEPS = 4000


def fit():
    """`fit` against a Python loop and a hand-written scan, and `sweep` against separate runs."""
    (data, _), params = digits.load(), digits.init((64, 32, 10))
    data, peer = jax.tree.map(lambda x: x[:1408], data), optax.adam(1e-3)

    def step(carry, batch):
        loss, grads = jax.value_and_grad(digits.loss)(carry[0], batch)
        return step_of(peer)(carry, grads), (loss, optax.tree.norm(grads))

    @jax.jit
    def scan(data, rows):
        def body(carry, at):
            return step(carry, jax.tree.map(lambda x: x[at], data))

        return jax.lax.scan(body, (params, peer.init(params)), rows)

    def rows(size):
        shuffles = (
            np.random.default_rng(n).permutation(1408) for n in range(-(-STEPS * size // 1408))
        )
        return np.concatenate(list(shuffles)).reshape(-1, size)[:STEPS]

    def looped(size, jitted=jax.jit(step)):  # noqa: B008
        carry = params, peer.init(params)
        for at in rows(size):
            carry, _ = jitted(carry, (data[0][at], data[1][at]))
        return carry

    def fitted(size, data=data, rate=1e-3, **length):
        return gradtx.fit(
            digits.loss,
            params,
            gradtx.adam(rate),
            data,
            batch_size=size,
            **length or {"steps": STEPS},
        ).params

    def run_of(function, *args):
        return lambda count: [jax.block_until_ready(function(*args)) for _ in range(count)]

    timing.header(
        "Adam on a 64-32-10 MLP, µs per step",
        "Batch",
        "fit",
        "Python loop",
        "Scan",
        "Against loop",
        "Against scan",
        "Start-up, s",
    )
    for size in (1, 32):
        contestants = looped, lambda size: scan(data, rows(size))
        # Each call of `fit` compiles, so its steps are timed as the gap between two lengths.
        lengths = (functools.partial(fitted, steps=n) for n in (STEPS, 51 * STEPS))
        loop, by_hand, short, long = timing.race(
            *(run_of(f, size) for f in (*contestants, *lengths))
        )
        ours = (long - short) / 50
        times = (timing.figure(x / STEPS * 1e6) for x in (ours, loop, by_hand))
        ratios = f"{loop / ours:.2f}x", f"{by_hand / ours:.2f}x"
        timing.row(size, *times, *ratios, timing.figure(short - ours))

    timing.header("One epoch at batch size 32", "Examples", "Seconds", "Peak host MB")
    for copies in (100, 1000):
        more = jax.tree.map(lambda x, n=copies: np.concatenate([x] * n), data)
        epoch = functools.partial(fitted, 32, more, epochs=1)
        (seconds,) = timing.race(run_of(epoch), rounds=3)
        tracemalloc.start()
        gradtx.fit(digits.loss, params, gradtx.adam(1e-3), more, batch_size=32, epochs=1, seed=1)
        timing.row(
            len(more[1]),
            timing.figure(seconds),
            timing.figure(tracemalloc.get_traced_memory()[1] / 1e6),
        )
        tracemalloc.stop()

    timing.header(
        "16 rates, 1,000 steps each, compilation included", "sweep, s", "16 fits, s", "Speed-up"
    )
    rates = np.geomspace(1e-4, 1e-1, 16).tolist()
    jax.clear_caches()
    together, _ = timing.timed(
        lambda: gradtx.sweep(
            digits.loss, params, gradtx.adam, data, rates=rates, batch_size=32, steps=1000
        )
    )
    jax.clear_caches()
    apart, _ = timing.timed(lambda: [fitted(32, rate=rate, steps=1000) for rate in rates])
    timing.row(timing.figure(together), timing.figure(apart), f"{apart / together:.1f}x")


def _problems():
    x, y = datasets.load_diabetes(return_X_y=True)
    x, y = ((v - v.mean(0)) / v.std(0) for v in (x, y))

    def squared_error(params, batch):
        return jnp.mean((digits.logits(params, batch[0])[:, 0] - batch[1]) ** 2)

    text = language_model.corpus()[0][::8, :33]
    return {
        "digits, MLP": (digits.loss, digits.init(), digits.load()[0]),
        "diabetes, MLP regression": (squared_error, digits.init((10, 16, 1)), (x, y)),
        "source code, transformer": (language_model.loss, language_model.init(0, 1, 32), text),
    }


def finder():
    """Training for 300 steps at the suggested rate, beside the best of a grid."""
    columns = ["Suggestion", "Best of grid", "Loss at start", "At suggestion", "At best"]
    timing.header("The learning-rate finder", "Problem", "Optimizer", *columns)
    grid = np.geomspace(1e-4, 10, 11).tolist()
    for (name, (loss, params, data)), optimizer in itertools.product(
        _problems().items(), (gradtx.sgd, gradtx.adam)
    ):
        with warnings.catch_warnings(action="error"):
            rate = gradtx.find_learning_rate(
                loss, params, optimizer, data, batch_size=32
            ).suggestion
        runs = gradtx.sweep(
            loss, params, optimizer, data, rates=[rate, *grid], batch_size=32, steps=300
        )
        at, *others = (float(jax.jit(loss)(run.params, data)) for run in runs.values())
        best = np.nanargmin(others)
        losses = (f"{x:.3f}" for x in (loss(params, data), at, others[best]))
        timing.row(name, optimizer.__name__, f"{rate:.2g}", f"{grid[best]:.2g}", *losses)
