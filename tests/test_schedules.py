import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import assert_close

CYCLE = dict(init_value=0.1, peak_value=1.0, warmup_steps=5, decay_steps=30, end_value=0.2)
SHARED = [
    ("constant_schedule", (0.3,)),
    ("linear_schedule", (1.0, 0.1, 50, 10)),
    ("linear_schedule", (1.0, 0.1, 0)),
    ("polynomial_schedule", (1.0, 0.1, 2.5, 50, 10)),
    ("exponential_decay", (1.0, 10, 0.5, 5)),
    ("exponential_decay", (1.0, 10, 0.5, 5, True, 0.1)),
    ("exponential_decay", (1.0, 10, 1.5, 0, False, 4.0)),
    ("exponential_decay", (1.0, 10, 0.0)),
    ("cosine_decay_schedule", (1.0, 80, 0.1, 2.0)),
    ("piecewise_constant_schedule", (1.0, {40: 0.1, 10: 0.5})),
    ("piecewise_interpolate_schedule", ("linear", 1.0, {10: 2.0, 40: 0.1})),
    ("piecewise_interpolate_schedule", ("cosine", 1.0, {10: 2.0, 40: 0.1})),
    ("linear_onecycle_schedule", (90, 1.0)),
    ("cosine_onecycle_schedule", (90, 1.0)),
    ("warmup_constant_schedule", (0.0, 1.0, 10)),
    ("warmup_cosine_decay_schedule", (0.0, 1.0, 10, 80, 0.1, 1.5)),
    ("warmup_exponential_decay_schedule", (0.0, 1.0, 10, 20, 0.5, 3, True, 0.2)),
    ("sgdr_schedule", ([CYCLE, CYCLE | {"decay_steps": 50}],)),
    ("join_schedules", ([g.linear_schedule(0, 1, 9), g.cosine_decay_schedule(1, 50)], [20])),
]


@pytest.mark.parametrize(("name", "args"), SHARED)
def test_equals_optax(name, args):
    schedule, steps = getattr(g, name)(*args), jnp.arange(120)
    assert_close(jax.jit(schedule)(steps), jax.vmap(getattr(optax, name)(*args))(steps), 1e-6)
    assert_close(schedule(17), schedule(steps)[17])
    assert pickle.loads(pickle.dumps(schedule)) == schedule == getattr(g, name)(*args)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (g.step_decay_schedule(1.0, 30), {29: 1, 30: 0.1, 60: 0.01}),
        (g.inverse_time_schedule(2.0), {0: 2, 1: 1, 9: 0.2}),
        (g.inverse_sqrt_schedule(1.0, 100), {0: 0, 50: 0.5, 100: 1, 400: 0.5}),
        (g.inverse_sqrt_schedule(1.0), {0: 1, 3: 0.5}),
        (g.warmup_stable_decay_schedule(1.0, 10, 20, 10), {5: 0.5, 10: 1, 30: 1, 35: 0.5, 99: 0}),
        (g.warmup_constant_schedule(0, 1, 0), {0: 1, 5: 1}),
        (g.cosine_onecycle_schedule(100, 1.0, pct_start=1), {0: 0.04, 99: 0.99976}),
        (g.cosine_onecycle_schedule(100, 1.0, pct_start=0), {0: 1}),
        (g.linear_schedule(1.0, 0.0, 2_000_000_000), {1_000_000_000: 0.5}),
        (g.piecewise_constant_schedule(1.0, {2**30 + 1: 0.5}), {2**30: 1, 2**30 + 1: 0.5}),
    ],
)
def test_closed_forms(schedule, values):
    assert_close(schedule(jnp.array(list(values))), list(values.values()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: g.warmup_cosine_decay_schedule(0, 1, 100, 50), "=50 must exceed warmup_steps=100"),
        (lambda: g.join_schedules([abs] * 3, [9, 5]), r"rising order.*\[9, 5\]"),
        (lambda: g.join_schedules([abs] * 3, [5]), "need 2 boundaries"),
        (lambda: g.cosine_decay_schedule(1.0, 3e9), "decay_steps .* 3000000000"),
        (lambda: g.linear_schedule(1.0, np.nan, 5), "end_value .* nan"),
        (lambda: g.linear_onecycle_schedule(9, 1.0, 0.9, 0.5), "pct_start=0.9"),
        (lambda: g.piecewise_constant_schedule(1.0, {5: -1}), "step 5 .* -1"),
        (lambda: g.piecewise_interpolate_schedule("cubic", 1.0), "cubic"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "at_peak",
    [
        lambda peak: g.warmup_cosine_decay_schedule(0.0, peak, 10, 50)(10),
        lambda peak: g.cosine_onecycle_schedule(100, peak)(30),
        lambda peak: g.warmup_stable_decay_schedule(peak, 0, 5, 5)(0),
    ],
)
def test_peak_can_be_traced(at_peak):
    values, slopes = jax.vmap(jax.value_and_grad(at_peak))(jnp.array([0.0, 2.0]))
    assert_close(values, [0, 2])
    assert_close(slopes, [1, 1])


@pytest.mark.parametrize(
    "schedule",
    [
        g.warmup_cosine_decay_schedule(0, -1, 1, 9),
        g.cosine_decay_schedule(1.0, 9, alpha=-0.1),
        g.join_schedules([g.constant_schedule(1.0), g.linear_schedule(1.0, -1.0, 4)], [3]),
    ],
)
def test_a_schedule_stays_in_its_arguments_range(schedule):
    with pytest.raises(
        ValueError, match=r"learning_rate must be a number in \[0, inf\).* goes to -"
    ):
        g.sgd(schedule)
    assert g.scale_by_schedule(schedule)
