"""Sums and norms of arrays that are cut into parts, as the shards of `shard_map` are."""

from collections.abc import Iterable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.numerics import norms, placement
from gradtx.trees import PyTree

type Axes = tuple[str, ...]
type Measure = Literal["norm", "rms", "sum", "max"]


def axis_names(shards: str | Iterable[str]) -> Axes:
    return (shards,) if isinstance(shards, str) else tuple(shards)


def _local(kind: Measure, arrays: Sequence[jax.Array]) -> jax.Array:
    if kind == "norm":
        return norms.tree_norm(arrays)
    if kind == "max":
        return jnp.array([0.0, *map(norms.largest_magnitude, arrays)]).max()
    return norms.add_up([jnp.sum(placement.widen(x).real) for x in arrays])


def _over_devices(kind: Measure, local: jax.Array, axes: Axes) -> jax.Array:
    if kind != "norm":
        return lax.psum(local, axes) if kind == "sum" else lax.pmax(local, axes)  # type: ignore[no-any-return]
    unit = lax.pmax(lax.stop_gradient(local), axes)
    unit = jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)
    return unit * norms.root(lax.psum((local / unit) ** 2, axes))


def measure(kind: Measure, terms: Iterable[tuple[jax.Array, Axes]]) -> jax.Array:
    """The "norm", "sum" or "max" of arrays, each given with the mesh axes that it is split over."""
    alike: dict[Axes, list[jax.Array]] = {}
    for x, axes in terms:
        alike.setdefault(axes, []).append(x)
    local = {axes: _local(kind, arrays) for axes, arrays in alike.items()}
    parts = [_over_devices(kind, x, axes) if axes else x for axes, x in local.items()]
    return parts[0] if len(parts) == 1 else _local(kind, parts)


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
