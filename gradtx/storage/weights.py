"""The parameters during one update. Low-precision ones load exactly, and lose no small step."""

import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from gradtx.numerics import placement, rounding, xla
from gradtx.selectors import Tree
from gradtx.storage.codecs import Slot
from gradtx.storage.keys import MASTER
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import MEND, State, Store, new_buffer
from gradtx.trees import Leaves


def is_low_precision(x: jax.Array) -> bool:
    return bool(jax.typeof(x).dtype.itemsize < 4)


def initial_masters(tree: Tree, params: Leaves, stepped: Mapping[str, Leaf]) -> State:
    """The float32 copies of the low-precision parameters that get steps."""
    masters = {
        path: Slot(placement.near(placement.widen(placement.on_device(params[path])), params[path]))
        for path, leaf in stepped.items()
        if is_low_precision(params[path]) and leaf.rounding_seed is None
    }
    # The placeholder has no dtypes, so optax.tree_map_params must not expect a mirror here.
    return new_buffer(MASTER, masters, tree, mirrors=not tree.is_placeholder)


class Weights(Mapping[str, jax.Array]):
    """The parameters in full precision, each computed when a stage asks for it."""

    def __init__(self, params: Leaves | None, store: Store) -> None:
        self.params, self.store = params, store
        self.masters = store.slots(MASTER, mirrors=True)

    def __getitem__(self, path: str) -> jax.Array:
        assert self.params is not None
        param = placement.on_device(self.params[path])
        if path in self.masters:
            return exact_value(param, placement.on_device(self.masters[path].values))  # type: ignore[no-any-return]
        return placement.widen(param)

    def __contains__(self, path: object) -> bool:
        return (self.params or {}).get(path) is not None  # type: ignore[call-overload]

    def __iter__(self) -> Iterator[str]:
        return iter(self.params or ())

    def __len__(self) -> int:
        return len(self.params or ())

    def rounded(
        self,
        deltas: Leaves,
        leaves: Mapping[str, Leaf],
        is_step: Mapping[str, jax.Array | bool],
        step: jax.Array,
    ) -> Leaves:
        """Updates that lose nothing when the caller adds them. `is_step` is True, or traced."""
        updates, masters = dict(deltas), {}
        seeds = functools.cache(lambda seed: rounding.leaf_seeds(step, seed, deltas))
        for path in [path for path in deltas if path in is_step]:
            leaf, delta = leaves[path], deltas[path]
            if self.params is None:
                if path in self.masters or leaf.rounding_seed is not None:
                    raise ValueError(
                        "Rounding the update of a bfloat16 or float16 parameter needs the "
                        "parameter. Call tx.update(grads, state, params)."
                    )
                continue
            if not is_low_precision(self.params[path]):
                continue
            param = placement.on_device(self.params[path])
            if is_step[path] is not True:
                delta = jnp.where(is_step[path], delta, 0)
            if leaf.rounding_seed is not None:
                update = dithered(delta, param, seeds(leaf.rounding_seed)[path])
            elif path in self.masters:
                master = placement.on_device(self.masters[path].values)
                update, master = _with_master(delta, param, master)
                masters[path] = Slot(master)
            else:
                raise ValueError(f"The state has no master copy of {path!r}. {MEND}")
            if is_step[path] is not True:
                update = jnp.where(is_step[path], update, deltas[path].astype(update.dtype))
            updates[path] = update
        self.store.save_slots(MASTER, masters)
        return updates


@jax.jit
def exact_value(param: jax.Array, master: jax.Array) -> jax.Array:
    """The float32 master copy, except where the caller has changed the parameter since."""
    start = placement.widen(param)
    return jnp.where(rounding.nearest(master, param.dtype) == start, master, start)


@jax.jit
def _with_master(
    delta: jax.Array, param: jax.Array, master: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The update that takes the parameter to the rounding of its next master copy, and that copy.

    The master copy is the parameter plus its residual. Storing the residual itself would make
    each of the two depend on the old value of the other, and XLA would copy one of them.
    """
    start, nearest = placement.widen(param), functools.partial(rounding.nearest, dtype=param.dtype)

    def update_to(target: jax.Array) -> jax.Array:
        return nearest(nearest(target) - start)

    target = exact_value(param, master) + placement.widen(delta)
    # A step much larger than the parameter cannot be exact in few bits. Follow where it lands.
    landed = nearest(start + update_to(target))
    target = jnp.where(landed == nearest(target), target, landed)
    target = xla.stored(placement.conform(target, master))
    return update_to(target).astype(param.dtype), target


@jax.jit(static_argnames="varies")
def dithered(
    delta: jax.Array, param: jax.Array, seed: rounding.Seed, varies: bool = False
) -> jax.Array:
    """The update in the parameter's dtype that lands on a stochastic rounding of the target.

    If it `varies`, the random bits also depend on `delta`, for a seed that may stand still.
    """
    start, own = placement.widen(param), seed.for_shard(placement.varying_axes(param)).value()
    if varies:
        own += jax.lax.bitcast_convert_type(
            jax.lax.stop_gradient(delta).astype(jnp.float32), jnp.uint32
        )
    bits = rounding.random_bits(param.shape, own)
    target = rounding.stochastic(start + placement.widen(delta), param.dtype, bits)
    # Bits that say one half round to nearest, in fewer instructions than a cast takes on a CPU.
    return rounding.stochastic(placement.widen(target) - start, param.dtype, jnp.uint32(2**31))
