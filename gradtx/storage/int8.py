"""Eight bits for each value: its exponent and three bits of mantissa, under a scale for each row.

That is a logarithmic scale of 8 levels per octave, and a code counts down from the top level in
its row. That top level is the row's int16 scale, so any float32 magnitude can be a top, and a
value is not rounded a second time when the top moves.

A row with a negative value has a negative scale. It spends one bit on signs and spans 16 octaves,
turning linear at the bottom so that small values are unbiased too. Any other row spans 32
octaves, and what lies under them rounds up: a second moment that became zero would blow its
update up. Zero is exact in both.

A fine row has signs and 32 levels per octave, so it turns linear after 4 octaves. It suits a
momentum that is orthogonalized: there the size of all the noise counts, not each element's share.
A flag in the scale marks such a row from `init` on.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.numerics import placement, xla
from gradtx.storage.codec import Codec, Shape, Signed, bits_of, float_of
from gradtx.trees import size_of

INFINITY = 0x7F800000
_SHORTEST_ROW = 16  # shorter rows would spend too much on scales
_DROPPED = 20  # float32 bits under a level
_FINE = 1 << 12  # the flag of a fine row, in the magnitude of its scale
_SIGN = np.int32(-(2**31))


class Rows(NamedTuple):
    """What the scales of an int8 array say, with an axis to broadcast along each row."""

    code_mask: Array | int  # 127 with signs, else 255
    sign_mask: Array | int
    dropped: Array | int  # the float32 bits under a level
    base: Array  # the bits of level 0
    offset: Array | float  # what is added to each magnitude


def extent_of_rows(x: Array, signed: Signed) -> Array:
    """The bits of each row's largest magnitude. With `signed=None`, bit 0 says if it has signs."""
    # On the bits, which order as the floats do: a CPU vectorizes only integer loops like this.
    bits = bits_of(lax.stop_gradient(x))
    if signed is not None:
        return xla.row_maximum(bits & ~_SIGN)
    largest, least = _row_extremes(bits & ~_SIGN, bits)
    return largest & ~1 | (least < 0).astype(jnp.int32)


def _row_extremes(high: Array, low: Array) -> tuple[Array, Array]:
    if placement.on_mesh(high):  # XLA could only partition the single loop with an all-gather
        return high.max(-1), low.min(-1)
    return lax.reduce(  # type: ignore[no-any-return]
        (high, low),
        (np.int32(0), np.int32(0)),
        lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])),
        (high.ndim - 1,),
    )


class Int8(Codec):
    name, dtype, has_scales = "int8", jnp.dtype(jnp.int8), True

    def fits(self, shape: Shape) -> bool:
        return bool(shape) and size_of(shape[-1:]) >= _SHORTEST_ROW

    def read(self, scales: Array, signed: Signed) -> Rows:
        """`signed` saves work where all rows are known to have signs, or none."""
        scales = jnp.asarray(scales, jnp.int32)[..., None]
        if signed is False:
            return Rows(255, 0, _DROPPED, (scales - 255) << _DROPPED, 0.0)
        has_signs, top = signed or scales < 0, jnp.abs(scales) & (_FINE - 1)
        dropped = jnp.where(scales <= -_FINE, np.int32(_DROPPED - 2), np.int32(_DROPPED))
        highest = jnp.where(has_signs, np.int32(127), np.int32(255))
        base = (top << _DROPPED) - (highest << dropped)
        return Rows(
            highest,
            jnp.where(has_signs, _SIGN, np.int32(0)),
            dropped,
            base,
            jnp.where(has_signs, float_of(base), 0),
        )

    def decode(self, values: Array, read: Rows) -> Array:
        wide = values.astype(jnp.int32)
        code = wide & read.code_mask
        magnitude = bits_of(float_of((code << read.dropped) + read.base) - read.offset)
        return float_of(jnp.where(code == 0, 0, magnitude) | (wide & read.sign_mask))

    def is_fine(self, read: Rows) -> Array | bool:
        return not isinstance(read.dropped, int) and read.dropped[..., 0] != _DROPPED

    def extent(self, x: Array, signed: Signed) -> Array:
        return extent_of_rows(x, signed)

    def scales_for(self, extent: Array, fine: Array | bool, signed: Signed) -> Array:
        has_signs = extent & 1 == 1 if signed is None else signed
        # One level to round up into, and one or two for the offset. NaN makes the top infinite.
        top = (extent >> _DROPPED) + jnp.where(fine, 3, 2)
        top = jnp.clip(top, jnp.where(fine, 48, 264), INFINITY >> _DROPPED)  # level 0 stays normal
        scales = jnp.where(fine, -top - _FINE, jnp.where(has_signs, -top, top))
        return xla.stored(scales.astype(jnp.int16))

    def encode(self, x: Array, scales: Array | None, noise: Array, signed: Signed) -> Array:
        assert scales is not None
        rows = self.read(scales, signed)
        noise = (noise >> jnp.uint32(32 - rows.dropped)).astype(jnp.int32)
        shifted = jnp.minimum(bits_of(jnp.abs(x) + rows.offset), INFINITY)
        code = (shifted + noise - rows.base) >> rows.dropped
        code = jnp.maximum(code, jnp.minimum(bits_of(jnp.abs(x)), rows.code_mask >> 7))
        return (code if signed is False else code | ((bits_of(x) >> 24) & 128)).astype(jnp.int8)
