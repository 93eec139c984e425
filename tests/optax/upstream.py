"""Runs Optax's own installed test files against `gradtx.optax`.

    python -m tests.optax.upstream [files, such as transforms/_combining_test.py]

The files import private modules such as `optax._src.alias`, so objects are swapped by identity, and
only for them. It fails unless the failures are just those that differences.toml lists.
"""

import builtins
import collections
import fnmatch
import pathlib
import sys
import tomllib
import types

import jax
import optax
import pytest

import gradtx.optax

ROOT = pathlib.Path(optax.__file__).parent
UNTOUCHED = "losses projections perturbations assignment microbatching optax_test.py"
DIFFERENCES = tomllib.loads(pathlib.Path(__file__).with_name("differences.toml").read_text())
_PAIRS = [(optax, gradtx.optax)]
_PAIRS += [(getattr(optax, name), getattr(gradtx.optax, name)) for name in ("contrib", "tree")]
_SWAPS = {
    id(value): getattr(ours, name)
    for theirs, ours in _PAIRS
    for name, value in vars(theirs).items()
    if not name.startswith("_") and (callable(value) and "typing" not in type(value).__module__)
}


class Swapped:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        value = getattr(self._module, name)
        is_optax = isinstance(value, types.ModuleType) and value.__name__.startswith("optax")
        return Swapped(value) if is_optax else _SWAPS.get(id(value), value)


def _import(name, globals=None, *args, plain=builtins.__import__, **kwargs):
    module = plain(name, globals, *args, **kwargs)
    is_test = str((globals or {}).get("__name__")).endswith("_test")
    return Swapped(module) if is_test and name.startswith("optax") else module


class Outcomes(dict):
    """A pytest plugin. A test has failed if any of its subtests has."""

    def pytest_runtest_logreport(self, report):
        path, *_, test = report.nodeid.split("::")
        name = f"{pathlib.Path(path).stem}::{test}"
        if (report.when == "call" or not report.passed) and self.get(name) != "failed":
            self[name] = report.outcome


def difference_of(name):
    listed = (key for key, x in DIFFERENCES.items() for g in x["tests"] if fnmatch.fnmatch(name, g))
    return next(listed, None)


def main(files):
    jax.config.update("jax_num_cpu_devices", 8)
    builtins.__import__, outcomes = _import, Outcomes()
    options = ["-q", "--tb=short", "-c", "/dev/null", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
    options += [f"--ignore={ROOT / name}" for name in UNTOUCHED.split()]
    status = pytest.main([*options, *(str(ROOT / name) for name in files or ["."])], [outcomes])
    failed = [name for name, outcome in outcomes.items() if outcome == "failed"]
    kinds = collections.Counter(map(difference_of, failed))
    for kind, count in kinds.items():
        print(f"{count:4} fail: {DIFFERENCES[kind]['why'] if kind else 'NOT LISTED'}")
    passed = list(outcomes.values()).count("passed")
    print(f"{passed:4} pass: {passed / (passed + len(failed)):.1%}")
    surprises = [
        f"{name} {outcome}"
        for name, outcome in outcomes.items()
        if outcome != "skipped" and (outcome == "failed") != bool(difference_of(name))
    ]
    return "\n".join(surprises) or status not in (0, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
