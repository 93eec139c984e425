"""What every transformation is inside: a tree of stages, each with a scope in the parameters."""

import dataclasses
import enum
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from gradtx.arguments.calls import Call
from gradtx.core.declarations import Buffer, PerLeaf, Scalar
from gradtx.core.plan import Plan, Value
from gradtx.selectors import Tree
from gradtx.storage.compression import Compression
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import Store

METRICS = (
    "learning_rate",
    "grad_norm",
    "loss_scale",
    "plateau_scale",
    "skipped_steps",
    "skipped_spikes",
)
_RESERVED = ("step", "master", "packs", "hyperparams")
ALL_KEYWORDS = "*"


def entry_name(key: str) -> str:
    """A key without its groups, and without the number that a repeated stage gets."""
    return re.sub(r".*/|_\d+$", "", key)


class Trait(enum.Flag):
    """What the stages around a stage need to know about it, gathered from its declarations."""

    NONE = 0
    STEPS = enum.auto()  # turns a direction into a step that is added to the parameters
    MAY_STEP = enum.auto()  # has not said whether it does, or does so on some steps only
    DECAYS = enum.auto()  # adds weight decay that a later stage has to turn into a step
    SQUARES = enum.auto()  # keeps squares of its input, or may
    GATES = enum.auto()  # takes a step on some calls only
    COSTLY = enum.auto()  # is worth a branch to skip
    SHAPED = enum.auto()  # treats a leaf as a whole, not element by element
    WHITENS = enum.auto()  # raises a matrix's small singular values, and any noise with them
    OPAQUE = enum.auto()  # needs the user's own tree, and keeps state that gradtx cannot see into


class Stage:
    """A node of a composition. It names its entries in the state; names that repeat get numbers."""

    call: Call  # what built it
    shown: Call  # what it prints as
    per_leaf: Mapping[str, PerLeaf] = {}  # what it has to be told about each leaf, by name

    def __init__(
        self,
        *children: "Stage",
        buffers: Mapping[str, Any] | None = None,
        scalars: Mapping[str, Any] | None = None,
        keywords: Iterable[str] = (),
        traits: Trait = Trait.NONE,
        prefixes: Sequence[str] | None = None,
        entries: Iterable[str] = (),
    ) -> None:
        """`entries` are those that the stage makes for itself, in `extra_state`."""
        self.children, self.entries = children, tuple(entries)
        self.buffers = {n: _declared(Buffer, x) for n, x in (buffers or {}).items()}
        self.scalars = {n: _declared(Scalar, x) for n, x in (scalars or {}).items()}
        self._refuse_reserved_names()
        if any(each.holds in ("squares", None) for each in self.buffers.values()):
            traits |= Trait.SQUARES
        self.own_traits = self.traits = traits
        self.keywords: frozenset[str] = frozenset(keywords).union(
            *(child.keywords for child in children)
        )
        self.names: dict[str, Buffer | None] = {}  # all entries under here; None for no buffer
        self._renames: list[dict[str, str]] = []
        for child, prefix in zip(children, prefixes or [""] * len(children), strict=True):
            claim = (self._claim(prefix + self.renamed(n, b), b) for n, b in child.names.items())
            self._renames.append(dict(zip(child.names, claim, strict=True)))
            self.traits |= child.traits
        own = dict.fromkeys([*self.scalars, *self.entries]) | self.buffers
        self.own_names = {name: self._claim(name, buffer) for name, buffer in own.items()}

    def _refuse_reserved_names(self) -> None:
        for name in [*self.buffers, *self.scalars]:
            taken = _RESERVED + (METRICS if name in self.buffers else ())
            if ":" in name or entry_name(name) in taken:
                raise ValueError(
                    f"A piece cannot keep an entry named {name!r}. gradtx itself uses "
                    f"{', '.join(taken)}, and names with a colon."
                )

    def _claim(self, name: str, buffer: Buffer | None) -> str:
        stem, number = re.sub(r"_\d+$", "", name), 1
        while name in self.names:
            number += 1
            name = f"{stem}_{number}"
        self.names[name] = buffer
        return name

    def renamed(self, name: str, buffer: Buffer | None) -> str:
        """The name here of the next child's entry."""
        return name

    def keys_of(self, index: int, keys: Mapping[str, str]) -> dict[str, str]:
        """The state's keys for a child's entries, given those for this stage's."""
        return {name: keys[here] for name, here in self._renames[index].items()}

    def enter(self, index: int, scope: "Scope") -> "Scope":
        """The scope of a child, given one that covers all of this stage's leaves."""
        return scope

    def descendants(self) -> Iterator["Stage"]:
        """This stage and all under it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.descendants()

    def mark(
        self, scope: "Scope", leaves: Mapping[str, Leaf]
    ) -> Mapping[str, Mapping[str, Any] | None]:
        """Changes to `Leaf`s that hold in the whole composition. `None` takes a leaf out of it."""
        return {}

    def receive(self, gradients: Mapping[str, Any], ctx: Any) -> Mapping[str, Any]:
        """Changes to the caller's gradients, made before any stage runs and outside every gate."""
        return {}

    def verify(self, state: Mapping[str, Any], scope: "Scope") -> None:
        """Raises if a state is for another reading of the parameters than this stage's."""

    def extra_state(self, scope: "Scope", params: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def plan(self, plan: Plan, value: Value, scope: "Scope") -> Value:
        """Adds the stage's work to `plan`. By default that is its children's, in series."""
        for index in range(len(self.children)):
            value = scope.child(index).plan(plan, value)
        return value

    def __repr__(self) -> str:
        return repr(self.shown) if hasattr(self, "shown") else type(self).__name__


def _declared(kind: type[Any], value: Any) -> Any:
    return value if isinstance(value, kind) else kind(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A stage at its place in a composition, for one parameter tree."""

    stage: Stage
    tree: Tree
    leaves: Mapping[str, Leaf]  # the ones that the stage works on
    dtype: Any  # of scalars in the state
    store: Store | None  # during `update`
    keys: Mapping[str, str]  # from the names in `stage.names` to keys of the state
    above: Any = None  # the scope of the stage that holds this one
    keeps_params: bool = False  # whether the leaves stay parameters, and never packs or projections
    clock: str = "step"  # the key of the step count that schedules read
    compression: Compression = Compression()  # noqa: RUF009
    reshaped: bool = False  # whether a projection has given the leaves other shapes
    # If the update covers some layers only: from a statistic of those to the statistic of all.
    complete: Callable[[str, str | None, Any], Any] | None = None

    def replace(self, **changes: Any) -> "Scope":
        return dataclasses.replace(self, **changes)

    def only(self, paths: Set[str]) -> "Scope":
        return self.replace(leaves={n: x for n, x in self.leaves.items() if x.members[0] in paths})

    def child(self, index: int) -> "Scope":
        keys = self.stage.keys_of(index, self.keys)
        child = self.replace(stage=self.stage.children[index], keys=keys, above=self)
        return self.stage.enter(index, child)

    def walk(self) -> Iterator["Scope"]:
        """This scope and all under it, in the order in which the stages run."""
        yield self
        for index in range(len(self.stage.children)):
            yield from self.child(index).walk()

    def plan(self, plan: Plan, value: Value) -> Value:
        return self.stage.plan(plan, value, self)

    def key(self, name: str) -> str:
        """The state's key for one of the stage's own entries."""
        return self.keys[self.stage.own_names[name]]

    def scalar_key(self, name: str) -> str:
        priority = self.stage.scalars[name].evaluate
        return self.key(name) + ("" if priority is None else f":eval_{priority}")

    def mirrors(self, name: str) -> bool:
        """Whether a buffer has its parameters' shapes, and so their tree."""
        return not (self.reshaped or callable(self.stage.buffers[name].initial))

    def facts(self) -> Mapping[str, Mapping[str, Hashable]]:
        """What each `PerLeaf` of the stage says, by its name and then by leaf."""
        paths = tuple(leaf.members[0] for leaf in self.leaves.values())

        def said(each: PerLeaf) -> Mapping[str, Hashable]:
            found = self.tree.once((each, paths), lambda: each.choose(self.tree, paths))
            return {name: found[leaf.members[0]] for name, leaf in self.leaves.items()}

        return {name: said(each) for name, each in self.stage.per_leaf.items()}

    def refuse_parts(self, needs_shape: bool) -> None:
        """Raises if the stage would take a part of an array for the whole of it."""
        parts = {name: leaf for name, leaf in self.leaves.items() if leaf.is_part}
        facts = self.facts() if parts else {}
        for name, leaf in parts.items():
            apart = [
                each.keeps_layers_apart(facts[keyword][name], len(leaf.shape))
                for keyword, each in self.stage.per_leaf.items()
            ]
            leaf.refuse_part(self.stage, needs_shape, layers_apart=bool(apart) and all(apart))
