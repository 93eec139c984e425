"""What a format has to say about itself. To add one, subclass this and list it in codecs.py."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from gradtx.numerics import placement, rounding
from gradtx.trees import PyTree

type Shape = tuple[int, ...]
# True or False if a buffer is declared to hold signed values or none, and None if each part says.
type Signed = bool | None


class Codec:
    """Stores float32 values in fewer bits, rounded stochastically. This base class is bfloat16.

    A format with scales takes two passes over the new values: `extent` and `scales_for`, and then
    `encode`.
    """

    name: ClassVar[str] = "bfloat16"
    dtype: ClassVar[jnp.dtype] = jnp.dtype(jnp.bfloat16)  # of the stored values, and of no other's
    has_scales: ClassVar[bool] = False

    def fits(self, shape: Shape) -> bool:
        return True

    def shape_of(self, values: Array) -> Shape:
        """That of the array which `values` stand for."""
        return jnp.shape(values)

    def read(self, scales: Array, signed: Signed) -> PyTree:
        """What `decode` needs to know from the scales."""

    def decode(self, values: Array, read: PyTree) -> Array:
        return placement.widen(values)

    def is_fine(self, read: PyTree) -> Array | bool:
        """Where the format's variant for an orthogonalized momentum is in use, if it has one."""
        return False

    def extent(self, x: Array, signed: Signed) -> Array:
        """What `scales_for` needs to know of the new values."""
        raise NotImplementedError

    def scales_for(self, extent: Array, fine: Array | bool, signed: Signed) -> Array:
        raise NotImplementedError

    def encode(self, x: Array, scales: Array | None, noise: Array, signed: Signed) -> Array:
        """`noise` has 32 random bits for each element."""
        return rounding.stochastic(x, jnp.bfloat16, noise)


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def float_of(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
