"""The tricks of `gradtx/numerics/xla.py` that are there for a GPU, and a row that each one wins."""

import contextlib
import sys
from unittest import mock

import jax

from gradtx.numerics import xla

STACKED, UNSTACKED = "AdamW, 6 bytes; stacked; 1", "AdamW, 6 bytes; unstacked; 1"

# What a trick stands for, and the row that passes a bound without it.
TRICKS = {
    "unfused": (lambda x: x, UNSTACKED),
    "ahead": (lambda tree: tree, UNSTACKED),
    "together": (lambda arrays, step: arrays, STACKED),
    "row_maximum": (lambda x: x.max(-1), UNSTACKED),
    "after": (lambda earlier, x: (earlier, x), "lamb; unstacked; 1"),
    "border": (lambda x: x, "muon; 16 wide; (4, 2)"),
}


@contextlib.contextmanager
def replaced(trick, plain):
    """Also in the modules that import it by name."""
    own = [module for name, module in sys.modules.items() if name.startswith("gradtx.")]
    users = [module for module in own if vars(module).get(trick) is getattr(xla, trick)]
    with contextlib.ExitStack() as patches:
        for module in users:
            patches.enter_context(mock.patch.object(module, trick, plain))
        yield


@contextlib.contextmanager
def without(trick):
    with replaced(trick, TRICKS[trick][0]):
        jax.clear_caches()
        yield
    jax.clear_caches()
