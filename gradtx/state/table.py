"""How the result of `describe` prints."""

import collections
import dataclasses
import html
import itertools
import math
import textwrap
from typing import NamedTuple

from gradtx.matrices.axes import as_glob

_WIDTH = 100
_GAP = "  "
_USUAL = {"count": "1", "decay": "0", "multiplier": "1", "axes": ""}  # left out if all rows say so


class Row(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    rule: str
    decay: float | str
    multiplier: float | str
    state_bytes: int
    axes: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """Rows by path, and the size of the whole state. It prints as a table."""

    rows: dict[str, Row]
    state_bytes: int

    @property
    def summary(self) -> str:
        size = sum(math.prod(row.shape) for row in self.rows.values())
        each = self.state_bytes / max(size, 1)
        return f"{size:,} parameters, {self.state_bytes:,} bytes of state ({each:.2f} each)"

    def _folded(self) -> list[tuple[Row, int]]:
        """One row for layers that are all treated alike, with their number."""
        layers = collections.defaultdict(list)
        for row in self.rows.values():
            layers[as_glob(row.path)].append(row)
        folded = []
        for glob, rows in layers.items():
            for _, run in itertools.groupby(rows, lambda row: row._replace(path="", state_bytes=0)):
                alike = list(run)
                name = glob if len(alike) == len(rows) else f"{alike[0].path} and on"
                total = sum(row.state_bytes for row in alike)
                first = alike[0]._replace(path=name, state_bytes=total) if alike[1:] else alike[0]
                folded.append((first, len(alike)))
        return folded

    def _cells(self) -> list[list[str]]:
        def text(value: object) -> str:
            return f"{value:g}" if isinstance(value, float) else str(value)

        rows = [
            row._asdict() | {"count": count, "state bytes": f"{row.state_bytes:,}"}
            for row, count in self._folded()
        ]
        names = [
            "path",
            "count",
            "shape",
            "dtype",
            "rule",
            "axes",
            "decay",
            "multiplier",
            "state bytes",
        ]
        names = [
            n for n in names if n not in _USUAL or any(text(row[n]) != _USUAL[n] for row in rows)
        ]
        return [names, *([text(row[name]) for name in names] for row in rows)]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        while sum(widths) + len(_GAP) * (len(widths) - 1) > _WIDTH:
            widths[widths.index(max(widths))] -= 1  # what is too long goes on in the next line
        lines = [
            _GAP.join(map(str.ljust, line, widths, strict=False)).rstrip()
            for row in cells
            for line in itertools.zip_longest(
                *map(textwrap.wrap, row, widths, strict=False), fillvalue=""
            )
        ]
        return "\n".join([*lines, self.summary])

    def _repr_html_(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in row) + "</tr>"

        head, *body = self._cells()
        rows = line("th", head) + "".join(line("td", row) for row in body)
        return f"<table><caption>{self.summary}</caption>{rows}</table>"
