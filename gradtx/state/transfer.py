"""Moving the entries of one gradtx state into another."""

import fnmatch
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import trees
from gradtx.arguments.checks import MAX_STEP
from gradtx.core.rules import Rule
from gradtx.core.stage import Scope
from gradtx.numerics.placement import on_host
from gradtx.selectors import Tree
from gradtx.state.formats import upgraded, with_momentum_of_steps
from gradtx.state.matching import Matching, Place
from gradtx.state.projections import on_shorter_sides
from gradtx.storage import keys, layouts, vectors
from gradtx.storage.codecs import Slot
from gradtx.storage.keys import MASTER, STEP, Key
from gradtx.storage.store import State
from gradtx.trees import PyTree
from gradtx.wrappers.groups import OwnClock
from gradtx.wrappers.hyperparameters import Injected


def moved(
    saved: State,
    root: Scope,
    fresh: State,
    drop: bool | str | Iterable[str],
    rename: Mapping[str, str],
    hyperparams: str | None,
) -> State:
    """The `fresh` state of the composition at `root`, holding all that it can of `saved`."""
    if unknown := rename.keys() - saved.keys():
        raise ValueError(f"rename names {trees.listed(unknown)}, which the state does not have.")
    saved = keys.renamed(upgraded(saved), rename)
    saved = on_shorter_sides(with_momentum_of_steps(saved, root, fresh), root, fresh)
    move = _Move(saved, fresh, root)
    for scope in root.walk() if not drop else ():
        scope.stage.verify(saved, scope)
    move.buffers()
    move.counts()
    move.others(hyperparams)
    allowed = ["*"] if drop is True else [drop] if isinstance(drop, str) else list(drop or ())
    lost = {
        k: x for k, x in move.lost().items() if not any(fnmatch.fnmatchcase(k, g) for g in allowed)
    }
    if lost:
        raise ValueError(_listing(lost, move.new))
    _refuse_finished_schedule(saved, root)
    return move.new


def _refuse_finished_schedule(saved: State, root: Scope) -> None:
    """A schedule counts from the start of the run, so one that was meant to start now is over."""
    for scope in root.walk():
        if not isinstance(rule := scope.stage, Rule) or not rule.with_role("learning_rate"):
            continue
        schedule = rule.hyperparameters[rule.with_role("learning_rate")[0]]
        last = jax.tree.leaves(saved.get(scope.key("learning_rate")))
        step = int(on_host(jax.tree.leaves(saved.get(scope.clock, saved[STEP]))[0]))
        if not (callable(schedule) and step and last and on_host(last[0]) > 0):
            continue
        if not any(
            schedule(jnp.int32(each))
            for each in (step - 1, step, min(2 * step, MAX_STEP), MAX_STEP)
        ):
            raise ValueError(
                f"The run is at step {step}, and by then the learning rate {schedule!r} has fallen "
                f"to 0. To start it now, use join_schedules([the old one, this one], [{step}])."
            )


def _listing(lost: Mapping[str, set[str]], new: State) -> str:
    rows = "".join(
        f"\n    {key!r}" + (f", for {trees.listed(paths, 4)}" if paths else "")
        for key, paths in sorted(lost.items())
    )
    stems = {keys.of_steps(keys.changed(key, number="")): key for key in lost}
    hint = "".join(
        f"If the saved {key!r} came after the learning rate too, as it does when gradtx 0.2 ran "
        f"this same optimizer, keep it with rename={{{key!r}: {late!r}}}. "
        for late, key in stems.items()
        if late in new
    )
    return (
        f"The new transformation has no place in which these keep their meaning:{rows}\n"
        f"{hint}To go on without them, give drop=True, or list the keys."
    )


class _Move:
    """Fills `new` from `saved`, and notes what it has used."""

    def __init__(self, saved: State, new: State, root: Scope) -> None:
        _check_numbering(saved, new)
        self.saved, self.new, self.root = saved, dict(new), root
        self.params, self.matching = root.tree.leaves, Matching(saved, root)
        self.used: dict[str, set[str]] = {}  # by key, the arrays of it that were carried
        self.taken: set[str] = set()  # the keys that were carried whole
        self._fill(STEP, saved[STEP], STEP)

    def _expanded(self, state: State, key: str) -> dict[str, Slot]:
        return layouts.expand(state, key, self.params)

    def _put(self, key: str, slots: Mapping[str, Slot]) -> None:
        fresh = self._expanded(self.new, key)
        for path, slot in slots.items():
            if path in fresh and slot.shape != fresh[path].shape:
                raise ValueError(
                    f"The old state's {key!r} has shape {slot.shape} at {path!r}, "
                    f"but the new one needs {fresh[path].shape}."
                )
        self.new |= layouts.contract(self.new, key, fresh | dict(slots))

    def _fill(self, key: str, value: PyTree, source: str) -> None:
        """Carries an entry as it is, so far as the new one has the same arrays."""
        slots = {path: Slot(x) for path, x in trees.present(value).items()}
        self.used.setdefault(source, set()).update(slots.keys() & trees.present(self.new[key]))
        self._put(key, slots)

    def buffers(self) -> None:
        masters = self._expanded(self.saved, MASTER)
        self.used[MASTER] = masters.keys() & trees.present(self.new[MASTER]).keys()
        self._put(MASTER, masters)
        for place in self.matching.buffers:
            sources, fresh = self.matching.sources[place], self._expanded(self.new, place.key)
            slots = {}
            for source in sorted(set(sources.values())):
                for path, slot in self._expanded(self.saved, source).items():
                    if (
                        path in fresh
                        and sources.get(layouts.owner(path, self.params) or "") == source
                    ):
                        slots[path] = slot
                        self.used.setdefault(source, set()).add(path)
            self._put(place.key, slots)

    def counts(self) -> None:
        """A parameter's count goes with its buffer, or, if there is none, with its other state."""
        known = {path for sources in self.matching.sources.values() for path in sources}
        stateful = {path for place in self.matching.buffers for path in place.scope.leaves}
        for place in self.matching.counts:
            if place.anchor:
                anchors = self.matching.sources[place.anchor].items()
                sources = {path: self.matching.count_for(place, key) for path, key in anchors}
            else:
                key = place.source_among(self.matching.keys)
                paths = (p for p in place.scope.leaves if p in known or p not in stateful)
                sources = dict.fromkeys(paths, key) if key else {}
            self._carry_count(place, sources)

    def _carry_count(self, place: Place, sources: Mapping[str, str]) -> None:
        own = vectors.own_positions(place.key, self.new) or self.root.tree.positions
        carried = {
            name: on_host(x).copy() for name, x in trees.present(self.new[place.key]).items()
        }
        found: dict[str, dict[str, np.ndarray]] = {}
        for path, key in sources.items():
            late = keys.late(key, place.scope.leaves[path].start)  # formats 1 and 2
            key = late if late in self.saved else key
            if key not in found:
                found[key] = jax.tree.map(on_host, trees.present(self.saved[key]))
            for name, x in found[key].items():
                if not x.ndim or path in (positions := self._positions(len(x), key)):
                    carried[name][own[path]] = x[positions[path]] if x.ndim else x
        self.taken |= found.keys() | {place.key, *sources.values()}
        self._put(place.key, {name: Slot(x) for name, x in carried.items()})

    def _positions(self, length: int, key: str) -> Mapping[str, int]:
        """Where each parameter stands in the saved state's vectors, which follow its own tree."""

        def find() -> Mapping[str, int]:
            mirrored = [
                p for p in self.matching.buffers if p.scope.mirrors(p.name) and not p.is_projected
            ]
            sources = sorted({*self.matching.sources[place].values() for place in mirrored})
            for mirror in (self.saved[key] for key in sources if self.saved[key] is not None):
                if len(positions := Tree(mirror).positions) == length:
                    return positions
            if length != len(self.root.tree.positions):
                raise ValueError(f"The saved {key!r} is for another parameter tree than this one.")
            return self.root.tree.positions

        short = vectors.own_positions(key, self.saved)
        return self.root.tree.once((_Move, length), find) if short is None else short

    def others(self, hyperparams: str | None) -> None:
        free = [key for key in self.matching.keys if key not in self.new]
        for place in self.matching.shared:
            source = place.source_among([place.key] if place.key in self.saved else free)
            if isinstance(place.scope.stage, OwnClock):  # a new one starts where the run stands
                clocks = (place.key, place.scope.clock, STEP)
                source = next(key for key in clocks if key in self.saved)
            if source and isinstance(place.scope.stage, Injected):
                self._hyperparameters(place, source, hyperparams)
            elif source:
                self._fill(place.key, self.saved[source], source)

    def _hyperparameters(self, place: Place, source: str, choice: str | None) -> None:
        saved, new = (
            jax.tree.map(on_host, trees.present(x))
            for x in (self.saved[source], self.new[place.key])
        )
        differing = [n for n in saved if n in new and not np.isclose(saved[n], new[n], 1e-6, 0)]
        if differing and choice is None:
            values = ", ".join(f"{n} is {saved[n]:g} there and {new[n]:g} here" for n in differing)
            raise ValueError(
                f"The saved state and the new transformation disagree: {values}. "
                "Choose with hyperparams='saved' or hyperparams='new'."
            )
        if choice == "new":
            self.taken.add(source)
        else:
            self._fill(place.key, self.saved[source], source)

    def lost(self) -> dict[str, set[str]]:
        """By key, the parameters for which something was not carried. For a scalar, none."""
        lost, step = {}, on_host(jax.tree.leaves(self.saved[STEP])[0])
        for key in self.saved:
            if (
                keys.is_layout(key)
                or key in self.taken
                or keys.purpose_of(key, self.saved) == "report"
            ):
                continue
            left = self._expanded(self.saved, key).keys() - self.used.get(key, set())
            is_clock = Key.of(key).name == STEP
            if left and not (is_clock and on_host(jax.tree.leaves(self.saved[key])[0]) == step):
                owners = {layouts.owner(path, self.params) or path for path in left}
                lost[key] = owners - {trees.ROOT}
        return lost


def _check_numbering(old: State, new: State) -> None:
    for key in sorted(old.keys() ^ new.keys()):
        stem = keys.changed(key, number="")
        is_pair = stem != key and stem in old and stem in new and not keys.is_layout(key)
        if is_pair and keys.purpose_of(stem, old) != "report" and keys.of_steps(stem) not in new:
            raise ValueError(
                f"The two states have different numbers of {stem!r} entries, so it is not clear "
                "which is which. Wrap the added or removed stage in gradtx.named, and use rename=."
            )
