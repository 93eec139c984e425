"""A gradtx state that answers to the names of Optax's state classes.

Optax nests a tuple for each chain and wrapper, where gradtx keeps one flat dict. `state[1]` and
`state.inner_state` are views of the entries that belong to that stage, and a field such as `mu` is
looked up among those. If that leaves any doubt, it is an error.
"""

import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from gradtx.core.stage import entry_name
from gradtx.optax.installed import IS_INSTALLED, original
from gradtx.optax.nesting import Nesting
from gradtx.storage.store import entries_of

# From the name of a gradtx entry to the field in which Optax keeps the same values.
WRITABLE = {
    "hyperparams": "hyperparams",
    "momentum": "mu",
    "momentum_of_steps": "ema",
    "second_moment": "nu",
    "maximum": "nu_max",
    "trace": "trace",
    "trace_of_steps": "trace",
    "sum_of_squares": "sum_of_squares",
    "plateau_scale": "scale",
}
_READABLE = WRITABLE | {"iterate": "z", "skipped_steps": "total_notfinite"}
_PLATEAU = {"best": "best_value", "waited": "plateau_count", "cooling": "cooldown_count"}
_INNER = ("inner_state", "inner_opt_state", "base_optimizer_state")

# The classes that programs look for with `isinstance`, and the entries that make a state one.
_KINDS = {
    "ScaleByScheduleState": {"step"},
    "ScaleByAdamState": {"momentum", "second_moment"},
    "InjectStatefulHyperparamsState": {"hyperparams"},
    "MultiStepsState": {"window"},
    "ApplyIfFiniteState": {"notfinite_count"},
}


def is_optax_state(value: Any) -> bool:
    """Whether an entry is the state of an Optax stage: a named tuple, or a chain of them."""
    return any(map(is_optax_state, value)) if type(value) is tuple else hasattr(value, "_fields")


def _has(value: Any, names: Iterable[str]) -> bool:
    return isinstance(value, Mapping) and value.keys() >= set(names)


def fields_of(state: Any) -> dict[str, Any]:
    """For each entry that Optax has too, its values by Optax's names."""
    entries, nesting = entries_of(state), getattr(state, "_nesting", Nesting())
    fields: dict[str, Any] = {"step": {"count": entries["step"]}}
    for key, value in entries.items():
        name = entry_name(key)
        if key in nesting.users or f"{key}:scales" in entries or f"{key}:packed" in entries:
            continue  # a name that means nothing to Optax, or codes or packs in place of values
        if name in _READABLE and not hasattr(value, _READABLE[name]):
            fields[key] = {_READABLE[name]: value}
            if re.fullmatch(r"momentum(_\d+)?", key):  # under a prefix it is some optimizer's own
                fields[key]["ema"] = value
        elif name == "window" and _has(value, ["seen", "weight"]):
            step = entries.get(re.sub("[^/]*$", "step", key, count=1), entries["step"])
            fields[key] = {"mini_step": value["seen"], "gradient_step": step}
        elif name == "plateau" and _has(value, _PLATEAU):
            fields[key] = {field: value[own] for own, field in _PLATEAU.items()}
        elif name == "notfinite_count":
            fields[key] = {name: value, "last_finite": value == 0}
        elif name != "master" and is_optax_state(value):
            fields[key] = value
    return fields


def missing(name: str, entries: Mapping[str, Any]) -> str:
    return (
        f"This is a gradtx state, and it has no {name!r}. Read its entries by key, as in "
        f"state['step'], or with gradtx.metrics(state). They are: {', '.join(entries)}."
    )


def unwritable(name: str, key: str) -> str:
    return (
        f"{name!r} cannot be set by Optax's name, since gradtx keeps it in another form. "
        f"Change state.entries[{key!r}], or start from gradtx.from_optax or gradtx.carry_over."
    )


class _Tuple(NamedTuple):
    entries: dict[str, Any]


class State(_Tuple):
    """What `init` returns in `gradtx.optax`. `entries` is the ordinary gradtx state.

    It is a named tuple, since Flax and Orbax save those as they are.
    """

    __slots__ = ()
    _nesting: ClassVar[Nesting] = Nesting()

    def __new__(cls, *parts: Any, **named: Any) -> Self:
        """From the entries, or from the parts that iterating gives."""
        if named or (len(parts) == 1 and not is_optax_state(parts[0])):
            return super().__new__(cls, *parts, **named)
        entries: dict[str, Any] = {}
        places = cls._nesting.children if cls._nesting.form == "chain" else [Nesting()]
        for place, part in zip(places, parts, strict=True):
            entries |= {place.foreign: part} if place.foreign else part.entries
        if "step" not in entries:
            raise TypeError(
                "These parts lack gradtx's step count. Use state._replace(entries=...)."
            )
        return super().__new__(cls, entries)

    @classmethod
    def _make(cls, parts: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*parts)

    def __iter__(self) -> Iterator[Any]:
        if self._nesting.form == "chain":
            return map(self._view, range(len(self)))
        if self._nesting.form == "whole":
            return iter([as_optax(self.entries, self._nesting._replace(form="part"))])
        return iter([self.entries])  # where a program that walks nested tuples comes to an end

    def __len__(self) -> int:
        return len(self._nesting.children) if self._nesting.form == "chain" else 1

    def _asdict(self) -> dict[str, Any]:
        return {"entries": self.entries}

    @property
    def scheduled(self) -> frozenset[str]:
        """The hyperparameters that are only shown, since a schedule sets them at every step."""
        return self._nesting.scheduled

    def _view(self, index: int) -> Any:
        if not self._nesting.children:  # a named optimizer, whose parts Optax arranges its own way
            return self
        child = self._nesting.children[index]
        if child.foreign:
            return self.entries[child.foreign]
        own = child.keys | {"step", "master"}
        entries = {k: x for k, x in self.entries.items() if k.partition(":")[0] in own}
        return as_optax(entries, child)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _INNER:
            return self._view(0)
        if name == "inner_states":
            groups = (key.partition("/")[0] for key in self.entries if "/" in key)
            return {group: self[group] for group in dict.fromkeys(groups)}
        return self._field(name)[1]

    def _field(self, name: str) -> tuple[str, Any]:
        """The one entry that has a field, and the field's value."""
        if name == "count":
            return "step", self.entries["step"]
        found = {}
        for key, fields in fields_of(self).items():
            fields = fields._asdict() if hasattr(fields, "_asdict") else fields
            if isinstance(fields, dict) and name in fields:
                found[key] = fields[name]
        if not found:
            raise AttributeError(missing(name, self.entries))
        if len(found) > 1:
            choices = " or ".join(f"state[{key!r}]" for key in found)
            raise LookupError(f"This gradtx state has {name!r} more than once. Write {choices}.")
        return next(iter(found.items()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        if not isinstance(index, str):
            return self._view(index)
        if index in self.entries:
            return self.entries[index]
        prefix = f"{index}/"
        group = {k.removeprefix(prefix): x for k, x in self.entries.items() if k.startswith(prefix)}
        if not group:
            raise KeyError(missing(index, self.entries))
        return as_optax({"step": self.entries["step"]} | group, self._nesting.under(prefix))

    def _replace(self, **changes: Any) -> Self:
        entries = dict(changes.pop("entries", self.entries))
        for inner in [changes.pop(name) for name in _INNER if name in changes]:
            foreign = self._nesting.children and self._nesting.children[0].foreign
            entries |= {foreign: inner} if foreign else inner.entries
        for name, value in changes.items():
            key = self._field(name)[0]
            if entry_name(key) not in WRITABLE:
                raise ValueError(unwritable(name, key))
            entries[key] = value
        return type(self)(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_optax, (self.entries, self._nesting)


@functools.cache
def _state_class(kinds: tuple[str, ...], nesting: Nesting) -> type[State]:
    bases = [original(kind) for kind in kinds if IS_INSTALLED]
    names = {"count"}.union(*(base._fields for base in bases))
    # In place of the accessors of those classes, which would index the tuple.
    lookups = {n: property(operator.methodcaller("__getattr__", n)) for n in names}
    own = {"__slots__": (), "__module__": __name__, "_nesting": nesting}
    return type("State", (State, *bases), own | lookups)


def as_optax(entries: dict[str, Any], nesting: Nesting) -> State:
    names = set(map(entry_name, entries.keys() - nesting.users))
    kinds = tuple(kind for kind, needs in _KINDS.items() if needs <= names)
    return _state_class(kinds, nesting)(entries)
