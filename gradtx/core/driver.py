"""Runs a composition on the user's trees. Owns skipped leaves, widening and the final rounding."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core import buffers, placement, rounding, trees
from gradtx.core.stage import (
    Context,
    Entries,
    Leaf,
    Marker,
    Stage,
    State,
    Trait,
    Tree,
    conform,
    next_step,
    one_tree,
)
from gradtx.core.trees import Leaves, PyTree

ALL_EXTRAS = "*"


class Dithered(Marker):
    """Marks the parameters under it for stochastic rounding in place of a master copy."""

    def __init__(self, inner: Stage, seed: int) -> None:
        super().__init__(inner)
        self.seed = seed


def root_context(stage: Stage, tree: Tree, step: Any, extras: Mapping[str, Any]) -> Context:
    """The context of a whole composition: every trainable leaf that nothing in it freezes."""
    leaves = {
        path: Leaf(jnp.shape(x), placement.wide(jax.typeof(x).dtype), (path,))
        for path, x in tree.leaves.items()
        if trees.is_trainable(x)
    }
    reals = [jnp.dtype(jnp.float32), *{placement.real(leaf.dtype) for leaf in leaves.values()}]
    ctx = Context(tree, dict(leaves), None, max(reals, key=lambda d: d.itemsize), step, extras)
    for each, its_ctx in stage.walk(ctx):
        for path, until in each.frozen(its_ctx).items():
            if until is None:
                leaves.pop(path, None)
            elif path in leaves and until > leaves[path].start:
                leaves[path] = dataclasses.replace(leaves[path], start=until)
    return ctx.replace(leaves=leaves)


def _narrow_steps(stage: Stage, ctx: Context) -> dict[str, int | None]:
    """The narrow parameters that get a step, each with its seed if it is rounded stochastically."""
    stepped: set[str] = set()
    seeds: dict[str, int] = {}
    for each, its_ctx in stage.walk(ctx):
        if each.own_traits & (Trait.DESCENDS | Trait.OPAQUE):
            stepped |= its_ctx.leaves.keys()
        if isinstance(each, Dithered):
            seeds |= dict.fromkeys(its_ctx.leaves, each.seed)
    return {
        path: seeds.get(path)
        for path, leaf in ctx.leaves.items()
        if path in stepped and jax.typeof(ctx.tree.leaves[path]).dtype != leaf.dtype
    }


def init(stage: Stage, params: PyTree) -> State:
    concrete = jax.tree.map(_zeros_if_abstract, params)
    tree = Tree(trees.arrays_only(concrete))
    ctx = root_context(stage, tree, jnp.zeros((), jnp.int32), {})
    values = {path: jnp.asarray(tree.leaves[path]) for path in ctx.leaves}
    masters = {
        path: placement.widen(values[path])
        for path, seed in _narrow_steps(stage, ctx).items()
        if seed is None
    }
    state = {"step": ctx.step} | buffers.mirrored(ctx, "master", masters)
    state |= stage.init(ctx.replace(params=values))
    return placement.beside(dict(sorted(state.items())), next(iter(values.values()), None))  # type: ignore[no-any-return]


def _zeros_if_abstract(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def update(
    stage: Stage, grads: PyTree, state: State, params: PyTree, extras: dict[str, Any]
) -> tuple[PyTree, State]:
    if not isinstance(state, Mapping) or "step" not in state:
        raise TypeError(
            f"state must be the dict that tx.init returned, but got a {type(state).__name__} "
            "with no 'step'. The order is tx.update(grads, state, params). "
            "gradtx.from_optax converts an Optax state."
        )
    if ALL_EXTRAS not in stage.extras:
        extras = {name: value for name, value in extras.items() if name in stage.extras}
    # A compiled step is of no use again if it holds tracers, or a function from the extras.
    compiles = not stage.call.holds_tracers and all(map(trees.is_array, jax.tree.leaves(extras)))
    run = _compiled_update if compiles else _update
    return run(stage, trees.arrays_only(grads), state, trees.arrays_only(params), extras)


def _update(
    stage: Stage, grads: PyTree, state: State, params: PyTree, extras: dict[str, Any]
) -> tuple[PyTree, State]:
    state = Entries(state)
    given = trees.flatten(grads)
    tree = Tree(grads if params is None else params)
    if params is not None:
        trees.match(tree.leaves, given, "gradient")
    ctx = root_context(stage, tree, jnp.asarray(state["step"]), extras)
    ctx = ctx.replace(leaves=_with_gradients(ctx, given))
    masters = trees.present(state["master"])
    if params is not None:
        ctx = ctx.replace(params=_Exact(tree.leaves, masters))

    inputs = {
        path: _if_live(leaf, placement.cast(given[path], leaf.dtype))
        for path, leaf in ctx.leaves.items()
    }
    narrow = {id(x): (x, given[p]) for p, x in inputs.items() if ctx.leaves[p].live is None}
    deltas, changes = stage.update(inputs, state, ctx.replace(narrow_inputs=narrow))
    deltas = one_tree(deltas, "The result of a transformation")
    deltas = {path: _if_live(leaf, deltas[path]) for path, leaf in ctx.leaves.items()}
    rounded, masters = _round(stage, deltas, masters, ctx)

    changes = {"step": next_step(ctx.step)} | changes | buffers.write(state, "master", masters)
    updates = [_final(rounded.get(path), g, tree.leaves.get(path)) for path, g in given.items()]
    return trees.unflatten(grads, updates), {**state, **conform(changes, state)}


_compiled_update = jax.jit(_update, static_argnums=0)


class _Exact(Leaves):
    """The parameters in full precision, each computed when a stage asks for it."""

    def __init__(self, params: Leaves, masters: Leaves) -> None:
        self.params, self.masters = params, masters

    def __missing__(self, path: str) -> Any:
        if path in self.masters:
            return rounding.exact_value(self.params[path], self.masters[path])
        return placement.widen(self.params[path])


def _with_gradients(ctx: Context, grads: Leaves) -> dict[str, Leaf]:
    has_started = functools.cache(lambda start: ctx.step >= start if start else None)
    return {
        path: dataclasses.replace(leaf, live=has_started(leaf.start)) if leaf.start else leaf
        for path, leaf in ctx.leaves.items()
        if grads.get(path) is not None and jax.typeof(grads[path]).dtype != jax.dtypes.float0
    }


def _if_live(leaf: Leaf, x: jax.Array) -> jax.Array:
    return x if leaf.live is None else jnp.where(leaf.live, x, 0)


def _round(stage: Stage, deltas: Leaves, masters: Leaves, ctx: Context) -> tuple[Leaves, Leaves]:
    """Rounds the steps of narrow parameters so that nothing is lost when the caller adds them."""
    narrow = _narrow_steps(stage, ctx)
    dithers = any(isinstance(each, Dithered) for each, _ in stage.walk(ctx))
    if masters.keys() & deltas.keys() or dithers:
        ctx.need_params("Rounding the update of a bfloat16 or float16 parameter")
    if ctx.params is None:
        return deltas, {}
    rounded, carried = dict(deltas), {}
    seeds = functools.cache(functools.partial(rounding.leaf_seeds, ctx.step))
    for path, seed in narrow.items():
        param = ctx.tree.leaves[path]
        if seed is None:
            master = buffers.need(masters, path, "master")
            rounded[path], carried[path] = rounding.with_master(deltas[path], param, master)
        else:
            rounded[path] = rounding.with_dither(deltas[path], param, seeds(seed)(path))
    return rounded, carried


def _final(update: Any, grad: Any, param: Any) -> Any:
    """The update as the caller gets it: zeros for a leaf that is left alone, if it can add them."""
    if update is not None:
        return placement.conform(update, param)
    if grad is None or jnp.issubdtype(jax.typeof(param).dtype, jax.dtypes.prng_key):
        return None
    if jax.typeof(param).dtype == jax.dtypes.float0:  # no parameters were given
        return jnp.zeros(jnp.shape(param), bool)
    return jnp.zeros_like(param)
