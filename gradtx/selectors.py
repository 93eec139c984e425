"""The one way to say which parameters a mask or a group covers."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.trees import Leaves, PyTree

type Selector = Any


class Tree:
    """The user's parameter tree, with its leaves by path."""

    def __init__(self, value: PyTree) -> None:
        self.value = value
        self.leaves = trees.flatten(value)
        self.positions = {path: index for index, path in enumerate(sorted(self.leaves))}
        self.is_placeholder = not self.leaves  # as optax.tree_map_params gives to `init`
        self._known: dict[Hashable, Any] = {}

    def mirror(self, values: Mapping[str, object]) -> PyTree:
        """A tree like this one that holds `values`, and `None` elsewhere."""
        return trees.unflatten(self.value, [values.get(path) for path in self.leaves])

    def select(self, selector: Selector) -> set[str]:
        return select(selector, self.value, self.leaves)

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, remembered under `key` for the one call of `init` or `update`."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]  # type: ignore[no-any-return]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class _Test:
    test: Callable[[jax.ShapeDtypeStruct], bool]

    def __repr__(self) -> str:
        return f"leaves_where({getattr(self.test, '__name__', self.test)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)  # the selector may be a dict or a list
class _Negation:
    selector: Selector

    def __repr__(self) -> str:
        return f"all_but({self.selector!r})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Paths:
    """Some of the parameters of one model, by their exact paths. There may be none."""

    chosen: frozenset[str]
    known: frozenset[str]  # all of that model's
    name: str

    def __repr__(self) -> str:
        return self.name

    def among(self, leaves: Leaves) -> set[str]:
        if strange := [
            p for p, x in leaves.items() if p not in self.known and trees.is_trainable(x)
        ]:
            raise ValueError(
                f"The roles were read from other parameters, which lack {strange[0]!r}. "
                f"Their nearest paths are {trees.nearest(strange[0], self.known)}."
            )
        return leaves.keys() & self.chosen


def as_glob(path: str) -> str:
    """`path` with a star for the number of each layer."""
    return re.sub(r"(?<![^/._])\d+(?=[/.])", "*", path)


@documented
def leaves_where(test: Callable[[jax.ShapeDtypeStruct], bool]) -> Selector:
    """Selects parameters by their shape or dtype, for a mask or a group.

    Args:
        test: Gets one parameter's `shape`, `ndim`, `size` and `dtype`, and says whether to take it.

    Examples:
        >>> tx = gradtx.adamw(1e-3, mask=gradtx.leaves_where(lambda leaf: leaf.ndim >= 2))
    """
    return _Test(test)


@documented
def all_but(selector: Selector) -> Selector:
    """Selects the parameters that another selector does not.

    Args:
        selector: The parameters to leave out.

    Examples:
        >>> tx = gradtx.adamw(1e-3, mask=gradtx.all_but(["*/bias", "*/scale"]))
    """
    return _Negation(selector)


def select(selector: Selector, tree: PyTree, leaves: Leaves) -> set[str]:
    """The paths that `selector` picks among `leaves`, the flattened `tree`."""
    arrays = {path: leaf for path, leaf in leaves.items() if leaf is not None}
    if not arrays:  # optax.tree_map_params calls `init` on a tree with no leaves
        return set()
    if isinstance(selector, Paths):
        return selector.among(arrays)
    if isinstance(selector, _Negation):
        chosen = arrays.keys() - select(selector.selector, tree, leaves)
    elif isinstance(selector, _Test):
        chosen = {path for path, leaf in arrays.items() if selector.test(_shape_and_dtype(leaf))}
    elif isinstance(selector, str):
        # A name such as "h[0]" is also a glob, which would pick "h0".
        starts = f"{selector}/", f"{selector}."  # PyTorch's names have dots
        chosen = {path for path in leaves if path == selector or path.startswith(starts)}
        if not chosen or "*" in selector:
            chosen |= {path for path in leaves if _matches(selector, path)}
    elif isinstance(selector, list | tuple) and selector and all(map(_is_pattern, selector)):
        return set().union(*(select(each, tree, leaves) for each in selector))
    else:
        flags = spread(selector, tree, leaves)
        for path, flag in flags.items():
            if not isinstance(flag, int | np.generic | np.ndarray | jax.Array) or np.ndim(flag):
                raise TypeError(f"A mask holds one boolean per leaf, but {path!r} has {flag!r}.")
        return {path for path, flag in flags.items() if flag}
    if not chosen:
        raise ValueError(
            f"The selector {selector!r} matches no parameter. "
            f"Nearest paths: {trees.nearest(str(selector), arrays)}."
        )
    return chosen


def spread(labels: PyTree, tree: PyTree, leaves: Leaves) -> dict[str, Hashable]:
    """Each trainable leaf's label, from a prefix tree of labels or a function that returns one."""
    if not leaves:
        return {}
    given = trees.flatten(_called(labels, tree))
    result, used = {}, set()
    for path, leaf in leaves.items():
        owner = next((above for above in trees.ancestors(path) if above in given), None)
        used.add(owner)
        if trees.is_trainable(leaf):
            if owner is None:
                raise ValueError(f"The mask or label tree has no entry for parameter {path!r}.")
            if given[owner] is not None:
                result[path] = given[owner]
    for path in given.keys() - used:
        if given[path] is not None and not trees.is_absent(path, leaves):
            raise ValueError(
                f"The mask or label tree has an entry {path!r} that the parameters lack. "
                f"Nearest paths: {trees.nearest(path, leaves)}."
            )
    return result


def _called(labels: PyTree, tree: PyTree) -> PyTree:
    # An Equinox module that holds booleans or labels is callable, but it is data.
    holds_labels = any(isinstance(x, bool | np.bool_ | str) for x in jax.tree.leaves(labels))
    if not callable(labels) or (holds_labels and not isinstance(labels, jax.tree_util.Partial)):
        return labels
    try:
        return labels(tree)
    except AttributeError as error:
        error.add_note("A function gets the whole tree. To test each leaf, use leaves_where(test).")
        raise


def _is_pattern(selector: Selector) -> bool:
    return isinstance(selector, str | _Test | _Negation | Paths)


def _matches(pattern: str, path: str) -> bool:
    # The leading slash lets "*/bias" match a bias at the top of the tree too.
    return any(
        fnmatch.fnmatchcase(name, glob)
        for name in (path, f"/{path}")
        for glob in (pattern, f"{pattern}[/.]*")
    )


def _shape_and_dtype(leaf: object) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)
