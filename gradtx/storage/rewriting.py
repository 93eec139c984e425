"""One leaf's buffers, out of their stored form and back into it."""

from collections.abc import Mapping, Sequence

import jax

from gradtx.numerics import placement, rounding, xla
from gradtx.storage import codecs
from gradtx.storage.codecs import Slot
from gradtx.storage.leaves import Condition, hold
from gradtx.trees import PyTree

_HAS_SIGNS = {"squares": False, "gradients": True}  # for any other, each row says


class _Buffer:
    def __init__(self, key: str, holds: str | None, slot: Slot) -> None:
        self.key, self.signed = key, _HAS_SIGNS.get(holds or "")
        self.old: Slot = jax.tree.map(placement.on_device, slot)
        self.codec = slot.codec
        self.read: PyTree = None  # what the old scales say, if there are any
        self.scales: jax.Array | None = None  # the new ones

    def load(self, apart: bool = False) -> PyTree:
        if not (self.codec and self.codec.has_scales):
            return codecs.decode(self.old)
        return self.codec.decode(
            xla.unfused(self.old.values) if apart else self.old.values, self.read
        )

    @property
    def needs_scales(self) -> bool:
        return self.old.scales is not None and self.scales is None


class LeafBuffers:
    """The buffers that a stretch of rules keeps for one leaf, by the rule's place in the stretch.

    `rules` has for each one a dict from its buffers' keys to what they hold, and their slots.
    """

    def __init__(
        self,
        rules: Mapping[int, tuple[Mapping[str, str | None], Sequence[Slot]]],
        seed: rounding.Seed | None,
        step: jax.Array,
    ) -> None:
        self.seed, self.step = seed, step
        self.buffers = {
            at: [_Buffer(*kind, slot) for kind, slot in zip(kinds.items(), slots, strict=True)]
            for at, (kinds, slots) in rules.items()
        }
        self.written: dict[int, list[Slot]] = {}
        self._read_scales()

    def _read_scales(self) -> None:
        """Of all buffers in one kernel, after which the new scales can overwrite the old."""
        every = (x for each in self.buffers.values() for x in each)
        scaled = [(x, x.codec) for x in every if x.codec and x.needs_scales]
        scales = xla.together(jax.tree.leaves([each.old.scales for each, _ in scaled]), self.step)
        # What was written with no negative value has no signs, whatever the buffer holds.
        read = [
            codec.read(x, each.signed and None)
            for (each, codec), x in zip(scaled, scales, strict=True)
        ]
        for (each, _), own in zip(scaled, xla.ahead(read), strict=True):
            each.read = own

    def load(self, at: int, apart: bool = False) -> list[PyTree]:
        """A rule's buffers before this step. XLA does not merge an `apart` load with another."""
        return [each.load(apart) for each in self.buffers[at]]

    def needs_scales(self, at: int) -> bool:
        return any(each.needs_scales for each in self.buffers[at])

    def set_scales(self, new: Mapping[int, Sequence[PyTree]]) -> None:
        """Finds the scales of buffers from their next values, given by rule."""
        pairs = [*zip(self.buffers[at], values, strict=True) for at, values in new.items()]
        scaled = [(each, each.codec, x) for each, x in pairs if each.codec and each.needs_scales]
        extents = xla.together(
            [codec.extent(x, each.signed) for each, codec, x in scaled], self.step
        )
        for (each, codec, _), extent in zip(scaled, extents, strict=True):
            each.scales = codec.scales_for(extent, codec.is_fine(each.read), each.signed)

    def first(self, at: int, when: str) -> PyTree:
        """A rule's first buffer, as it is stored "before" or "after" this step."""
        return codecs.decode(self.buffers[at][0].old if when == "before" else self.written[at][0])

    def store(self, at: int, update: PyTree, new: Sequence[PyTree], keep: Condition) -> PyTree:
        """Writes a rule's buffers where `keep`. An update that is one of them is read back."""
        self.written[at] = []
        for x, buffer in zip(new, self.buffers[at], strict=True):
            stored, signed = Slot(x), buffer.signed
            if buffer.codec:
                assert self.seed
                stream = self.seed.value(), rounding.name_hash(buffer.key)
                stored = codecs.encode(buffer.codec, x, buffer.scales, *stream, signed)
            stored = hold(keep, stored, buffer.old)
            if x is update and (buffer.codec or keep is not None):
                stored = xla.stored(stored)
                update = codecs.decode(stored, signed if keep is None else signed and None)
            self.written[at].append(stored)
        return update
