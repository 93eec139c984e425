"""Dtypes and shardings: what arithmetic runs in, and where new arrays live."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.core.trees import PyTree


def wide(dtype: Any) -> Any:
    """The dtype that arithmetic on `dtype` runs in: float32 at least."""
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def real(dtype: Any) -> Any:
    return jnp.finfo(dtype).dtype


def widen(x: Any) -> jax.Array:
    return cast(x, wide(jax.typeof(x).dtype))


def cast(x: Any, dtype: Any) -> jax.Array:
    # Not jnp.asarray alone: it is slow enough to show in the tracing of a thousand leaves.
    is_ready = isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type
    return x if is_ready else jnp.asarray(x, dtype)


@jax.jit
def filled(like: jax.Array, value: Any) -> jax.Array:
    """A wide array of `value`, with the shape and sharding of `like`."""
    like = widen(like)
    # Not full_like: under jit with Auto mesh axes its result would be replicated.
    return jnp.where(False, like, jnp.asarray(value, like.dtype))


def conform(new: Any, old: Any) -> Any:
    """`new` with the dtype and the explicit sharding of `old`."""
    have, want = jax.typeof(new), jax.typeof(old)
    if have.dtype != want.dtype or have.weak_type:
        drops_imaginary_part = jnp.iscomplexobj(new) and not jnp.iscomplexobj(old)
        new = jnp.asarray(new.real if drops_imaginary_part else new, want.dtype)
    if have.sharding.spec != want.sharding.spec and want.sharding.mesh.explicit_axes:
        new = jax.sharding.reshard(new, want.sharding)
    return new


def settled(x: PyTree) -> Any:
    """`x`, which on a CPU is stored first and then read, not computed again by each reader.

    The CPU has no kernels with several outputs. A reader that recomputed a new state value would
    need the old one, which then could not be overwritten in place.
    """
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def on_mesh(x: Any) -> bool:
    """Whether `x` belongs to a computation over several devices."""
    return bool(jax.typeof(x).sharding.mesh.size > 1)


def manual_axes(x: Any) -> tuple[str, ...]:
    """The `shard_map` axes over which `x` is one shard of a larger array."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def is_whole(x: Any) -> bool:
    """Whether every device is known to hold all of `x`."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return x.is_fully_replicated
    sharding = jax.typeof(x).sharding
    hidden = on_mesh(x) and sharding.mesh.auto_axes
    return not (hidden or any(sharding.spec) or manual_axes(x))


def auto_sharded(function: Callable[..., Any], *args: Any, like: PyTree) -> Any:
    """`function(*args)`, sharded `like`. XLA lays out what Explicit mesh axes would refuse."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    specs = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(*args)


def beside(state: PyTree, param: Any) -> PyTree:
    """Moves the unplaced leaves of `state` to the devices of `param`.

    The first step would move them there anyway, and the second would then compile again.
    """
    if not isinstance(param, jax.Array) or isinstance(param, jax.core.Tracer):
        return state
    if not param.committed:
        return state
    home = param.sharding
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def move(x: jax.Array) -> Any:
        return x if isinstance(x, jax.core.Tracer) or x.committed else jax.device_put(x, home)

    return jax.tree.map(move, state)
