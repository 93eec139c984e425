"""Running an operation on one layer's slice of its arrays, with the same results as on all."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.random import threefry2x32_p

from gradtx.backward.dimensions import TOTALS, labels
from gradtx.backward.graph import CALLS, CUSTOM_CALLS, bind, body_of
from gradtx.trees import PyTree

type Axes = Mapping[int, int]  # from a position among operands and then results, to an axis


class Cut(NamedTuple):
    """How an equation runs on one of `layers` equal slices. An array with no axis stays whole."""

    layers: int
    axes: Axes
    is_total: bool = False  # whether its result is one slice's term of a sum, a maximum or the like
    inner: Sequence[Mapping[int, Cut]] = ()  # for each of its programs, by equation


def cut(eqn: JaxprEqn, given: Axes, layers: int) -> Cut | None:
    """The way to run `eqn` if its arrays are cut as `given`, unless there is none."""
    if eqn.effects:
        return None
    if programs := _programs(eqn):
        return _through(eqn, programs, dict(given), layers)
    if (named := labels(eqn)) is None:
        return None
    label, *others = {named[at][axis] for at, axis in given.items()}
    if label is None or others:
        return None
    axes = {at: list(each).index(label) for at, each in enumerate(named) if label in each}
    arrays = [each.aval for each in (*eqn.invars, *eqn.outvars)]
    is_total = len(eqn.invars) not in axes
    if is_total and eqn.primitive.name not in TOTALS:
        return None
    fits = all(_divides(arrays[at], axis, layers) for at, axis in axes.items())
    return Cut(layers, axes, is_total) if fits else None


def _divides(aval: PyTree, axis: int, layers: int) -> bool:
    """An axis that is split over Explicit mesh axes cannot be sliced."""
    return bool(aval.shape[axis] % layers == 0 and not aval.sharding.spec.partitions[axis])


def _programs(eqn: JaxprEqn) -> Sequence[Jaxpr]:
    if eqn.primitive.name in CALLS + CUSTOM_CALLS:
        return [body_of(eqn)]
    return eqn.params["branches"] if eqn.primitive.name == "cond" else []


def _through(
    eqn: JaxprEqn, programs: Sequence[Jaxpr], axes: dict[int, int], layers: int
) -> Cut | None:
    """A cut of a call or of all branches. What one branch cuts, the others have to cut too."""
    first = len(eqn.invars) - len(programs[0].invars)  # a branch does not get its own index
    while True:
        before, inner = len(axes), []
        for program in programs:
            ends = dict(enumerate((*program.invars, *program.outvars), first))
            if not (found := _spread(program, [(ends[at], a) for at, a in axes.items()], layers)):
                return None
            inner.append(found[0])
            axes |= {
                at: found[1][x] for at, x in ends.items() if isinstance(x, Var) and x in found[1]
            }
        if len(axes) == before:
            cuts_all = all(len(eqn.invars) + at in axes for at in range(len(eqn.outvars)))
            return Cut(layers, axes, inner=inner) if cuts_all else None


def _spread(
    program: Jaxpr, pending: list[tuple[Var | Literal, int]], layers: int
) -> tuple[dict[int, Cut], dict[Var, int]] | None:
    """Follows cuts from some variables, forwards and backwards, through all that touches them."""
    places: dict[Var, list[tuple[int, int]]] = {}
    for index, eqn in enumerate(program.eqns):
        for at, x in enumerate((*eqn.invars, *eqn.outvars)):
            if isinstance(x, Var):
                places.setdefault(x, []).append((index, at))
    cuts, axes = dict[int, Cut](), dict[Var, int]()
    while pending:
        x, axis = pending.pop()
        if (
            isinstance(x, Literal)
            or x in program.jaxpr.constvars
            or axes.setdefault(x, axis) != axis
        ):
            return None
        for index, at in places.pop(x, []):
            eqn = program.eqns[index]
            found = cuts.get(index) or cut(eqn, {at: axis}, layers)
            if not found or found.is_total or found.axes.get(at) != axis:
                return None
            if index not in cuts:
                cuts[index] = found
                pending += [((*eqn.invars, *eqn.outvars)[i], a) for i, a in found.axes.items()]
    return cuts, axes


def run(eqn: JaxprEqn, how: Cut, inputs: Sequence[PyTree], layer: Array) -> list[PyTree]:
    """The results of `eqn` for one layer, given that layer's slices of the operands."""
    if how.inner:
        return _run_programs(eqn, how, inputs, layer)
    if how.is_total:
        return bind(eqn, inputs)
    name, axis = eqn.primitive.name, how.axes[len(eqn.invars)]
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    length = shape[axis] // how.layers

    def shortened(parameter: str, at: int = axis, to: int = length) -> list[PyTree]:
        sizes = eqn.params[parameter]
        return bind(eqn, inputs, **{parameter: (*sizes[:at], to, *sizes[at + 1 :])})

    match name:
        case "iota" if eqn.params["dimension"] == axis:
            (counted,) = shortened("shape")
            return [counted + (layer * length).astype(counted.dtype)]
        case "iota" | "broadcast_in_dim":
            return shortened("shape")
        case "reshape":
            return shortened("new_sizes")
        case "slice":
            return shortened("limit_indices")
        case "dynamic_slice":
            return shortened("slice_sizes")
        case "scan":
            return bind(eqn, inputs, length=length)
        case "random_bits":
            return [_random_bits(inputs[0], shape, axis, length, layer)]
        case "sharding_constraint" if any(eqn.params["sharding"].spec[axis : axis + 1]):
            return list(inputs)  # one layer cannot be spread as the stack of layers is
    return bind(eqn, inputs)


def _random_bits(key: Array, shape: Sequence[int], axis: int, length: int, layer: Array) -> Array:
    """A slice of `jax.random.bits(key, shape)`."""
    own, strides = (
        (*shape[:axis], length, *shape[axis + 1 :]),
        [math.prod(shape[a + 1 :]) for a in range(len(shape))],
    )
    index = layer.astype(jnp.uint32) * jnp.uint32(length * strides[axis])
    index += sum(
        lax.broadcasted_iota(jnp.uint32, own, a) * jnp.uint32(n) for a, n in enumerate(strides)
    )
    words = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(index), index)
    return words[0] ^ words[1]  # type: ignore[no-any-return]


def _run_programs(eqn: JaxprEqn, how: Cut, inputs: Sequence[PyTree], layer: Array) -> list[PyTree]:
    def evaluate(at: int, layer: Array, *operands: PyTree) -> list[PyTree]:
        program, cuts = _programs(eqn)[at], how.inner[at]
        known = dict(
            zip(
                (*program.jaxpr.constvars, *program.invars),
                (*program.consts, *operands),
                strict=True,
            )
        )

        def read(x: Var | Literal) -> PyTree:
            return x.val if isinstance(x, Literal) else known[x]

        for index, each in enumerate(program.eqns):
            arrays = [*map(read, each.invars)]
            results = run(each, cuts[index], arrays, layer) if index in cuts else bind(each, arrays)
            known |= zip(each.outvars, results, strict=True)
        return [*map(read, program.outvars)]

    if eqn.primitive.name != "cond":
        return evaluate(0, layer, *inputs)
    which, *operands = inputs
    with eqn.ctx.manager:
        traced = jax.make_jaxpr(evaluate, static_argnums=0)
        branches = tuple(traced(at, layer, *operands) for at in range(len(how.inner)))
    return bind(eqn, [which, layer, *operands], branches=branches)
