"""What every transformation is inside: a tree of stages, each with a scope in the parameters."""

import copy
import dataclasses
import enum
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

from jax.typing import DTypeLike

from gradtx.arguments.calls import Call
from gradtx.core.declarations import Buffer, Keyword, PerLeaf, Scalar
from gradtx.core.plan import Plan, Value
from gradtx.selectors import Tree
from gradtx.storage import keys
from gradtx.storage.compression import Compression
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import State, Store
from gradtx.trees import Leaves

if TYPE_CHECKING:
    from gradtx.core.context import Context

ALL_KEYWORDS = "*"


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
    POOLS = enum.auto()  # makes one step of several calls
    SEARCHES = enum.auto()  # looks for a step along the loss, whose gradient its input must be
    BOUNDS = enum.auto()  # shortens a step so that the parameters stay in a set
    REDIRECTS = enum.auto()  # adds the step to other weights than the parameters


class Stage:
    """A node of a composition. It names its entries in the state; names that repeat get numbers."""

    call: Call  # what built it
    shown: Call  # what it prints as
    per_leaf: Mapping[str, PerLeaf] = {}  # what it has to be told about each leaf, by name
    loss_scale: str | None = None  # the name of its scalar by which the caller multiplies the loss

    def __init__(
        self,
        *children: Stage,
        buffers: Mapping[str, object] | None = None,
        scalars: Mapping[str, object] | None = None,
        keywords: Iterable[str | Keyword] = (),
        traits: Trait = Trait.NONE,
        folders: Sequence[object] = (),
        entries: Iterable[str] = (),
    ) -> None:
        """Each child's keys go under its item of `folders`. `extra_state` makes the `entries`."""
        self.children, self.entries = children, tuple(entries)
        self.buffers = {n: _declared(Buffer, x) for n, x in (buffers or {}).items()}
        self.scalars = {n: _declared(Scalar, x) for n, x in (scalars or {}).items()}
        self._refuse_reserved_names()
        if any(each.holds in ("squares", None) for each in self.buffers.values()):
            traits |= Trait.SQUARES
        self.own_traits = self.traits = traits
        own_inputs = (x if isinstance(x, Keyword) else Keyword(x) for x in keywords)
        self.inputs: dict[str, Keyword] = {**child.inputs for child in children}
        self.inputs |= {each.name: each for each in own_inputs}  # all that is read under here
        conditions = (each.only_if for each in self.inputs.values() if each.only_if)
        self.keywords = frozenset([*self.inputs, *conditions])
        self.names: dict[str, Buffer | None] = {}  # all entries under here; None for no buffer
        self._renames: list[dict[str, str]] = []
        for index, child in enumerate(children):
            self._renames.append({})
            for name, buffer in child.names.items():
                here = self.renamed(name, buffer)
                here = keys.under(folders[index], here) if folders else here
                self._renames[index][name] = self._claim(here, buffer)
            self.traits |= child.traits
        own = dict.fromkeys([*self.scalars, *self.entries]) | self.buffers
        self.own_names = {name: self._claim(name, buffer) for name, buffer in own.items()}

    def _refuse_reserved_names(self) -> None:
        for name in [*self.buffers, *self.scalars]:
            if keys.Key.of(name).suffix or keys.Key.of(name).name in keys.RESERVED:
                raise ValueError(
                    f"A piece cannot keep an entry named {name!r}. gradtx itself uses "
                    f"{', '.join(keys.RESERVED)}, and names with a colon."
                )

    def _claim(self, name: str, buffer: Buffer | None) -> str:
        name = keys.unused(name, self.names)
        self.names[name] = buffer
        return name

    def renamed(self, name: str, buffer: Buffer | None) -> str:
        """The name here of the next child's entry."""
        return name

    def keys_of(self, index: int, own: Mapping[str, str]) -> dict[str, str]:
        """The state's keys for a child's entries, given those for this stage's."""
        return {name: own[here] for name, here in self._renames[index].items()}

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        """A child's `scope`, which starts with all the leaves of this stage's `own`."""
        return scope

    def descendants(self) -> Iterator[Stage]:
        """This stage and all under it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.descendants()

    def mark(self, scope: Scope, leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf | None]:
        """Changed `leaves`, which hold in the whole composition. `None` takes one out of it."""
        return {}

    def receive(self, gradients: Leaves, ctx: Context) -> Leaves:
        """Changes to the caller's gradients, made before any stage runs."""
        return {}

    def verify(self, state: State, scope: Scope) -> None:
        """Raises if a state is for another reading of the parameters than this stage's."""

    def extra_state(self, scope: Scope, params: Leaves) -> State:
        return {}

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        """Adds the stage's work to `plan`. By default that is its children's, in series."""
        for index in range(len(self.children)):
            value = scope.child(index).plan(plan, value)
        return value

    def __repr__(self) -> str:
        return repr(self.shown) if hasattr(self, "shown") else type(self).__name__


def _declared[T: (Buffer, Scalar)](kind: type[T], value: object) -> T:
    return value if isinstance(value, kind) else kind(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A stage at its place in a composition, for one parameter tree."""

    stage: Stage
    tree: Tree
    leaves: Mapping[str, Leaf]  # the ones that the stage works on
    dtype: DTypeLike  # of scalars in the state
    store: Store | None  # during `update`
    state_keys: Mapping[str, str]  # from the names in `stage.names` to keys of the state
    above: Scope | None = None  # the scope of the stage that holds this one
    keeps_params: bool = False  # whether the leaves stay parameters, and never packs or projections
    clock: str = keys.STEP  # the key of the step count that schedules read
    compression: Compression = Compression()  # noqa: RUF009
    spread: frozenset[str] = frozenset()  # the leaves whose buffers are split over all devices
    reshaped: bool = False  # whether a projection has given the leaves other shapes

    def replace(self, **changes: Any) -> Scope:
        return copy.replace(self, **changes)

    def only(self, paths: Set[str]) -> Scope:
        return self.replace(leaves={n: x for n, x in self.leaves.items() if x.members[0] in paths})

    def child(self, index: int) -> Scope:
        own = self.stage.keys_of(index, self.state_keys)
        child = self.replace(stage=self.stage.children[index], state_keys=own, above=self)
        return self.stage.enter(index, self, child)

    def root(self) -> Scope:
        return self.above.root() if self.above else self

    def walk(self) -> Iterator[Scope]:
        """This scope and all under it, in the order in which the stages run."""
        yield self
        for index in range(len(self.stage.children)):
            yield from self.child(index).walk()

    def plan(self, plan: Plan, value: Value) -> Value:
        return self.stage.plan(plan, value, self)

    def key(self, name: str) -> str:
        """The state's key for one of the stage's own entries."""
        return self.state_keys[self.stage.own_names[name]]

    def scalar_key(self, name: str) -> str:
        priority = self.stage.scalars[name].evaluate
        return self.key(name) if priority is None else keys.evaluation(self.key(name), priority)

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

    def refuse_shards(self) -> None:
        """Raises if the stage, which needs whole arrays, would get one device's part."""
        for leaf in self.leaves.values():
            leaf.refuse_shard(self.stage, needs_whole=True)
