"""Adding updates to parameters."""

import jax

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.numerics import placement
from gradtx.trees import PyTree


@documented
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Takes the step: returns `params + updates`, in the parameters' dtypes.

    Leaves that hold no real or complex numbers, or whose update is `None`, come back as they are.
    A mutable `jax.Ref` is updated in place.

    Args:
        updates: The first result of `tx.update`.

    Examples:
        >>> params = {"w": jnp.ones(2), "n": 7}
        >>> gradtx.apply_updates(params, {"w": jnp.array([-1.0, 1.0]), "n": None})
        {'n': 7, 'w': Array([0., 2.], dtype=float32)}
    """
    leaves, structure = jax.tree.flatten(params, is_leaf=trees.is_none)
    sums = _sums(trees.arrays_only(params), trees.arrays_only(updates))
    return jax.tree.unflatten(structure, map(_replaced, leaves, sums, strict=True))


def _replaced(old: object, new: jax.Array | None) -> object:
    if new is not None and isinstance(old, jax.Ref):
        old[...] = new
        return old
    return old if new is None else new


@jax.jit
def _sums(params: PyTree, updates: PyTree) -> list[jax.Array | None]:
    values, changes = trees.flatten(params), trees.flatten(updates)
    trees.match(values, changes, "update")
    return [
        _add(param, changes[path])
        if trees.is_trainable(param) and trees.is_trainable(changes.get(path))
        else None
        for path, param in values.items()
    ]


@jax.jit
def _add(param: jax.Array, update: jax.Array) -> jax.Array:
    start, update = placement.on_device(param), placement.on_device(update)
    if start.dtype != update.dtype:  # float8 has no promotion rules
        start, update = placement.widen(start), placement.widen(update)
    result = placement.near((start + update).astype(param.dtype), param)
    # A Python float stays weakly typed, or the caller's step would compile a second time.
    return param.at[...].set(result) if jax.typeof(param).weak_type else result
