"""What a stage works on: a parameter, a pack of small ones, or a slice of a stacked one."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.numerics import placement, xla


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A pack stacks members of one shape along a new axis 0, or joins them raveled, end to end."""

    shape: tuple[int, ...]
    dtype: Any  # the wide dtype that its arithmetic runs in
    members: tuple[str, ...]  # the paths of the parameters that it stands for
    packing: str | None = None  # "stack" or "flat"
    member_shapes: tuple[tuple[int, ...], ...] = ()  # of a pack
    start: int = 0  # the step at which it is unfrozen
    rounding_seed: int | None = None  # if it is rounded stochastically, and has no master copy
    shards: tuple[str, ...] = ()  # the `shard_map` axes over which it is one shard
    undeclared: tuple[str, ...] = ()  # those along which it differs, with no word on why
    first_layer: Any = None  # where it starts along axis 0, if it is a slice

    @property
    def is_part(self) -> bool:
        return bool(self.shards or self.undeclared) or self.first_layer is not None

    def refuse_part(self, who: object, needs_shape: bool, *, layers_apart: bool) -> None:
        """Raises if `who` would take this slice or shard for the whole array."""
        path, hint = self.members[0], " If it treats each element alone, say elementwise=True."
        hint = "" if getattr(who, "elementwise", True) else hint
        if needs_shape and self.first_layer is not None and not layers_apart:
            raise ValueError(
                f"{who} needs all layers of {path!r} at once, so it cannot update them one at a "
                f"time.{hint}"
            )
        if self.undeclared:
            raise ValueError(
                f"{who} needs to know why {path!r} differs along the mesh axes "
                f"{self.undeclared}. For shards of one model, use gradtx.in_shard_map(tx, "
                f"shards={self.undeclared}); for a separate run on each device, shards=(). "
                "If only the gradient differs, pass params to update."
            )
        if needs_shape and self.shards:
            raise ValueError(
                f"{who} needs whole arrays. Call it under jit, outside shard_map.{hint}"
            )

    def gather(self, values: Mapping[str, Any]) -> Any:
        """This leaf's array, from arrays by path. In a pack, a missing member is zeros."""
        if self.packing is None:
            return values[self.members[0]]
        arrays = [
            placement.whole(placement.cast(values[path], self.dtype))
            if path in values
            else jnp.zeros(shape, self.dtype)
            for path, shape in zip(self.members, self.member_shapes, strict=True)
        ]
        return xla.unfused(pack(self.packing, arrays))

    def scatter(self, x: Any) -> dict[str, Any]:
        """The inverse of `gather`."""
        if self.packing is None:
            return {self.members[0]: x}
        pieces = unpack(self.packing, xla.unfused(x), self.member_shapes)
        return dict(zip(self.members, pieces, strict=True))

    def by_element(self, each: jax.Array) -> jax.Array:
        """One value for each member of a pack, lined up with the pack's axis 0."""
        if self.packing != "flat" or not each.ndim:
            return each
        sizes = [math.prod(shape) for shape in self.member_shapes]
        if len(set(sizes)) == 1:
            return jnp.repeat(each, sizes[0])
        owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return xla.entry(each, owners)  # type: ignore[no-any-return]


def pack(packing: str, members: Sequence[Any]) -> jax.Array:
    return (_stack if packing == "stack" else _join)(members)  # type: ignore[no-any-return]


def unpack(packing: str, packed: Any, shapes: Sequence[tuple[int, ...]]) -> Sequence[jax.Array]:
    return _unstack(packed) if packing == "stack" else _split(packed, tuple(shapes))  # type: ignore[no-any-return]


_stack = jax.jit(jnp.stack)
_unstack = jax.jit(jnp.unstack)
_join = jax.jit(lambda members: jnp.concatenate([x.ravel() for x in members]))


@functools.partial(jax.jit, static_argnums=1)
def _split(flat: jax.Array, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    return list(map(jnp.reshape, xla.split(flat, [*map(math.prod, shapes)]), shapes))


def both(a: Any, b: Any) -> Any:
    """`a & b`, where `None` stands for true."""
    return b if a is None else a if b is None else a & b


def hold(condition: Any, new: Any, old: Any) -> Any:
    """The tree `new` where `condition`, which lines up with axis 0, and else `old`."""
    if condition is None:
        return new
    return jax.tree.map(lambda x, y: _where(condition, placement.conform(x, y), y), new, old)


def zero_unless(condition: Any, x: Any) -> Any:
    return x if condition is None else _where(condition, x, 0)


@jax.jit
def _where(condition: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    aligned = jnp.expand_dims(condition, range(condition.ndim, new.ndim))
    return jnp.where(aligned, new, jnp.asarray(old, new.dtype))
