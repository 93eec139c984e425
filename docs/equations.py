"""Typesets the equations of the docstrings, which are plain text so that `help` can show them."""

import re

from latex2mathml.converter import convert

_SYMBOLS = {"ᵗ⁺¹": "^{t+1}", "ᵗ": "^{t}", "²": "^{2}", "ᵀ": r"^{\top}", "₁": "_1", "₂": "_2"}
_SYMBOLS |= {"←": r"\leftarrow", "·": r"\cdot", "≤": r"\le", "‖": r"\|", "Σ": r"\textstyle\sum"}
_SYMBOLS |= {"∇": r"\nabla", "π": r"\pi"}
_GROUP = r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"  # brackets, three deep


def _word(match):
    word = match[0]
    return f"b_{word[1]}" if re.fullmatch(r"b\d", word) else rf"\text{{{word}}}"


def as_mathml(equation):
    """MathML, which a browser draws with no script and no network."""
    text = re.sub(r"[a-zA-Z][a-zA-Z_'\d]+( [a-z][a-z_']+)*", _word, equation.strip())
    text = re.sub(r"(?<=[\w}₁₂ᵀ)]) (?=[a-zA-Z\\])", r"\\ ", text)
    for sign, command in (("√", r"\\sqrt"), (r"\^", "^")):
        text = re.sub(sign + _GROUP, command + r"{\1}", text)
        text = re.sub(sign + r"(\w|\\text\{.*?\})", command + r"{\1}", text)
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, f"{latex} ")
    return convert(text, display="block")
