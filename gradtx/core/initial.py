"""The first state, from what the stages declare."""

import functools

import jax
import jax.numpy as jnp

from gradtx.core.context import at_step
from gradtx.core.declarations import Buffer, Scalar
from gradtx.core.rules import asked_for
from gradtx.core.stage import Scope
from gradtx.numerics import placement
from gradtx.storage import keys, vectors
from gradtx.storage.codecs import Slot
from gradtx.storage.store import State, new_buffer
from gradtx.trees import Leaves, PyTree

_FEW_VECTORS = 24  # up to this many have an entry for every parameter


def initial_state(scope: Scope, params: Leaves) -> State:
    """The entries of all stages under `scope`."""
    state: State = {}
    scopes = list(scope.walk())
    is_crowded = sum(not x.shared for s in scopes for x in s.stage.scalars.values()) > _FEW_VECTORS
    for each in scopes:
        stage = each.stage
        each.facts()  # an unclear shape is an error now, and not at the first step
        for name, scalar in stage.scalars.items():
            key = each.scalar_key(name)
            if is_crowded and not scalar.shared and not each.tree.is_placeholder:
                state[keys.paths(key)] = {**dict.fromkeys(x.members) for x in each.leaves.values()}
            state[key] = vectors.as_stored(_scalar(scalar, each, params), key, state, each.tree)
            state |= keys.marks(key, scalar.purpose)
        for name, buffer in stage.buffers.items():
            slots = {leaf: _slot(buffer, leaf, each, params) for leaf in each.leaves}
            state |= new_buffer(each.key(name), slots, each.tree, each.mirrors(name))
            state |= keys.marks(each.key(name), "report" if buffer.report else "private")
        state |= stage.extra_state(each, params)
    return state


def _scalar(scalar: Scalar, scope: Scope, params: Leaves) -> PyTree:
    if scalar.from_params:
        own = {name: leaf.gather(params) for name, leaf in scope.leaves.items()}
        return jnp.asarray(scalar.initial(own), scope.dtype)
    shape = () if scalar.shared else vectors.shape_for(scope.tree)

    def make(initial: object) -> jax.Array:
        x = at_step(initial, jnp.zeros((), jnp.int32), scope.dtype)
        is_count = isinstance(initial, int) and not scalar.report
        return jnp.full(jnp.shape(x) or shape, x, jnp.int32 if is_count else scope.dtype)

    return jax.tree.map(make, scalar.initial)


def _slot(buffer: Buffer, name: str, scope: Scope, params: Leaves) -> PyTree:
    leaf, compression = scope.leaves[name], scope.compression
    original = params[leaf.members[0]]
    param = jnp.zeros(leaf.shape, leaf.dtype) if scope.reshaped else leaf.gather(params)
    param = placement.on_device(param)
    if callable(buffer.initial):
        wants = asked_for(buffer.initial, 1)
        facts = {n: said[name] for n, said in scope.facts().items() if n in wants}
        make = functools.partial(buffer.initial, **facts)
        made = (jax.vmap(make) if leaf.packing else make)(placement.widen(param))
        made = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), made)
        slot = compression.holding(made, leaf, buffer.fewest_bits)
    elif buffer.holds == "parameters":
        slot = Slot(jnp.array(param, leaf.dtype))
    else:
        slot = compression.filled(param, buffer.initial, leaf, buffer.fewest_bits, buffer.holds)
    if buffer.sharded or name in scope.spread:
        slot = placement.spread(slot, original)
    return placement.near(slot, original)
