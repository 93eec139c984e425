"""Format 3's GaLore projected a matrix's longer side, and no stack. This carries its moments over.

The new subspace is that of the momentum, so a momentum that was projected before stays whole.
"""

import jax.numpy as jnp
from jax import Array

from gradtx.core.stage import Scope
from gradtx.storage import codecs, keys, layouts
from gradtx.storage.store import State
from gradtx.trees import Leaves
from gradtx.wrappers.basis import InBasis

_PROJECTED, _FULL = "low_rank/", "full/"  # the folders of GaLore's two groups


def on_shorter_sides(state: State, root: Scope, fresh: State) -> State:
    for scope in root.walk():
        if isinstance(stage := scope.stage, InBasis) and "projector" in stage.tracker.buffers:
            home = scope.child(0).key("projector")
            if home in state and home.endswith(_PROJECTED + "projector"):
                state = _reprojected(state, scope, stage, home, fresh)
    return state


def _reprojected(state: State, scope: Scope, stage: InBasis, home: str, fresh: State) -> State:
    params = scope.tree.leaves

    def plain(state: State, key: str) -> Leaves:
        return {path: codecs.decode(x) for path, x in layouts.expand(state, key, params).items()}

    def unprojected(key: str) -> str:
        return _FULL.join(key.rsplit(_PROJECTED, 1))

    inner = [(x.key(n), b.holds) for x in scope.child(1).walk() for n, b in x.stage.buffers.items()]
    powers = {key: 2 if holds == "squares" else 1 for key, holds in inner if key in state}
    entries = {key: plain(state, key) for key in (home, *powers, *map(unprojected, powers))}
    old, empty = entries[home], plain(fresh, home)
    turned = [
        p
        for p in empty
        if p in old and old[p].ndim == 2 and len(old[p]) == max(params[p].shape) > len(empty[p])
    ]
    stacks = [p for p in empty if any(p in entries[unprojected(key)] for key in powers)]
    if not powers or not turned + stacks:
        return state

    def lifted(path: str, key: str) -> Array:
        if path in stacks:
            return entries[unprojected(key)].pop(path)
        x, basis = entries[key][path], _raised(old[path], powers[key])
        return basis @ x if len(basis) == len(params[path]) else x @ basis.mT.conj()

    for path in turned + stacks:
        whole = {key: lifted(path, key) for key in sorted(powers, key=powers.__getitem__)}
        momentum, axes = next(iter(whole.values())), scope.child(0).facts()["axes"][path]
        _, old[path] = stage.tracker.function(momentum, empty[path], jnp.int32(0), axes)
        for key, x in whole.items():
            entries[key][path] = stage.project.function(x, _raised(old[path], powers[key]), axes)
    places = jnp.array([scope.tree.positions[path] for path in stacks], int)
    for key in (x.scalar_key(n) for x in scope.walk() for n in x.stage.scalars):
        source = unprojected(key)
        counts = jnp.broadcast_to(state[source if source in state else keys.STEP], state[key].shape)
        state = state | {key: jnp.asarray(state[key]).at[places].set(counts[places])}
    parts = {keys.companion(key, each) for key in entries for each in (keys.PACKED, keys.SCALES)}
    return {key: x for key, x in state.items() if key not in parts} | entries


def _raised(basis: Array, power: int) -> Array:
    return jnp.asarray(basis if power == 1 else abs(basis) ** 2)
