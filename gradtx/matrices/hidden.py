"""Which parameters are the weights of hidden layers, and not embeddings, heads or vectors."""

import collections
import itertools
import math
import re

from gradtx.matrices.layout import Layout, Name, is_norm, module_of

_VECTOR = re.compile(r"b|(\w+_)?(bias|scale|gamma|beta|gain|offset)(_table)?")
_TABLE = re.compile(
    r"(\w+_)?(emb|(un)?embed(s|ding|dings)?|wte|wpe|tokens?|pos|positions?|cls)"
    r"(_(tokens?|positions?|in|out|table|layer|encoding|\d+))*|shared|router"
)
_PATCHES = re.compile(r"patch_?embed\w*")
_HEAD = re.compile(
    r"(?!multi_?head)(\w+_)?(head|logits|classifier|readout)(_(\d+|proj|dense|layer))?"
)
_LAST = re.compile(r"output|out|fc|final|(final|output|out|last)_(layer|dense|linear|proj)")
_INSIDE = re.compile(r"\w*(attn|attention|qkv|lora)\w*|w?(q|k|v|query|key|value|up|gate)(_proj)?")
_NUMBERED = re.compile(r"(?:dense|linear|fc|layers?)?_?(\d+)")


def hidden_matrices(layout: Layout) -> set[str]:
    """Their paths. A parameter whose axes are in doubt is among them, so that it gets asked for."""
    matrices = {
        name: path
        for path, name in layout.names.items()
        if sum(size > 1 for size in layout.own_shape(name)) >= 2 and not _is_vector(name)
    }
    tables = {name for name in matrices if _is_table(name)}
    heads = {name for name in matrices if _is_head(name)}
    rest = {name: path for name, path in matrices.items() if name not in tables | heads}
    ends = _ends_by_shape(layout, rest, tables) | (set() if heads else _ends_by_place(layout, rest))
    return {path for name, path in rest.items() if name not in ends}


def _is_vector(name: Name) -> bool:
    return is_norm(name) or bool(_VECTOR.fullmatch(module_of(name)[-1]) and name[-2:-1] != ("b",))


def _is_table(name: Name) -> bool:
    own = name[-2:] if module_of(name) != name or name[-1].startswith("lora") else name[-1:]
    return any(map(_TABLE.fullmatch, own)) or any(map(_PATCHES.fullmatch, name))


def _is_head(name: Name) -> bool:
    after = next((name[at + 1 :] for at, part in enumerate(name) if _HEAD.fullmatch(part)), None)
    is_attention = any(_INSIDE.fullmatch(part) and "lora" not in part for part in name)
    return after is not None and not is_attention


def _is_in_a_block(name: Name, layout: Layout) -> bool:
    is_repeated = any(part[-1:].isdigit() for part in module_of(name)[:-1])
    return is_repeated or layout.stack_axes(name) != () or any(map(_INSIDE.fullmatch, name))


def _ends_by_shape(layout: Layout, matrices: dict[Name, str], tables: set[Name]) -> set[Name]:
    """A vocabulary or a class count is a side of no hidden matrix."""
    sides = {}
    for name, path in matrices.items():
        if axes := layout.axes(path):
            shape = layout.shapes[name]
            sides[name] = tuple(math.prod(shape[axis] for axis in each) for each in axes)
    outer = {n for n in sides if len(layout.shapes[n]) == 2 and not _is_in_a_block(n, layout)}
    inner = {size for name, both in sides.items() if name not in outer for size in both}
    inputs = collections.Counter(sides[name][0] for name in outer)
    outputs = collections.Counter(sides[name][1] for name in outer)
    widths = inner | {layout.shapes[name][-1] for name in tables}

    def is_last(name: Name) -> bool:
        reads, writes = sides[name]
        return (
            reads != writes
            and writes not in inner
            and not inputs[writes]
            and (reads in widths or outputs[reads] > 0)
        )

    return set(filter(is_last, outer))


def _ends_by_place(layout: Layout, matrices: dict[Name, str]) -> set[Name]:
    """The top-level layer that is called the last, or that has the highest number."""
    levels = zip(*(module_of(name)[:-1] for name in layout.shapes), strict=False)
    top = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    layers = collections.defaultdict(list)
    for name in matrices:
        own = module_of(name)[top:]
        layers[own[1:] if own[0] == "layers" and len(own) == 2 else own[:1]].append(name)
    alone = {
        part: names[0]
        for (part,), names in layers.items()
        if len(names) == 1 and len(layout.shapes[names[0]]) == 2
    }
    is_attention = any(map(_INSIDE.fullmatch, alone))
    if len(layers) < 2 or is_attention:
        return set()
    if named := {name for part, name in alone.items() if _LAST.fullmatch(part)}:
        return named
    numbers = {
        name: int(match[1])
        for part, name in alone.items()
        if (match := _NUMBERED.fullmatch(part)) and module_of(name) != name and len(name) - top <= 3
    }
    return {max(numbers, key=numbers.__getitem__)} if numbers else set()
