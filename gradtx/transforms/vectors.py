"""A tree as one long vector, for the methods that need linear algebra across its leaves."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from gradtx import GradientTransformation, leafwise
from gradtx.extend import Leaves, filled, replicated


def matmul(a: Array, b: Array) -> Array:
    """In full precision. An accelerator's default, TF32 or bfloat16, is too coarse for curvatures.

    A CPU has no other, and if asked for it multiplies by a vector seven times as slowly.
    """
    plain, exact = (functools.partial(jnp.matmul, precision=x) for x in ("default", "highest"))
    return lax.platform_dependent(a, b, cpu=plain, default=exact)  # type: ignore[no-any-return]


def whole() -> GradientTransformation:
    """Passes its input through. As a rule for whole arrays, it refuses one device's shard."""

    def one_vector_of_all_parameters(g: Array) -> Array:
        return g

    return leafwise(one_vector_of_all_parameters, makes_step=False)


def _reals(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x


def length(leaves: Leaves) -> int:
    return sum(x.size * (1 + jnp.iscomplexobj(x)) for x in leaves.values())


def joined(leaves: Leaves, like: Leaves, rows: tuple[int, ...] = ()) -> Array:
    """The leaves at the paths of `like`, end to end, as real numbers. A missing one is zeros."""
    parts = (leaves[p] if p in leaves else jnp.zeros_like(x) for p, x in sorted(like.items()))
    return jnp.concatenate([_reals(replicated(x)).reshape(*rows, -1) for x in parts], -1)


def parted(vector: Array, like: Leaves) -> Leaves:
    """The inverse of `joined`."""

    def shaped(x: Array, like: Array) -> Array:
        x = lax.complex(x[::2], x[1::2]) if jnp.iscomplexobj(like) else x
        return jnp.add(x.reshape(like.shape).astype(like.dtype), filled(like, 0, like.dtype))

    paths = sorted(like)
    parts = lax.split(vector, [length({path: like[path]}) for path in paths])
    return {path: shaped(x, like[path]) for path, x in zip(paths, parts, strict=True)}
