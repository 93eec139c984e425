"""Between a buffer as it is stored, compressed or packed, and plain arrays by path.

A state describes its own layout, so this works on a checkpoint that was restored with no target.
Its "packs" entries map each pack's name to its members' paths, and hold no arrays.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.numerics import placement
from gradtx.storage import codecs
from gradtx.storage.codecs import Slot
from gradtx.storage.keys import PACKED, PACKS, SCALES, Key, companion
from gradtx.storage.leaves import pack, unpack
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree


def packs_in(state: State) -> dict[str, list[str]]:
    layouts = (x for key, x in state.items() if Key.of(key).name == PACKS)
    return {name: sorted(members) for packs in layouts for name, members in packs.items()}


def stored(state: State, key: str) -> dict[str, Slot]:
    """The arrays of one entry as they are, by path or by the name of a pack."""
    scales = trees.present(state.get(companion(key, SCALES)))
    values = trees.present(state.get(key)) | trees.present(state.get(companion(key, PACKED)))
    return {path: Slot(x, scales.get(path)) for path, x in values.items()}


def owner(path: str, params: Mapping[str, object]) -> str | None:
    """The parameter that an array of the state is for. A buffer may hold several for each."""
    return next((above for above in trees.ancestors(path) if above in params), None)


def covered(state: State, key: str, params: Leaves) -> set[str]:
    """The parameters for which an entry has arrays."""
    packs = packs_in(state)
    owners = (owner(path, packs | params) for path in stored(state, key))
    return {path for name in owners if name for path in packs.get(name, [name])}


def expand(state: State, key: str, params: Leaves) -> dict[str, Slot]:
    """The arrays of one entry by path, unpacked but still in their codes."""
    packs, found = packs_in(state), {}
    for path, slot in stored(state, key).items():
        name, slash, rest = path.partition("/")
        if name not in packs:
            found[path] = slot
            continue
        members, packing = packs[name], name.partition("_")[0]
        shapes = [jnp.shape(params.get(member, 0)) for member in members]
        if packing == "flat" and sum(map(math.prod, shapes)) != slot.values.size:
            raise ValueError(f"The parameters {members} no longer fit their pack in {key!r}.")
        pieces = unpack(packing, placement.on_device(slot.values), shapes)
        found |= {m + slash + rest: Slot(x) for m, x in zip(members, pieces, strict=True)}
    return found


def contract(state: State, key: str, slots: Mapping[str, Slot]) -> State:
    """The entries of `state` for `key`, holding `slots` in their own format and placement."""
    packs, values, scales = packs_in(state), {}, {}
    for path, old in stored(state, key).items():
        name, slash, rest = path.partition("/")
        if name in packs:
            members = [codecs.decode(slots[member + slash + rest]) for member in packs[name]]
            slot = Slot(pack(name.partition("_")[0], [jnp.asarray(x) for x in members]))
        else:
            slot = slots[path]
        values[path], scales[path] = jax.tree.map(_placed, _recoded(slot, old), old)
    parts = {key: values, companion(key, PACKED): values, companion(key, SCALES): scales}
    return {name: trees.replace(state[name], x) for name, x in parts.items() if name in state}


def refilled(fresh: PyTree, saved: PyTree) -> PyTree:
    """`fresh` with the arrays of `saved`, or `None` unless the two differ in formats at most."""
    old, new = (_slots(each) for each in (saved, fresh))
    if {p: x.shape for p, x in old.items()} != {p: x.shape for p, x in new.items()}:
        return None
    arrays = (jax.tree.map(_placed, _recoded(old[path], like), like) for path, like in new.items())
    return jax.tree.unflatten(jax.tree.structure(fresh), jax.tree.leaves([*arrays]))


def _slots(tree: PyTree) -> dict[str, Slot]:
    """A tree's arrays by path. A `Slot` in it may have been restored as a dict."""
    arrays, slots = trees.present(tree), {}
    for path, x in arrays.items():
        owner, _, last = path.rpartition("/")
        values = arrays.get(f"{owner}/values".lstrip("/"))
        if last == "scales" and codecs.format_with_scales(values):
            slots[owner] = Slot(values, x)
        elif last == "values" and codecs.format_with_scales(x):
            slots.setdefault(owner, Slot(x))
        else:
            slots[path] = Slot(x)
    return slots


def _recoded(slot: Slot, like: Slot) -> Slot:
    """`slot` in the format of `like`. One that has that format already keeps every bit."""
    slot = Slot(*jax.tree.map(jnp.asarray, slot))
    if slot.values.dtype == like.values.dtype and jnp.all(slot.is_fine == like.is_fine):
        return slot
    if not like.codec:
        return Slot(jnp.asarray(codecs.decode(slot), like.values.dtype))
    return codecs.convert(codecs.decode(slot).astype(jnp.float32), like.codec, like.is_fine)


def _placed(x: jax.Array, like: jax.Array) -> jax.Array:
    if isinstance(like, jax.core.Tracer):
        return x
    # A copy, since the caller may go on to donate either state.
    return jax.device_put(x, like.sharding, may_alias=False) if like.committed else jnp.array(x)
