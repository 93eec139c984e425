"""Saying what the mesh axes of a `shard_map` mean."""

import copy
from collections.abc import Iterable, Mapping

import jax

from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage
from gradtx.numerics.shards import axis_names
from gradtx.storage.leaves import Leaf


class InShardMap(Stage):
    def __init__(self, inner: Stage, shards: tuple[str, ...]) -> None:
        super().__init__(inner)
        self.shards = shards

    def mark(self, scope: Scope, leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf | None]:
        varying = {axis for leaf in scope.leaves.values() for axis in leaf.undeclared}
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if manual and (unseen := sorted(set(self.shards) - varying)):
            raise ValueError(
                f"in_shard_map names the axes {unseen}, but no parameter is known to differ along "
                f"them. The axes of this shard_map are {manual}, and it must keep check_vma on."
            )
        split = {
            p: tuple(a for a in x.undeclared if a in self.shards) for p, x in scope.leaves.items()
        }
        return {
            p: copy.replace(x, undeclared=(), shards=split[p])
            for p, x in leaves.items()
            if p in split
        }


@piece
def in_shard_map(tx: GradientTransformation, shards: str | Iterable[str]) -> Stage:
    """Says why parameters differ from device to device, for a step inside `jax.shard_map`.

    They may be shards of one model, or each device may train a model of its own. A norm has to be
    summed over the devices in the first case only, so gradtx raises an error until it is told.
    Under plain `jit`, and for replicated parameters, this is not needed.

    Args:
        shards: The mesh axes over which the parameters are shards of one model. Along any other
            axis, each device has a separate run.

    Examples:
        >>> clipped = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-3))
        >>> one_model = gradtx.in_shard_map(clipped, shards="model")
        >>> an_ensemble = gradtx.in_shard_map(clipped, shards=())
    """
    return InShardMap(stage_of(tx), axis_names(shards))
