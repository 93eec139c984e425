"""Which parameters are hidden matrices, and which of their axes are inputs and outputs."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from gradtx.core import trees
from gradtx.core.selectors import Computed
from gradtx.core.stage import Context
from gradtx.core.trees import Leaves

# From a selector to (input axes, output axes). Any other axes run over separate matrices.
AxesBySelector: TypeAlias = Mapping[Any, tuple[Any, Any]] | None

_VECTOR = re.compile(r"(^|[/_])(bias|b|scale|gamma|beta|gain|offset)$|norm[^/]*/[^/]+$")
_EMBEDDING = re.compile(r"embed|(^|[/_])(wte|wpe|emb|pos|position|positions|cls)([/_]|$)")
_HEAD = re.compile(r"(^|/)(\w+_)?(head|logits|classifier|readout)(_(\d+|proj|dense|layer))?(/|$)")
_TOP_LAYER = re.compile(r"(params/)?(dense_|linear_?|fc_?|layers[/_]|)(\d+)/(kernel|weight|w)")
_STACK = re.compile(r"scan\w*|\w*(layers|blocks|stack|stacked|experts)")
_INTO_HEADS = re.compile(r"(^|/)(query|key|value|w?(q|k|v|qkv)(_proj)?)(/|$)")
_FROM_HEADS = re.compile(r"(^|/)(out|w?o)(_proj)?(/|$)")
_WIDEST_FILTER = 11


class Axes(NamedTuple):
    """Counted from the end, so that they hold for a stack of such leaves too."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        inputs, outputs = (math.prod(shape[axis] for axis in axes) for axes in self)
        return inputs, outputs

    def fold(self, x: Array) -> Array:
        """`x` as (matrices, inputs, outputs)."""
        return self._last(x).reshape(-1, *self.sizes(x.shape))

    def unfold(self, matrices: Array, like: Array) -> Array:
        moved = self.inputs + self.outputs
        return jnp.moveaxis(matrices.reshape(self._last(like).shape), range(-len(moved), 0), moved)

    def _last(self, x: Array) -> Array:
        moved = self.inputs + self.outputs
        return jnp.moveaxis(x, moved, range(-len(moved), 0))


def _stacked_axes(path: str, leaves: Leaves) -> int:
    """How many leading axes run over layers or experts: the name says so and the shapes agree."""
    parts, count = path.split("/"), 0
    for index, part in enumerate(parts):
        if _STACK.fullmatch(part.lower()) and not "".join(parts[index + 1 :][:1]).isdigit():
            prefix = "/".join(parts[: index + 1])
            shapes = [
                jnp.shape(x)[count:]
                for other, x in leaves.items()
                if f"{other}/".startswith(f"{prefix}/") and trees.is_trainable(x)
            ]
            ranks = [len(shape) for shape in shapes]
            count += len({shape[:1] for shape in shapes}) == 1 and min(ranks) > 1 and max(ranks) > 2
    return count


def _guess(path: str, leaves: Leaves) -> Axes:
    shape, name = jnp.shape(leaves[path])[_stacked_axes(path, leaves) :], path.lower()
    rank, outputs_first = len(shape), name.endswith("weight")  # Equinox's and PyTorch's layout
    window = shape[2:] if outputs_first else shape[:-2]
    is_filter = "conv" in name or (
        rank > 3 and len(set(window)) == 1 and window[0] <= _WIDEST_FILTER
    )
    if rank <= 2 or is_filter:
        axes = tuple(range(-rank, 0))
        return Axes(axes[1:], axes[:1]) if outputs_first else Axes(axes[:-1], axes[-1:])
    if rank == 3 and _INTO_HEADS.search(name):
        return Axes((-3,), (-2, -1))
    if rank == 3 and _FROM_HEADS.search(name):
        return Axes((-3, -2), (-1,))
    raise ValueError(
        f"It is not clear how {path!r}, of shape {jnp.shape(leaves[path])}, forms a matrix. "
        f"Give its input and output axes, as in axes={{{path!r}: (-2, -1)}}, "
        "or leave it out with matrices=."
    )


def _given(path: str, spec: tuple[Any, Any], rank: int) -> Axes:
    inputs, outputs = ((axes,) if isinstance(axes, int) else tuple(axes) for axes in spec)
    both = [*inputs, *outputs]
    if not all(-rank <= a < rank for a in both) or len({a % rank for a in both}) < len(both):
        raise ValueError(f"The axes {spec} do not fit {path!r}, which has {rank} dimensions.")
    return Axes(*(tuple(axis % rank - rank for axis in axes) for axes in (inputs, outputs)))


def axes_from(given: AxesBySelector) -> Callable[[str, Context], Axes]:
    """A function from a path to its axes: the given ones, or else a guess from name and shape."""

    def axes_of(path: str, ctx: Context) -> Axes:
        for selector, spec in (given or {}).items():
            if path in ctx.tree.select(selector):
                return _given(path, spec, jnp.ndim(ctx.tree.leaves[path]))
        return _guess(path, ctx.tree.leaves)

    return axes_of


def _last_top_layer(leaves: Leaves) -> set[str]:
    """The output layer of a network whose top level is numbered layers, such as "Dense_2"."""
    numbers = {path: int(m[3]) for path in leaves if (m := _TOP_LAYER.fullmatch(path.lower()))}
    return {path for path, number in numbers.items() if number == max(numbers.values())}


def _hidden_matrices(leaves: Leaves) -> set[str]:
    return {
        path
        for path, x in leaves.items()
        if sum(size > 1 for size in jnp.shape(x)[_stacked_axes(path, leaves) :]) >= 2
        and not any(pattern.search(path.lower()) for pattern in (_VECTOR, _EMBEDDING, _HEAD))
    } - _last_top_layer(leaves)


HIDDEN_MATRICES = Computed(_hidden_matrices)
