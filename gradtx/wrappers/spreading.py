"""Keeping a transformation's state and work on other devices than its parameters."""

import jax

from gradtx.core.context import Context
from gradtx.core.execution import WholeTreeStage, execute_child
from gradtx.core.gate import Gate
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.numerics import placement
from gradtx.storage.store import State
from gradtx.trees import Leaves


class Spread(WholeTreeStage):
    """Runs its child on some leaves split along their first axis that divides over the devices."""

    def chosen(self, scope: Scope) -> frozenset[str]:
        raise NotImplementedError

    def returned(self, x: jax.Array, like: jax.Array) -> jax.Array:
        return placement.conform(x, placement.widen(like))  # type: ignore[no-any-return]

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        return scope.replace(spread=scope.spread | self.chosen(own))

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        chosen = set() if placement.by_layer.value else self.chosen(ctx.scope) & updates.keys()
        inputs = updates | {name: placement.spread(updates[name], updates[name]) for name in chosen}
        result, gate = execute_child(0, inputs, ctx)
        # Under Auto axes, XLA could otherwise hand the state back in another layout.
        for scope in ctx.scope.walk():
            for key in map(scope.key, scope.stage.buffers):
                written = ctx.state.buffers.get(key, {})
                ctx.state.save_slots(
                    key,
                    {n: placement.spread(written[n], updates[n]) for n in chosen & written.keys()},
                )
        return result | {
            n: self.returned(result[n], updates[n]) for n in chosen & result.keys()
        }, gate


class ShardedState(Spread):
    def chosen(self, scope: Scope) -> frozenset[str]:
        params = ((path, scope.tree.leaves.get(path)) for path in scope.leaves)
        return frozenset(
            p for p, x in params if x is not None and not any(jax.typeof(x).sharding.spec)
        )

    def returned(self, x: jax.Array, like: jax.Array) -> jax.Array:
        return placement.on_every_device(x)

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        if jax.device_count() > 1 and params and not any(map(placement.on_mesh, params.values())):
            raise ValueError(
                "shard_state takes its devices from the parameters. Replicate those on a mesh "
                "first, with jax.device_put(params, jax.NamedSharding(mesh, jax.P()))."
            )
        return {}


@piece
def shard_state(tx: GradientTransformation) -> Stage:
    """Saves memory in data-parallel training, by giving each device a part of the state (ZeRO-1).

    The parameters are replicated on a mesh, and stay so. Each device updates its own part, and the
    updates are gathered. An array with no axis that the devices divide stays whole.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> params = jax.device_put(jnp.ones((64, 3)), jax.NamedSharding(mesh, jax.P()))
        >>> state = gradtx.shard_state(gradtx.adam(1e-3)).init(params)
        >>> state["m/momentum"].addressable_shards[0].data.shape == (64 // mesh.size, 3)
        True
    """
    inner = stage_of(tx)
    if Trait.OPAQUE in inner.traits:
        raise ValueError(
            "shard_state cannot wrap an Optax stage, L-BFGS or a Wrapper with needs_tree=True. "
            f"Wrap only the other stages of {inner}."
        )
    return ShardedState(inner)
