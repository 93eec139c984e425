"""How a float32 buffer is stored in fewer bits.

Both formats keep the top bits of the float and round the rest away stochastically, so an average
with decay 0.999 still decays. "bfloat16" keeps 16 bits. "int8" keeps the exponent and three bits
of mantissa, which is a logarithmic scale of 8 levels per octave, and stores how far each value's
level lies under the top level of its block. The levels never move, so a block whose top changes
is not rounded a second time, and any float32 magnitude can be a top.

A block with a negative value spends one bit on signs and spans 16 octaves; what lies under them
rounds stochastically to zero. Any other block spans 32, and what lies under them rounds up,
because a second moment that became zero would blow its update up.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx.core import placement, rounding

SMALL = 4096  # "int8" leaves a buffer of at most this many elements in float32
_DROPPED = 20  # float32 bits under a level
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


def block_size(shape: tuple[int, ...]) -> int | None:
    """The length of the blocks that tile each row: 32 where that fits, none for short rows."""
    sizes = range(24, shape[-1] + 1) if shape[-1] % 32 else [32]
    return next((size for size in sizes if shape[-1] % size == 0), None)


def format_for(storage: str | None, x: jax.Array, packed: bool) -> str | None:
    """The format that a buffer like `x` gets when `storage` is asked for."""
    if storage is None or x.dtype != jnp.float32:
        return None
    if storage == "int8" and (packed or x.size <= SMALL):
        return None
    return "int8" if storage == "int8" and block_size(x.shape) else "bfloat16"


def format_of(stored: Any) -> str | None:
    return str(stored.dtype) if stored.dtype in (jnp.int8, jnp.bfloat16) else None


def encode(x: jax.Array, storage: str | None, seed: jax.Array) -> tuple[jax.Array, Any]:
    """The stored values, and the blocks' scales if the format has any."""
    if storage == "int8":
        return _to_int8(x, seed)
    if storage == "bfloat16":
        return rounding.stochastic(x, jnp.bfloat16, seed).astype(jnp.bfloat16), None
    return x, None


encode_apart = jax.jit(encode, static_argnums=1)


def decode(stored: jax.Array, scales: jax.Array | None) -> jax.Array:
    if scales is None:
        return placement.widen(stored)
    return placement.auto_sharded(_from_int8, stored, scales, like=stored)  # type: ignore[no-any-return]


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _blocks(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, block_size(x.shape))


def _layout(scales: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Per element: whether its block has signs, and the level just under the block's lowest."""
    size = shape[-1] // scales.shape[-1]
    scales = jnp.broadcast_to(scales[..., None], (*scales.shape, size)).reshape(shape)
    signed = scales < 0
    return signed, jnp.abs(scales.astype(jnp.int32)) - jnp.where(signed, 127, 255)


@jax.custom_jvp
def _to_int8(x: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    like = (x, x)  # the scales are sharded as the values are
    return placement.auto_sharded(_quantize, x, seed, like=like)  # type: ignore[no-any-return]


@_to_int8.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError('State stored by compress(tx, "int8") has no derivative. Use "bfloat16".')


def _quantize(x: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    bits = _bits(x)
    magnitude = jnp.minimum(bits & _MAGNITUDE, _INFINITY)
    negative = (bits < 0) & (magnitude > 0)
    largest, any_negative = lax.reduce(
        (_blocks(magnitude), _blocks(negative.astype(jnp.int32))),
        (jnp.int32(0), jnp.int32(0)),
        lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1]),
        (x.ndim,),
    )
    top = jnp.maximum((largest + (2**_DROPPED - 1)) >> _DROPPED, 256)
    scales = jnp.where(any_negative > 0, -top, top).astype(jnp.int16)

    signed, base = _layout(scales, x.shape)
    noise = (rounding.random_bits(x.shape, seed) >> (32 - _DROPPED)).astype(jnp.int32)
    code = ((magnitude + noise) >> _DROPPED) - base
    lowest = (base + 1) << _DROPPED
    chance = noise.astype(jnp.float32) * math.ldexp(1, -_DROPPED)
    survives = _float(magnitude) > jnp.where(signed, chance * _float(lowest), 0)
    code = jnp.where(magnitude < lowest, survives.astype(jnp.int32), code)
    return jnp.where(negative, -code, code).astype(jnp.int8), scales


def _from_int8(codes: jax.Array, scales: jax.Array) -> jax.Array:
    signed, base = _layout(scales, codes.shape)
    wide = codes.astype(jnp.int32)
    code = jnp.where(signed, jnp.abs(wide), wide & 255)
    magnitude = _float(jnp.where(code == 0, 0, (code + base) << _DROPPED))
    return jnp.where(signed & (wide < 0), -magnitude, magnitude)
