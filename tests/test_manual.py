"""The README, the docs, the notebooks and the examples run; the package is what they say."""

import ast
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
from docs import reference
from examples import digits

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "page"})
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.page()
    assert all(getattr(gradtx, name).__doc__ for name in gradtx.__all__)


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


def test_imports_run_one_way():
    order = [
        "core",
        "schedules",
        "transforms",
        "wrappers",
        "optimizers",
        "state",
        "training",
        "plots",
    ]
    for path in set(ROOT.glob("gradtx/**/*.py")) - {ROOT / "gradtx/__init__.py"}:
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gradtx"):
                assert order.index(node.module.split(".")[1]) <= order.index(layer), path
