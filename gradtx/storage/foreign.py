"""What can be told of a state that another library keeps, from its paths and shapes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.storage.leaves import Leaf
from gradtx.trees import PyTree


def owners_in(state: PyTree, leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """For each array of a foreign state that stands for a parameter, that parameter's path."""
    owners = {}
    for name, x in trees.present(state).items():
        endings = [*(name.split("/", n)[-1] for n in range(name.count("/") + 1)), trees.ROOT]
        fits = (p for p in endings if p in leaves and leaves[p].shape == jnp.shape(x))
        if path := next(fits, None):
            owners[name] = path
    return owners


def copied(state: PyTree) -> PyTree:
    """A state that held the parameters themselves could not be donated along with them."""

    def copy(x: PyTree) -> PyTree:
        is_copied = isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x.copy() if is_copied else x

    return jax.tree.map(copy, state)
