"""Steps on one fixed function, which can tell when they have reached a stationary point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import trees
from gradtx.arguments.checks import Number
from gradtx.core import driver
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.pair import GradientTransformation
from gradtx.core.stage import Trait
from gradtx.numerics.apply import apply_updates
from gradtx.numerics.shards import measure
from gradtx.selectors import Tree
from gradtx.state.evaluation import searched
from gradtx.storage.store import State
from gradtx.training.losses import Loss
from gradtx.training.problem import Carry, Problem, Record
from gradtx.training.runs import STATUSES
from gradtx.trees import PyTree

_PATIENCE = 10  # steps that bring neither a lower loss nor a lower gradient, before it gives up
_GOING, _CONVERGED, _FAILED, _DIVERGED = map(
    STATUSES.index, ["out_of_steps", "converged", "search_failed", "diverged"]
)


class Point(NamedTuple):
    """The function at the current parameters."""

    loss: Array
    aux: PyTree
    grads: PyTree  # times the loss scale
    size: Array  # the largest element of the projected gradient


class Watch(NamedTuple):
    now: Point
    first: tuple[Array, Array]  # the loss and the size at the start
    lowest: tuple[Array, Array]  # and the lowest of each so far
    idle: Array
    status: Array  # an index of STATUSES


class Descent(Problem):
    """Its carry has a `Watch` after the parameters and the state."""

    def __init__(
        self, loss: Loss, tx: GradientTransformation, records_path: bool, gtol: Number, ftol: Number
    ) -> None:
        super().__init__(loss, tx, 0, records_path)
        self.gtol, self.ftol = gtol, ftol

    def start(self, params: PyTree, state: State) -> Carry:
        params, watch = jax.jit(self._first)(params, state)
        return params, state, watch

    def _first(self, params: PyTree, state: State) -> tuple[PyTree, Watch]:
        params = self.feasible(params, state)
        now = self._point(params, state, has_searched=False)
        status = jnp.where(_is_finite(now), jnp.where(now.size == 0, _CONVERGED, _GOING), _DIVERGED)
        both = now.loss, now.size
        return params, Watch(now, both, both, jnp.int32(0), status.astype(jnp.int32))

    def _point(self, params: PyTree, state: State, has_searched: bool) -> Point:
        root = driver.root_scope(self.stage, Tree(params))
        scale = LossScaling(root, state).scale
        if has_searched:
            (loss, grads), aux = searched(state, params), None
        else:
            loss, aux, grads = self.loss.gradient(params, None, None, scale)
        own = {p: x for p, x in trees.present(grads).items() if p in root.leaves}
        downhill = driver.projected(
            self.stage, state, params, {p: -x / scale for p, x in own.items()}
        )
        size = measure("max", [(x, ()) for x in downhill.values()])
        # A bound would hide an infinite gradient.
        size = jnp.where(
            jnp.isfinite(measure("norm", [(x, ()) for x in own.values()])), size, jnp.nan
        )
        grads = trees.replace(jax.tree.map(lambda _: None, params), own)
        return Point(loss.astype(root.dtype), aux, grads, size.astype(root.dtype))

    def step(self, carry: Carry, *unused: object) -> tuple[Carry, Record]:
        params, state, watch = carry

        def value_fn(params: PyTree) -> Array:
            return self.loss(params, None, None)[0]

        updates, new, record = self.update(
            params, state, watch.now.loss, watch.now.aux, watch.now.grads, value_fn
        )
        moved = apply_updates(params, updates)
        now = self._point(moved, new, self.ends_where_it_searched(params, new))
        lowest = jnp.minimum(now.loss, watch.lowest[0]), jnp.minimum(now.size, watch.lowest[1])
        gains = (now.loss < watch.lowest[0]) | (now.size < watch.lowest[1])
        # After one search that finds nothing, the optimizer starts again from the plain gradient.
        stands = (now.loss == watch.now.loss) & (now.size == watch.now.size)
        idle = jnp.where(gains, 0, watch.idle + jnp.where(stands, _PATIENCE // 2, 1))
        status = self._status(watch, now, idle >= _PATIENCE, moved)
        return (moved, new, Watch(now, watch.first, lowest, idle, status)), record

    def _status(self, watch: Watch, now: Point, is_stuck: Array, params: PyTree) -> Array:
        (first_loss, first_size), change = watch.first, jnp.abs(watch.now.loss - now.loss)
        # A loss that is small from the start has small gradients everywhere.
        is_level = now.size <= self.gtol * jnp.minimum(1, first_size)
        unit = jnp.maximum(jnp.abs(now.loss), jnp.minimum(1, jnp.abs(first_loss)))
        status = jnp.where(
            (is_level & (change <= self.ftol * unit)) | (now.size == 0), _CONVERGED, _GOING
        )
        if Trait.SEARCHES in self.stage.traits:
            # When no step helps, it has converged only if rounding explains the gradient.
            eps = max(jnp.finfo(x.dtype).eps.item() for x in jax.tree.leaves(now.grads))
            reach = measure(
                "max", [(x, ()) for x in jax.tree.leaves(params) if trees.is_trainable(x)]
            )
            hidden = eps ** (1 / 3) * jnp.abs(now.loss) / jnp.maximum(reach, 1)
            floor = jnp.maximum(self.gtol, jnp.maximum(hidden, eps ** (3 / 4) * first_size))
            status = jnp.where(is_stuck, jnp.where(now.size <= floor, _CONVERGED, _FAILED), status)
        return jnp.where(_is_finite(now) | self.is_guarded, status, _DIVERGED).astype(jnp.int32)

    def status(self, carry: Carry) -> Array:
        return carry[2].status  # type: ignore[no-any-return]

    def goes_on(self, carry: Carry) -> Array:
        """Also past a loss that is not finite: the loop then finds the last good step."""
        return (self.status(carry) == _GOING) | (self.status(carry) == _DIVERGED)

    def ending(self, carry: Carry) -> str:
        return STATUSES[int(self.status(carry))]

    def solve(self, params: PyTree, state: State, steps: Array | int) -> tuple[Carry, Array]:
        """The whole run as one loop, and its number of steps."""
        return lax.while_loop(
            lambda both: (self.status(both[0]) == _GOING) & (both[1] < steps),
            lambda both: (self.step(both[0])[0], both[1] + 1),
            (self.start(params, state), jnp.int32(0)),
        )


def _is_finite(point: Point) -> Array:
    return jnp.isfinite(point.loss) & jnp.isfinite(point.size)
