"""One leaf's buffers, out of their stored form and back into it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from gradtx.numerics import placement, rounding, xla
from gradtx.storage import codecs
from gradtx.storage.codecs import Slot
from gradtx.storage.leaves import Leaf, hold

_HAS_SIGNS = {"squares": False, "gradients": True}  # for any other, each row says


class Seeds:
    """The seeds that compressed buffers are rounded with. Only a leaf that has one gets a seed."""

    def __init__(self, step: jax.Array, salt: Any, names: Collection[str]) -> None:
        self._all = functools.cache(lambda: rounding.leaf_seeds(step, salt, names))

    def of(self, name: str, leaf: Leaf, slots: Collection[Slot]) -> rounding.Seed | None:
        if not any(slot.is_coded for slot in slots):
            return None
        return self._all()[name]._replace(first_layer=leaf.first_layer)


class _Buffer:
    def __init__(self, key: str, holds: Any, slot: Slot) -> None:
        self.key, self.signed = key, _HAS_SIGNS.get(holds)
        self.old: Slot = jax.tree.map(placement.on_device, slot)
        self.rows: Any = None  # what the old scales say, if it is int8
        self.scales: Any = None  # the new ones

    def load(self, apart: bool = False) -> Any:
        if self.rows is None:
            return codecs.decode(self.old)
        return codecs.from_int8(
            xla.unfused(self.old.values) if apart else self.old.values, self.rows
        )

    @property
    def needs_scales(self) -> bool:
        return self.rows is not None and self.scales is None


class LeafBuffers:
    """The buffers that a stretch of rules keeps for one leaf, by the rule's place in the stretch.

    `rules` has for each one a dict from its buffers' keys to what they hold, and their slots.
    """

    def __init__(
        self,
        rules: Mapping[int, tuple[Mapping[str, Any], Sequence[Slot]]],
        seed: Any,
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
        """For all buffers at once, in one kernel. Their place is then free again."""
        int8 = [x for each in self.buffers.values() for x in each if x.old.scales is not None]
        scales = xla.together([each.old.scales for each in int8], self.step)
        # Rows that were written with no negative value have no signs, whatever the buffer holds.
        rows = [
            codecs.rows_of(x, each.signed and None) for each, x in zip(int8, scales, strict=True)
        ]
        for each, own in zip(int8, xla.ahead(rows), strict=True):
            each.rows = own

    def load(self, at: int) -> list[Any]:
        """A rule's buffers before this step."""
        return [each.load() for each in self.buffers[at]]

    def first(self, at: int, when: str) -> Any:
        """A rule's first buffer, as it is stored "before" or "after" this step."""
        return codecs.decode(self.buffers[at][0].old if when == "before" else self.written[at][0])

    def store(
        self, at: int, update: Any, new: Sequence[Any], keep: Any, ready: Callable[[int], Any]
    ) -> Any:
        """Writes a rule's buffers where `keep`. An update that is one of them is read back.

        `ready(at)` gives the call of a rule whose inputs are known by now, and else `None`.
        """
        if any(each.needs_scales for each in self.buffers[at]):
            self._find_scales(ready)
        self.written[at] = []
        for x, buffer in zip(new, self.buffers[at], strict=True):
            stored, signed = Slot(x), buffer.signed
            if buffer.old.is_coded:
                stream = self.seed.value(x.shape), rounding.name_hash(buffer.key)
                stored = codecs.encode(x, buffer.scales, *stream, signed)
            stored = hold(keep, stored, buffer.old)
            if x is update and (buffer.old.is_coded or keep is not None):
                stored = xla.stored(stored)
                update = codecs.decode(stored, signed if keep is None else signed and None)
            self.written[at].append(stored)
        return update

    def _find_scales(self, ready: Callable[[int], Any]) -> None:
        """A row's scale comes before its codes. Running the rules twice spares a float32 copy."""
        found, extents = [], []
        for at, buffers in self.buffers.items():
            if any(each.needs_scales for each in buffers) and (call := ready(at)):
                new = call.run_again([each.load(apart=True) for each in buffers])[1]
                int8 = [
                    (each, x) for each, x in zip(buffers, new, strict=True) if each.needs_scales
                ]
                found += [each for each, _ in int8]
                extents += [codecs.extent(x, each.signed) for each, x in int8]
        for each, extent in zip(found, xla.together(extents, self.step), strict=True):
            each.scales = codecs.scales_for(extent, each.rows.fine, each.signed)
