"""Divides the work on a stack of matrices among the devices of its mesh.

Each device gets whole matrices. One or two that are left over are shared by all.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.numerics import placement, xla

type Home = tuple[tuple[str, ...], ...]  # for each axis of a stack, the mesh axes that split it

ELEMENTS_PER_BATCH = 2**26  # bounds the temporaries of one batch of products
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


def in_rounds(
    function: Callable[[Array], Array], stack: Array, parts: Sequence[int] = (1,)
) -> Array:
    """`function` of a few matrices at a time, in place. Each leading axis is split in `parts`.

    A round takes equally many from each part, so it needs nothing from another device.
    """
    own = [n // each for n, each in zip(stack.shape[:-2], parts, strict=True)]
    axis, length = max(enumerate(own), key=lambda each: each[1])
    fitting = max(ELEMENTS_PER_BATCH * math.prod(parts) * length // max(stack.size, 1), 1)
    size = max((n for n in range(1, min(fitting, length) + 1) if length % n == 0), default=0)
    if size == length:
        return function(stack)
    before, after = stack.shape[:axis], stack.shape[axis + 1 :]

    def body(index: Array, rounds: Array) -> Array:
        batch = lax.dynamic_slice_in_dim(rounds, index * size, size, axis + 1)
        done = function(xla.border(batch.reshape(*before, -1, *after))).reshape(batch.shape)
        return lax.dynamic_update_slice_in_dim(rounds, done, index * size, axis + 1)

    rounds = stack.reshape(*before, parts[axis], length, *after)
    return lax.fori_loop(0, length // size, body, rounds).reshape(stack.shape)  # type: ignore[no-any-return]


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
    on_each = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)
    parts = [math.prod(mesh.shape[name] for name in each) for each in home]

    def there_and_back(x: Array) -> Array:
        return xla.border(_via(stops[::-1], on_each(_via(stops, x))))

    return in_rounds(there_and_back, stack, parts)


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
