"""Writes the type stubs of `gradtx.optax` from the installed Optax: `python -m tests.optax.stubs`.

Optax ships no `py.typed`, so mypy would see none of its signatures through a plain import.
"""

import inspect
import pathlib
import types

import optax

import gradtx.optax

FOLDER = pathlib.Path(gradtx.optax.__file__).parent
HEADER = "# Written by tests/optax/stubs.py.\n# ruff: noqa: E501, I001, RUF100\n# fmt: off\n"
WITH_SIGNATURES = optax, optax.contrib


def _definition(name, function):
    def shown(parameter):
        kind = (
            parameter.annotation.__name__ if parameter.annotation in (bool, int, str) else "object"
        )
        has_literal = type(parameter.default) in (bool, int, float, type(None))
        default = repr(parameter.default) if has_literal else "..."
        bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is parameter.empty:
            return f"{bare}: {kind}"
        return f"{bare}: {kind if parameter.default is not None else 'object'} = {default}"

    parameters = list(inspect.signature(function).parameters.values())
    texts, kinds = [*map(shown, parameters)], [each.kind for each in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        texts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    is_schedule = inspect.get_annotations(function).get("return") == optax.Schedule
    result = "Schedule" if is_schedule else "GradientTransformationExtraArgs"
    return f"def {name}({', '.join(texts)}) -> {result}: ...\n"


def _stub(module):
    public = {n: x for n, x in sorted(vars(module).items()) if not n.startswith("_")}
    inner = [
        n
        for n, x in public.items()
        if isinstance(x, types.ModuleType) and x.__name__ == f"optax.{n}"
    ]
    ours = (
        gradtx.optax
        if module is optax
        else getattr(gradtx.optax, module.__name__.partition(".")[2])
    )
    switched = [
        n
        for n in public
        if module in WITH_SIGNATURES
        and hasattr(getattr(ours, n), "__wrapped__")
        and getattr(ours, n).__module__.startswith("gradtx.optax")
        and n != "global_norm"
    ]
    others = [
        n for n, x in public.items() if n not in switched and not isinstance(x, types.ModuleType)
    ]
    text = (
        HEADER
        + f"from {module.__name__} import {', '.join(f'{n} as {n}' for n in others)}\n"
        * bool(others)
    )
    if inner:
        text += f"from gradtx.optax import {', '.join(f'{n} as {n}' for n in inner)}\n"
    elif switched:
        text += "from optax import GradientTransformationExtraArgs\n"
    return text + "".join(_definition(name, getattr(ours, name)) for name in switched), inner


def stubs():
    """The text of each file, by path."""
    text, inner = _stub(optax)
    return {FOLDER / "__init__.pyi": text} | {
        FOLDER / f"{name}.pyi": _stub(getattr(optax, name))[0] for name in inner
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
