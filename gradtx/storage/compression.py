"""Which format a buffer gets when it is made, and which it may have when it comes back."""

import math
from collections.abc import Set
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from gradtx.storage import codecs
from gradtx.storage.codec import Codec, Shape
from gradtx.storage.codecs import FORMATS, Slot
from gradtx.storage.leaves import Leaf


class Compression(NamedTuple):
    """What `compress` asks for. `narrowest` is always the fewest bits that a buffer can bear."""

    asked: str = "float32"
    whitened: Set[str] = frozenset()  # the leaves whose momentum gets a fine code
    sensitive: Set[str] = frozenset()  # the leaves that keep at least 8 bits

    def allowed(self, narrowest: str) -> str:
        return max(self.asked, narrowest, key=FORMATS.index)

    def filled(
        self, like: jax.Array, value: float, leaf: Leaf, narrowest: str, holds: str | None
    ) -> Slot:
        """A new buffer of one value."""
        codec = self._codec(leaf, narrowest, leaf.shape, leaf.dtype)
        is_fine = holds == "gradients" and leaf.members[0] in self.whitened
        return codecs.constant(like, value, leaf.dtype, codec, is_fine)

    def holding(self, x: object, leaf: Leaf, narrowest: str) -> Slot:
        """A new buffer of any shape. Only a single array is compressed."""
        if not isinstance(x, jax.Array):
            return Slot(x)
        return codecs.convert(x, self._codec(leaf, narrowest, x.shape, x.dtype))

    def _codec(self, leaf: Leaf, narrowest: str, shape: Shape, dtype: DTypeLike) -> Codec | None:
        if leaf.members[0] in self.sensitive:
            narrowest = max(narrowest, codecs.narrowest_for(None), key=FORMATS.index)
        return codecs.codec_for(self.asked, narrowest, shape, dtype, _parts(leaf))

    def check(self, key: str, slot: Slot, narrowest: str) -> None:
        if not slot.codec:
            return
        allowed, found = self.allowed(narrowest), slot.codec.name
        if FORMATS.index(found) < FORMATS.index(allowed):
            raise ValueError(
                f"The state's {key!r} is {found}, but this optimizer keeps it in {allowed}. "
                "Convert it with gradtx.carry_over(state, tx, params)."
            )


def _parts(leaf: Leaf) -> int:
    """How many such arrays make up a parameter. A pack is made of small ones."""
    return 0 if leaf.packing else leaf.devices * math.prod(map(jax.lax.axis_size, leaf.undeclared))
