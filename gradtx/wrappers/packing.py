"""Small leaves in shared buffers: fewer kernels to compile and to launch."""

import math
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.core import buffers, layouts, placement, rounding
from gradtx.core.checks import Count
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Context, Leaf, Stage, State, Trait, one_tree
from gradtx.core.trees import Leaves

_LEAVES_PER_PACK = 32  # one giant pack compiles more slowly than none


class Packed(Stage):
    def __init__(self, inner: Stage, max_size: int) -> None:
        super().__init__(inner, entries=["packs"])
        self.max_size = max_size

    def _plan(self, ctx: Context) -> dict[str, list[str]]:
        """Groups the small leaves that every stage treats alike."""
        params = ctx.need_params(self)
        treatment: dict[str, list[Hashable]] = {
            path: [leaf.dtype, leaf.start]
            for path, leaf in ctx.leaves.items()
            if math.prod(leaf.shape) <= self.max_size
            and leaf.members == (path,)
            and placement.is_whole(params[path])
        }
        shaped = set()
        for index, (stage, its_ctx) in enumerate(self.walk(ctx)):
            for path in its_ctx.leaves.keys() & treatment.keys():
                treatment[path].append((index, stage.setting(path, its_ctx)))
                if Trait.SHAPED in stage.own_traits:
                    shaped.add(path)
        alike: dict[Hashable, list[str]] = {}
        for path in sorted(treatment):
            shape = ctx.leaves[path].shape if path in shaped else None
            alike.setdefault((shape, *treatment[path]), []).append(path)
        packs = {}
        for paths in alike.values():
            for start in range(0, len(paths), _LEAVES_PER_PACK):
                if len(members := paths[start : start + _LEAVES_PER_PACK]) > 1:
                    kind = "stack" if members[0] in shaped else "flat"
                    packs[f"{kind}_{rounding.name_hash(' '.join(members)):08x}"] = members
        return packs

    def init(self, ctx: Context) -> State:
        packs = self._plan(ctx)
        layout = {name: dict.fromkeys(members) for name, members in packs.items()}
        inner = super().init(_View(packs, ctx).inner())
        return inner | buffers.by_path(ctx, self.key(ctx, "packs"), layout)

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        # From the state, not planned again: under jit, Auto mesh axes hide what is sharded.
        key = self.key(ctx, "packs")
        view = _View(layouts.packs_in({key: state[key]}), ctx)
        result, changes = super().update(view.pack(one_tree(updates, self)), state, view.inner())
        return view.unpack(one_tree(result, self)), changes


class _View:
    """The leaves of a context, with packs in place of their members."""

    def __init__(self, packs: dict[str, list[str]], ctx: Context) -> None:
        self.ctx = ctx
        self.packs = {n: paths for n, paths in packs.items() if ctx.leaves.keys() & set(paths)}
        inside = {path for members in self.packs.values() for path in members}
        self.loose = [path for path in ctx.leaves if path not in inside]
        if not inside <= ctx.leaves.keys():
            ctx.need_params("A pack in which a gradient is None or missing")

    def _shapes(self, members: list[str]) -> list[tuple[int, ...]]:
        return [jnp.shape(buffers.need(self.ctx.tree.leaves, path, "packs")) for path in members]

    def _leaf(self, name: str, members: list[str]) -> Leaf:
        shapes, stacked = self._shapes(members), layouts.is_stack(name)
        sizes = [1 if stacked else math.prod(shape) for shape in shapes]
        has_gradient = [path in self.ctx.leaves for path in members]
        model = self.ctx.leaves[members[has_gradient.index(True)]]
        live = model.live
        if not all(has_gradient):
            live = jnp.asarray(np.repeat(has_gradient, sizes)) & (True if live is None else live)
        shape = (sum(sizes), *(shapes[0] if stacked else ()))
        return Leaf(shape, model.dtype, tuple(members), stacked, model.start, live)

    def inner(self) -> Context:
        leaves = {path: self.ctx.leaves[path] for path in self.loose}
        leaves |= {name: self._leaf(name, members) for name, members in self.packs.items()}
        params = self.ctx.params
        if params is not None:
            params = self.pack({path: placement.widen(params[path]) for path in self.ctx.leaves})
        return self.ctx.replace(leaves=leaves, params=params)

    def pack(self, values: Leaves) -> Leaves:
        packed = {path: values[path] for path in self.loose}
        for name, members in self.packs.items():
            dtype = next(values[path].dtype for path in members if path in values)
            arrays = [
                values[path] if path in values else jnp.zeros(shape, dtype)
                for path, shape in zip(members, self._shapes(members), strict=True)
            ]
            packed[name] = _barrier(layouts.pack(name, arrays))
        return packed

    def unpack(self, packed: Leaves) -> Leaves:
        values = {path: packed[path] for path in self.loose}
        for name, members in self.packs.items():
            pieces = layouts.unpack(name, _barrier(packed[name]), self._shapes(members))
            values |= zip(members, pieces, strict=True)
        return {path: values[path] for path in self.ctx.leaves}


def _barrier(x: Any) -> Any:
    """Keeps XLA from copying the whole rule back into the kernel of each member."""
    return lax.optimization_barrier(x)


@piece
def packed(tx: GradientTransformation, max_size: Count = 4096) -> Stage:
    """Runs `tx` on packs of up to 32 leaves of at most `max_size` elements. Results are the same.

    Leaves share a pack only if every mask and group treats them alike. A sharded leaf is never
    packed. Under Auto mesh axes only an eager `init` can see which those are, so a jitted one
    packs nothing.

    >>> state = gradtx.packed(gradtx.adam(1e-3)).init([jnp.ones(3)] * 10)
    >>> [buffer.shape for buffer in jax.tree.leaves(state["m/momentum:packed"])]
    [(30,)]
    """
    inner = stage_of(tx)
    if Trait.OPAQUE in inner.traits:
        raise ValueError(
            "An Optax stage or L-BFGS needs the parameters in their own shapes, so it cannot be "
            f"packed. Wrap only the other stages of {inner}."
        )
    return Packed(inner, max_size)
