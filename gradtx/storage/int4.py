"""Four bits for each value, in blocks of up to 128 along the last axis, each with an int16 scale.

A block with a negative value has a negative scale: the top 16 bits of its largest magnitude,
rounded up. A code is a sign and a k from 0 to 7, for the share k · (k + 5) / 84 of that.

In any other block the scale is its top level, on a scale of two levels for each octave, and the
code counts 15 levels down from there. What lies under them rounds up: a second moment that became
zero would blow its update up.

A byte holds two neighbours, the first in its low bits. That is how XLA lays out `uint4`, so a GPU
reads and writes the codes in place, in the kernel that updates the parameter.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gradtx.numerics import placement, xla
from gradtx.numerics.norms import quotient
from gradtx.storage.codec import Codec, Shape, Signed, bits_of, float_of
from gradtx.storage.int8 import INFINITY, extent_of_rows
from gradtx.trees import PyTree

_BLOCK, _SHORTEST_BLOCK, _LONGEST_ROW = 128, 32, 512
_DROPPED = 22  # float32 bits under a level


class Blocks(NamedTuple):
    """What the scales say. Each field makes zeros in the blocks that the other one is for."""

    largest: Array | None  # the magnitude of k = 7, with signs
    lowest: Array | None  # the level of code 0, without


def _block(length: int) -> int:
    """The number of values that share a scale. A short row of another length is one block."""
    return block if (block := math.gcd(length, _BLOCK)) >= _SHORTEST_BLOCK else length


def _in_blocks(function: Callable[..., Array], x: Array, *others: PyTree) -> Array:
    """Explicit mesh axes would refuse to cut a row that is split. The result is split like `x`."""
    return placement.auto_sharded(function, x, *others, like=x)  # type: ignore[no-any-return]


def _for_each_value(of_blocks: Array, x: Array, dtype: DTypeLike) -> Array:
    return jnp.repeat(of_blocks, _block(x.shape[-1]), axis=-1).astype(dtype)


def _largest(scales: Array) -> Array:
    return lax.bitcast_convert_type(-scales, jnp.bfloat16)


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

    def read(self, scales: Array, signed: Signed) -> Blocks:
        return Blocks(
            None if signed is False else _largest(jnp.minimum(scales, 0)),
            None if signed is True else jnp.maximum(scales, 0) - 15,
        )

    def decode(self, values: Array, read: Blocks) -> Array:
        def decoded(values: Array, read: Blocks) -> Array:
            code = lax.bitcast_convert_type(values, jnp.uint4).reshape(self.shape_of(values))
            code, parts = code.astype(jnp.int32), []
            if read.largest is not None:
                k = (code & 7).astype(jnp.float32)
                share = float_of(bits_of(k * (k + 5) * (1 / 84)) | (code >> 3 << 31))
                parts.append(share * _for_each_value(read.largest, code, jnp.float32))
            if read.lowest is not None:
                level = code + _for_each_value(read.lowest, code, jnp.int32)
                parts.append(float_of(jnp.maximum(level, 0) << _DROPPED))
            return functools.reduce(jnp.add, parts)

        return _in_blocks(decoded, jnp.asarray(values), read)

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
            def with_signs() -> Array:
                y = 84 * quotient(jnp.abs(x), _for_each_value(_largest(scales), x, jnp.float32))
                k = jnp.floor(jnp.sqrt(y + 6.25) - 2.5)
                chance = (noise >> 16).astype(jnp.float32) / 2**16
                k = jnp.floor(k + (y - k * (k + 5)) / (2 * k + 6) + chance)
                return jnp.clip(k.astype(jnp.int32), 0, 7) | (bits_of(x) >> 28 & 8)

            def without() -> Array:
                shift = (noise >> np.uint32(32 - _DROPPED)).astype(jnp.int32)
                level = (jnp.minimum(bits_of(jnp.abs(x)), INFINITY) + shift) >> _DROPPED
                return jnp.clip(level - _for_each_value(scales, x, jnp.int32) + 15, 0, 15)

            code = _either(signed, _for_each_value(scales, x, jnp.int16), with_signs, without)
            pairs = code.astype(jnp.uint4).reshape(*x.shape[:-1], -1, 2)
            packed = lax.bitcast_convert_type(pairs, jnp.uint8)
            # Stored by blocks, so that a CPU's inner loop has one scale and is vectorized.
            return xla.stored(packed.reshape(*scales.shape, -1)).reshape(packed.shape)

        assert scales is not None
        return _in_blocks(encoded, x, scales, noise)
