"""How a float32 buffer is stored in fewer bits.

Both formats keep the top bits of the float and round the rest away stochastically, so an average
with decay 0.999 still decays. bfloat16 keeps 16 bits. int8 keeps the exponent and three bits of
mantissa, a logarithmic scale of 8 levels per octave, and counts levels down from the top one in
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

import functools
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gradtx.numerics import placement, rounding, xla
from gradtx.trees import PyTree, size_of

FORMATS = ("int8", "bfloat16", "float32")  # from the fewest bits to the most

_SMALL = 4096  # "int8" leaves a buffer of at most this many elements in float32
_SHORTEST_ROW = 16  # shorter rows would spend too much on scales, and get bfloat16
_DROPPED = 20  # float32 bits under a level
_FINE = 1 << 12  # the flag of a fine row, in the magnitude of its scale
_INFINITY = 0x7F800000
_SIGN = np.int32(-(2**31))


class Slot(NamedTuple):
    """One leaf's part of one buffer, as it is stored."""

    values: PyTree  # an array, unless the buffer has a shape of its own
    scales: Array | None = None

    @property
    def is_coded(self) -> bool:
        return self.scales is not None or getattr(self.values, "dtype", None) == jnp.bfloat16


def dtype_for(
    storage: str, narrowest: str, shape: tuple[int, ...], dtype: DTypeLike, parts: int
) -> DTypeLike:
    """The dtype in which an array, one of `parts` alike, is stored when `storage` is asked for."""
    if dtype != jnp.float32 or (storage == "int8" and parts * size_of(shape) <= _SMALL):
        return jnp.dtype(dtype)
    possible = "int8" if shape and size_of(shape[-1:]) >= _SHORTEST_ROW else "bfloat16"
    return jnp.dtype(max(storage, narrowest, possible, key=FORMATS.index))


def is_fine(scales: Array | None) -> Array | bool:
    return scales is not None and scales <= -_FINE


class Rows(NamedTuple):
    """What the scales of an int8 array say, with an axis to broadcast along each row."""

    code_mask: Array | int  # 127 with signs, else 255
    sign_mask: Array | int
    dropped: Array | int  # the float32 bits under a level
    base: Array  # the bits of level 0
    offset: Array | float  # what is added to each magnitude

    @property
    def fine(self) -> Array | bool:
        return not isinstance(self.dropped, int) and self.dropped[..., 0] != _DROPPED


def rows_of(scales: Array, signed: bool | None = None) -> Rows:
    """`signed` saves work where all rows are known to have signs, or none."""
    scales = jnp.asarray(scales, jnp.int32)[..., None]
    if signed is False:
        return Rows(255, 0, _DROPPED, (scales - 255) << _DROPPED, 0.0)
    has_signs, top = signed or scales < 0, jnp.abs(scales) & (_FINE - 1)
    dropped = jnp.where(is_fine(scales), np.int32(_DROPPED - 2), np.int32(_DROPPED))
    highest = jnp.where(has_signs, np.int32(127), np.int32(255))
    base = (top << _DROPPED) - (highest << dropped)
    return Rows(
        highest,
        jnp.where(has_signs, _SIGN, np.int32(0)),
        dropped,
        base,
        jnp.where(has_signs, _float(base), 0),
    )


def decode(slot: Slot, signed: bool | None = None) -> PyTree:
    if slot.scales is None:
        return placement.widen(slot.values) if slot.is_coded else slot.values
    return from_int8(slot.values, rows_of(slot.scales, signed))


def from_int8(values: Array, rows: Rows) -> Array:
    wide = values.astype(jnp.int32)
    code = wide & rows.code_mask
    magnitude = _bits(_float((code << rows.dropped) + rows.base) - rows.offset)
    return _float(jnp.where(code == 0, 0, magnitude) | (wide & rows.sign_mask))


def extent(x: Array, signed: bool | None) -> Array:
    """The bits of each row's largest magnitude. With `signed=None`, bit 0 says if it has signs."""
    # On the bits, which order as the floats do: a CPU vectorizes only integer loops like this.
    bits = _bits(lax.stop_gradient(x))
    if signed is not None:
        return xla.row_maximum(bits & ~_SIGN)
    largest, least = _row_extremes(bits & ~_SIGN, bits)
    return largest & ~1 | (least < 0).astype(jnp.int32)


def scales_for(largest: Array, fine: Array | bool, signed: bool | None) -> Array:
    """The scale of each row, from its `extent`."""
    has_signs = largest & 1 == 1 if signed is None else signed
    # One level to round up into and one or two for the offset; NaN makes the top level infinite.
    top = (largest >> _DROPPED) + jnp.where(fine, 3, 2)
    top = jnp.clip(top, jnp.where(fine, 48, 264), _INFINITY >> _DROPPED)  # level 0 stays normal
    scales = jnp.where(fine, -top - _FINE, jnp.where(has_signs, -top, top))
    return xla.stored(scales.astype(jnp.int16))


def encode(
    x: Array, scales: Array | None, seed: ArrayLike, stream: np.uint32, signed: bool | None = None
) -> Slot:
    """`x` in int8 under `scales`, or with none in bfloat16."""
    bits = rounding.random_bits(x.shape, seed, stream)
    if scales is None:
        return Slot(rounding.stochastic(x, jnp.bfloat16, bits))
    return Slot(_to_int8(x, scales, bits, signed), scales)


@functools.partial(jax.jit, static_argnums=1)
def _convert(x: Array, dtype: DTypeLike, fine: Array | bool) -> Slot:
    scales = scales_for(extent(x, None), fine, None) if dtype == jnp.int8 else None
    return encode(x, scales, np.uint32(0), np.uint32(1))


def convert(x: Array, dtype: DTypeLike, fine: Array | bool = False) -> Slot:
    """`x` as it is stored in any `dtype` from `dtype_for`, outside a step."""
    return Slot(x) if dtype == x.dtype else _convert(x, dtype, fine)


def constant(like: Array, value: float, dtype: DTypeLike, fine: bool) -> Slot:
    """A buffer of `value`, shaped and sharded `like`, made without its float32 form."""
    if dtype not in (jnp.int8, jnp.bfloat16):
        return Slot(placement.filled(like, value, dtype))
    row = convert(jnp.full(like.shape[-1:], value, jnp.float32), dtype, fine)
    values = placement.filled(like, row.values, dtype)
    if row.scales is None:
        return Slot(values)
    return Slot(values, placement.filled(like.max(-1), row.scales, jnp.int16))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _row_extremes(high: Array, low: Array) -> tuple[Array, Array]:
    if placement.on_mesh(high):  # XLA could only partition the single loop with an all-gather
        return high.max(-1), low.min(-1)
    return lax.reduce(  # type: ignore[no-any-return]
        (high, low),
        (np.int32(0), np.int32(0)),
        lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])),
        (high.ndim - 1,),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _to_int8(x: Array, scales: Array, bits: Array, signed: bool | None) -> Array:
    rows = rows_of(scales, signed)
    noise = (bits >> jnp.uint32(32 - rows.dropped)).astype(jnp.int32)
    shifted = jnp.minimum(_bits(jnp.abs(x) + rows.offset), _INFINITY)
    code = (shifted + noise - rows.base) >> rows.dropped
    code = jnp.maximum(code, jnp.minimum(_bits(jnp.abs(x)), rows.code_mask >> 7))
    return (code if signed is False else code | ((_bits(x) >> 24) & 128)).astype(jnp.int8)


@_to_int8.defjvp
def _refuse_derivative(*arguments: object) -> NoReturn:
    raise TypeError('State stored by compress(tx, "int8") has no derivative. Use "bfloat16".')
