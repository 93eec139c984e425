"""Makes reference.md from the docstrings: python -m docs.reference"""

import inspect
import pathlib
import re

import gradtx


def _entry(name, value):
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    arguments = re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(bare))
    prose = inspect.getdoc(value).partition(">>>")[0].strip()
    prose = re.sub(r"\n(Args|Attributes):", "", prose)
    prose = re.sub(r"^    ([*\w, ]+):", r"- `\1`:", prose, flags=re.MULTILINE)
    return f"**`{name}{arguments}`**\n\n{re.sub(r'[^.]*:$', '', prose)}\n"


def page():
    lines = [
        "# Reference\n",
        "Made from the docstrings, which also have examples: try `help(gradtx.leafwise)`. A real",
        "hyperparameter may be a number, a traced value or a schedule. A mask is any",
        "[selector](guide.md#select-parameters).\n",
    ]
    exports = inspect.getsource(gradtx).partition("__all__")[2]
    for title, name in re.findall(r'# (.*)|"(\w+)"', exports):
        if title:
            lines.append(f"## {title}\n")
            module = {"Optimizers": gradtx.optimizers}.get(title)
            lines += [_shared(each) for each in ([module, module.matrix] if module else [])]
        elif name == "plots":
            lines += [_entry(f"plots.{n}", getattr(gradtx.plots, n)) for n in gradtx.plots.__all__]
        else:
            lines.append(_entry(name, getattr(gradtx, name)))
    return "\n".join(lines)


def _shared(module):
    return re.sub(r"^    ([\w, ]+):", r"- `\1`:", module.__doc__, flags=re.MULTILINE)


if __name__ == "__main__":
    pathlib.Path(__file__).with_suffix(".md").write_text(page())
