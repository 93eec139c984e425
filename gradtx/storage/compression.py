"""Which format a buffer gets when it is made, and which it may have when it comes back."""

import math
from collections.abc import Set
from typing import NamedTuple

import jax

from gradtx.storage import codecs
from gradtx.storage.codecs import FORMATS, Slot
from gradtx.storage.leaves import Leaf


class Compression(NamedTuple):
    """What `compress` asks for. `narrowest` is always the fewest bits that a buffer can bear."""

    asked: str = "float32"
    whitened: Set[str] = frozenset()  # the leaves whose momentum gets int8's fine code

    def allowed(self, narrowest: str) -> str:
        return max(self.asked, narrowest, key=FORMATS.index)

    def filled(
        self, like: jax.Array, value: float, leaf: Leaf, narrowest: str, holds: str | None
    ) -> Slot:
        """A new buffer of one value."""
        dtype = codecs.dtype_for(self.asked, narrowest, leaf.shape, leaf.dtype, _parts(leaf))
        is_fine = holds == "gradients" and leaf.members[0] in self.whitened
        return codecs.constant(like, value, dtype, is_fine)

    def holding(self, x: object, leaf: Leaf, narrowest: str) -> Slot:
        """A new buffer of any shape. Only a single array is compressed."""
        if not isinstance(x, jax.Array):
            return Slot(x)
        dtype = codecs.dtype_for(self.asked, narrowest, x.shape, x.dtype, _parts(leaf))
        return codecs.convert(x, dtype)

    def check(self, key: str, slot: Slot, narrowest: str) -> None:
        if not slot.is_coded:
            return
        allowed, found = self.allowed(narrowest), slot.values.dtype.name
        if FORMATS.index(found) < FORMATS.index(allowed):
            raise ValueError(
                f"The state's {key!r} is {found}, but this optimizer keeps it in {allowed}. "
                "Convert it with gradtx.carry_over(state, tx, params)."
            )


def _parts(leaf: Leaf) -> int:
    """How many such arrays make up a parameter. A pack is made of small ones."""
    return 0 if leaf.packing else leaf.devices * math.prod(map(jax.lax.axis_size, leaf.undeclared))
