"""What a stage works on: a parameter, one device's shard of it, or a pack of small ones."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.numerics import placement, xla
from gradtx.trees import Leaves, PyTree

type Condition = Array | None  # None is certainly true, and costs nothing


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A pack stacks members of one shape along a new axis 0, or joins them raveled, end to end."""

    shape: tuple[int, ...]
    dtype: np.dtype  # the wide dtype that its arithmetic runs in
    members: tuple[str, ...]  # the paths of the parameters that it stands for
    packing: str | None = None  # "stack" or "flat"
    member_shapes: tuple[tuple[int, ...], ...] = ()  # of a pack
    start: int = 0  # the step at which it is unfrozen
    rounding_seed: int | None = None  # if it is rounded stochastically, and has no master copy
    shards: tuple[str, ...] = ()  # the `shard_map` axes over which it is one shard
    undeclared: tuple[
        str, ...
    ] = ()  # those along which it differs, and `in_shard_map` has not said why

    @property
    def devices(self) -> int:
        """The number of shards of the whole parameter."""
        return math.prod(map(jax.lax.axis_size, self.shards))

    def refuse_shard(self, who: object, needs_whole: bool) -> None:
        """Raises if `who` would take this device's part for the whole array."""
        if self.undeclared:
            raise ValueError(
                f"{who} needs to know why {self.members[0]!r} differs along the mesh axes "
                f"{self.undeclared}. For shards of one model, use gradtx.in_shard_map(tx, "
                f"shards={self.undeclared}); for a separate run on each device, shards=(). "
                "If only the gradient differs, pass params to update."
            )
        if needs_whole and self.shards:
            raise ValueError(
                f"{who} needs whole arrays. Call it under jit, outside shard_map. A rule of your "
                "own that treats each element alone can say elementwise=True."
            )

    def gather(self, values: Mapping[str, Array]) -> Array:
        """This leaf's array, from arrays by path. In a pack, a missing member is zeros."""
        if self.packing is None:
            return values[self.members[0]]
        arrays = [
            placement.replicated(placement.cast(values[path], self.dtype))
            if path in values
            else jnp.zeros(shape, self.dtype)
            for path, shape in zip(self.members, self.member_shapes, strict=True)
        ]
        return xla.unfused(pack(self.packing, arrays))

    def scatter(self, x: Array) -> Leaves:
        """The inverse of `gather`."""
        if self.packing is None:
            return {self.members[0]: x}
        pieces = unpack(self.packing, xla.unfused(x), self.member_shapes)
        return dict(zip(self.members, pieces, strict=True))

    def by_element[T: Condition](self, each: T) -> T | Array:
        """One value for each member of a pack, lined up with the pack's axis 0."""
        if each is None or self.packing != "flat" or not each.ndim:
            return each
        sizes = [math.prod(shape) for shape in self.member_shapes]
        if len(set(sizes)) == 1:
            return jnp.repeat(each, sizes[0])
        return xla.repeated(each, sizes)


def pack(packing: str, members: Sequence[Array]) -> Array:
    return (_stack if packing == "stack" else _join)(members)  # type: ignore[no-any-return]


def unpack(packing: str, packed: Array, shapes: Sequence[tuple[int, ...]]) -> Sequence[Array]:
    return _unstack(packed) if packing == "stack" else _split(packed, tuple(shapes))  # type: ignore[no-any-return]


_stack = jax.jit(jnp.stack)
_unstack = jax.jit(jnp.unstack)
_join = jax.jit(lambda members: jnp.concatenate([x.ravel() for x in members]))


@functools.partial(jax.jit, static_argnums=1)
def _split(flat: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    return list(map(jnp.reshape, xla.split(flat, [*map(math.prod, shapes)]), shapes, strict=False))


def both(a: Condition, b: Condition) -> Condition:
    return b if a is None or a is b else a if b is None else a & b


def hold(condition: Condition, new: PyTree, old: PyTree) -> PyTree:
    """The tree `new` where `condition`, which lines up with axis 0, and else `old`."""
    if condition is None:
        return new
    return jax.tree.map(lambda x, y: _where(condition, placement.conform(x, y), y), new, old)


def zero_unless(condition: Condition, x: Array) -> Array:
    return x if condition is None else _where(condition, x, 0)


@jax.jit
def _where(condition: Array, new: Array, old: Array | int) -> Array:
    aligned = jnp.expand_dims(condition, range(condition.ndim, new.ndim))
    return jnp.where(aligned, new, jnp.asarray(old, new.dtype))
