"""Pytrees seen as flat dicts from a readable path, such as "block/0/bias", to a leaf."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any
type Leaves = dict[str, jax.Array]  # by path

ROOT = "param"  # the path of a tree that is a single array
_ARRAYS = (jax.Array, np.ndarray, np.generic, int, float, complex)


def is_none(node: object) -> bool:
    return node is None


def _is_none_or_box(node: object) -> bool:
    return node is None or is_variable(node) or hasattr(type(node), "unbox")


def is_variable(node: object) -> bool:
    """Whether `node` is a variable of Flax NNX."""
    return hasattr(type(node), "get_metadata")


def unboxed(tree: PyTree) -> PyTree:
    """`tree` with each such variable replaced by its value."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def _walk(tree: PyTree) -> Iterator[tuple[tuple[object, ...], PyTree]]:
    # Flax shows `init` boxed values and `update` bare ones, so a box adds nothing to the path.
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_none_or_box):
        if node is not None and _is_none_or_box(node):
            for inner, leaf in jax.tree.leaves_with_path(node, is_leaf=is_none):
                yield keys + inner[1:], leaf
        else:
            yield keys, node


def flatten(tree: PyTree) -> dict[str, Any]:
    """Every leaf by path, `None` included, in pytree order."""
    leaves: dict[str, object] = {}
    for keys, leaf in _walk(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator="/") or ROOT
        if path in leaves:
            raise ValueError(f"Two leaves have the path {path!r}. Rename a key that holds a '/'.")
        leaves[path] = leaf
    return leaves


def present(tree: PyTree) -> Leaves:
    """Every leaf by path, without the `None`s."""
    return {path: leaf for path, leaf in flatten(tree).items() if leaf is not None}


def unflatten(like: PyTree, leaves: Iterable[object]) -> PyTree:
    """The inverse of `flatten`."""
    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=is_none), leaves)


def replace(tree: PyTree, values: Mapping[str, object]) -> PyTree:
    """`tree`, with `values` at the paths that it has."""
    return unflatten(tree, [values.get(path, leaf) for path, leaf in flatten(tree).items()])


def ancestors(path: str) -> Iterator[str]:
    """`path`, then each subtree that holds it, ending with the whole tree."""
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield ROOT


def nearest(path: str, paths: Iterable[str]) -> str:
    """A few of `paths` that look like `path`, for an error message."""
    return ", ".join(map(repr, difflib.get_close_matches(path, list(paths), n=5, cutoff=0)))


def listed(names: Iterable[str], most: int = 8) -> str:
    """`names` for an error message, cut short if they are many."""
    names = sorted(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def is_array(leaf: object) -> bool:
    return isinstance(leaf, _ARRAYS)


def _has_only_arrays(leaves: list[object]) -> bool:
    one_of_each_type = dict(zip(map(type, leaves), leaves, strict=True))
    # A tracer's type does not say whether it stands for an array or for a ref.
    traced = (
        leaves if any(isinstance(x, jax.core.Tracer) for x in one_of_each_type.values()) else []
    )
    return all(map(is_array, [*one_of_each_type.values(), *traced]))


def read(tree: PyTree) -> PyTree:
    """`tree` with the value of each of JAX's mutable refs in its place."""
    if _has_only_arrays(jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda x: x[...] if isinstance(x, jax.Ref) else x, tree)


def arrays_only(tree: PyTree) -> PyTree:
    """`tree`, read, with `None` for what holds no numbers, such as an activation function."""
    if _has_only_arrays(jax.tree.leaves(tree)):
        return tree

    def kept(keys: tuple[object, ...], x: object) -> object:
        if not is_array(x) and hasattr(x, "shape") and hasattr(x, "dtype") and not callable(x):
            path = jax.tree_util.keystr(keys, simple=True, separator="/") or ROOT
            raise TypeError(
                f"{path!r} is a {type(x).__name__}, which JAX cannot train. Convert it with "
                "jnp.asarray, or put None in its place."
            )
        return x if is_array(x) else None

    return jax.tree.map_with_path(kept, read(tree))


def is_trainable(leaf: object) -> bool:
    """Whether a leaf holds real or complex numbers: not integers, keys, float0 or nothing."""
    if not is_array(leaf):
        return False
    kind = jax.typeof(leaf)
    return bool(0 not in kind.shape and jnp.issubdtype(kind.dtype, jnp.inexact))


def has_gradient(leaf: object) -> bool:
    return leaf is not None and jax.typeof(leaf).dtype != jax.dtypes.float0


def match(params: Leaves, others: Leaves, what: str) -> None:
    """Checks that `others`, the gradients or updates, line up with `params` leaf for leaf."""
    for path, other in others.items():
        if other is not None and params.get(path) is None and not is_absent(path, params):
            raise ValueError(
                f"The {what} tree has a leaf {path!r} that the parameters lack. "
                f"Nearest parameters: {nearest(path, params)}."
            )
    for path, param in params.items():
        if others.get(path) is None:
            if param is not None and not is_absent(path, others):
                raise ValueError(
                    f"The {what} tree has no leaf {path!r}. To leave a parameter alone, "
                    f"give None as its {what}."
                )
        elif param is None:
            continue
        elif jnp.shape(other := others[path]) != jnp.shape(param):
            raise ValueError(
                f"Parameter {path!r} has shape {jnp.shape(param)}, "
                f"but its {what} has shape {jnp.shape(other)}."
            )
        elif is_trainable(other) and 0 not in jnp.shape(param) and not is_trainable(param):
            raise TypeError(
                f"Parameter {path!r} has dtype {jax.typeof(param).dtype}, so it cannot take the "
                f"{what} that it was given. Make it a float, or give None as its {what}."
            )
        elif jnp.iscomplexobj(other) and not jnp.iscomplexobj(param):
            raise TypeError(f"Parameter {path!r} is real, but its {what} is complex.")


def is_absent(path: str, leaves: Leaves) -> bool:
    """Whether `None` stands in `leaves` at `path` or for a subtree that holds it."""
    return any(above in leaves and leaves[above] is None for above in ancestors(path))


def size_of(shape: Iterable[int]) -> int:
    """The number of elements, for choosing how to compute. Under `jax.export` it may be unknown."""
    size = math.prod(shape)
    return 2**20 if jax.export.is_symbolic_dim(size) else size
