"""How the result of `describe` prints."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

from gradtx.tables import Table


class Row(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    rule: str
    decay: float | str
    multiplier: float | str
    state_bytes: int
    axes: str = ""
    stored_as: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Description(Table):
    """Rows by path, and the size of the whole state. It prints as a table."""

    rows: dict[str, Row]
    state_bytes: int
    usual: ClassVar = {"decay": "0", "multiplier": "1"}
    summed: ClassVar = ("state bytes",)

    @property
    def summary(self) -> str:
        size = sum(math.prod(row.shape) for row in self.rows.values())
        each = self.state_bytes / max(size, 1)
        return f"{size:,} parameters, {self.state_bytes:,} bytes of state ({each:.2f} each)"

    def cells(self) -> dict[str, dict[str, object]]:
        names = "shape", "dtype", "rule", "axes", "decay", "multiplier"
        return {
            path: {name: getattr(row, name) for name in names}
            | {"stored as": row.stored_as, "state bytes": row.state_bytes}
            for path, row in self.rows.items()
        }
