"""Divides the work on a stack of matrices among the devices of its mesh.

Each device gets whole matrices. One or two that are left over are shared by all.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.numerics import placement

type Home = tuple[tuple[str, ...], ...]  # for each axis of a stack, the mesh axes that split it

_MOST_SHARED = 2


def devices_of(x: Array) -> int:
    mesh = jax.typeof(x).sharding.mesh
    return 1 if mesh.manual_axes else max(mesh.size, 1)


def home_of(x: Array, stack: Sequence[int]) -> Home | None:
    """How the `stack` axes of `x` can be split so that all devices get equally many matrices.

    Whatever is known to split them already stays. Under Auto axes nothing is known, and the last
    one is tried first, since experts are sharded more often than layers are.
    """
    sharding = jax.typeof(x).sharding
    if devices_of(x) == 1:
        return None
    spec, sizes = [*sharding.spec, *[None] * x.ndim], sharding.mesh.shape
    home = {a: tuple(jax.tree.leaves(spec[a % x.ndim])) for a in stack}
    for name in (name for name in sizes if all(name not in each for each in home.values())):
        room = (
            a
            for a in stack[::-1]
            if x.shape[a] % math.prod(sizes[n] for n in (*home[a], name)) == 0
        )
        if (axis := next(room, None)) is None:
            return None
        home[axis] += (name,)
    return tuple(home.values())


def _via(specs: Sequence[PartitionSpec], x: Array) -> Array:
    for spec in specs:
        x = lax.with_sharding_constraint(x, NamedSharding(jax.typeof(x).sharding.mesh, spec))
    return x


def dealt(function: Callable[[Array], Array], stack: Array, home: Home) -> Array:
    """`function` of each device's matrices. The axes before the last two are split as in `home`."""

    def local(x: Array) -> Array:
        return function(x.reshape(-1, *x.shape[-2:])).reshape(x.shape)

    # One mesh axis at a time, which XLA does by all-to-all. In one go it would gather the stack.
    free, names = PartitionSpec.UNCONSTRAINED, [*each for each in home]
    stops = [
        PartitionSpec(
            *(tuple(n for n in each if n in names[:count]) or free for each in home), free, free
        )
        for count in range(1, len(names))
    ]
    spec, mesh = PartitionSpec(*(each or None for each in home)), jax.typeof(stack).sharding.mesh
    return _via(
        stops[::-1],
        jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)(_via(stops, stack)),
    )


def by_rows(x: Array) -> Array:
    """A matrix or a stack, with each matrix's rows divided among the devices."""
    if devices_of(x) == 1 or x.shape[-2] % devices_of(x):
        return x
    return _via([PartitionSpec(*[None] * (x.ndim - 2), jax.typeof(x).sharding.mesh.axis_names)], x)


def spread(function: Callable[[Array], Array], stack: Array) -> Array:
    """`function` of a stack of any length. It must apply `by_rows` to its products."""
    devices = devices_of(stack)
    if devices == 1 or placement.by_layer.value:
        return function(stack)
    # Devices that share a matrix exchange every product. That pays only if most would be idle.
    shared = left if (left := len(stack) % devices) <= min(_MOST_SHARED, devices // 4) else 0
    own, rest = stack[: len(stack) - shared], stack[len(stack) - shared :]
    padded = jnp.pad(own, [(0, -len(own) % devices), (0, 0), (0, 0)])
    home = (jax.typeof(stack).sharding.mesh.axis_names,)
    parts = [dealt(function, padded, home)[: len(own)]] if len(own) else []
    return jnp.concatenate(parts + ([function(rest)] if shared else []))
