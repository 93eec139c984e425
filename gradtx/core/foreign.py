"""Any other `(init, update)` pair, such as Optax's, as a stage."""

import inspect
from typing import Any

import jax

from gradtx.core import placement, trees
from gradtx.core.driver import ALL_EXTRAS
from gradtx.core.stage import Context, Stage, State, Trait, one_tree


class Foreign(Stage):
    """Shows the pair wide trees, with `None` for the leaves that are not its business."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        # Optax's functions are closures: "scale_by_adam.<locals>.init_fn".
        makers = [
            getattr(f, "__qualname__", "").split(".<locals>")[0] for f in (tx.update, tx.init)
        ]
        usable = (n for n in makers if n.isidentifier() and n != "with_extra_args_support")
        self.name = next(usable, "foreign")
        kinds = inspect.signature(tx.update).parameters.values()
        self.extras = frozenset(
            ALL_EXTRAS if each.kind is each.VAR_KEYWORD else each.name
            for each in kinds
            if each.kind in (each.VAR_KEYWORD, each.KEYWORD_ONLY)
        )
        super().__init__(entries=[self.name], traits=Trait.OPAQUE | Trait.COSTLY)

    def _params(self, ctx: Context) -> Any:
        params = ctx.params
        if params is None:
            return None
        return ctx.tree.mirror({path: placement.widen(params[path]) for path in ctx.leaves})

    def init(self, ctx: Context) -> State:
        inner = self.tx.init(self._params(ctx))
        # A state that holds the parameters themselves could not be donated along with them.
        return {self.key(ctx, self.name): jax.tree.map(_fresh, inner)}

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        key = self.key(ctx, self.name)
        extras = {
            name: value for name, value in ctx.extras.items() if self.extras & {name, ALL_EXTRAS}
        }
        tree = ctx.tree.mirror(one_tree(updates, self))
        result, inner = self.tx.update(tree, state[key], self._params(ctx), **extras)
        return trees.present(result), {key: inner}

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _fresh(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf
