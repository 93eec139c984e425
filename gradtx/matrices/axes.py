"""Which axes of a parameter are a matrix's inputs, and which its outputs."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradtx.core.declarations import PerLeaf
from gradtx.matrices.layout import Layout
from gradtx.matrices.roles import Roles
from gradtx.selectors import Selector, Tree, as_glob
from gradtx.trees import PyTree

# From a selector to (input axes, output axes) or (input axes, output axes, blocks).
type _Spec = tuple[Any, ...]
type _Specs = Mapping[Selector, _Spec]
type AxesBySelector = _Specs | Callable[[PyTree], _Specs] | None


class Axes(NamedTuple):
    """What `MatrixAxes` hands a rule. Axes count from the end, so they hold for a stack too."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: int = 1  # how many separate matrices the outputs are cut into

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The numbers of inputs and of outputs of one matrix."""
        inputs, outputs = (math.prod(shape[axis] for axis in axes) for axes in self[:2])
        return inputs, outputs // self.blocks

    def fold(self, x: Array) -> Array:
        """`x` as (matrices, inputs, outputs)."""
        inputs, outputs = self.sizes(x.shape)
        blocks = self._last(x).reshape(-1, inputs, self.blocks, outputs)
        return blocks.swapaxes(1, 2).reshape(-1, inputs, outputs)

    def unfold(self, matrices: Array, like: Array) -> Array:
        """The inverse of `fold`."""
        moved = self.inputs + self.outputs
        whole = matrices.reshape(-1, self.blocks, *matrices.shape[1:]).swapaxes(1, 2)
        return jnp.moveaxis(whole.reshape(self._last(like).shape), range(-len(moved), 0), moved)

    def _last(self, x: Array) -> Array:
        moved = self.inputs + self.outputs
        return jnp.moveaxis(x, moved, range(-len(moved), 0))


def layout_of(tree: Tree) -> Layout:
    return tree.once(Layout, lambda: Layout(tree.leaves))


@dataclasses.dataclass(frozen=True, eq=False)
class MatrixAxes(PerLeaf):
    """Hands a rule the way in which its parameter forms matrices.

    The rule gets an object with `inputs` and `outputs`, the axes of each kind; `fold(x)`, which
    reshapes to (matrices, inputs, outputs); and `unfold(matrices, x)`, which goes back. A function
    that makes a buffer's first value may name it too.

    Args:
        axes: A dict from a selector to `(input axes, output axes)`. For other parameters they are
            read from names and shapes, and where those leave doubt `init` raises an error.

    Examples:
        >>> def per_neuron(g, axes):
        ...     return g / jnp.linalg.vector_norm(g, axis=axes.inputs, keepdims=True)
        >>> tx = gradtx.leafwise(per_neuron, axes=gradtx.MatrixAxes())
        >>> tx.update({"kernel": jnp.array([[0.0, 2.0], [-3.0, 0.0]])}, None)[0]["kernel"].tolist()
        [[0.0, 1.0], [-1.0, 0.0]]
    """

    axes: AxesBySelector = None

    def choose(self, tree: Tree, paths: Iterable[str]) -> Mapping[str, Axes]:
        given: dict[str, _Spec] = {}
        axes = self.axes(tree.value) if callable(self.axes) else self.axes
        for selector, spec in reversed(list((axes or {}).items())):
            given |= dict.fromkeys(tree.select(selector), spec)
        specs = {path: given.get(path) or layout_of(tree).axes(path) for path in paths}
        if unclear := [path for path, spec in specs.items() if spec is None]:
            raise ValueError(_ask_for_axes(unclear, tree))
        return {p: fitted(p, x, jnp.shape(tree.leaves[p])) for p, x in specs.items() if x}


@dataclasses.dataclass(frozen=True, eq=False)
class LayerAxes(PerLeaf):
    """Hands a rule the axes of its parameter that run over layers, counted from the end.

    They come from `roles`, or are axis 0 for the parameters that the selector `stacked` picks.
    """

    roles: Roles | None = None
    stacked: Selector = None

    def choose(self, tree: Tree, paths: Iterable[str]) -> Mapping[str, tuple[int, ...]]:
        axes: dict[str, tuple[int, ...]]
        axes = dict.fromkeys(() if self.stacked is None else tree.select(self.stacked), (0,))
        if self.roles:
            tree.select(self.roles.hidden)  # raises if they are another model's
            axes |= {path: role.layers for path, role in self.roles.rows.items() if role.layers}
        ranks = {path: jnp.ndim(tree.leaves[path]) for path in paths}
        return {p: tuple(a - rank for a in axes.get(p, ())[:rank]) for p, rank in ranks.items()}


def with_roles(
    roles: Roles | None, matrices: Selector, axes: AxesBySelector
) -> tuple[Selector, AxesBySelector]:
    """The `matrices=` and `axes=` of a matrix method. What the caller gave wins over `roles`."""
    if roles is None:
        return matrices, axes
    if not isinstance(roles, Roles):
        raise TypeError(f"roles must come from gradtx.roles(loss, params, batch), not {roles!r}.")

    def both(params: PyTree) -> _Specs:
        return {**((axes(params) if callable(axes) else axes) or {}), **roles.axes}

    return roles.hidden if matrices is None else matrices, both


def fitted(path: str, spec: _Spec, shape: tuple[int, ...]) -> Axes:
    inputs, outputs = ((axes,) if isinstance(axes, int) else tuple(axes) for axes in spec[:2])
    both, rank, blocks = [*inputs, *outputs], len(shape), (*spec, 1)[2]
    fits = all(-rank <= a < rank for a in both) and len({a % rank for a in both}) == len(both)
    if not fits or blocks < 1 or math.prod(shape[axis] for axis in outputs) % blocks:
        raise ValueError(f"The axes {spec} do not fit {path!r}, which has shape {shape}.")
    inputs, outputs = (tuple(axis % rank - rank for axis in axes) for axes in (inputs, outputs))
    return Axes(inputs, outputs, blocks)


def _ask_for_axes(paths: list[str], tree: Tree) -> str:
    kinds = collections.Counter((as_glob(path), jnp.shape(tree.leaves[path])) for path in paths)
    rows = "".join(
        f"\n    {glob!r}, of shape {shape}" + f", {count} times" * (count > 1)
        for (glob, shape), count in kinds.items()
    )
    return (
        f"It is not clear how these parameters form matrices:{rows}\n"
        "Give roles=gradtx.roles(loss, params, batch), which reads it from the loss. Or give each "
        "glob its axes, with axes={glob: (input axes, output axes)}. Any other axes run over "
        "separate matrices, such as layers or experts. Or leave them out, with matrices=."
    )
