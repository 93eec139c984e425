"""The formats in which a float32 buffer can be stored, and the way into and out of any of them.

All round stochastically, so an average with decay 0.999 still decays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gradtx.numerics import placement, rounding
from gradtx.numerics.derivatives import without_derivative
from gradtx.storage.codec import Codec, Shape, Signed
from gradtx.storage.int4 import Int4
from gradtx.storage.int8 import Int8
from gradtx.trees import PyTree, size_of

CODECS = {each.name: each for each in (Int4(), Int8(), Codec())}  # from the fewest bits up
FORMATS = (*CODECS, "float32")

_SMALL = 4096  # a format with scales leaves a buffer of at most this many elements in float32
_BY_DTYPE = {each.dtype: each for each in CODECS.values()}


class Slot(NamedTuple):
    """One leaf's part of one buffer, as it is stored."""

    values: PyTree  # an array, unless the buffer has a shape of its own
    scales: Array | None = None

    @property
    def codec(self) -> Codec | None:
        found = _BY_DTYPE.get(getattr(self.values, "dtype", None))  # type: ignore[arg-type]
        return found if found and found.has_scales == (self.scales is not None) else None

    @property
    def shape(self) -> Shape:
        """That of the decoded array."""
        return self.codec.shape_of(self.values) if self.codec else np.shape(self.values)

    @property
    def is_fine(self) -> Array | bool:
        if self.codec is None or self.scales is None:
            return False
        return self.codec.is_fine(self.codec.read(self.scales, None))


def format_with_scales(values: object) -> Codec | None:
    """The format with scales whose dtype an array has."""
    found = _BY_DTYPE.get(getattr(values, "dtype", None))  # type: ignore[arg-type]
    return found if found and found.has_scales else None


def narrowest_for(holds: str | None) -> str:
    """Four bits need to know whether they hold an average of gradients or of squares."""
    return Int4.name if holds in ("gradients", "squares") else Int8.name


def codec_for(
    storage: str, narrowest: str, shape: Shape, dtype: DTypeLike, parts: int
) -> Codec | None:
    """How an array, one of `parts` alike, is stored when `storage` is asked for."""
    if dtype != jnp.float32 or storage not in CODECS:
        return None
    if CODECS[storage].has_scales and parts * size_of(shape) <= _SMALL:
        return None
    allowed = list(CODECS.values())[max(map(FORMATS.index, (storage, narrowest))) :]
    return next((each for each in allowed if each.fits(shape)), None)


def decode(slot: Slot, signed: Signed = None) -> PyTree:
    if (codec := slot.codec) is None:
        return slot.values
    return codec.decode(
        slot.values, None if slot.scales is None else codec.read(slot.scales, signed)
    )


def encode(
    codec: Codec,
    x: Array,
    scales: Array | None,
    seed: ArrayLike,
    stream: np.uint32,
    signed: Signed = None,
) -> Slot:
    if codec.has_scales:
        why = f'State stored by compress(tx, "{codec.name}") has no derivative. Use "bfloat16".'
        x = without_derivative(x, why)
    return Slot(
        codec.encode(x, scales, rounding.random_bits(x.shape, seed, stream), signed), scales
    )


@functools.partial(jax.jit, static_argnums=1)
def _convert(x: Array, codec: Codec, fine: Array | bool) -> Slot:
    scales = codec.scales_for(codec.extent(x, None), fine, None) if codec.has_scales else None
    return encode(codec, x, scales, np.uint32(0), np.uint32(1))


def convert(x: Array, codec: Codec | None, fine: Array | bool = False) -> Slot:
    """`x` as it is stored, outside a step."""
    return _convert(x, codec, fine) if codec else Slot(x)


def constant(like: Array, value: float, dtype: DTypeLike, codec: Codec | None, fine: bool) -> Slot:
    """A buffer of `value`, shaped and sharded `like`, made without its float32 form."""
    if codec is None:
        return Slot(placement.filled(like, value, dtype))
    row = convert(jnp.full(like.shape[-1:], value, jnp.float32), codec, fine)
    return Slot(*(None if x is None else _repeated(like, x) for x in row))


@jax.jit
def _repeated(like: Array, row: Array) -> Array:
    """`row` in the place of each row of `like`, and sharded like it."""

    def filled(like: Array, row: Array) -> PyTree:
        shorter = like.reshape(*like.shape[:-1], *row.shape, -1).max(-1)
        return placement.filled(shorter, row, row.dtype)

    if row.shape == like.shape[-1:]:
        return placement.filled(like, row, row.dtype)  # type: ignore[no-any-return]
    model = placement.with_rows_of(len(row), like) if row.ndim else like.max(-1)
    return placement.auto_sharded(filled, like, row, like=model)  # type: ignore[no-any-return]
