"""Reads a model's layout from the names and shapes of its parameters, and says when it cannot.

A name alone decides only where the field agrees on it, as on "bias" or "lm_head". Axes need the
word of the shapes too: of a bias, or of the parameters that share a stack.
"""

import collections
import math
import re

import jax.numpy as jnp

from gradtx import trees
from gradtx.trees import Leaves

type Name = tuple[str, ...]  # a path's parts, in lower_snake_case
type Shape = tuple[int, ...]
type Sides = tuple[tuple[int, ...], tuple[int, ...]]  # input axes and output axes

_ARRAY = re.compile(r"kernel|weight|w|value|embedding|embeddings")  # says nothing of its module
_NORM = re.compile(r"\w*norm\w*|ln(_?\w)?")
_STACK = re.compile(r"scan\w*|\w*(layers|blocks|stack|stacked|experts)")
_EXPERTS = re.compile(r"(\w+_)?(moe|experts)(_\w+)?")
_FILTER = re.compile(r"\w*conv\w*")
_INTO_HEADS = re.compile(r"(query|key|value|w?[qkv])(_proj)?")
_FROM_HEADS = re.compile(r"(out|output|w?o)(_proj)?")
_WIDEST_FILTER = 11


def name_of(path: str) -> Name:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()
    return tuple(part for part in re.split(r"[/.]", snake) if part != "~")


def module_of(name: Name) -> Name:
    """`name`, less a last part such as "kernel"."""
    return name[:-1] if len(name) > 1 and _ARRAY.fullmatch(name[-1]) else name


def is_norm(name: Name) -> bool:
    return name[-1] in ("scale", "gamma", "gain") or bool(_NORM.fullmatch(module_of(name)[-1]))


class Layout:
    def __init__(self, leaves: Leaves) -> None:
        self.names = {path: name_of(path) for path, x in leaves.items() if trees.is_trainable(x)}
        self.shapes = {name: jnp.shape(leaves[path]) for path, name in self.names.items()}
        self.under: dict[Name, list[Name]] = collections.defaultdict(list)
        for name in self.shapes:
            for end in range(len(name) + 1):
                self.under[name[:end]].append(name)
        self._stacks: dict[Name, tuple[int, ...] | None] = {}
        self._votes: dict[Name, set[bool]] = {}

    def stack_axes(self, name: Name) -> tuple[int, ...] | None:
        """The axes that run over layers or experts in all under `name`, or None if in doubt."""
        if name not in self._stacks:
            outer = self.stack_axes(name[:-1]) if name else ()
            self._stacks[name] = None if outer is None else self._with_own_stack(name, outer)
        return self._stacks[name]

    def _with_own_stack(self, name: Name, outer: tuple[int, ...]) -> tuple[int, ...] | None:
        members = self.under[name]
        shapes = [_without(self.shapes[each], outer) for each in members]
        is_numbered = any(each[len(name) :][:1] and each[len(name)].isdigit() for each in members)
        if is_numbered or min(map(len, shapes)) < 2 or max(map(len, shapes)) < 3:
            return outer
        # A norm has one axis, so one with two is stacked, whatever the stack is called.
        norms = [x for n, x in zip(members, shapes, strict=True) if is_norm(n) and len(x) == 2]
        if not (norms or (name and _STACK.fullmatch(name[-1]))):
            return outer
        shared = [axis for axis in (0, 1) if len({shape[axis] for shape in shapes}) == 1]
        if len(shared) == 1 and any(x[shared[0]] > min(x) for x in norms):
            return outer  # that is the model's width, which an embedding shares too
        if len(shared) == 2:  # layers, or the model's width? MaxText puts the width first
            sizes = shapes[0][:2]
            if sizes[0] > sizes[1] and not _EXPERTS.fullmatch(name[-1] if name else ""):
                return None
        free = [axis for axis in range(len(outer) + 2) if axis not in outer]
        return (*outer, free[shared[0]]) if shared else outer

    def own_shape(self, name: Name) -> Shape:
        """The shape of one layer's or one expert's part."""
        return _without(self.shapes[name], self.stack_axes(name) or ())

    def axes(self, path: str) -> Sides | None:
        """The input and output axes of a parameter, or None if they are in doubt."""
        name = self.names[path]
        if (stack := self.stack_axes(name)) is None or (sides := self._sides(name)) is None:
            return None
        rest = [axis for axis in range(len(self.shapes[name])) if axis not in stack]
        inputs, outputs = (tuple(rest[axis] for axis in axes) for axes in sides)
        return inputs, outputs

    def _sides(self, name: Name) -> Sides | None:
        shape = self.own_shape(name)
        every = tuple(range(len(shape)))
        if len(readings := self._by_bias(name)) == 1:
            return readings[0]
        outputs_first = self._outputs_first(name)
        plain = (every[1:], every[:1]) if outputs_first else (every[:-1], every[-1:])
        if len(shape) <= 2:
            return plain
        if any(map(_EXPERTS.fullmatch, name)):
            return None if len(shape) > 3 else ((2,), (1,)) if outputs_first else ((1,), (2,))
        window = shape[2:] if outputs_first else shape[:-2]
        is_named, is_square = any(map(_FILTER.fullmatch, name[-3:])), len(set(window)) == 1
        if (is_named and (len(window) <= 2 or is_square)) or (
            len(window) > 1
            and is_square
            and window[0] <= _WIDEST_FILTER
            and name[-1] in ("kernel", "weight")
        ):
            return plain
        return self._in_attention(name)

    def _by_bias(self, name: Name) -> list[Sides]:
        """Each way to read the parameter under which its bias has the stack and output axes."""
        siblings = [(*name[:-1], each) for each in ("bias", "b")]
        bias = next((each for each in siblings if each in self.shapes), None)
        if bias is None or module_of(name) == name != name[-1:]:
            return []
        shape, want = self.own_shape(name), self.own_shape(bias)
        rank, readings = len(shape), []
        for first in range(rank - 1):
            for last in range(first + 1, rank):
                if shape[:first] + shape[last:] == want:
                    readings.append((tuple(range(first, last)), tuple(range(last, rank))))
            # Equinox gives a filter's bias an axis of 1 for each axis of the window.
            fits = shape[: first + 1] == want[: first + 1] and math.prod(want[first + 1 :]) == 1
            if fits and name[-1] == "weight":
                readings.append((tuple(range(first + 1, rank)), (first,)))
        return readings

    def _outputs_first(self, name: Name) -> bool:
        """PyTorch's and Equinox's layout, unless the nearest biases all say no, as GPT-2's do."""
        if not name[-1].endswith("weight"):
            return False
        for above in (name[:end] for end in reversed(range(len(name)))):
            if above not in self._votes:
                matrices = (n for n in self.under[above] if n[-1] == "weight")
                readings = (self._by_bias(n) for n in matrices if len(self.own_shape(n)) == 2)
                self._votes[above] = {each[0][1] == (0,) for each in readings if len(each) == 1}
            if self._votes[above]:
                return True in self._votes[above]
        return True

    def _in_attention(self, name: Name) -> Sides | None:
        """(width, heads, size) into the heads and (heads, size, width) out, if the two agree."""
        module = module_of(name)
        peers = {
            module_of(n)[-1]: self.own_shape(n)
            for n in self.under[module[:-1]]
            if len(module_of(n)) == len(module) and len(self.own_shape(n)) == 3
        }
        into = [shape for part, shape in peers.items() if _INTO_HEADS.fullmatch(part)]
        out = [shape for part, shape in peers.items() if _FROM_HEADS.fullmatch(part)]
        agree = len(out) == 1 and (out[0][2], *out[0][:2]) in into and out[0][0] != out[0][2]
        if not agree or len(self.own_shape(name)) != 3:
            return None
        if _INTO_HEADS.fullmatch(module[-1]):
            return (0,), (1, 2)
        return ((0, 1), (2,)) if _FROM_HEADS.fullmatch(module[-1]) else None


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)
