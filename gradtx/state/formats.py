"""Reading the states of earlier releases. docs/state.md describes each format."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.core import driver
from gradtx.core.stage import Scope
from gradtx.numerics.norms import tree_norm
from gradtx.state.optax_fields import Links, nodes
from gradtx.storage import keys, layouts
from gradtx.storage.codecs import decode
from gradtx.storage.keys import Key
from gradtx.storage.store import State
from gradtx.trees import PyTree

_LONGEST_MEMORY = 100  # the number of steps that a momentum with decay 0.99 adds up


def unwrapped(state: PyTree) -> PyTree:
    """Under `gradtx.optax`, format 3 kept the usual dict in a named tuple with one field."""
    is_wrapped = isinstance(state, Mapping) and state.keys() == {"entries"}
    return state["entries"] if is_wrapped else state


def with_native_stages(state: State, root: Scope, fresh: State) -> State:
    """Format 3 could unfreeze parameters late under an Optax stage, with counts of their own.

    Such a stage's state goes to the gradtx pieces that have taken its place.
    """
    for key in {keys.companion(each, "") for each in state if keys.is_late(each)} - fresh.keys():
        if found := [node for node in nodes(state[key]) if node.buffers]:
            late = {
                p: state[k]
                for p, x in root.leaves.items()
                if (k := keys.late(key, x.start)) in state
            }
            counts = {path: jax.tree.leaves(x)[0] for path, x in late.items()}
            state = Links(root, found).entries(state[keys.STEP], counts) | state
            state = {name: x for name, x in state.items() if keys.companion(name, "") != key}
    return state


def with_momentum_of_steps(state: State, root: Scope, fresh: State) -> State:
    """In formats 1 and 2, a momentum after the learning rate had the name of one before it.

    So LARS's state had the very keys of SGD's. It is read as steps only where that can do no harm:
    if it is no larger than a momentum that the new optimizer could have built up itself.
    """
    late = {key: its for key in state.keys() - fresh.keys() if (its := keys.of_steps(key)) in fresh}
    new = keys.renamed(state, late)
    if not late or not all(map(keys.is_layout, fresh.keys() ^ new.keys())):
        return state
    start = fresh | {keys.STEP: state[keys.STEP]}
    for key in late.values():
        saved = {p: decode(x) for p, x in layouts.expand(new, key, root.tree.leaves).items()}
        grads = root.tree.mirror(saved)
        probed = driver.update(root.stage, grads, start, root.tree.value, {"value": 0.0})[1]
        one_step = [decode(x) for x in layouts.stored(probed, key).values()]
        if not tree_norm(saved) <= _LONGEST_MEMORY * tree_norm(one_step):
            return state
    return new


def upgraded(state: State) -> State:
    """With the entries that formats 1 and 2 lacked."""
    return _basis_marks(state) | _with_evaluation_weights(state)


def _basis_marks(state: State) -> State:
    """Only `in_eigenbasis` ran in another basis. It took branch `v`, and its count was a scalar."""
    counts = (Key.of(key) for key in state if Key.of(key).name == "kronecker_count")
    folders = (each.folder for each in counts if not np.ndim(state[str(each)]))
    rotated = [folder for folder in folders if folder + "v/second_moment" in state]
    buffers = (folder + name for folder in rotated for name in ("kronecker", "v/second_moment"))
    return {keys.companion(key, keys.BASIS): None for key in buffers}


def _with_evaluation_weights(state: State) -> State:
    """Formats 1 and 2 had no ":eval" entries. They show by one count for all parameters."""
    added = {}
    for key in state:
        _, name, number, suffix = Key.of(key)
        if number or suffix or name not in ("average_correction", "slow_count", "iterate_weights"):
            continue
        scalars = trees.present(state[key])
        if not any(map(np.ndim, scalars.values())):
            buffer = name.partition("_")[0]
            priority = {"iterate": 1, "slow": 2, "average": 3}[buffer]
            weight = 1 - 1 / scalars["b1"] if buffer == "iterate" else jnp.ones(())
            added[keys.evaluation(keys.changed(key, name=buffer), priority)] = weight
    return added | dict(state)
