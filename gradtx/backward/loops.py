"""A scan over layers, rewritten to do the streamed work for each layer in that layer's turn."""

from collections.abc import Collection, Mapping, MutableMapping

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from gradtx.backward import cuts
from gradtx.backward.dimensions import TOTALS
from gradtx.backward.graph import Op, Scan, Value
from gradtx.backward.schedule import Schedule
from gradtx.numerics import placement, xla
from gradtx.trees import PyTree

type Slice = tuple[Value, int | None]  # one layer of a value along an axis, or with None all of it
type Steps = list[tuple[Op, cuts.Cut]]


class Loop:
    """A stack that is only transposed, cast or decoded on its way in is never computed whole.

    `wanted` has the streamed values and totals to compute. Each streamed one is written over its
    entry in `homes`, an input of the step, so its stack is updated in place.
    """

    def __init__(
        self,
        op: Op,
        schedule: Schedule,
        wanted: Collection[Value],
        homes: Mapping[Value, Value],
        known: Collection[Value],
    ) -> None:
        self.op, self.schedule, self.scan, self.known = op, schedule, Scan.of(op.eqn), known
        self.constants, self.carries, self.stacks = self.scan.split(op.inputs)
        self.written = {x: stream.axis for x in wanted if (stream := schedule[x].stream)}
        self.homes = {x: homes[x] for x in self.written if x in homes}
        self.totals = [x for x in wanted if x not in self.written]
        self.sources: dict[Slice, None] = {}  # what is read from outside the scan
        self._seen: set[Slice] = set()
        self.before = self._steps([(x, 0) for x in self.stacks])
        self.after = self._steps([*self.written.items(), *((x, None) for x in self.totals)])

    @property
    def inputs(self) -> list[Value]:
        return [*self.constants, *self.carries, *(x for x, _ in self.sources), *self.homes.values()]

    def _cut(self, value: Value, axis: int | None) -> cuts.Cut | None:
        """How to compute a slice inside the scan, or `None` if it is taken from the whole value."""
        facts, op = self.schedule[value], value.op
        if op and (facts.stream or (axis is None and value in self.totals)):
            return self.schedule.cuts[op]
        if not op or axis is None or value in self.known or op in self.schedule.cuts:
            return None
        if op.name == "scan" or (value in self.schedule.backward and op.name == "dot_general"):
            return None
        return cuts.cut(op.eqn, {len(op.inputs) + op.outputs.index(value): axis}, self.scan.length)

    def _steps(self, wanted: list[Slice]) -> Steps:
        """The operations that give `wanted`, each after those that it needs."""
        steps: Steps = []
        pending: list[tuple[Slice, cuts.Cut | None]] = [(each, None) for each in reversed(wanted)]
        while pending:
            (value, axis), ready = pending.pop()
            if ready and value.op:
                steps.append((value.op, ready))
            elif (value, axis) not in self._seen and not (
                value.op is self.op and self.schedule[value].stream
            ):
                self._seen.add((value, axis))
                if (how := self._cut(value, axis)) and value.op:
                    self._seen.update(_slices(value.op, how)[len(value.op.inputs) :])
                    pending.append(((value, axis), how))
                    pending += [(x, None) for x in _slices(value.op, how)[: len(value.op.inputs)]]
                else:
                    self.sources[value, axis] = None
        return steps

    def run(self, arrays: MutableMapping[Value, PyTree]) -> None:
        """Adds the scan's outputs and the wanted values to `arrays`."""
        outputs = self.op.outputs[self.scan.carries :]
        stacked = [x for x in outputs if not self.schedule[x].stream]
        in_place = {
            (home, self.written[x]): at for at, (x, home) in enumerate(self._homes()) if home
        }

        def turn(state: PyTree, layer: Array) -> PyTree:
            carry, stacks, totals = state
            parts = {}
            for each in self.sources:
                whole = stacks[in_place[each]] if each in in_place else arrays[each[0]]
                parts[each] = self._slice(whole, each[1], layer)
            # Were these read inside later kernels, XLA would copy each stack before writing to it.
            parts |= {
                x: lax.optimization_barrier(parts[x])
                for x in in_place
                if x in parts and not placement.is_on_host(parts[x])
            }
            _evaluate(self.before, parts, layer)
            slices = [lax.squeeze(parts[x, 0], [0]) for x in self.stacks]
            results = jaxpr_as_fun(self.scan.body)(
                *(arrays[x] for x in self.constants), *carry, *slices
            )
            carry, ys = (
                results[: self.scan.carries],
                dict(zip(outputs, results[self.scan.carries :], strict=True)),
            )
            parts |= {(x, 0): lax.expand_dims(y, [0]) for x, y in ys.items()}
            _evaluate(self.after, parts, layer)
            stacks = [
                _put(old, parts[x], x[1], layer)
                for old, x in zip(stacks, self.written.items(), strict=True)
            ]
            totals = [
                _added(x, old, parts[x, None]) for old, x in zip(totals, self.totals, strict=True)
            ]
            return (carry, stacks, totals), [ys[x] for x in stacked]

        stacks = [arrays[home] if home else _blank(x) for x, home in self._homes()]
        start = [arrays[x] for x in self.carries], stacks, [*map(_blank, self.totals)]
        options = {name: self.op.eqn.params[name] for name in ("reverse", "unroll")}
        with self.op.eqn.ctx.manager:
            state, ys = lax.scan(
                turn, start, jnp.arange(self.scan.length, dtype=jnp.int32), **options
            )
        values = *self.op.outputs[: self.scan.carries], *self.written, *self.totals, *stacked
        arrays.update(zip(values, [*(x for part in state for x in part), *ys], strict=True))

    def _homes(self) -> list[tuple[Value, Value | None]]:
        return [(x, self.homes.get(x)) for x in self.written]

    def _slice(self, x: PyTree, axis: int | None, layer: Array) -> PyTree:
        if axis is None:
            return x
        length = x.shape[axis] // self.scan.length
        return lax.dynamic_slice(
            x,
            _start(x, axis, layer * length),
            (*x.shape[:axis], length, *x.shape[axis + 1 :]),
            allow_negative_indices=False,
        )


def _slices(op: Op, how: cuts.Cut) -> list[Slice]:
    return [(x, how.axes.get(at)) for at, x in enumerate((*op.inputs, *op.outputs))]


def _evaluate(steps: Steps, parts: dict[Slice, PyTree], layer: Array) -> None:
    for op, how in steps:
        slices, count = _slices(op, how), len(op.inputs)
        results = cuts.run(op.eqn, how, [parts[x] for x in slices[:count]], layer)
        parts.update(zip(slices[count:], results, strict=True))


def _start(x: Array, axis: int, index: Array) -> list[Array]:
    """Where a slice of `x` begins. The indices have to be in the same memory as `x`."""
    return placement.near([index if a == axis else jnp.int32(0) for a in range(x.ndim)], x)  # type: ignore[no-any-return]


def _put(stack: Array, part: Array, axis: int, layer: Array) -> Array:
    start = _start(stack, axis, layer * part.shape[axis])
    return xla.row_major(lax.dynamic_update_slice(stack, part, start, allow_negative_indices=False))


def _added(total: Value, old: Array, term: Array) -> Array:
    assert total.op
    with total.op.eqn.ctx.manager:
        return TOTALS[total.op.name](old, term)


def _blank(value: Value) -> Array:
    """An array for the scan to fill in. For a total, it is that of no terms."""
    assert value.op
    kind, name = value.aval, value.op.name
    fill = name == "reduce_and"
    if name in ("reduce_max", "reduce_min"):
        info = jnp.iinfo(kind.dtype) if jnp.issubdtype(kind.dtype, jnp.integer) else None
        least, most = (info.min, info.max) if info else (-jnp.inf, jnp.inf)
        fill = least if name == "reduce_max" else most  # type: ignore[assignment]
    with value.op.eqn.ctx.manager:
        sharding = kind.sharding if kind.sharding.mesh.explicit_axes else None
        return jnp.full(kind.shape, fill, kind.dtype, out_sharding=sharding)
