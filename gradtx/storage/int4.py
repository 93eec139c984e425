"""Four bits for each value, in blocks of up to 128 along the last axis, each with an int16 scale.

A block with a negative value has a negative scale: the top 16 bits of its largest magnitude,
rounded up. A code is a sign and a k from 0 to 7, for the share k · (k + 5) / 84 of that.

In any other block the scale is its top level, on a scale of two levels for each octave, and the
code counts 15 levels down from there. What lies under them rounds up: a second moment that became
zero would blow its update up.

A byte holds an element of a block's first half in its low bits, and one of the second in its high.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.numerics import placement, xla
from gradtx.numerics.norms import quotient
from gradtx.storage.codec import Codec, Shape, Signed, bits_of, float_of
from gradtx.storage.int8 import INFINITY, extent_of_rows

_BLOCK, _SHORTEST_BLOCK, _LONGEST_ROW = 128, 32, 512
_DROPPED = 22  # float32 bits under a level


def _block(length: int) -> int:
    """The number of values that share a scale. A short row of another length is one block."""
    return block if (block := math.gcd(length, _BLOCK)) >= _SHORTEST_BLOCK else length


def _in_blocks(function: Callable[..., Array], x: Array, *others: Array) -> Array:
    """Explicit mesh axes would refuse to cut a row that is split. The result is split like `x`."""
    return placement.auto_sharded(function, x, *others, like=x)  # type: ignore[no-any-return]


def _either(
    signed: Signed, scales: Array, with_signs: Callable[[], Array], without: Callable[[], Array]
) -> Array:
    if signed is None:
        return jnp.where(scales < 0, with_signs(), without())
    return with_signs() if signed else without()


class Int4(Codec):
    name, dtype, has_scales = "int4", jnp.dtype(jnp.uint8), True

    def fits(self, shape: Shape) -> bool:
        return (
            bool(shape)
            and shape[-1] % 2 == 0
            and _SHORTEST_BLOCK <= _block(shape[-1]) <= _LONGEST_ROW
        )

    def shape_of(self, values: Array) -> Shape:
        return (*jnp.shape(values)[:-1], 2 * jnp.shape(values)[-1])

    def read(self, scales: Array, signed: Signed) -> tuple[Array, Signed]:
        return scales, signed

    def decode(self, values: Array, read: tuple[Array, Signed]) -> Array:
        def decoded(values: Array, scales: Array) -> Array:
            halves = values.reshape(*scales.shape, 1, -1).astype(jnp.int32)
            shifts = 4 * lax.broadcasted_iota(
                jnp.int32, (*scales.shape, 2, halves.shape[-1]), scales.ndim
            )
            code, top = halves >> shifts & 15, scales.astype(jnp.int32)[..., None, None]

            def with_signs() -> Array:
                k = (code & 7).astype(jnp.float32)
                magnitude = k * (k + 5) * (float_of(-top << 16) * (1 / 84))
                return float_of(bits_of(magnitude) | (code >> 3 << 31))

            def without() -> Array:
                return float_of(jnp.maximum(top - 15 + code, 0) << _DROPPED)

            return _either(read[1], top, with_signs, without).reshape(self.shape_of(values))

        return _in_blocks(decoded, jnp.asarray(values), jnp.asarray(read[0]))

    def extent(self, x: Array, signed: Signed) -> Array:
        def of_blocks(x: Array) -> Array:
            return extent_of_rows(x.reshape(*x.shape[:-1], -1, _block(x.shape[-1])), signed)

        like = placement.with_rows_of(x.shape[-1] // _block(x.shape[-1]), x)
        return placement.auto_sharded(of_blocks, x, like=like)  # type: ignore[no-any-return]

    def scales_for(self, extent: Array, fine: Array | bool, signed: Signed) -> Array:
        def rounded_up(dropped: int) -> Array:
            return (jnp.minimum(extent, INFINITY) + (1 << dropped) - 1) >> dropped

        scales = _either(
            signed, -(extent & 1), lambda: -rounded_up(16), lambda: rounded_up(_DROPPED)
        )
        return xla.stored(scales.astype(jnp.int16))

    def encode(self, x: Array, scales: Array | None, noise: Array, signed: Signed) -> Array:
        def encoded(x: Array, scales: Array, noise: Array) -> Array:
            top = scales.astype(jnp.int32)[..., None, None]
            blocks, noise = (each.reshape(*scales.shape, 2, -1) for each in (x, noise))

            def with_signs() -> Array:
                y = 84 * quotient(jnp.abs(blocks), float_of(-top << 16))
                k = jnp.floor(jnp.sqrt(y + 6.25) - 2.5)
                chance = (noise >> 16).astype(jnp.float32) / 2**16
                k = jnp.floor(k + (y - k * (k + 5)) / (2 * k + 6) + chance)
                return jnp.clip(k.astype(jnp.int32), 0, 7) | (bits_of(blocks) >> 28 & 8)

            def without() -> Array:
                shift = (noise >> np.uint32(32 - _DROPPED)).astype(jnp.int32)
                level = (jnp.minimum(bits_of(jnp.abs(blocks)), INFINITY) + shift) >> _DROPPED
                return jnp.clip(level - top + 15, 0, 15)

            low, high = jnp.unstack(_either(signed, top, with_signs, without), axis=-2)
            return (low | high << 4).astype(jnp.uint8).reshape(*x.shape[:-1], -1)

        assert scales is not None
        return _in_blocks(encoded, x, scales, noise)
