"""Short ways to write what many pieces share."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike

from gradtx import Buffer, GradientTransformation, compress, join, leafwise, masked
from gradtx.extend import Selector

type _Maker = Callable[..., GradientTransformation]

# The commonest kind of rule works element by element, and does not yet make a step.
per_element: _Maker = functools.partial(leafwise, elementwise=True, makes_step=False)
join_per_element: _Maker = functools.partial(join, elementwise=True, makes_step=False)

GRADIENTS = Buffer(holds="gradients")


def on(mask: Selector | None, tx: GradientTransformation) -> GradientTransformation:
    """`tx` on the leaves that an optional mask selects."""
    return tx if mask is None or mask is True else masked(tx, mask)


def stored_as(dtype: DTypeLike | None, tx: GradientTransformation) -> GradientTransformation:
    """`tx`, compressed if Optax's `mu_dtype` or `accumulator_dtype` asks for few bits."""
    if dtype is None or jnp.dtype(dtype).itemsize >= 4:
        return tx
    return compress(tx, "bfloat16" if jnp.dtype(dtype) == jnp.float16 else dtype)
