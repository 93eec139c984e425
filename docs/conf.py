"""Sphinx settings. The source folder is the repository, so links work on the site and off it."""

import inspect
import pathlib
import re
import shutil
import sys

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import gradtx  # noqa: E402
from docs.equations import as_mathml  # noqa: E402

project = html_title = "gradtx"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb"]
default_role = "code"
nb_execution_mode = "off"  # the tests run them
myst_heading_anchors = 3
autodoc_typehints = "none"
add_module_names = False
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_show_copyright = html_copy_source = False

CONTENTS = {
    "Manual": "guide porting choosing scaling concepts extending",
    "Notebooks": "",
    "Look up": "reference state benchmarks internals ../CHANGELOG",
}
METHODS = {"Wrapper": "update, new_gradients", "Run": "table"}
METHODS["Runner"] = "run, load, store, value, keyword, measure, params, tree, value_and_grad"


def _contents():
    notebooks = [f"notebooks/{path.stem}" for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
    for caption, names in CONTENTS.items():
        pages = [f"docs/{name}".removeprefix("docs/../") for name in names.split()] or notebooks
        yield "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"])


def _reference():
    """A section for each group of `gradtx.__all__`, under the comment that it has there."""
    listing = re.search(r"__all__ = \[(.*?)\]", inspect.getsource(gradtx), re.DOTALL)[1]
    groups = {
        title: (gradtx, re.findall(r'"(\w+)"', names))
        for title, names in re.findall(r"# (.*)\n([^#]*)", listing)
    }
    groups |= {
        module.__name__: (module, module.__all__)
        for module in (gradtx.contrib, gradtx.plots, gradtx.extend)
    }
    for title, (module, names) in groups.items():
        lines = []
        for name in names:
            if inspect.isfunction(getattr(module, name)):
                lines += [f".. autofunction:: {module.__name__}.{name}"]
            elif type(getattr(module, name)) is type:
                lines += [f".. autoclass:: {module.__name__}.{name}"]
                lines += [f"   :members: {METHODS[name]}"] if name in METHODS else []
        if lines:
            yield "\n".join([f"## {title}", "```{eval-rst}", *lines, "```"])


def _complete_page(app, name, source):
    additions = {root_doc: _contents, "docs/reference": _reference}.get(name, list)
    source[0] = "\n\n".join([source[0], *additions()])


def _render_equations(app, what, name, obj, options, lines):
    """In a docstring, an indented line before "Args:" or "Examples:" is an equation."""
    end = next((i for i, line in enumerate(lines) if line in ("Args:", "Examples:")), len(lines))
    for at in reversed([at for at in range(end) if lines[at].startswith("    ")]):
        lines[at : at + 1] = [".. raw:: html", "", f"    <p>{as_mathml(lines[at])}</p>", ""]


def _add_index(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", _complete_page)
    app.connect("autodoc-process-docstring", _render_equations, priority=100)  # before Napoleon
    app.connect("build-finished", _add_index)
