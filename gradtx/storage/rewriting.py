"""One leaf's buffers, out of their stored form and back into it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from gradtx.numerics import placement, rounding, xla
from gradtx.storage import codecs
from gradtx.storage.codecs import Slot
from gradtx.storage.leaves import hold

_HAS_SIGNS = {"squares": False, "gradients": True}  # for any other, each row says


class Rewrite:
    """The buffers of one rule. `kinds` has each one's key, and what it holds."""

    def __init__(self, kinds: Mapping[str, Any], slots: Sequence[Slot], seed: Any) -> None:
        self.keys, self.seed = list(kinds), seed
        self.signed = [_HAS_SIGNS.get(holds) for holds in kinds.values()]
        self.slots: list[Slot] = jax.tree.map(placement.on_device, list(slots))
        self.int8 = [at for at, slot in enumerate(slots) if slot.scales is not None]
        self.rows: dict[int, codecs.Rows] = {}  # of the old int8 arrays
        self.scales: dict[int, jax.Array] = {}

    @property
    def needs_scales(self) -> bool:
        return bool(self.int8) and not self.scales

    def old(self, apart: bool = False) -> list[Any]:
        def decoded(at: int, slot: Slot) -> Any:
            if at not in self.rows:
                return codecs.decode(slot)
            return codecs.from_int8(
                xla.unfused(slot.values) if apart else slot.values, self.rows[at]
            )

        return [decoded(at, slot) for at, slot in enumerate(self.slots)]

    @staticmethod
    def read_scales(rewrites: Iterable["Rewrite"], step: jax.Array) -> None:
        """For all of a leaf's buffers at once, in one kernel. Their place is then free again."""
        places = [(each, at) for each in rewrites for at in each.int8]
        scales = xla.together([each.slots[at].scales for each, at in places], step)
        # Rows that were written with no negative value have no signs, whatever the buffer holds.
        rows = [
            codecs.rows_of(x, each.signed[at] and None)
            for (each, at), x in zip(places, scales, strict=True)
        ]
        for (each, at), own in zip(places, xla.ahead(rows), strict=True):
            each.rows[at] = own

    @staticmethod
    def find_scales(runs: Mapping["Rewrite", Callable[..., Any]], step: jax.Array) -> None:
        """A row's scale comes before its codes. Running the rule twice spares a float32 copy."""
        places, extents = [], []
        for each, run in runs.items():
            new = run(each.old(apart=True))[1]
            places += [(each, at) for at in each.int8]
            extents += [codecs.extent(new[at], each.signed[at]) for at in each.int8]
        for (each, at), extent in zip(places, xla.together(extents, step), strict=True):
            each.scales[at] = codecs.scales_for(extent, each.rows[at].fine, each.signed[at])

    def store(self, update: Any, new: Sequence[Any], keep: Any) -> tuple[Any, list[Slot]]:
        """The new buffers as they are stored. An update that is one of them is read back."""
        written = []
        for at, (x, slot, signed) in enumerate(zip(new, self.slots, self.signed, strict=True)):
            stored = Slot(x)
            if slot.is_coded:
                stream = self.seed.value(x.shape), rounding.name_hash(self.keys[at])
                stored = codecs.encode(x, self.scales.get(at), *stream, signed)
            stored = hold(keep, stored, slot)
            if x is update and (slot.is_coded or keep is not None):
                stored = xla.stored(stored)
                update = codecs.decode(stored, signed if keep is None else signed and None)
            written.append(stored)
        return update, written
