"""What each parameter of a model is. `gradtx.roles` reads that from the loss."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

from gradtx import trees
from gradtx.selectors import Paths, Selector, as_glob
from gradtx.tables import Table

type Kind = Literal["embedding", "input", "hidden", "head", "vector", "unused", "unknown"]


class Role(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]
    inputs: tuple[int, ...] = ()  # axes; an embedding's are those that are looked up
    outputs: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()
    layers: tuple[int, ...] = ()
    is_tied: bool = False  # an embedding that is the head too
    ends_branch: bool = False  # its result is added to the residual stream
    why: str = ""  # what kept it from being read


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Roles(Table):
    """Each parameter's `Role` by path, in `rows`. The other attributes are selectors."""

    rows: Mapping[str, Role]

    def of_kind(self, *kinds: Kind) -> Selector:
        if unknown := [path for path, x in self.rows.items() if x.kind == "unknown"]:
            listing = dict.fromkeys(f"\n    {as_glob(p)!r} {self.rows[p].why}" for p in unknown)
            raise ValueError(
                f"The loss does not show what these parameters are:{''.join(listing)}\n"
                "Say it with gradtx.roles(..., known={glob: 'vector'}), or for a matrix with "
                "known={glob: ('hidden', input axes, output axes)}."
            )
        chosen = frozenset(path for path, x in self.rows.items() if x.kind in kinds)
        return Paths(chosen, frozenset(self.rows), f"roles.of_kind{kinds}".replace(",)", ")"))

    embeddings = property(lambda self: self.of_kind("embedding"))
    inputs = property(lambda self: self.of_kind("input"))
    hidden = property(lambda self: self.of_kind("hidden"))
    heads = property(lambda self: self.of_kind("head"))
    vectors = property(lambda self: self.of_kind("vector"))
    matrices = property(lambda self: self.of_kind("input", "hidden", "head"))

    @property
    def axes(self) -> dict[Selector, tuple[tuple[int, ...], tuple[int, ...]]]:
        """The input and output axes of all that have both, as `axes=` takes them."""
        alike: dict[tuple[tuple[int, ...], tuple[int, ...]], set[str]] = {}
        for path, role in self.rows.items():
            if role.inputs and role.outputs:
                alike.setdefault((role.inputs, role.outputs), set()).add(path)
        known = frozenset(self.rows)
        return {Paths(frozenset(x), known, trees.listed(x, 2)): axes for axes, x in alike.items()}

    def cells(self) -> dict[str, dict[str, object]]:
        def row(role: Role) -> dict[str, object]:
            axes = {
                name: ",".join(map(str, x)) for name, x in role._asdict().items() if name in _AXES
            }
            notes = ["tied"] * role.is_tied + ["ends a branch"] * role.ends_branch + [role.why]
            return {"shape": role.shape, "role": role.kind, **axes, "note": " ".join(notes).strip()}

        return {path: row(role) for path, role in self.rows.items()}


_AXES = ("inputs", "outputs", "experts", "layers")
