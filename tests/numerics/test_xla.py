"""The temporaries that the CPU compiler keeps, with each trick of `numerics/xla.py` and without.

These are counts from compiling, in bytes per parameter. Nothing runs.
"""

import jax
import pytest

import gradtx as g
from gradtx.numerics import xla

pytestmark = [
    pytest.mark.tuned,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="`make audit` counts for a GPU"),
]
SHAPES, SIZE = {"a": (512, 640), "b": (640, 512), "c": (640,)}, 656_000
IS_OLD = jax.__version_info__ < (0, 12)  # its compiler sees through some barriers
ADAMW = g.adamw(1e-3)
CLIPPED = g.chain(g.clip_by_global_norm(1.0), ADAMW)
INT8 = g.compress(CLIPPED, "int8")

# The optimizer, the weights' dtype, and the bound with a new compiler and with an old one.
CASES = {
    "clip": (CLIPPED, "float32", 0.1, 0.1),
    "guard": (g.skip_nonfinite(CLIPPED), "float32", 0.1, 0.1),
    "accumulate": (g.accumulate(CLIPPED, 4), "float32", 0.1, 0.1),
    "master copy": (CLIPPED, "bfloat16", 0.1, 0.1),
    "bfloat16 state": (g.compress(CLIPPED, "bfloat16"), "float32", 0.1, 3.1),
    "int8 state": (INT8, "float32", 0.1, 1.6),
    "6 bytes": (g.stochastic_rounding(INT8), "bfloat16", 0.1, 1.6),
    "average": (g.average_params(ADAMW), "float32", 0.1, 0.1),
    "lookahead": (g.lookahead(ADAMW, 5, 0.5), "float32", 0.1, 0.1),
    "schedule-free": (g.schedule_free(g.sgd(0.1), 0.1), "float32", 0.1, 0.1),
    "cautious": (g.cautious(ADAMW), "float32", 1.6, 1.6),
    "rmsprop": (g.rmsprop(1e-3), "float32", 0.1, 0.1),
    "adagrad": (g.adagrad(1e-3), "float32", 0.1, 4.1),
    "adadelta": (g.adadelta(1.0), "float32", 0.1, 4.1),
    "prodigy": (g.prodigy(), "float32", 0.1, 0.1),
    "lars": (g.lars(1e-3), "float32", 0.1, 0.1),
    "lamb": (g.lamb(1e-3), "float32", 1.6, 4.8),
    "adafactor": (g.adafactor(1e-3), "float32", 1.6, 1.6),
}


def temporaries(case):
    tx, dtype, *_ = CASES[case]
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in SHAPES.items()}

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return g.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), params
    )
    return lowered.compile().memory_analysis().temp_size_in_bytes / SIZE


@pytest.mark.parametrize("case", CASES)
def test_temporaries_stay_under_their_bound(case):
    assert temporaries(case) <= CASES[case][2 + IS_OLD]


@pytest.mark.parametrize(
    ("trick", "plain", "case"),
    [
        ("stored", lambda x: x, "adafactor"),
        ("distinct", lambda x, step: x, "lookahead"),
        ("distinct", lambda x, step: x, "cautious"),
        ("row_maximum", lambda x: x.max(-1), "int8 state"),
    ],
)
def test_a_trick_still_earns_its_place(trick, plain, case, monkeypatch):
    monkeypatch.setattr(xla, trick, plain)
    assert temporaries(case) > CASES[case][2 + IS_OLD] + 2
