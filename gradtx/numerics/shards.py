"""Sums and norms of arrays that are cut into parts, as the shards of `shard_map` are."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.numerics import norms, placement
from gradtx.trees import PyTree

Axes = tuple[str, ...]


def axis_names(shards: str | Iterable[str]) -> Axes:
    return (shards,) if isinstance(shards, str) else tuple(shards)


def together(kind: str, parts: Sequence[Any]) -> jax.Array:
    """The "norm" or "sum" of a whole, from those of its parts."""
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    return norms.tree_norm(parts) if kind == "norm" else norms.add_up(parts)


def _over_devices(kind: str, local: jax.Array, axes: Axes) -> Any:
    if not axes:
        return local
    if kind == "sum":
        return lax.psum(local, axes)
    unit = lax.pmax(lax.stop_gradient(local), axes)
    unit = jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)
    return unit * norms.root(lax.psum((local / unit) ** 2, axes))


def measure(kind: str, terms: Iterable[tuple[Any, Axes]]) -> jax.Array:
    """The "norm" or "sum" of arrays, each given with the mesh axes over which it is sharded."""
    alike: dict[Axes, list[Any]] = {}
    for x, axes in terms:
        alike.setdefault(axes, []).append(x)

    def local(arrays: list[Any]) -> jax.Array:
        if kind == "norm":
            return norms.tree_norm(arrays)
        return norms.add_up([jnp.sum(placement.widen(x).real) for x in arrays])

    return together(kind, [_over_devices(kind, local(x), axes) for axes, x in alike.items()])


@documented
def global_norm(updates: PyTree, shards: str | Iterable[str] | None = None) -> jax.Array:
    """The Euclidean norm of a whole tree, in float32 or wider. It never overflows or underflows.

    Args:
        updates: Any pytree. Leaves that hold no real or complex numbers are left out.
        shards: Only inside `shard_map`: the mesh axes over which the leaves are shards of one tree.
            `()` gives each device the norm of what it holds.

    Examples:
        >>> tree = {"a": jnp.array([3e19]), "b": jnp.array([4e19])}
        >>> round(float(gradtx.global_norm(tree)) / 1e19, 4)
        5.0
    """
    leaves = [x for x in jax.tree.leaves(updates) if trees.is_trainable(x)]
    varying = [placement.varying_axes(x) for x in leaves]
    if shards is None and (axes := max(varying, key=len, default=())):
        raise ValueError(
            f"The leaves differ along the mesh axes {axes}. If they are shards of one tree, call "
            f"global_norm(tree, shards={axes}). For each device's own norm, give shards=()."
        )
    names = axis_names(shards or ())
    sharded = [tuple(axis for axis in axes if axis in names) for axes in varying]
    return measure("norm", zip(leaves, sharded, strict=True))
