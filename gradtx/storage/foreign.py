"""What can be told of a state that another library keeps, from its paths and shapes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import trees
from gradtx.storage.leaves import Leaf
from gradtx.trees import Leaves


def owners_in(state: Any, leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """For each array of a foreign state that stands for a parameter, that parameter's path."""
    owners = {}
    for name, x in trees.present(state).items():
        endings = [*(name.split("/", n)[-1] for n in range(name.count("/") + 1)), trees.ROOT]
        fits = (p for p in endings if p in leaves and leaves[p].shape == jnp.shape(x))
        if path := next(fits, None):
            owners[name] = path
    return owners


def counts_in(state: Any, leaves: Mapping[str, Leaf]) -> Leaves:
    """The integer scalars that stand beside buffers, as Adam's count does and a schedule's not."""
    owners = owners_in(state, leaves)
    homes = {
        name.removesuffix(path).rstrip("/").rpartition("/")[0] for name, path in owners.items()
    }
    return {
        name: x
        for name, x in trees.present(state).items()
        if name not in owners
        and name.rpartition("/")[0] in homes
        and jnp.issubdtype(jax.typeof(x).dtype, jnp.integer)
        and not jnp.ndim(x)
    }


def copied(state: Any) -> Any:
    """A state that held the parameters themselves could not be donated along with them."""

    def copy(x: Any) -> Any:
        is_copied = isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x.copy() if is_copied else x

    return jax.tree.map(copy, state)
