"""Walks the jaxpr of a loss once, and notes how each parameter is used and what feeds what."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Literal, NamedTuple

from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from gradtx.backward.dimensions import labels
from gradtx.backward.graph import CALLS, CUSTOM_CALLS, Scan, body_of
from gradtx.scaling.views import Axes, Sides, View, followed, shape_of, sides_of

type Place = tuple[int, ...]  # of an equation: its number, after those of the calls around it

_CHOICES = ("top_k", "approx_top_k", "argmax")
# What keeps a branch's result proportional to its last weights.
_LINEAR = {"convert_element_type", "reshape", "transpose", "broadcast_in_dim", "squeeze", "copy"}
_LINEAR |= {"select_n", "mul", "div", "name", "sharding_constraint", "reshard", "reduce_sum"}


class Value(NamedTuple):
    node: int
    views: tuple[View, ...] = ()  # if it is made from parameters, and from no activation
    is_trained: bool = False  # whether any parameter went into it
    last: frozenset[str] = frozenset()  # the parameters that it is proportional to
    features: int = 0  # straight after a product, the number of the weight's output axes


class Use(NamedTuple):
    how: Literal["product", "lookup", "added", "multiplied", "unread"]
    view: View
    source: int  # the node of the activation that it meets
    node: int  # and that of the result
    place: Place
    inputs: Axes = frozenset()
    outputs: Axes = frozenset()
    note: str = ""


class Reader:
    def __init__(self, jaxpr: Jaxpr, paths: Sequence[str]) -> None:
        """`paths` are those of the program's first arguments."""
        self.parents: list[list[int]] = []
        self.uses: dict[str, list[Use]] = collections.defaultdict(list)
        self.layers: dict[int, int | None] = {}  # by the node of each result, that of its input
        self.choices: list[int] = []  # the nodes by which experts or classes are chosen
        self.branch_ends: set[str] = set()
        values = [Value(self._node()) for _ in jaxpr.invars]
        for at, path in enumerate(paths):
            axes = (frozenset([a]) for a in range(len(shape_of(jaxpr.invars[at]))))
            values[at] = Value(values[at].node, (View(path, tuple(axes)),), True)
        self._walk(jaxpr, values, ())

    def _node(self, parents: Iterable[Value] = ()) -> int:
        self.parents.append([each.node for each in parents])
        return len(self.parents) - 1

    def _note(self, use: Use) -> None:
        self.uses[use.view.path].append(use)

    def _walk(self, jaxpr: Jaxpr, inputs: Sequence[Value], place: Place) -> list[Value]:
        known, constant = dict(zip(jaxpr.invars, inputs, strict=True)), Value(self._node())

        def read(x: core.Var | core.Literal) -> Value:
            return constant if isinstance(x, core.Literal) else known.get(x, constant)

        for at, eqn in enumerate(jaxpr.eqns):
            results = self._results(eqn, [*map(read, eqn.invars)], (*place, at))
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _results(self, eqn: JaxprEqn, inputs: list[Value], place: Place) -> list[Value]:
        name = eqn.primitive.name
        if name in (*CALLS, *CUSTOM_CALLS, "shard_map"):
            return self._walk(body_of(eqn), inputs, place)
        if name == "scan":
            scan = Scan.of(eqn)
            constants, carry, stacks = scan.split(inputs)
            slices = [self._slice(x, "layers" if carry else "experts") for x in stacks]
            results = self._loop(scan.body, constants, carry, slices, place)
            return results[: len(carry)] + [x._replace(views=()) for x in results[len(carry) :]]
        if name == "while":
            start, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
            constants, carry = inputs[start : start + count], inputs[start + count :]
            return self._loop(eqn.params["body_jaxpr"], constants, carry, [], place)
        if name == "cond":
            ways = [self._walk(each, inputs[1:], place) for each in eqn.params["branches"]]
            return [self._either(each) for each in zip(*ways, strict=True)]
        if sides := sides_of(eqn):
            return [self._product(eqn, inputs, sides, place)]
        if name == "gather":
            return [self._lookup(eqn, inputs, place)]
        return self._other(eqn, inputs, place)

    def _slice(self, stack: Value, kind: Literal["layers", "experts"]) -> Value:
        def sliced(view: View) -> View:
            taken = {kind: getattr(view, kind) | view.axes[0]}
            return view._replace(axes=view.axes[1:], **taken)

        return stack._replace(views=tuple(map(sliced, stack.views)))

    def _loop(
        self,
        body: Jaxpr,
        constants: list[Value],
        carry: list[Value],
        slices: list[Value],
        place: Place,
    ) -> list[Value]:
        carry = [x._replace(node=self._node([x]), last=frozenset()) for x in carry]
        results = self._walk(body, [*constants, *carry, *slices], place)
        for start, end in zip(carry, results, strict=False):  # each turn feeds the next
            self.parents[start.node].append(end.node)
        return results

    def _either(self, values: Sequence[Value]) -> Value:
        views = (
            tuple(dict.fromkeys([*x.views for x in values])) if all(x.views for x in values) else ()
        )
        last = frozenset([*x.last for x in values])
        return Value(self._node(values), views, any(x.is_trained for x in values), last)

    def _product(
        self, eqn: JaxprEqn, inputs: list[Value], sides: tuple[Sides, Sides], place: Place
    ) -> Value:
        result = Value(self._node(inputs), (), any(x.is_trained for x in inputs))
        if inputs[0].views and inputs[1].views and eqn.primitive.name == "dot_general":
            return result._replace(views=_of_both(eqn, inputs, sides))
        weight = 1 if inputs[1].views or not inputs[0].views else 0
        source, side = inputs[1 - weight], sides[weight]
        is_grouped = eqn.params.get("feature_group_count", 1) > 1
        is_depthwise = is_grouped and shape_of(eqn.invars[1])[sides[1].summed[0]] == 1
        for view in inputs[weight].views:
            reads, writes = view.at(side.summed), view.at(side.free)
            view = view._replace(experts=view.experts | view.at(side.batch))
            if is_depthwise or not (reads or view.inner):
                self._note(Use("multiplied", view, source.node, result.node, place))
                continue
            reads, writes = reads or view.inner, writes or (view.inner if reads else writes)
            self._note(Use("product", view, source.node, result.node, place, reads, writes))
            self.layers[result.node] = source.node
            result = result._replace(last=result.last | {view.path}, features=len(side.free))
        # A product with frozen weights is a layer too.
        sizes = (
            math.prod(shape_of(x)[a] for a in s.free)
            for x, s in zip(eqn.invars, sides, strict=False)
        )
        if (
            not inputs[weight].views
            and not all(x.is_trained for x in inputs[:2])
            and min(sizes) > 1
        ):
            self.layers[result.node] = max(inputs[:2], key=lambda x: x.is_trained).node
        return result

    def _lookup(self, eqn: JaxprEqn, inputs: list[Value], place: Place) -> Value:
        table, numbers, sizes = (
            inputs[0],
            eqn.params["dimension_numbers"],
            eqn.params["slice_sizes"],
        )
        result = Value(self._node(inputs), (), any(x.is_trained for x in inputs))
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        window = [a for a in range(len(sizes)) if a not in dropped]
        if sum(sizes[a] > 1 for a in window) >= 2:  # whole matrices, as when experts are picked
            homes = dict(zip(numbers.offset_dims, window, strict=True))
            sources = [
                [homes[a]] if a in homes else [] for a in range(len(shape_of(eqn.outvars[0])))
            ]
            views = (
                x.moved(sources)._replace(experts=x.experts | x.at(dropped)) for x in table.views
            )
            return result._replace(views=tuple(views))
        for view in table.views:
            rows, columns = view.at(numbers.start_index_map), view.at(window)
            self._note(
                Use("lookup", view, inputs[1].node, result.node, place, rows, columns - rows)
            )
        is_frozen_table = window and not table.is_trained and len(shape_of(eqn.invars[1])) > 2
        if table.views or is_frozen_table:
            self.layers[result.node] = None
        return result

    def _other(self, eqn: JaxprEqn, inputs: list[Value], place: Place) -> list[Value]:
        name, node = eqn.primitive.name, self._node(inputs)
        self.choices += [node] if name in _CHOICES else []
        weights = [(at, view) for at, x in enumerate(inputs) for view in x.views]
        others = [x for x in inputs if not x.views]
        result = Value(node, (), any(x.is_trained for x in inputs))
        if not weights:
            return [result._replace(last=self._last(name, others, ()))] * len(eqn.outvars)
        if name.startswith(("reduce", "arg")) and name != "reduce_precision" and not others[2:]:
            return [Value(node)] * len(eqn.outvars)  # a norm or a penalty, which is no layer
        views = [[followed(x, eqn, at, to) for at, x in weights] for to in range(len(eqn.outvars))]
        if any(None in each for each in views):
            for _, view in weights:
                self._note(Use("unread", view, node, node, place, note=f"goes into {name}"))
            return [result] * len(eqn.outvars)
        found = [tuple(dict.fromkeys(filter(None, each))) for each in views]
        if not _meets_an_activation(eqn, inputs, found[0]):
            return [result._replace(views=each) for each in found]
        source = max(others, key=lambda x: x.is_trained)
        for view in found[0]:
            is_table = name == "add" and sum(map(bool, view.axes)) > max(source.features, 1)
            self._note(Use("added" if is_table else "multiplied", view, source.node, node, place))
        return [result._replace(last=self._last(name, others, found[0]))] * len(eqn.outvars)

    def _last(self, name: str, activations: list[Value], views: Iterable[View]) -> frozenset[str]:
        own, last = frozenset(x.path for x in views), frozenset([*x.last for x in activations])
        if name == "add" and len(activations) == 2 and all(x.is_trained for x in activations):
            self.branch_ends |= activations[0].last ^ activations[1].last
            return activations[0].last & activations[1].last
        if name == "add":
            return last and last | own
        return (own or last) if name in _LINEAR else frozenset()


def _of_both(eqn: JaxprEqn, inputs: list[Value], sides: tuple[Sides, Sides]) -> tuple[View, ...]:
    """The views in a product of two parameters, as LoRA has."""
    *before, after = labels(eqn) or []
    return tuple(
        view.moved([a for a, x in enumerate(own) if x == label] for label in after)._replace(
            inner=view.inner | view.at(side.summed)
        )
        for value, own, side in zip(inputs, before, sides, strict=True)
        for view in value.views
    )


def _meets_an_activation(eqn: JaxprEqn, inputs: list[Value], views: Iterable[View]) -> bool:
    """A mask, a scale or a frozen weight leaves a weight a weight. It has none but its axes."""
    others = [(x, shape_of(var)) for x, var in zip(inputs, eqn.invars, strict=True) if not x.views]
    covered = {at for view in views for at, axes in enumerate(view.axes) if axes}
    return any(
        x.is_trained or any(size > 1 and at not in covered for at, size in enumerate(shape))
        for x, shape in others
    )


def reached(
    edges: Mapping[int, list[int]] | list[list[int]],
    starts: Iterable[int],
    stops: Set[int] = frozenset(),
) -> set[int]:
    """The nodes to which `edges` lead from `starts`, going no further than `stops`."""
    found = set(waiting := list(starts))
    while waiting:
        if (node := waiting.pop()) not in stops:
            waiting += (new := {*edges[node]} - found)
            found |= new
    return found
