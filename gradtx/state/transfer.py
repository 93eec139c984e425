"""Continuing a run with another transformation, or in another layout."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.stage import Scope
from gradtx.selectors import Tree
from gradtx.state.formats import checked_state, upgraded
from gradtx.state.matching import Matching, Place
from gradtx.storage import layouts
from gradtx.storage.codecs import Slot
from gradtx.storage.store import State, entries_of, like
from gradtx.storage.weights import MASTER
from gradtx.trees import PyTree
from gradtx.wrappers.groups import OwnClock
from gradtx.wrappers.hyperparameters import Injected

_REPORT = re.compile(r"(.*/)?(learning_rate|grad_norm)(_\d+)?")


@documented
def carry_over(
    state: State,
    tx: GradientTransformation,
    params: PyTree,
    *,
    drop: bool | str | Iterable[str] = False,
    rename: Mapping[str, str] | None = None,
    hyperparams: Literal["saved", "new"] | None = None,
) -> State:
    """Continues a run with another transformation: returns a state for `tx` that holds `state`.

    New stages and new parameters start fresh. Buffers convert between float32, compressed and
    packed layouts, and follow their parameter into or out of a group. Whatever `tx` has no place
    for is listed in an error, so that nothing is lost unnoticed.

    Args:
        state: The old state. It may be a checkpoint that was restored with no target, or one that
            an earlier version of gradtx saved.
        tx: The new transformation.
        drop: True lets go of whatever has no place. Or give the keys, or globs, that may go.
        rename: A dict from a key of the old state to the key that means the same in the new one.
        hyperparams: Needed if `inject_hyperparams` has other values in `tx` than in `state`:
            "saved" keeps those of the state, and "new" takes those of `tx`.

    Examples:
        >>> params = jnp.ones(3)
        >>> old = gradtx.adam(1e-3)
        >>> _, state = old.update(params, old.init(params))
        >>> new = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-4))
        >>> gradtx.carry_over(state, new, params)["m/momentum"]
        Array([0.1, 0.1, 0.1], dtype=float32)
    """
    if hyperparams not in ("saved", "new", None):
        raise ValueError(f"hyperparams must be 'saved' or 'new', but got {hyperparams!r}.")
    saved = _renamed(upgraded(checked_state(state)), rename or {})
    root = driver.root_scope(stage_of(tx), Tree(trees.arrays_only(params)))
    move = _Move(saved, entries_of(fresh := tx.init(params)), root)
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
    return like(fresh, move.new)  # type: ignore[no-any-return]


def _renamed(state: State, names: Mapping[str, str]) -> State:
    if unknown := names.keys() - state.keys():
        raise ValueError(f"rename names {trees.listed(unknown)}, which the state does not have.")
    parts = ((key.partition(":"), x) for key, x in state.items())
    return {names.get(key, key) + colon + suffix: x for (key, colon, suffix), x in parts}


def _listing(lost: Mapping[str, set[str]], new: State) -> str:
    rows = "".join(
        f"\n    {key!r}" + (f", for {trees.listed(paths, 4)}" if paths else "")
        for key, paths in sorted(lost.items())
    )
    stems = {re.sub(r"_\d+$", "", key) + "_of_steps": key for key in lost}
    hint = "".join(
        f" If the saved {key!r} came after the learning rate too, as it does when gradtx 0.2 ran "
        f"this same optimizer, give rename={{{key!r}: {late!r}}}."
        for late, key in stems.items()
        if late in new
    )
    return (
        f"The new transformation has no place in which these keep their meaning:{rows}\n"
        f"To go on without them, give drop=True, or list the keys.{hint}"
    )


class _Move:
    """Fills `new` from `saved`, and notes what it has used."""

    def __init__(self, saved: State, new: State, root: Scope) -> None:
        _check_numbering(saved, new)
        self.saved, self.new, self.root = saved, dict(new), root
        self.params, self.matching = root.tree.leaves, Matching(saved, root)
        self.used: dict[str, set[str]] = {}  # by key, the arrays of it that were carried
        self.taken: set[str] = set()  # the keys that were carried whole
        self._fill("step", saved["step"], "step")

    def _expanded(self, state: State, key: str) -> dict[str, Slot]:
        return layouts.expand(state, key, self.params)

    def _put(self, key: str, slots: Mapping[str, Slot]) -> None:
        fresh = self._expanded(self.new, key)
        for path, slot in slots.items():
            if path in fresh and np.shape(slot.values) != fresh[path].values.shape:
                raise ValueError(
                    f"The old state's {key!r} has shape {np.shape(slot.values)} at {path!r}, "
                    f"but the new one needs {fresh[path].values.shape}."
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
        vectors = {
            name: on_host(x).copy() for name, x in trees.present(self.new[place.key]).items()
        }
        found: dict[str, Any] = {}
        for path, key in sources.items():
            late = f"{key}:from_{place.scope.leaves[path].start}"  # formats 1 and 2
            key = late if late in self.saved else key
            if key not in found:
                found[key] = jax.tree.map(on_host, trees.present(self.saved[key]))
            for name, x in found[key].items():
                if not x.ndim or path in (positions := self._positions(len(x), key)):
                    vectors[name][self.root.tree.positions[path]] = (
                        x[positions[path]] if x.ndim else x
                    )
        self.taken |= found.keys() | {place.key, *sources.values()}
        self._put(place.key, {name: Slot(x) for name, x in vectors.items()})

    def _positions(self, length: int, key: str) -> Mapping[str, int]:
        """Where each parameter stands in the saved state's vectors, which follow its own tree."""

        def find() -> Mapping[str, int]:
            mirrored = [
                p for p in self.matching.buffers if p.scope.mirrors(p.name) and not p.is_projected
            ]
            keys = sorted(
                {key for place in mirrored for key in self.matching.sources[place].values()}
            )
            for mirror in (self.saved[key] for key in keys if self.saved[key] is not None):
                if len(positions := Tree(mirror).positions) == length:
                    return positions
            if length != len(self.root.tree.positions):
                raise ValueError(f"The saved {key!r} is for another parameter tree than this one.")
            return self.root.tree.positions

        return self.root.tree.once((_Move, length), find)

    def others(self, hyperparams: str | None) -> None:
        free = [key for key in self.matching.keys if key not in self.new]
        for place in self.matching.shared:
            source = place.source_among([place.key] if place.key in self.saved else free)
            if isinstance(place.scope.stage, OwnClock):  # a new one starts where the run stands
                clocks = (place.key, place.scope.clock, "step")
                source = next(key for key in clocks if key in self.saved)
            if source and isinstance(place.scope.stage, Injected):
                self._hyperparameters(place, source, hyperparams)
            elif source:
                for key in [key for key in self.new if key.partition(":from_")[0] == place.key]:
                    if (own := source + key.removeprefix(place.key)) in self.saved:
                        self._fill(key, self.saved[own], own)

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
        lost, step = {}, on_host(jax.tree.leaves(self.saved["step"])[0])
        for key in self.saved:
            if layouts.is_layout(key) or key in self.taken or _REPORT.fullmatch(key):
                continue
            left = self._expanded(self.saved, key).keys() - self.used.get(key, set())
            is_same_step = (
                key.endswith("/step") and on_host(jax.tree.leaves(self.saved[key])[0]) == step
            )
            if left and not is_same_step:
                lost[key] = {layouts.owner(path, self.params) or path for path in left} - {
                    trees.ROOT
                }
        return lost


def on_host(x: Any) -> np.ndarray:
    """A small array's value. On several processes, each holds all of it."""
    is_spread = isinstance(x, jax.Array) and not x.is_fully_addressable
    return np.asarray(x.addressable_data(0) if is_spread else x)


def _check_numbering(old: State, new: State) -> None:
    for key in sorted(old.keys() ^ new.keys()):
        stem = re.sub(r"_\d+$", "", key)
        is_pair = stem != key and stem in old and stem in new and not _REPORT.fullmatch(key)
        if is_pair and f"{stem}_of_steps" not in new:
            raise ValueError(
                f"The two states have different numbers of {stem!r} entries, so it is not clear "
                "which is which. Wrap the added or removed stage in gradtx.named, and use rename=."
            )
