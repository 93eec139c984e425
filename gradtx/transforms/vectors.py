"""A tree as one long vector, for the methods that need linear algebra across its leaves."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gradtx import GradientTransformation, leafwise
from gradtx.extend import Leaves

# An accelerator's default, TF32 or bfloat16, is too coarse for curvatures.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def whole_and_real() -> GradientTransformation:
    """Passes its input through. As a rule for whole arrays, it refuses one device's shard."""

    def joined_into_one_vector(g: Array) -> Array:
        if jnp.iscomplexobj(g):
            raise TypeError("This optimizer needs real parameters. Split a complex one in two.")
        return g

    return leafwise(joined_into_one_vector, makes_step=False)


def joined(leaves: Leaves, like: Leaves, rows: tuple[int, ...] = ()) -> Array:
    """The leaves at the paths of `like`, end to end. A missing one is zeros."""
    parts = (leaves[p] if p in leaves else jnp.zeros_like(x) for p, x in sorted(like.items()))
    return jnp.concatenate([x.reshape(*rows, -1) for x in parts], -1)


def parted(vector: Array, like: Leaves) -> Leaves:
    """The inverse of `joined`."""
    paths = sorted(like)
    parts = zip(paths, lax.split(vector, [like[path].size for path in paths]), strict=True)
    return {p: x.reshape(like[p].shape).astype(like[p].dtype) for p, x in parts}
