"""The state during one update: one load and one store, whatever the layout.

A buffer of the parameter's shape mirrors the parameter tree under its own key. A buffer of any
other shape is a flat dict by path, since Flax NNX would copy the parameter's sharding onto
whatever mirrors the tree. Two companions may go with either, each a flat dict: "<key>:packed" for
packs, and "<key>:scales" for the scales of a compressed one.
"""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.numerics import placement
from gradtx.selectors import Tree
from gradtx.storage.codecs import Slot, decode, format_with_scales
from gradtx.storage.keys import MASTER, PACKED, SCALES, STEP, companion
from gradtx.trees import PyTree

type State = dict[str, Any]
type Slots = dict[str, Slot]

MEND = "Call tx.init(params) to start again, or gradtx.carry_over(state, tx, params) to go on."


def checked_state(state: object) -> State:
    found = f"is a {type(state).__name__}"
    if isinstance(state, Mapping):
        if {STEP, MASTER} <= state.keys():
            return dict(state)
        found = f"has the keys {trees.listed(map(str, state))}"
    raise TypeError(
        f"This is not a gradtx state, which is a dict with 'step' and 'master'. It {found}. From a "
        "whole checkpoint, pass the optimizer's part. Optax's state, as under gradtx.optax, is "
        "read with optax.tree.get, or converted with gradtx.from_optax."
    )


def new_buffer(key: str, slots: Slots, tree: Tree, mirrors: bool) -> State:
    """The state entries of a buffer."""
    values = {path: slot.values for path, slot in slots.items()}
    scales = {path: slot.scales for path, slot in slots.items() if slot.scales is not None}
    if mirrors:
        packs = {path: x for path, x in values.items() if path not in tree.leaves}
        is_empty = len(packs) == len(values) and not tree.is_placeholder
        own = None if is_empty else tree.mirror(values)
    else:
        # optax.tree_map_params gives `init` a placeholder, and skips entries that get a leaf.
        own, packs = jnp.zeros(()) if tree.is_placeholder else values, {}
    parts = {companion(key, PACKED): packs, companion(key, SCALES): scales}
    return {key: own} | {name: x for name, x in parts.items() if x}


def checked_slot(
    slots: Mapping[str, Slot], key: str, name: str, shape: tuple[int, ...] | None
) -> Slot:
    """One leaf's part of a buffer, which must have `shape` unless that is `None`."""
    if name not in slots:
        raise ValueError(
            f"The state's {key!r} has nothing for {name!r}, so it was made for other "
            f"parameters. {MEND}"
        )
    if shape is not None and slots[name].shape != shape:
        raise ValueError(
            f"The gradient of {name!r} has shape {shape}, "
            f"but the state's {key!r} has shape {slots[name].shape} there."
        )
    return slots[name]


class Store:
    """Reads see earlier writes. `finish` gives the next state, typed as the last one was."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.scalars: State = {}
        self.buffers: dict[str, Slots] = {}
        self._found: dict[str, Slots] = {}
        self._mirrors: dict[str, bool] = {}
        self._foreign: set[str] = set()

    def entry(self, key: str) -> PyTree:
        if key not in self.state:
            raise ValueError(
                f"The state has no entry {key!r}, so another transformation made it. {MEND}"
            )
        return self.state[key]

    def load(self, key: str) -> PyTree:
        if key in self.scalars:
            return self.scalars[key]
        return jax.tree.map(lambda x: placement.on_device(jnp.asarray(x)), self.entry(key))

    def save(self, key: str, value: PyTree) -> None:
        self.scalars[key] = value

    def save_foreign(self, key: str, value: PyTree) -> None:
        """For a state whose types are not gradtx's to keep. They may change after `init`."""
        self.save(key, value)
        self._foreign.add(key)

    def slots(self, key: str, mirrors: bool) -> Slots:
        """A buffer, by path or by the name of a pack."""
        if key not in self._found:
            values = trees.present(self.entry(key)) if mirrors else self.entry(key)
            values = values if isinstance(values, Mapping) else {}  # for a tree with no leaves
            values = values | self.state.get(companion(key, PACKED), {})
            scales = self.state.get(companion(key, SCALES), {})
            found = {path: Slot(x, scales.get(path)) for path, x in values.items()}
            for path, slot in found.items():
                if mirrors and slot.scales is None and (codec := format_with_scales(slot.values)):
                    raise ValueError(
                        f"The state's {key!r} is {codec.name} at {path!r}, but its scales are "
                        "gone. Restore the checkpoint with no target, and use gradtx.carry_over."
                    )
            self._found[key], self._mirrors[key] = found, mirrors
        return self._found[key] | self.buffers.get(key, {})

    def values(self, key: str, mirrors: bool) -> dict[str, PyTree]:
        """A buffer in full precision."""
        slots = jax.tree.map(
            lambda x: placement.on_device(jnp.asarray(x)), self.slots(key, mirrors)
        )
        return {name: decode(slot) for name, slot in slots.items()}

    def slot(self, key: str, name: str) -> Slot:
        """One leaf's part of a buffer that has been read before."""
        return self.buffers.get(key, {}).get(name) or self._found[key][name]

    def save_slots(self, key: str, slots: Slots) -> None:
        if slots:
            self.buffers[key] = self.buffers.get(key, {}) | slots

    def branch(self) -> Store:
        """A store that starts as this one, and whose writes stay its own."""
        other = copy.copy(self)
        other.scalars, other.buffers = dict(self.scalars), dict(self.buffers)
        return other

    def finish(self) -> State:
        changes = dict(self.scalars)
        for key, slots in self.buffers.items():
            values = {path: slot.values for path, slot in slots.items()}
            if not self._mirrors[key]:
                changes[key] = self.state[key] | values
            elif self.state[key] is not None:
                changes[key] = trees.replace(self.state[key], values)
            scales = {path: slot.scales for path, slot in slots.items()}
            for name, new in ((companion(key, PACKED), values), (companion(key, SCALES), scales)):
                if name in self.state:
                    changes[name] = {p: new.get(p, old) for p, old in self.state[name].items()}
        for key in sorted(changes.keys() - self._foreign):
            changes[key] = jax.tree.map(placement.conform, changes[key], self.state[key])
        return {**self.state, **changes}
