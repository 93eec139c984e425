"""Small leaves in shared buffers: fewer kernels to compile and to launch."""

import collections
import copy
import math
from collections.abc import Hashable, Iterator, Mapping

import jax.numpy as jnp

from gradtx.arguments.checks import Count
from gradtx.core.context import Context
from gradtx.core.execution import WholeTreeStage, execute_on_packs
from gradtx.core.gate import Gate
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.numerics import rounding
from gradtx.storage.keys import PACKS
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import MEND, State
from gradtx.trees import Leaves

_LEAVES_PER_PACK = 32  # one giant pack compiles more slowly than none
_FEWEST_OF_A_SHAPE = 8  # this many get packs to themselves: equal packs share their kernels


class Packed(WholeTreeStage):
    def __init__(self, inner: Stage, max_size: int) -> None:
        super().__init__(inner, entries=[PACKS])
        self.max_size = max_size

    def _layout(self, scope: Scope) -> Mapping[str, Mapping[str, None]]:
        """Each pack's members. Once there is a state, it decides."""
        if scope.store:
            return scope.store.entry(scope.key(PACKS))  # type: ignore[no-any-return]
        return scope.tree.once(
            self,
            lambda: {
                f"{kind}_{rounding.name_hash(' '.join(members)):08x}": dict.fromkeys(members)
                for kind, members in self._packs(scope)
                if len(members) > 1
            },
        )

    def _packs(self, scope: Scope) -> Iterator[tuple[str, list[str]]]:
        """Groups the small leaves that every stage treats alike."""
        treatment: dict[str, list[Hashable]] = {
            path: [leaf.dtype, leaf.start]
            for path, leaf in scope.leaves.items()
            if math.prod(leaf.shape) <= self.max_size and not leaf.packing and not scope.reshaped
        }
        shaped = set()
        for index, each in enumerate(scope.replace(keeps_params=True).walk()):
            facts = each.facts().values()
            for path in each.leaves.keys() & treatment.keys():
                treatment[path].append((index, *(said[path] for said in facts)))
                if Trait.SHAPED in each.stage.own_traits:
                    shaped.add(path)
        kinds = {path: (scope.leaves[path].shape, *treatment[path]) for path in sorted(treatment)}
        counts, alike = collections.Counter(kinds.values()), collections.defaultdict(list)
        for path, kind in kinds.items():
            keeps_shape = path in shaped or counts[kind] >= _FEWEST_OF_A_SHAPE
            alike[kind if keeps_shape else kind[1:]].append(path)
        for paths in alike.values():
            for start in range(0, len(paths), _LEAVES_PER_PACK):
                yield (
                    "stack" if paths[0] in shaped else "flat",
                    paths[start : start + _LEAVES_PER_PACK],
                )

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        if scope.keeps_params:
            return scope
        leaves = dict(scope.leaves)
        for name, members in self._layout(own).items():
            leaves[name] = _pack(name, {path: leaves.pop(path, None) for path in sorted(members)})
        return scope.replace(leaves=leaves)

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        return {
            scope.key(PACKS): jnp.zeros(()) if scope.tree.is_placeholder else self._layout(scope)
        }

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        return execute_on_packs(updates, ctx, ctx.scope.child(0))


def _pack(name: str, members: Mapping[str, Leaf | None]) -> Leaf:
    leaves = []
    for path, leaf in members.items():
        if leaf is None:
            raise ValueError(
                f"The state has {path!r} in a pack, but it is not among the parameters to train. "
                f"If its gradient is None, pass params to update. {MEND}"
            )
        if leaf.shards or leaf.undeclared:
            raise ValueError(
                f"packed cannot join {path!r}, which differs from device to device, with other "
                "parameters. If each device has a run of its own, use in_shard_map(tx, shards=())."
            )
        leaves.append(leaf)
    shapes, packing = tuple(leaf.shape for leaf in leaves), name.partition("_")[0]
    shape = (len(shapes), *shapes[0]) if packing == "stack" else (sum(map(math.prod, shapes)),)
    return copy.replace(
        leaves[0], shape=shape, members=tuple(members), packing=packing, member_shapes=shapes
    )


@piece
def packed(tx: GradientTransformation, max_size: Count = 4096) -> Stage:
    """Speeds up a model with hundreds of small parameters, by joining up to 32 in one array.

    The results are the same. Parameters share a pack only if every mask and group treats them
    alike. Shapes alone decide the packs, so on a mesh a pack is not sharded as its members are.

    Args:
        max_size: The most elements that a parameter may have and be packed.

    Examples:
        >>> state = gradtx.packed(gradtx.adam(1e-3)).init([jnp.ones(3)] * 10)
        >>> [buffer.shape for buffer in jax.tree.leaves(state["m/momentum:packed"])]
        [(30,)]
    """
    inner = stage_of(tx)
    if Trait.OPAQUE in inner.traits:
        raise ValueError(
            "An Optax stage, L-BFGS or a Wrapper with needs_tree=True needs the parameters in "
            f"their own shapes, so it cannot be packed. Wrap only the other stages of {inner}."
        )
    return Packed(inner, max_size)
