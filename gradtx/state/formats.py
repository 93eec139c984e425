"""Reading the states of earlier releases. docs/state.md describes each format."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.storage.store import BASIS, State, entries_of


def checked_state(state: Any) -> Mapping[str, Any]:
    state = entries_of(state)
    if not isinstance(state, Mapping) or "step" not in state or "master" not in state:
        found = (
            f"has the keys {trees.listed(map(str, state))}"
            if isinstance(state, Mapping)
            else f"is a {type(state).__name__}"
        )
        raise TypeError(
            f"This is not a gradtx state, which is a dict with 'step' and 'master'. It {found}. "
            "From a whole checkpoint, pass the optimizer's part. For Optax's, use from_optax."
        )
    return state


def upgraded(state: Mapping[str, Any]) -> State:
    """With the entries that formats 1 and 2 lacked."""
    return _basis_marks(state) | _with_evaluation_weights(state)


def _basis_marks(state: Mapping[str, Any]) -> State:
    """Only `in_eigenbasis` ran in another basis. It took branch `v`, and its count was a scalar."""
    counts = (key for key in state if key.endswith("kronecker_count") and not np.ndim(state[key]))
    folders = (key.removesuffix("kronecker_count") for key in counts)
    rotated = [folder for folder in folders if folder + "v/second_moment" in state]
    return {x + name + BASIS: None for x in rotated for name in ("kronecker", "v/second_moment")}


def _with_evaluation_weights(state: Mapping[str, Any]) -> State:
    """Formats 1 and 2 had no ":eval" entries. They show by one count for all parameters."""
    added = {}
    for key in state:
        prefix, slash, name = key.rpartition("/")
        if name not in ("average_correction", "slow_count", "iterate_weights"):
            continue
        scalars = trees.present(state[key])
        if not any(map(np.ndim, scalars.values())):
            buffer = name.partition("_")[0]
            priority = {"iterate": 1, "slow": 2, "average": 3}[buffer]
            weight = 1 - 1 / scalars["b1"] if buffer == "iterate" else jnp.ones(())
            added[f"{prefix}{slash}{buffer}:eval_{priority}"] = weight
    return added | dict(state)
