"""Which axes of a primitive's operands and results correspond, written as in `einsum`.

Axes with the same label can be cut into the same slices, and the primitive then run on each slice.
An axis labelled `None` cannot be cut. If a label is missing from a result, the slices' results have
to be combined, as `TOTALS` says. A primitive that is not listed here is never cut.
"""

import math
from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gradtx.backward.graph import Scan

type Labels = Sequence[Hashable]

TOTALS = {"reduce_sum": jnp.add, "dot_general": jnp.add, "reduce_or": jnp.logical_or}
TOTALS |= {"reduce_max": jnp.maximum, "reduce_min": jnp.minimum, "reduce_and": jnp.logical_and}

_ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh
cbrt ceil clamp clz complex conj convert_element_type copy cos cosh device_put div eq erf erf_inv
erfc exp exp2 expm1 floor fma ge gt imag integer_pow is_finite le le_to lgamma log log1p log2
logistic lt lt_to max mesh_cast min mul name ne neg nextafter not optimization_barrier or pow real
reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left sign sin sinh
shift_right_arithmetic shift_right_logical sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905

# The parameter that names the axes along which each of these works.
_ALONG = dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "split", "top_k"], "axis")
_ALONG |= {"concatenate": "dimension", "sort": "dimension", "rev": "dimensions"}
_REMOVED = dict.fromkeys(
    [*TOTALS.keys() - {"dot_general"}, "reduce_prod", "argmax", "argmin"], "axes"
)
_REMOVED |= {"reduce": "dimensions", "squeeze": "dimensions", "unstack": "axis"}
_DECOMPOSITIONS = ("cholesky", "eigh", "qr", "svd", "triangular_solve")


def labels(eqn: JaxprEqn) -> list[Labels] | None:
    """The labels of each operand, and then of each result."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [getattr(each.aval, "shape", ()) for each in (*eqn.invars, *eqn.outvars)]
    first, last, operands = shapes[0], shapes[-1], len(eqn.invars)
    every = range(len(first))

    def alike(cuttable: Collection[int]) -> list[Labels]:
        return [[a if a in cuttable else None for a in range(len(shape))] for shape in shapes]

    def axes(parameter: str) -> Collection[int]:
        return given if isinstance(given := params[parameter], Collection) else [given]

    if name == "bitcast_convert_type":  # to another width, the narrower side has one more axis
        return alike(range(min(map(len, shapes))))
    if name in _ELEMENTWISE:
        if (len(eqn.outvars) > 1) or any(len(shape) not in (0, len(last)) for shape in shapes):
            return None
        return [[a if n == last[a] else None for a, n in enumerate(shape)] for shape in shapes]
    if name in _ALONG:
        return alike({*every} - {*axes(_ALONG[name])})
    if name in _REMOVED:
        kept = [a for a in every if a not in axes(_REMOVED[name])]
        return [range(len(shape)) for shape in shapes[:operands]] + [kept] * len(eqn.outvars)
    if name in _DECOMPOSITIONS:
        return alike(every[:-2])
    match name:
        case "iota":
            return [every]
        case "random_bits" if _is_counter_based(eqn):
            return [[], range(len(last))]
        case "transpose":
            return [every, params["permutation"]]
        case "stack":
            return [*[every] * operands, [*every[: params["axis"]], None, *every[params["axis"] :]]]
        case "broadcast_in_dim":
            pairs = zip(first, params["broadcast_dimensions"], strict=True)
            return [[a if n == last[a] else None for n, a in pairs], range(len(last))]
        case "reshape" if params["dimensions"] is None:  # axes with as many elements before them
            return [[math.prod(x[:a]) if n > 1 else None for a, n in enumerate(x)] for x in shapes]
        case "slice" | "dynamic_slice":
            return alike([a for a in every if first[a] == last[a]])
        case "dynamic_update_slice":
            return alike([a for a in every if first[a] == shapes[1][a]])
        case "pad":
            return alike([a for a in every if not any(params["padding_config"][a])])
        case "dot_general":
            return _product(shapes, *params["dimension_numbers"])
        case "gather":
            numbers = params["dimension_numbers"]
            return _indexed(
                shapes, numbers, numbers.start_indices_batching_dims, numbers.offset_dims
            )
        case "scatter" | "scatter-add":
            numbers = params["dimension_numbers"]
            batch, window = numbers.scatter_indices_batching_dims, numbers.update_window_dims
            return [*(found := _indexed(shapes, numbers, batch, window)), found[0]]
        case "scan" if not (scan := Scan.of(eqn)).carries:
            return [[None] * len(x) for x in shapes[: scan.constants]] + alike([0])[
                scan.constants :
            ]
    return None


def _is_counter_based(eqn: JaxprEqn) -> bool:
    """Whether each element's random bits are Threefry's hash of its index."""
    is_threefry = eqn.invars[0].aval.str_short().startswith("key<fry>[]")
    is_plain = eqn.params["bit_width"] == 32 and eqn.params.get("num_streams", 1) == 1
    is_short = math.prod(eqn.params["shape"]) < 2**32
    return is_threefry and is_plain and is_short and jax.config.jax_threefry_partitionable


def _product(
    shapes: Sequence[Sequence[int]], summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> list[Labels]:
    sides: list[Labels] = []
    result: list[Hashable] = [("batch", at) for at in range(len(batch[0]))]
    for side in (0, 1):
        shared = {a: ("batch", at) for at, a in enumerate(batch[side])}
        shared |= {a: ("summed", at) for at, a in enumerate(summed[side])}
        sides.append([shared.get(a, (side, a)) for a in range(len(shapes[side]))])
        result += [(side, a) for a in range(len(shapes[side])) if a not in shared]
    return [*sides, result]


def _indexed(
    shapes: Sequence[Sequence[int]],
    numbers: jax.lax.GatherDimensionNumbers,
    batch: Sequence[int],
    window: Collection[int],
) -> list[Labels]:
    """Of the operand, the indices, and what is read or written. Only batch axes are cut."""
    places = [a for a in range(len(shapes[2])) if a not in window]
    homes = numbers.operand_batching_dims, batch, [places[a] for a in batch]
    return [
        [list(home).index(a) if a in home else None for a in range(len(shape))]
        for home, shape in zip(homes, shapes, strict=False)
    ]
