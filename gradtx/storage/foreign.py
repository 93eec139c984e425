"""What can be told of another library's transformation, from its state and its jaxpr."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from gradtx import trees
from gradtx.storage.leaves import Leaf
from gradtx.trees import PyTree

# The settings of an operation that works along axes.
_AXES = {"axes", "axis", "dimension", "dimensions", "dimension_numbers", "permutation"}


def owners_in(state: PyTree, leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """For each array of a foreign state that stands for a parameter, that parameter's path."""
    owners = {}
    for name, x in trees.present(state).items():
        endings = [*(name.split("/", n)[-1] for n in range(name.count("/") + 1)), trees.ROOT]
        fits = (p for p in endings if p in leaves and leaves[p].shape == jnp.shape(x))
        if path := next(fits, None):
            owners[name] = path
    return owners


def counted_together(state: PyTree, leaves: Mapping[str, Leaf]) -> set[str]:
    """The parameters whose arrays stand beside one count for all, as Adam's moments do."""
    scalars = {name: jax.typeof(x) for name, x in trees.present(state).items() if not jnp.ndim(x)}
    homes = {name.rpartition("/")[0] for name, x in scalars.items() if x.dtype == jnp.int32}

    def home(name: str, path: str) -> str:
        field = name if path == trees.ROOT else name.removesuffix(path).removesuffix("/")
        return field.rpartition("/")[0]

    owners = owners_in(state, leaves).items()
    arrays = trees.present(state)
    return {p for n, p in owners if home(n, p) in homes and trees.is_trainable(arrays[n])}


def combines_elements(jaxpr: Jaxpr) -> bool:
    """Whether a program sums or mixes what one device holds, with no word to the other devices."""

    def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
        for each in jaxpr.eqns:
            inner = list(jaxprs_in_params(each.params))
            yield from [*operations(x) for x in inner] if inner else [each]

    def has_a_part(each: JaxprEqn) -> bool:
        kinds = (x.aval for x in each.invars if isinstance(x.aval, ShapedArray))
        return any(kind.manual_axis_type.varying for kind in kinds)

    own = list(filter(has_a_part, operations(jaxpr)))
    if any(each.primitive.name.startswith(("psum", "pmax", "all_gather")) for each in own):
        return False
    return any(each.params.keys() & _AXES for each in own)


def copied(state: PyTree) -> PyTree:
    """A state that held the parameters themselves could not be donated along with them."""

    def copy(x: PyTree) -> PyTree:
        is_copied = isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x.copy() if is_copied else x

    return jax.tree.map(copy, state)
