"""What the CPU compiler makes of a step, with each trick of `numerics/xla.py` and without.

These are counts from compiling, with temporaries in bytes per parameter. Nothing runs.
"""

import collections
import re

import jax
import pytest
from jax import lax

import gradtx as g
import gradtx.optax as switched
from benchmarks.audit import tricks
from gradtx.numerics import xla
from gradtx.storage import leaves

pytestmark = [
    pytest.mark.tuned,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="`make audit` counts for a GPU"),
]
SHAPES, SIZE = {"a": (512, 640), "b": (640, 512), "c": (640,)}, 656_000
ADAMW = g.adamw(1e-3)
CLIPPED = g.chain(g.clip_by_global_norm(1.0), ADAMW)
INT8 = g.compress(CLIPPED, "int8")

# The optimizer, the weights' dtype, and the bound.
CASES = {
    "clip": (CLIPPED, "float32", 0.1),
    "guard": (g.skip_nonfinite(CLIPPED), "float32", 0.1),
    "accumulate": (g.accumulate(CLIPPED, 4), "float32", 0.1),
    "MultiSteps": (switched.MultiSteps(switched.adamw(1e-3), 4), "float32", 0.1),
    "master copy": (CLIPPED, "bfloat16", 0.1),
    "bfloat16 state": (g.compress(CLIPPED, "bfloat16"), "float32", 0.1),
    "int8 state": (INT8, "float32", 0.1),
    "6 bytes": (g.stochastic_rounding(INT8), "bfloat16", 0.1),
    "average": (g.average_params(ADAMW), "float32", 0.1),
    "lookahead": (g.lookahead(ADAMW, 5, 0.5), "float32", 0.1),
    "schedule-free": (g.schedule_free(g.sgd(0.1), 0.1), "float32", 0.1),
    "cautious": (g.cautious(ADAMW), "float32", 1.6),
    "rmsprop": (g.rmsprop(1e-3), "float32", 0.1),
    "adagrad": (g.adagrad(1e-3), "float32", 0.1),
    "adadelta": (g.adadelta(1.0), "float32", 0.1),
    "prodigy": (g.prodigy(), "float32", 0.1),
    "lars": (g.lars(1e-3), "float32", 0.1),
    "lamb": (g.lamb(1e-3), "float32", 1.6),
    "adafactor": (g.adafactor(1e-3), "float32", 1.6),
}


def compiled(tx, shapes, dtype="float32"):
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return g.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), params
    )
    return lowered.compile()


def temporaries(case):
    tx, dtype, *_ = CASES[case]
    return compiled(tx, SHAPES, dtype).memory_analysis().temp_size_in_bytes / SIZE


@pytest.mark.parametrize("case", CASES)
def test_temporaries_stay_under_their_bound(case):
    assert temporaries(case) <= CASES[case][2]


@pytest.mark.parametrize(
    ("trick", "plain", "case"),
    [
        ("stored", lambda x: x, "adafactor"),
        ("distinct", lambda x, step: x, "lookahead"),
        ("distinct", lambda x, step: x, "cautious"),
        ("row_maximum", lambda x: x.max(-1), "int8 state"),
    ],
)
def test_a_trick_still_earns_its_place(trick, plain, case):
    with tricks.replaced(trick, plain):
        assert temporaries(case) > CASES[case][2] + 2


def program(tx, shapes):
    """The compiled step's kernels by name, each with its operands and its code."""
    text = compiled(tx, shapes).as_text()
    bodies = dict(re.findall(r"^(%\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    pattern = r"(%\S+) = .*? (?:fusion|copy)\((.*?)\)(?:.*?calls=([^\s,]+))?"
    found = re.findall(pattern, text[text.index("\nENTRY") :])
    return {
        name: (
            re.findall(r"%[^\s,]+", operands),
            re.sub(r"%\S+|, metadata.*", "", bodies.get(body, "")),
        )
        for name, operands, body in found
    }


def different_kernels(tx):
    return len({code for _, code in program(tx, dict.fromkeys(range(64), (8, 8))).values()})


def ready_at_once(tx):
    """The most kernels that can start together, on a tiny model."""
    shapes = {at: (4 + at, 5) for at in range(8)}
    depths = {}
    for name, (operands, _) in program(tx, shapes).items():
        depths[name] = 1 + max((depths.get(each, 0) for each in operands), default=0)
    return max(collections.Counter(depths.values()).values())


def bytes_allocated(tx):
    """Of the results that do not take the place of a donated array."""
    analysis = compiled(tx, SHAPES).memory_analysis()
    return SIZE * 4 + 8 - analysis.alias_size_in_bytes


@pytest.mark.parametrize(
    ("trick", "plain", "count", "tx", "bound"),
    [
        ("computed", lambda x, *_: x, bytes_allocated, g.sgd(0.1), 0),
        ("in_turn", lambda earlier, x: x, ready_at_once, ADAMW, 8),
        ("entry", lambda x, at: x[at], different_kernels, ADAMW, 10),
        ("split", lax.split, different_kernels, g.packed(ADAMW), 14),
    ],
)
def test_a_trick_keeps_a_count_under_its_bound(trick, plain, count, tx, bound, monkeypatch):
    assert count(tx) <= bound
    monkeypatch.setattr(xla, trick, plain)
    monkeypatch.setattr(leaves, "_split", leaves._split.__wrapped__)  # which remembers its trace
    assert count(tx) > bound
