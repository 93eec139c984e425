import jax
import jax.numpy as jnp

import gradtx as g
from tests.support import random_tree


def test_rows():
    params = random_tree() | {"count": jnp.int32(0), "old": jnp.ones(4), "late": jnp.ones(4)}
    groups = {"top": g.adamw(0.1, weight_decay=0.5), "body": g.sgd(0.1, 0.9)}
    tx = g.chain(g.partition(groups, where={"top": "head"}), g.scale_by_path({"*/bias": 0.25}))
    tx = g.freeze(g.freeze(g.skip_nonfinite(tx), "old"), "late", until=9)
    description = g.describe(tx, jax.eval_shape(lambda: params))
    assert {path: row[3:7] for path, row in description.rows.items()} == {
        "count": ("left alone", 0, 1, 0),
        "head/kernel": ("skip_nonfinite [top] adamw", 0.5, 1, 48 * 8),
        "hidden/bias": ("skip_nonfinite [body] sgd", 0, 0.25, 12 * 4),
        "hidden/kernel": ("skip_nonfinite [body] sgd", 0, 1, 96 * 4),
        "late": ("skip_nonfinite [body] sgd (from step 9)", 0, 1, 16),
        "old": ("frozen", 0, 1, 0),
    }
    assert description.state_bytes == sum(x.nbytes for x in jax.tree.leaves(tx.init(params)))


def test_compact_layouts_and_a_model_too_large_to_allocate():
    params = {
        "huge": jax.ShapeDtypeStruct((10**6, 10**6), "float32"),
        "a": jnp.ones(3),
        "b": jnp.ones(5),
    }
    rows = g.describe(g.compress(g.packed(g.adam(0.1)), "int8"), params).rows
    assert [row.state_bytes for row in rows.values()] == [24, 40, 2 * 10**12 + 4 * 10**6]
    assert rows["a"].rule == "compress packed adam"


def test_html_is_escaped():
    html = g.describe(g.sgd(0.1), {"<script>": 1.0})._repr_html_()
    assert "<td>&lt;script&gt;</td>" in html and "<script>" not in html


def test_muon_shows_its_choice_and_its_axes():
    layers = {"kernel": (3, 8, 16), "bias": (3, 16)}
    rows = g.describe(g.compress(g.muon(0.1), "int8"), random_tree({"layers": layers})).rows
    assert [(row.rule, row.axes) for row in rows.values()] == [
        ("compress adamw", ""),
        ("compress muon", "stack 0 in 1 out 2"),
    ]


def test_the_table_folds_layers_and_fits_100_columns():
    layer = {"self_attention_with_a_long_name": {"query_projection": {"kernel": (8, 8)}}}
    params = random_tree({"transformer": {f"block_{i}": layer for i in range(12)}})
    inner = g.compress(g.chain(g.clip_by_global_norm(1.0), g.muon(0.1, weight_decay=0.1)), "int8")
    tx = g.freeze(g.skip_nonfinite(g.stochastic_rounding(inner)), "*/block_0")
    lines = repr(g.describe(tx, params)).splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) < 14
    assert sum(" frozen " in line for line in lines) == sum(" 11 " in line for line in lines) == 1
