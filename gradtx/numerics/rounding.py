"""Rounding float32 to a low-precision float: to the nearest value, or at random without bias."""

import functools
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gradtx.numerics import xla

_STRIDE = 0x9E3779B1  # from one element's hash input to the next: 2**32 over the golden ratio
_THREEFRY = "threefry2x32"


def name_hash(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))


def mix(x: Array) -> Array:
    """An integer hash: two rounds of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


class Seed(NamedTuple):
    """One leaf's seed, as an entry of a vector: a GPU would spend a kernel on each one alone."""

    seeds: Array
    position: np.int32

    def value(self) -> Array:
        return xla.entry(self.seeds, self.position)  # type: ignore[no-any-return]

    def for_shard(self, axes: Iterable[str]) -> Seed:
        """Another for each device along the `shard_map` axes, since all number elements from 0."""
        seeds = self.seeds
        for axis in axes:
            seeds = mix(seeds + lax.axis_index(axis).astype(jnp.uint32) * np.uint32(_STRIDE))
        return self._replace(seeds=seeds)


def leaf_seeds(step: Array, seed: Array | int, names: Collection[str]) -> dict[str, Seed]:
    """The seed of each leaf at this step."""
    now = mix(mix(step.astype(jnp.uint32) + 1) ^ jnp.uint32(seed))
    seeds = now ^ np.array([name_hash(name) for name in names], np.uint32)
    return {name: Seed(seeds, np.int32(position)) for position, name in enumerate(names)}


def leaf_keys(seed: ArrayLike, counts: Array, names: Collection[str]) -> Array:
    """A PRNG key for each leaf, from its name and from the steps that it has taken."""
    if jnp.issubdtype(jax.typeof(seed).dtype, jnp.signedinteger):
        seed = jax.random.key(seed, impl=_THREEFRY)
    elif not jnp.issubdtype(jax.typeof(seed).dtype, jax.dtypes.prng_key):
        seed = jax.random.wrap_key_data(jnp.asarray(seed))
    if jax.random.key_impl(seed) != _THREEFRY:  # under `vmap`, others draw from the first key alone
        seed = jax.random.wrap_key_data(jax.random.bits(seed, (2,), jnp.uint32), impl=_THREEFRY)

    def key(count: Array, name: ArrayLike) -> Array:
        return jax.random.fold_in(jax.random.fold_in(seed, count), name)

    hashes = np.array([name_hash(name) for name in names or [""]], np.uint32)
    return jax.vmap(key)(counts, hashes)


def random_bits(shape: tuple[int, ...], seed: ArrayLike, stream: np.uint32 | int = 1) -> Array:
    """32 bits per element from its index alone, so equal on every replica and under any sharding.

    The high bits are the good ones. Streams of one seed share all but the last multiplication.
    Not `jax.random`: Threefry costs more than all the rest of a step.
    """
    along = [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))]
    # This equals along[0], but depends on every axis, so a GPU spends no kernel on it alone.
    index = functools.reduce(jnp.subtract, along[1:], sum(along, jnp.uint32(0)))
    for size, each in zip(shape[1:], along[1:], strict=True):
        index = index * jnp.asarray(size, jnp.uint32) + each
    return mix(index * np.uint32(_STRIDE) + seed) * (stream | np.uint32(1))


def _on_subnormal_grid(
    x: Array, rounded: Array, dtype: DTypeLike, to_whole: Callable[[Array], Array]
) -> Array:
    """Mends `rounded` where `x` is subnormal in `dtype`, as float16 is below 6e-5."""
    info = jnp.finfo(dtype)
    if info.nexp == 8:
        return rounded
    gap = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.smallest_normal), to_whole(x / gap) * gap, rounded)


def nearest(x: Array, dtype: DTypeLike) -> Array:
    """The nearest value of `dtype`, as float32. XLA may delete a plain round trip of casts."""
    info = jnp.finfo(dtype)
    if _has_infinity(dtype):
        rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    else:
        rounded = _saturated(lax.reduce_precision(x, 8, info.nmant), dtype)
    return _on_subnormal_grid(x, rounded, dtype, jnp.round)


def _has_infinity(dtype: DTypeLike) -> bool:
    return bool(np.isinf(np.float32(np.inf).astype(dtype)))


def _saturated(x: Array, dtype: DTypeLike) -> Array:
    """A float8 format with no infinity would turn what passes its largest value into NaN."""
    largest = float(jnp.finfo(dtype).max)
    return x if _has_infinity(dtype) else jnp.clip(x, -largest, largest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def stochastic(x: Array, dtype: DTypeLike, bits: Array) -> Array:
    """One of the two neighbours of `x` in `dtype`, such that the mean is `x`."""
    dropped = 23 - jnp.finfo(dtype).nmant
    exact = lax.bitcast_convert_type(x, jnp.uint32)
    # A carry could turn a GPU's NaN into -0.
    kept = jnp.where(jnp.isnan(x), exact, exact + (bits >> (32 - dropped))) >> dropped
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(kept.astype(jnp.uint16), dtype)
    y = _saturated(lax.bitcast_convert_type(kept << dropped, jnp.float32), dtype)
    chance = (bits >> 16).astype(jnp.float32) / 2**16
    return _on_subnormal_grid(x, y, dtype, lambda units: jnp.floor(units + chance)).astype(dtype)


@stochastic.defjvp
def _as_if_exact(
    dtype: DTypeLike, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return stochastic(primals[0], dtype, primals[1]), tangents[0].astype(dtype)
