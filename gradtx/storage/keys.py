"""The state's keys. No other module builds or parses one. docs/state.md lists them."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Literal, NamedTuple, Self

# Entries that gradtx itself keeps.
STEP, MASTER, PACKS, HYPERPARAMS = RESERVED = "step", "master", "packs", "hyperparams"

# Suffixes. An entry with one goes with the entry that has none.
PACKED = "packed"  # a buffer's packs
SCALES = "scales"  # the scales of its compressed values
BASIS = "basis"  # holds nothing, and says that the buffer belongs to another basis
RANGES = "ranges"  # holds no arrays, and says which values each hyperparameter may take
_PATHS = "paths"  # holds no arrays, and lists the parameters of a short vector

# What a scalar is for: the log alone, the log and its piece, or its piece alone. That is a suffix
# too, of an entry that holds nothing. It is left out where it says what format 3 took for granted.
type Purpose = Literal["report", "metric", "private"]
_PURPOSES: tuple[Purpose, ...] = ("report", "metric", "private")
_UNWRITTEN: Mapping[str, Purpose] = {
    **dict.fromkeys(["learning_rate", "grad_norm"], "report"),
    **dict.fromkeys([STEP, "loss_scale", "plateau_scale"], "metric"),
    **dict.fromkeys(["skipped_steps", "skipped_spikes"], "metric"),
}


class Key(NamedTuple):
    """The key "a/b_2:scales" has the folder "a/", the name "b", the number "_2" and that suffix."""

    folder: str  # the groups, branches and `named` stages around the entry
    name: str
    number: str = ""  # tells apart the stages of one kind
    suffix: str = ""

    @classmethod
    def of(cls, text: str) -> Self:
        parts = re.fullmatch(r"(.*/|)([^:]*?)(_\d+|)(?::(.*))?", text, re.DOTALL)
        assert parts
        return cls(*parts.groups(""))

    def __str__(self) -> str:
        return self.folder + self.name + self.number + (self.suffix and f":{self.suffix}")


def changed(key: str, **parts: str) -> str:
    """`key` with another folder, name, number or suffix."""
    return str(Key.of(key)._replace(**parts))


def companion(key: str, suffix: str) -> str:
    return changed(key, suffix=suffix)


def renamed[T](state: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """`state` with new keys for some entries. Their companions follow."""
    new = {key: names.get(own := companion(key, ""), own) for key in state}
    return {companion(new[key], Key.of(key).suffix): x for key, x in state.items()}


def under(folder: object, key: str) -> str:
    return f"{folder}/{key}"


def depth(key: str) -> int:
    """The number of its folders."""
    return key.count("/")


def ending(key: str, folders: int) -> str:
    """`key` with only that many of its innermost folders."""
    return "/".join(key.split("/")[-1 - folders :])


def unused(key: str, taken: Container[str]) -> str:
    """`key`, or if that is taken, the same with the first free number."""
    number = 1
    while key in taken:
        key = changed(key, number=f"_{(number := number + 1)}")
    return key


def of_steps(key: str) -> str:
    """The key of a momentum that comes after the learning rate."""
    return key if key.endswith("_of_steps") else f"{key}_of_steps"


def evaluation(key: str, priority: int) -> str:
    """The key of a buffer's weight in `eval_params`."""
    return companion(key, f"eval_{priority}")


def evaluations(state: Iterable[str]) -> list[str]:
    """The keys that `evaluation` made, from the lowest priority up."""
    found = {key: re.fullmatch(r"eval_(-?\d+)", Key.of(key).suffix) for key in state}
    return [key for _, key in sorted((int(x[1]), key) for key, x in found.items() if x)]


def paths(key: str) -> str:
    return companion(key, _PATHS)


def late(key: str, start: int) -> str:
    """The key of the counts of parameters that were unfrozen at step `start`."""
    return companion(key, f"from_{start}")


def is_late(key: str) -> bool:
    return Key.of(key).suffix.startswith("from_")


def is_layout(key: str) -> bool:
    """Whether an entry only says how others are stored, or holds a part of another."""
    parts = Key.of(key)
    suffixes = PACKED, SCALES, BASIS, RANGES, _PATHS, *_PURPOSES
    return parts.suffix in suffixes or parts.name == PACKS


def purpose_of(key: str, state: Container[str]) -> Purpose:
    if Key.of(key).suffix:
        return "private"
    written = (each for each in _PURPOSES if companion(key, each) in state)
    return next(written, _UNWRITTEN.get(Key.of(key).name, "private"))


def marks(key: str, purpose: Purpose) -> dict[str, None]:
    """The entries that make `purpose_of` give `purpose`."""
    return {} if purpose_of(key, ()) == purpose else {companion(key, purpose): None}
