"""A table with a row for each parameter, as text and as HTML."""

import collections
import html
import itertools
import textwrap
from collections.abc import Mapping
from typing import ClassVar

from gradtx.selectors import as_glob

_WIDTH = 100
_GAP = "  "


class Table:
    """Layers that are alike share a row. A column in which no row says anything is left out."""

    usual: ClassVar[Mapping[str, str]] = {}  # by column, what says nothing, besides an empty cell
    summed: ClassVar[tuple[str, ...]] = ()  # the columns that add up in a shared row

    @property
    def summary(self) -> str:
        return ""

    def cells(self) -> dict[str, dict[str, object]]:
        """By path, and then by column."""
        raise NotImplementedError

    def _folded(self) -> list[dict[str, object]]:
        def alike(item: tuple[str, dict[str, object]]) -> list[object]:
            return [x for name, x in item[1].items() if name not in self.summed]

        layers, folded = collections.defaultdict(list), []
        for path, row in self.cells().items():
            layers[as_glob(path)].append((path, row))
        for glob, rows in layers.items():
            for run in (list(each) for _, each in itertools.groupby(rows, alike)):
                name = glob if len(run) == len(rows) else f"{run[0][0]} and on"
                sums = {n: f"{sum(row[n] for _, row in run):,}" for n in self.summed}  # type: ignore[misc]
                folded.append(
                    {"path": name if run[1:] else run[0][0], "count": len(run)} | run[0][1] | sums
                )
        return folded

    def _texts(self) -> list[list[str]]:
        rows = [
            {n: f"{x:g}" if isinstance(x, float) else str(x) for n, x in row.items()}
            for row in self._folded()
        ]
        usual = {"count": "1", **self.usual}
        names = [
            n for n in (rows[0] if rows else ()) if any(row[n] != usual.get(n, "") for row in rows)
        ]
        return [names, *([row[name] for name in names] for row in rows)]

    def __repr__(self) -> str:
        cells = self._texts()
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
        return "\n".join([*lines, self.summary]).rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in row) + "</tr>"

        head, *body = self._texts()
        rows = line("th", head) + "".join(line("td", row) for row in body)
        return f"<table><caption>{html.escape(self.summary)}</caption>{rows}</table>"
