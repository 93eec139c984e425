"""What `Trainer.describe` returns."""

import collections
import dataclasses
import textwrap
from typing import Self

import jax

from gradtx.backward.schedule import Schedule
from gradtx.selectors import as_glob


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    by_layer: dict[str, int]  # the parameters that are updated inside a scan, with their layer axis
    whole: dict[str, str]  # the others, with the reason
    sizes: dict[str, int]  # each parameter's number of elements
    passes: int  # how often the backward pass runs
    peak_bytes: int = 0  # on each device, as the compiler counts it

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        used = {x for op in schedule.graph.ops for x in op.inputs}
        gradients = {path: x for path, x in schedule.gradients.items() if x in used}
        return cls(
            {path: s.axis for path, x in gradients.items() if (s := schedule[x].stream)},
            {path: why for path in gradients if (why := schedule.why_whole(path))},
            {path: x.size for path, x in gradients.items()},
            schedule.passes,
        )

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for path, axis in self.by_layer.items():
            groups[f"Updated layer by layer, along axis {axis}"].append(path)
        for path, why in self.whole.items():
            groups[f"Updated whole, because {why}"].append(path)
        lines = []
        for title, paths in groups.items():
            names = ", ".join(dict.fromkeys(map(as_glob, paths)))
            lines += [f"{title} ({sum(self.sizes[path] for path in paths):,} parameters):"]
            lines += textwrap.wrap(names, 96, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(
            [
                *lines,
                f"Backward passes: {self.passes}",
                f"Peak memory of a step: {self.peak_bytes:,} bytes on each device",
            ]
        )
