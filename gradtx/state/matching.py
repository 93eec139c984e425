"""Which entry of a saved state continues which entry of a new one, parameter by parameter.

Keys need not be equal: the names of groups may come and go. Those of a fork's branches may not,
since they tell what an entry means.
"""

import collections
import dataclasses
from collections.abc import Iterable

from gradtx.core.combinators import Fork
from gradtx.core.stage import Scope
from gradtx.storage import keys, layouts
from gradtx.storage.keys import Key
from gradtx.storage.store import State
from gradtx.wrappers.basis import InBasis
from gradtx.wrappers.caution import WRAPPED


@dataclasses.dataclass(eq=False)
class Place:
    """An entry of the new state."""

    key: str
    scope: Scope
    name: str  # the stage's own name for it
    anchor: Place | None = None  # for a count, the buffer whose steps it counts

    def __post_init__(self) -> None:
        above, scope = [], self.scope
        while scope.above:
            scope = scope.above
            above.append(scope.stage)
        branches = sum(isinstance(x, Fork) and WRAPPED not in x.branches for x in above)
        self.depth = branches + keys.depth(self.name)  # how many of its folders have a meaning
        self.is_projected = any(isinstance(x, InBasis) for x in above)
        self.folder = Key.of(self.key).folder

    def fits(self, key: str) -> bool:
        is_alike = keys.ending(key, self.depth) == keys.ending(self.key, self.depth)
        return key == self.key or (is_alike and not self.is_projected)

    def source_among(self, saved: Iterable[str]) -> str | None:
        """The same key, or else the only one that fits."""
        fitting = [key for key in saved if self.fits(key)]
        return self.key if self.key in fitting else fitting[0] if len(fitting) == 1 else None


class Matching:
    def __init__(self, saved: State, root: Scope) -> None:
        self.saved, self.root = saved, root
        self.buffers: list[Place] = []
        self.counts: list[Place] = []  # the scalars of which each parameter has its own
        self.shared: list[Place] = []
        for scope in root.walk():
            self._list(scope)
        self.keys = [key for key in saved if not keys.is_layout(key) and not keys.is_late(key)]
        names = {keys.ending(place.key, 0) for place in self.buffers}
        self.covered = {
            key: layouts.covered(saved, key, root.tree.leaves)
            for key in self.keys
            if keys.ending(key, 0) in names
        }
        self.sources: dict[Place, dict[str, str]] = collections.defaultdict(dict)
        for path in root.leaves:
            self._match(path)

    def _list(self, scope: Scope) -> None:
        own = [Place(scope.key(name), scope, name) for name in scope.stage.buffers]
        self.buffers += own
        extra = (Place(scope.key(name), scope, name) for name in scope.stage.entries)
        self.shared += [place for place in extra if not keys.is_layout(place.key)]
        for name, scalar in scope.stage.scalars.items():
            place = Place(scope.scalar_key(name), scope, name)
            (self.shared if scalar.shared else self.counts).append(place)
            before = [each for each in self.buffers if each.folder == place.folder]
            place.anchor = own[0] if own else before[-1] if before else None

    def count_for(self, count: Place, source: str) -> str:
        """The saved key of a count, given that of its buffer."""
        return keys.changed(count.key, folder=Key.of(source).folder)

    def _match(self, path: str) -> None:
        places = [place for place in self.buffers if path in place.scope.leaves]
        held = [key for key, paths in self.covered.items() if path in paths]
        free = [key for key in held if all(place.key != key for place in places)]
        found = {x: x.source_among([x.key] if x.key in held else free) for x in places}
        claims = collections.Counter(found.values())
        fresh: list[Place] = []
        for place, source in found.items():
            if source and claims[source] == 1 and self._keeps_meaning(place, source, fresh):
                self.sources[place][path] = source
            else:
                fresh.append(place)

    def _keeps_meaning(self, place: Place, source: str, fresh: list[Place]) -> bool:
        """Not in another basis, nor without its count, nor if a new stage rescales its input."""
        if place.is_projected != (keys.companion(source, keys.BASIS) in self.saved):
            return False
        counts = (self.count_for(each, source) for each in self.counts if each.anchor is place)
        if any(key not in self.saved for key in counts):
            return False
        if place.scope.stage.buffers[place.name].holds == "parameters":
            return True
        return not any(
            each.scope.stage.buffers[each.name].holds != "gradients"
            and not each.scope.stage.buffers[each.name].report
            and each.scope.stage is not place.scope.stage
            and not (each.depth and place.depth and each.folder != place.folder)
            for each in fresh
        )
