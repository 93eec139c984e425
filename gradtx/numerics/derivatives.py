"""Refusing a derivative that would be wrong."""

import functools
from typing import NoReturn

import jax


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _refusing(x: jax.Array, why: str) -> jax.Array:
    return x


@_refusing.defjvp
def _refuse(why: str, *arguments: object) -> NoReturn:
    raise TypeError(why)


def without_derivative(x: jax.Array, why: str) -> jax.Array:
    """`x`. Where `stop_gradient` gives a derivative of 0, this raises an error that says `why`."""
    return _refusing(x, why)
