"""Runs a composition on the user's trees."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import trees
from gradtx.core.context import Context, next_step
from gradtx.core.ending import plan_endings
from gradtx.core.execution import execute
from gradtx.core.gate import Gate
from gradtx.core.initial import initial_state
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.numerics import placement
from gradtx.selectors import Tree
from gradtx.storage.keys import MASTER, STEP
from gradtx.storage.leaves import Leaf, hold, zero_unless
from gradtx.storage.store import State, Store
from gradtx.storage.weights import Weights, initial_masters, is_low_precision
from gradtx.trees import Leaves, PyTree


def root_scope(stage: Stage, tree: Tree, store: Store | None = None) -> Scope:
    """The scope of a whole composition: every trainable leaf, as its stages have marked it."""
    leaves = {
        path: Leaf(
            jnp.shape(x),
            placement.wide(jax.typeof(x).dtype),
            (path,),
            undeclared=placement.varying_axes(x),
        )
        for path, x in tree.leaves.items()
        if trees.is_trainable(x)
    }
    reals = [jnp.dtype(jnp.float32), *{placement.real(leaf.dtype) for leaf in leaves.values()}]
    dtype, keys = max(reals, key=lambda each: each.itemsize), {name: name for name in stage.names}
    scope = Scope(stage, tree, dict(leaves), dtype, store, keys, keeps_params=True)
    for each in scope.walk():
        if marked := each.stage.mark(each, leaves):
            leaves = {path: leaf for path, x in leaves.items() if (leaf := marked.get(path, x))}
    return scope.replace(leaves=leaves)


def _steps(scope: Scope, ctx: Context | None) -> dict[str, Array | bool]:
    """The parameters whose update is a step: True, or a traced bool. With no `ctx`, may be one."""
    found: dict[str, Array | bool] = {}
    for each in scope.walk():
        stage = each.stage
        if not stage.own_traits & (Trait.STEPS | Trait.MAY_STEP):
            continue
        # A wrapper only predicts whether its children step. By now they have said so themselves.
        if ctx and stage.children:
            continue
        verdict: Array | bool = True
        if ctx and isinstance(stage, Rule) and Trait.STEPS not in stage.own_traits:
            for name in stage.with_role("multiplier")[:1]:
                verdict = jnp.asarray(ctx.at(each).value(stage.hyperparameters[name])) < 0
        for path in each.leaves:
            known = found.get(path, verdict)
            is_certain = known is True or verdict is True
            found[path] = is_certain or (known if known is verdict else known | verdict)
    return found


def init(stage: Stage, params: PyTree) -> State:
    def concrete(leaf: object) -> object:
        return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    tree = Tree(trees.arrays_only(jax.tree.map(concrete, params)))
    scope = root_scope(stage, tree)
    values = {path: placement.as_array(tree.leaves[path]) for path in scope.leaves}
    stepped = {path: scope.leaves[path] for path in _steps(scope, None)}
    state = {STEP: jnp.zeros((), jnp.int32)} | initial_masters(tree, values, stepped)
    state |= initial_state(scope.replace(keeps_params=False), values)
    LossScaling(scope, state)  # refuses two scales for one parameter
    return placement.beside(dict(sorted(state.items())), next(iter(values.values()), None))  # type: ignore[no-any-return]


def stand_in(stage: Stage, state: object, params: PyTree) -> State:
    """The state for a call that brings none, which is right only if the stage remembers nothing."""
    stages = list(stage.descendants())
    reports = sum(x.report and not callable(x.initial) for s in stages for x in s.scalars.values())
    rules = [each for each in stages if isinstance(each, Rule)]
    is_scheduled = any(callable(x) for rule in rules for x in rule.hyperparameters.values())
    is_stateless = not jax.tree.leaves(state) and len(stage.names) == reports and not is_scheduled
    if is_stateless and (fresh := init(stage, params))[MASTER] is None:
        return fresh
    raise TypeError(
        f"state must be the dict that tx.init returned, but got a {type(state).__name__} "
        "with no 'step'. The order is tx.update(grads, state, params). "
        "gradtx.from_optax converts an Optax state."
    )


def advance(
    stage: Stage,
    tree: Tree,
    given: Leaves,
    store: Store,
    has_params: bool,
    keywords: Mapping[str, object],
    gate: Gate,
    salt: Array | int = 0,
) -> tuple[Leaves, Context]:
    """The updates in full precision, and the root's context with the gate that the stages left."""
    trees.match(tree.leaves, given, "gradient")
    scope = root_scope(stage, tree, store)
    starts = {path: leaf.start for path, leaf in scope.leaves.items() if leaf.start}
    has_begun = {start: store.load(STEP) >= start for start in sorted({*starts.values()})}
    gate = gate.only_where({path: has_begun[start] for path, start in starts.items()})
    weights = Weights(tree.leaves if has_params else None, store)
    ctx = Context(scope, store, weights, keywords, gate, salt)
    gradients = _received({p: x for p, x in given.items() if trees.has_gradient(x)}, ctx)
    scope_of_packs = scope.replace(keeps_params=False)
    endings = functools.partial(plan_endings, scope_of_packs)
    deltas, gate = execute(gradients, ctx.at(scope_of_packs), endings)
    return {p: zero_unless(gate.trains.get(p), x) for p, x in deltas.items()}, ctx.at(scope, gate)


def _received(given: Leaves, ctx: Context) -> Leaves:
    """The true gradients, after the stages that replace them. All other stages see only these."""
    leaves, scopes = ctx.scope.leaves, list(ctx.scope.walk())

    def prepared(gradients: Leaves) -> Leaves:
        own = ((path, leaf) for path, leaf in leaves.items() if path in gradients)
        return {p: ctx.gate.zeroed(leaf, _as_gradient(gradients[p], leaf)) for p, leaf in own}

    for each in scopes:
        each.stage.verify(ctx.state.state, each)
    gradients = LossScaling(ctx.scope, ctx.state.state).unscaled(prepared(given))
    # A loss scale comes last, since it has to see an overflow in any gradient.
    for each in sorted(scopes, key=lambda each: bool(each.stage.loss_scale)):
        gradients |= prepared(each.stage.receive(gradients, ctx.at(each)))
    return gradients


def update(
    stage: Stage, grads: PyTree, state: State, params: PyTree, keywords: Mapping[str, object]
) -> tuple[PyTree, State]:
    given, store = trees.flatten(grads), Store(state)
    tree = Tree(params) if params is not None else _params_from(stage, grads, given, state)
    deltas, ctx = advance(stage, tree, given, store, params is not None, keywords, Gate())
    is_step = _steps(ctx.scope, ctx)
    updates = ctx.weights.rounded(deltas, ctx.scope.leaves, is_step, ctx.step)
    store.save(STEP, hold(ctx.gate.is_open, next_step(ctx.step), ctx.step))

    def final(path: str) -> PyTree:
        like: PyTree = tree.leaves.get(path)
        if path not in updates:
            return _no_update(given.get(path), like)
        # Without `params`, a leaf that has no master copy must be float32 or wider.
        like = placement.widen(like) if params is None and path in is_step else like
        return placement.conform(updates[path], like)

    shown = grads if updates.keys() <= given.keys() else tree.value
    return trees.unflatten(shown, map(final, trees.flatten(shown))), store.finish()


def projected(stage: Stage, state: State, params: PyTree, steps: Leaves) -> Leaves:
    """`steps`, as the composition's bounds would shorten them."""
    store, tree = Store(state), Tree(params)
    root = root_scope(stage, tree, store)
    ctx = Context(root, store, Weights(tree.leaves, store), {}, Gate())
    for scope in (each for each in root.walk() if Trait.BOUNDS in each.stage.own_traits):
        steps = (
            steps | execute({p: x for p, x in steps.items() if p in scope.leaves}, ctx.at(scope))[0]
        )
    return steps


def _params_from(stage: Stage, grads: PyTree, given: Leaves, state: State) -> Tree:
    """What stands for the parameters in a call without them: the gradients, with gaps filled."""
    filled = (key for key, buffer in stage.names.items() if buffer and not callable(buffer.initial))
    mirrors = [state[key] for key in filled if state.get(key) is not None]
    known = {path: x for mirror in mirrors for path, x in trees.present(mirror).items()}
    present = trees.present(grads)
    if known.keys() <= present.keys() and (
        not mirrors or given.keys() <= trees.flatten(mirrors[0]).keys()
    ):
        return Tree(grads)
    gaps = {
        path: jnp.zeros(x.shape, placement.wide(x.dtype))
        for path, x in known.items()
        if path not in present
    }
    return Tree(trees.replace(mirrors[0], gaps | present))


def _as_gradient(x: Array, leaf: Leaf) -> Array:
    """A low-precision gradient stays so until a rule reads it, or XLA would store a wide copy."""
    x = placement.on_device(x)
    return x if is_low_precision(x) and trees.is_trainable(x) else placement.cast(x, leaf.dtype)


def _no_update(grad: Array | None, param: Array | None) -> Array | None:
    """What a leaf that is left alone gets: zeros, if the caller can add them."""
    if (
        grad is None
        or param is None
        or jnp.issubdtype(jax.typeof(param).dtype, jax.dtypes.prng_key)
    ):
        return None
    if jax.typeof(param).dtype == jax.dtypes.float0:  # no parameters were given
        return jnp.zeros(jnp.shape(param), bool)
    return jnp.zeros_like(param)
