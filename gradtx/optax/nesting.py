"""How Optax would nest the state of a composition, and which of its names Optax knows."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import gradtx
from gradtx.core.foreign import Foreign
from gradtx.core.rules import Rule
from gradtx.core.stage import Stage
from gradtx.wrappers.hyperparameters import Injected


class Nesting(NamedTuple):
    form: Literal["chain", "whole", "part"] = "whole"  # a whole has one part: itself
    keys: frozenset[str] = frozenset()  # of the stage's entries
    children: tuple["Nesting", ...] = ()  # of a chain or a wrapper
    foreign: str | None = None  # the one entry of an Optax stage
    users: frozenset[str] = frozenset()  # the keys that a user's own piece chose
    scheduled: frozenset[str] = frozenset()  # as `set_hyperparams` would name them

    def under(self, prefix: str) -> "Nesting":
        """The nesting of one group."""

        def inside(names: frozenset[str]) -> frozenset[str]:
            return frozenset(x.removeprefix(prefix) for x in names if x.startswith(prefix))

        return Nesting(users=inside(self.users), scheduled=inside(self.scheduled))


@gradtx.piece
def summed(tx: Any, count: Any) -> Any:
    """`tx` on the sum of `count` gradients, given their mean. Optax nests no chain here."""
    return gradtx.chain(gradtx.scale(count), tx)


def nesting_of(stage: Stage, keys: Mapping[str, str]) -> Nesting:
    """`keys` leads from the stage's own names for its entries to those in the whole state."""
    if isinstance(stage, Foreign):
        return Nesting(keys=frozenset(keys.values()), foreign=keys[stage.name])
    below = [nesting_of(child, stage.keys_of(at, keys)) for at, child in enumerate(stage.children)]
    made_by = getattr(getattr(stage, "call", None), "function", None)
    if made_by is summed:
        return below[-1]
    nests = made_by in (gradtx.chain, gradtx.masked) or isinstance(stage, gradtx.Wrapper | Injected)
    author = stage.function if isinstance(stage, Rule) else type(stage)
    is_ours = str(getattr(author, "__module__", "")).startswith("gradtx.")
    users = [] if is_ours else [keys[name] for name in stage.own_names.values()]
    scheduled = []
    if isinstance(stage, Injected):
        prefix = keys[stage.own_names["hyperparams"]].removesuffix("hyperparams")
        scheduled = [prefix + name for name in stage.shown_schedules]
    return Nesting(
        form="chain" if made_by is gradtx.chain else "whole",
        keys=frozenset(keys.values()),
        children=tuple(below) if nests else (),
        users=frozenset(users).union(*(each.users for each in below)),
        scheduled=frozenset(scheduled).union(*(each.scheduled for each in below)),
    )
