"""`gradtx.optax` has Optax's modules and signatures, for Python and for type checkers."""

import importlib
import inspect
import subprocess
import sys

import optax as real
import pytest

import gradtx.optax as switched
from tests.optax import stubs


@pytest.mark.parametrize("name", ["losses", "contrib", "tree_utils", "transforms", "_src.alias"])
def test_submodules_import(name):
    ours, theirs = (importlib.import_module(f"{x.__name__}.{name}") for x in (switched, real))
    assert all(hasattr(ours, each) for each in vars(theirs) if not each.startswith("_"))


def test_a_constructor_is_switched_under_all_its_names():
    from gradtx.optax._src.alias import adamw

    from gradtx.optax.transforms import chain

    assert (adamw, chain) == (switched.adamw, switched.chain) != (real.adamw, real.chain)
    assert inspect.signature(adamw) == inspect.signature(real.adamw)
    assert switched.losses.l2_loss is real.l2_loss


def test_the_stubs_are_those_of_the_installed_optax():
    assert {path: path.read_text() for path in stubs.FOLDER.glob("*.pyi")} == stubs.stubs()


def test_a_type_checker_flags_a_misspelled_argument(tmp_path):
    program = "import gradtx.optax as optax\noptax.adamw(1e-3, weight_decay=0.1).init(1.0)\n"
    program += "optax.losses.l2_loss, optax.contrib.muon(0.1)\noptax.adamw(1e-3, wieght_decay=0.1)"
    (source := tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", source]  # with the options and cache of `make lint`
    result = subprocess.run(command, cwd=stubs.FOLDER.parents[1], capture_output=True, text=True)
    assert ':4: error: Unexpected keyword argument "wieght_decay"' in result.stdout
    assert "Found 1 error" in result.stdout
