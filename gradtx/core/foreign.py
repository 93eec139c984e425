"""Any other `(init, update)` pair, such as Optax's, as a stage."""

import functools
import re
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import trees
from gradtx.arguments.calls import signature
from gradtx.core.context import Context
from gradtx.core.execution import WholeTreeStage
from gradtx.core.gate import Gate
from gradtx.core.stage import ALL_KEYWORDS, Scope, Trait
from gradtx.numerics import placement
from gradtx.storage import keys
from gradtx.storage.foreign import combines_elements, copied, counted_together, owners_in
from gradtx.storage.leaves import hold, zero_unless
from gradtx.storage.store import State
from gradtx.trees import Leaves, PyTree

# Optax's own transformations that return a direction. Any other pair may return a step.
_DIRECTIONS = re.compile(
    r"clip\w*|\w+_clip|identity|trace|ema|zero_nans|centralize|add_noise|add_decayed_weights"
    r"|scale_by_(?!schedule|learning_rate|\w+_linesearch)\w+"
)


class Foreign(WholeTreeStage):
    """Shows the pair wide trees, with `None` for the leaves that are not its business."""

    def __init__(self, tx: PyTree) -> None:
        self.tx = tx
        # Optax's functions are closures: "scale_by_adam.<locals>.init_fn".
        makers = [
            getattr(f, "__qualname__", "").split(".<locals>")[0] for f in (tx.update, tx.init)
        ]
        usable = (n for n in makers if n.isidentifier() and n != "with_extra_args_support")
        self.name = next(usable, "foreign")
        keywords = [
            ALL_KEYWORDS if each.kind is each.VAR_KEYWORD else each.name
            for each in list(signature(tx.update).parameters.values())[2:]
            if each.name != "params" and each.kind is not each.VAR_POSITIONAL
        ]
        is_optax = str(getattr(tx.update, "__module__", "")).startswith("optax.")
        step = Trait.NONE if is_optax and _DIRECTIONS.fullmatch(self.name) else Trait.MAY_STEP
        traits = Trait.OPAQUE | Trait.COSTLY | step
        # A function named like one of gradtx's own entries must not take its key.
        self.name += "_state" if self.name in keys.RESERVED else ""
        super().__init__(entries=[self.name], keywords=keywords, traits=traits)

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        wide = {path: placement.widen(placement.on_device(params[path])) for path in scope.leaves}
        inner, key = copied(self.tx.init(scope.tree.mirror(wide))), scope.key(self.name)
        late = {path for path, leaf in scope.leaves.items() if leaf.start}
        self._refuse_shared_count(inner, scope, late, "are unfrozen late")
        return {key: inner} | keys.marks(key, "private")

    def _refuse_shared_count(self, state: PyTree, scope: Scope, paths: Set[str], why: str) -> None:
        if paths and (paths := paths & counted_together(state, scope.leaves)):
            raise ValueError(
                f"{self} keeps one count for all parameters, so its bias correction would be wrong "
                f"for {trees.listed(paths)}, which {why}. Use gradtx's own pieces there. Or, for "
                "a parameter that never trains, use gradtx.freeze."
            )

    def execute(self, updates: Leaves, ctx: Context) -> tuple[Leaves, Gate]:
        scope, key = ctx.scope, ctx.scope.key(self.name)
        old, absent = ctx.state.load(key), scope.leaves.keys() - updates.keys()
        self._refuse_shared_count(old, scope, absent, "have no gradient")
        self._refuse_shared_count(old, scope, ctx.gate.trains.keys(), "may skip steps")
        trains: dict[str, Array] = {p: x for p, x in ctx.gate.trains.items() if p in updates}
        owners = owners_in(old, scope.leaves) if trains or absent else {}
        trains |= dict.fromkeys(absent & set(owners.values()), jnp.array(False))
        inputs = {p: updates.get(p, scope.tree.leaves[p]) for p in updates.keys() | trains.keys()}
        shown = {p: zero_unless(trains.get(p), placement.widen(inputs[p])) for p in sorted(inputs)}
        params = None if ctx.weights.params is None else scope.tree.mirror(ctx.params(shown))
        keywords = {n: x for n, x in ctx.keywords.items() if self.keywords & {n, ALL_KEYWORDS}}
        update = functools.partial(self.tx.update, **keywords)
        if any(leaf.shards or leaf.undeclared for leaf in scope.leaves.values()) and (
            combines_elements(jax.make_jaxpr(update)(scope.tree.mirror(shown), old, params).jaxpr)
        ):
            scope.refuse_shards()
        result, new = update(scope.tree.mirror(shown), old, params)
        if trains:
            now, before = trees.present(new), trees.present(old)
            held = {
                name: hold(trains.get(p), now[name], before[name]) for name, p in owners.items()
            }
            new = trees.replace(new, held)
        ctx.state.save_foreign(key, hold(ctx.gate.is_open, new, old))
        return {p: x for p, x in trees.present(result).items() if p in updates}, ctx.gate

    def __repr__(self) -> str:
        return f"<{self.name}>"
