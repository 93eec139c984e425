"""Any other `(init, update)` pair, such as Optax's, as a stage."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradtx import trees
from gradtx.core.runner import Runner
from gradtx.core.stage import ALL_KEYWORDS, Scope, Trait
from gradtx.core.whole import WholeTreeStage
from gradtx.numerics import placement
from gradtx.storage.foreign import copied, counts_in, owners_in
from gradtx.storage.leaves import both, hold, zero_unless
from gradtx.storage.store import State
from gradtx.trees import Leaves

# Optax's own transformations that return a direction. Any other pair may return a step.
_DIRECTIONS = re.compile(
    r"clip\w*|\w+_clip|identity|trace|ema|zero_nans|centralize|add_noise|add_decayed_weights"
    r"|scale_by_(?!schedule|learning_rate|\w+_linesearch)\w+"
)


class Foreign(WholeTreeStage):
    """Shows the pair wide trees, with `None` for the leaves that are not its business."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        # Optax's functions are closures: "scale_by_adam.<locals>.init_fn".
        makers = [
            getattr(f, "__qualname__", "").split(".<locals>")[0] for f in (tx.update, tx.init)
        ]
        usable = (n for n in makers if n.isidentifier() and n != "with_extra_args_support")
        self.name = next(usable, "foreign")
        keywords = [
            ALL_KEYWORDS if each.kind is each.VAR_KEYWORD else each.name
            for each in list(inspect.signature(tx.update).parameters.values())[2:]
            if each.name != "params" and each.kind is not each.VAR_POSITIONAL
        ]
        is_optax = str(getattr(tx.update, "__module__", "")).startswith("optax.")
        step = Trait.NONE if is_optax and _DIRECTIONS.fullmatch(self.name) else Trait.MAY_STEP
        traits = Trait.OPAQUE | Trait.COSTLY | step
        # A function named like one of gradtx's own entries must not take its key.
        self.name += "_state" if self.name in ("step", "master") else ""
        super().__init__(entries=[self.name], keywords=keywords, traits=traits)

    def extra_state(self, scope: Scope, params: Mapping[str, Any]) -> State:
        wide = {path: placement.widen(placement.on_device(params[path])) for path in scope.leaves}
        inner = copied(self.tx.init(scope.tree.mirror(wide)))
        state = {scope.key(self.name): inner}
        for start in {leaf.start for leaf in scope.leaves.values()} - {0}:
            if counts := counts_in(inner, scope.leaves):
                state[f"{scope.key(self.name)}:from_{start}"] = copied(counts)
        return state

    def update(self, updates: Leaves, runner: Runner) -> Leaves:
        scope, key = runner.scope, runner.scope.key(self.name)
        if any(leaf.first_layer is not None for leaf in scope.leaves.values()):
            raise ValueError(f"{self} is not gradtx's, so it cannot update one layer at a time.")
        if scope.complete and not updates:
            return {}
        old, live = runner.state.load(key), {p: runner.live[p] for p in updates if p in runner.live}
        absent = scope.leaves.keys() - updates.keys()
        owners = owners_in(old, scope.leaves) if live or absent else {}
        live |= dict.fromkeys(absent & set(owners.values()), jnp.array(False))
        shown = {
            path: zero_unless(
                live.get(path), placement.widen(updates.get(path, scope.tree.leaves[path]))
            )
            for path in scope.leaves
            if path in updates or path in live
        }
        params = None if runner.weights.params is None else scope.tree.mirror(runner.params(shown))
        keywords = {n: x for n, x in runner.keywords.items() if self.keywords & {n, ALL_KEYWORDS}}

        def run(state: Any) -> tuple[Leaves, Any]:
            result, new = self.tx.update(scope.tree.mirror(shown), state, params, **keywords)
            return trees.present(result), new

        result, new = run(old)
        kept: Leaves = {}
        for start in sorted({leaf.start for leaf in scope.leaves.values()} - {0}):
            # Parameters that start late run on their own copy of the counts.
            if counts_in(old, scope.leaves):
                late = [path for path, leaf in scope.leaves.items() if leaf.start == start]
                counts = runner.state.load(f"{key}:from_{start}")
                its_result, its_new = run(trees.replace(old, counts))
                result |= {path: its_result[path] for path in late if path in shown}
                kept |= {n: x for n, x in trees.present(its_new).items() if owners.get(n) in late}
                has_started = both(runner.go, runner.state.load("step") >= start)
                runner.state.save(
                    f"{key}:from_{start}",
                    hold(has_started, counts_in(its_new, scope.leaves), counts),
                )
        if live:
            now, before = trees.present(new) | kept, trees.present(old)
            new = trees.replace(
                new, {n: hold(live.get(p), now[n], before[n]) for n, p in owners.items()}
            )
        runner.state.save_foreign(key, hold(runner.go, new, old))
        return {path: result[path] for path in updates}

    def __repr__(self) -> str:
        return f"<{self.name}>"
