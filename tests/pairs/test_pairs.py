"""A seeded sample of all pairs of pieces. `make pairs` runs them all, or those in `PAIRS=0:500`."""

import itertools
import os
import random

import pytest

import gradtx as g
from tests.pairs.entries import ENTRIES, WRAPPERS
from tests.pairs.properties import MEANINGS, MODES, check

# Each of these was once wrong.
KNOWN = [
    ("clip_by_global_norm", "sam"),
    ("accumulate", "sophia"),
    ("scale_by_layer", "schedule_free"),
    ("packed", "average_params"),
    ("lookahead", "lbfgs"),
]


def chosen():
    """Wrappers around wrappers come first, then wrappers with the rest, then all others."""
    pairs = list(itertools.product(ENTRIES, repeat=2))
    random.Random(0).shuffle(pairs)
    if (wanted := os.environ.get("PAIRS")) is None:
        return KNOWN + [pair for pair in pairs if WRAPPERS.keys() & pair][:6]
    pairs.sort(key=lambda pair: -sum(name in WRAPPERS for name in pair))
    return pairs if wanted == "all" else pairs[slice(*map(int, wanted.split(":")))]


def test_every_public_piece_has_an_entry():
    public = {name: getattr(x, name) for x in (g, g.contrib, g.extend) for name in x.__all__}
    pieces = {n for n, x in public.items() if getattr(x, "__code__", None) is g.sgd.__code__}
    assert len(pieces) > 90 and pieces | {"inject_hyperparams", "Wrapper"} == ENTRIES.keys()


@pytest.mark.parametrize("pair", chosen(), ids="-".join)
def test_pair(pair):
    mode = random.Random(repr(pair)).choice(MODES)  # each takes a compilation
    held = check(*pair, MEANINGS + (MODES if os.environ.get("PAIRS") == "all" else [mode]))
    assert held >= 3 or pair not in KNOWN


@pytest.mark.parametrize("inner", [g.lbfgs(), g.chain(g.sgd(0.1), g.project_onto_box(0.0, 1.0))])
def test_cautious_is_refused_around_a_search_or_bounds(inner):
    with pytest.raises(ValueError, match="undo the line search or the bounds"):
        g.cautious(inner)
