"""Dtypes and shardings: what arithmetic runs in, and where new arrays live."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from gradtx.trees import PyTree

# True while `update_in_backward` traces a step that it then cuts into layers. Nothing that only
# makes a step faster may then join leaves or layers.
by_layer = jax.make_user_context(False)


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype that arithmetic on `dtype` runs in: float32 at least."""
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def real(dtype: DTypeLike) -> jnp.dtype:
    return jnp.finfo(dtype).dtype


def widen(x: ArrayLike) -> jax.Array:
    """`x` in float32, unless it is wider. A `Wrapper` may be handed narrower gradients."""
    return cast(x, wide(jax.typeof(x).dtype))


def as_array(x: ArrayLike) -> jax.Array:
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def cast(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    # Not jnp.asarray alone: it is slow enough to show in the tracing of a thousand leaves.
    if isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    return jnp.asarray(x, dtype)


@functools.partial(jax.jit, static_argnums=2)
def filled(like: jax.Array, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """An array of `value`, with the shape and sharding of `like`, for a buffer's first value."""
    # Not full_like: under jit with Auto mesh axes its result would be replicated.
    value = jnp.asarray(value, dtype)
    return jnp.where(jnp.isnan(like), value, value)


def is_on_host(x: object) -> bool:
    return bool(jax.typeof(x).memory_space == jax.memory.Space.Host)


def on_device[T](x: T) -> T:
    """`x`, brought in if it is offloaded to the host's memory."""
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x


def near(tree: PyTree, param: ArrayLike) -> PyTree:
    """`tree`, offloaded to the host's memory if `param` is."""
    return jax.device_put(tree, jax.memory.Space.Host) if is_on_host(param) else tree


def conform(new: PyTree, old: ArrayLike) -> PyTree:
    """`new` with the dtype, the explicit sharding and the memory space of `old`."""
    have, want = jax.typeof(new), jax.typeof(old)
    if have.dtype != want.dtype or have.weak_type:
        drops_imaginary_part = jnp.iscomplexobj(new) and not jnp.iscomplexobj(old)
        new = jnp.asarray(new.real if drops_imaginary_part else new, want.dtype)
    if have.sharding.spec != want.sharding.spec and want.sharding.mesh.explicit_axes:
        new = jax.sharding.reshard(new, want.sharding)
    if have.memory_space != want.memory_space:
        new = jax.device_put(new, want.memory_space)
    return new


def replicated(x: jax.Array) -> jax.Array:
    """`x` on every device, if Explicit mesh axes would refuse to slice or join it otherwise."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))  # type: ignore[no-any-return]


def spread[T](tree: T, param: jax.Array) -> T:
    """Each array, split along its first axis that divides over all the devices of `param`."""
    is_concrete = not isinstance(param, jax.core.Tracer)
    mesh = getattr(param.sharding, "mesh", None) if is_concrete else jax.typeof(param).sharding.mesh
    if mesh is None or mesh.size <= 1 or mesh.manual_axes:
        return tree

    def split(x: jax.Array) -> jax.Array:
        axis = next((axis for axis, n in enumerate(x.shape) if n % mesh.size == 0), None)
        return (
            x
            if axis is None
            else _moved(x, NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names)))
        )

    return jax.tree.map(split, tree)  # type: ignore[no-any-return]


def on_every_device(x: jax.Array) -> jax.Array:
    mesh = jax.typeof(x).sharding.mesh
    return (
        _moved(x, NamedSharding(mesh, PartitionSpec()))
        if on_mesh(x) and not mesh.manual_axes
        else x
    )


def _moved(x: jax.Array, home: NamedSharding) -> jax.Array:
    if isinstance(home.mesh, jax.sharding.Mesh):
        return jax.device_put(x, home)  # type: ignore[no-any-return]
    if home.mesh.explicit_axes:
        return jax.sharding.reshard(x, home)  # type: ignore[no-any-return]
    return lax.with_sharding_constraint(x, home)  # type: ignore[no-any-return]


def on_mesh(x: ArrayLike) -> bool:
    """Whether `x` belongs to a computation over several devices."""
    return bool(jax.typeof(x).sharding.mesh.size > 1)


def may_be_split(x: ArrayLike) -> bool:
    """Whether `x` may be cut over devices or into layers. Only plain operations follow a cut."""
    return by_layer.value or on_mesh(x)


def varying_axes(x: ArrayLike) -> tuple[str, ...]:
    """The `shard_map` axes along which `x` differs from device to device."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))


def auto_sharded(function: Callable[..., PyTree], *args: PyTree, like: PyTree) -> PyTree:
    """`function(*args)`, sharded `like`. XLA lays out what Explicit mesh axes would refuse."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    specs = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(*args)


def with_rows_of(length: int, x: jax.Array) -> PyTree:
    """For `auto_sharded`: `x` with shorter rows, which are still split if they divide."""
    home = jax.typeof(x).sharding
    if not home.mesh.explicit_axes:
        return x
    parts = x.shape[-1] // home.shard_shape(x.shape)[-1]
    return x.max(-1, keepdims=True) if length % parts else x


def beside(state: PyTree, param: object) -> PyTree:
    """Moves the unplaced leaves of `state` to the devices of `param`.

    The first step would move them there anyway, and the second would then compile again.
    """
    if not isinstance(param, jax.Array) or isinstance(param, jax.core.Tracer):
        return state
    if not param.committed:
        return state
    home = param.sharding.with_memory_kind("device")
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def move(x: jax.Array) -> jax.Array:
        return x if isinstance(x, jax.core.Tracer) or x.committed else jax.device_put(x, home)

    return jax.tree.map(move, state)


def on_host(x: object) -> np.ndarray:
    """A small array's value. On several processes, each holds all of it."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = x.addressable_data(0)
    return np.asarray(x)
