"""The README, the docs, the notebooks and the examples run; the package is what they say."""

import ast
import graphlib
import inspect
import os
import pathlib
import re
import subprocess
import sys
import zipfile

import nbclient
import nbformat
import pytest

import gradtx
from examples import digits
from gradtx.arguments.glossary import explained

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: value
    for module in (gradtx, gradtx.contrib, gradtx.plots)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name)) or type(value) is type
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "page"})
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("name", PUBLIC)
def test_help_is_enough_to_call_it(name):
    function = PUBLIC[name]
    signature = inspect.signature(function)
    if name != "Runner":  # gradtx makes it
        assert list(explained(function)) == list(signature.parameters)
        assert ">>>" in function.__doc__
    assert "Annotated" not in str(signature) and "0x" not in str(signature)
    assert len(str(signature)) < 500


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    def pictures(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    committed = pictures(notebook)
    assert pictures(nbclient.execute(notebook)) == committed > 0


def test_demo(tmp_path, capsys):
    digits.main(tmp_path / "demo.png")
    accuracies = [float(x) for x in re.findall(r"([\d.]+)%", capsys.readouterr().out)]
    assert len(accuracies) == 7 and max(accuracies) >= 97 and min(accuracies) >= 95
    assert (tmp_path / "demo.png").stat().st_size


def test_transformer_resumes_after_a_kill(tmp_path):
    def start(folder):
        options = f"--width 32 --batch-size 4 --steps 40 --save-every 10 --checkpoints {folder}"
        command = [sys.executable, "-u", "-m", "examples.train_transformer", *options.split()]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    with start(tmp_path / "whole") as whole, start(tmp_path / "killed") as killed:
        next(line for line in killed.stdout if line.startswith("loss"))
        killed.kill()
        expected = whole.stdout.read().split()[-1]
    with start(tmp_path / "killed") as resumed:
        output = resumed.stdout.read()
    assert re.search("resumed at step [123]0", output)
    assert output.split()[-1] == expected and float(expected) < 4


def test_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("gradtx/**/*.py")} <= names
    assert "gradtx/py.typed" in names and any(name.endswith("LICENSE") for name in names)


LAYERS = """trees aliases arguments selectors tables numerics storage core schedules wrappers
matrices extend transforms optimizers state backward training scaling plots contrib optax"""


def test_imports_run_one_way_and_in_no_circle():
    sources = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
        for path in ROOT.glob("gradtx/**/*.py")
        if path.name != "__init__.py"
    }
    graph = {module: set() for module in sources}
    for module, source in sources.items():
        # Not those under `if TYPE_CHECKING`, nor the public names of the top level.
        for node in (node for node in source.body if isinstance(node, ast.ImportFrom)):
            own = (each.name for each in node.names if each.name not in gradtx.__all__)
            names = {node.module, *(f"{node.module}.{name}" for name in own)}
            graph[module] |= names & sources.keys()
        own, *imported = (LAYERS.split().index(x.split(".")[1]) for x in (module, *graph[module]))
        assert max(imported, default=0) <= own, module
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(sources)


def imported_from(source, package):
    nodes = (x for x in ast.walk(ast.parse(source.read_text())) if isinstance(x, ast.ImportFrom))
    return {each.name for x in nodes if x.module.startswith(package) for each in x.names}


PIECES = ("transforms", "optimizers", "contrib")


@pytest.mark.parametrize("folder", PIECES)
def test_built_in_pieces_are_written_as_a_users_are(folder):
    public = {"gradtx": gradtx.__all__, "gradtx.extend": gradtx.extend.__all__}
    shown = set(re.findall(r"`(\w+)`", gradtx.Runner.__doc__))
    for source in ROOT.glob(f"gradtx/{folder}/*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                assert not any(each.name.startswith("gradtx.") for each in node.names), source
            elif isinstance(node, ast.ImportFrom) and node.module in public:
                assert {each.name for each in node.names} <= set(public[node.module]), source
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("gradtx."):
                assert node.module.split(".")[1] in PIECES, source
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                allowed = {"gradtx": gradtx.__all__, "runner": shown}.get(
                    node.value.id, [node.attr]
                )
                assert node.attr in allowed, source


def test_one_module_takes_keys_apart():
    for source in ROOT.glob("gradtx/**/*.py"):
        found = re.findall(
            r"""partition\(":"\)|[+}] ?":\w|}:(?:eval|from)|_\\d\+\$""", source.read_text()
        )
        assert source.name == "keys.py" or not found, source


def test_the_core_knows_no_storage_format():
    for source in ROOT.glob("gradtx/core/*.py"):
        assert "codecs" not in imported_from(source, "gradtx.storage"), source
        assert imported_from(source, "gradtx.storage.codecs") <= {
            "Slot",
            "FORMATS",
            "narrowest_for",
        }, source
    for source in (
        x for part in ("core", "state", "backward") for x in ROOT.glob(f"gradtx/{part}/*.py")
    ):
        names = {
            getattr(node, "attr", None) or getattr(node, "value", None)
            for node in ast.walk(ast.parse(source.read_text()))
        }
        assert not names & {"int4", "int8", "uint8", "bfloat16"}, source
