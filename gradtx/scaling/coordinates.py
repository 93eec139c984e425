"""The coordinate check (Yang et al., 2022): how far a few steps move each layer's output."""

import collections
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.arguments.glossary import documented
from gradtx.backward.graph import CALLS, CUSTOM_CALLS, Scan, bind, body_of
from gradtx.core.pair import GradientTransformation
from gradtx.numerics.norms import norm
from gradtx.scaling.reader import Place, Reader
from gradtx.scaling.roles import traced
from gradtx.selectors import as_glob
from gradtx.training.fitting import minimize
from gradtx.trees import PyTree


def _run(
    jaxpr: Jaxpr, inputs: Sequence[Any], wanted: Set[Place], place: Place = ()
) -> tuple[list[Any], dict[Place, jax.Array]]:
    """The program's results, and those of its equations at the `wanted` places."""
    known = dict(
        zip([*jaxpr.jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True)
    )
    seen: dict[Place, jax.Array] = {}

    def read(x: Any) -> Any:
        return x.val if isinstance(x, Literal) else known[x]

    for at, eqn in enumerate(jaxpr.eqns):
        here, operands, inner = (*place, at), [*map(read, eqn.invars)], dict[Place, jax.Array]()
        if eqn.primitive.name in CALLS + CUSTOM_CALLS:
            results, inner = _run(body_of(eqn), operands, wanted, here)
        elif eqn.primitive.name == "scan":
            results, inner = _scanned(Scan.of(eqn), eqn.params["reverse"], operands, wanted, here)
        else:
            results = bind(eqn, operands)
        seen |= inner | ({here: results[0]} if here in wanted else {})
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)], seen


def _scanned(
    scan: Scan, reverse: bool, operands: list[Any], wanted: Set[Place], place: Place
) -> tuple[list[Any], dict[Place, jax.Array]]:
    constants, carry, stacks = scan.split(operands)

    def turn(carry: list[Any], slices: list[Any]) -> PyTree:
        results, seen = _run(scan.body, [*constants, *carry, *slices], wanted, place)
        return results[: scan.carries], (results[scan.carries :], seen)

    carry, (stacked, seen) = jax.lax.scan(turn, carry, stacks, scan.length, reverse)
    return [*carry, *stacked], seen


def _changes(
    loss: Function, before: PyTree, after: PyTree, args: Sequence[PyTree]
) -> dict[str, float]:
    jaxpr, floats, others = traced(loss, before, args)
    uses = Reader(jaxpr, list(floats)).uses.items()
    names = {
        x.place: as_glob(path) for path, own in uses for x in own if x.how in ("product", "lookup")
    }

    @jax.jit
    def sizes(old: list[jax.Array], new: list[jax.Array], others: list[Any]) -> PyTree:
        first, last = (_run(jaxpr, [*each, *others], names.keys())[1] for each in (old, new))
        return {at: norm(last[at] - x) / x.size**0.5 for at, x in first.items()}

    alike, moved = collections.defaultdict(list), trees.present(after)
    for place, size in sizes([*floats.values()], [moved[p] for p in floats], others).items():
        alike[names[place]].append(size)
    return {name: float(jnp.sqrt(jnp.mean(jnp.array(x) ** 2))) for name, x in alike.items()}


@documented
def coordinate_check(
    loss: Function,
    models: Mapping[float, tuple[PyTree, GradientTransformation]],
    *args: PyTree,
    steps: int = 3,
) -> dict[str, dict[float, float]]:
    """Shows whether hyperparameters will transfer, by how far a few steps move the activations.

    For each weight and each size of the model, it returns the root mean square of the change in
    that layer's output. With `transfer` set up rightly, it does not depend on the size. Layers that
    differ only in their number count together. `plots.coordinates` draws the result.

    Args:
        loss: `loss(params, *args)`. The model needs no change for this.
        models: A dict from a width or a depth to the initial parameters and their optimizer.
        *args: The loss's other arguments, such as a batch.
        steps: How many steps to take on them.

    Examples:
        >>> models = {n: ({"w": jnp.zeros((n, 2))}, gradtx.adam(0.01)) for n in (8, 64)}
        >>> def loss(p):
        ...     return (jnp.ones(len(p["w"])) @ p["w"]).mean()
        >>> changes = gradtx.coordinate_check(loss, models, steps=1)["w"]
        >>> {width: round(size, 2) for width, size in changes.items()}
        {8: 0.08, 64: 0.64}
    """
    result = collections.defaultdict[str, dict[float, float]](dict)
    for size, (params, tx) in models.items():
        run = minimize(lambda params: loss(params, *args), params, tx, steps=steps)
        for name, change in _changes(loss, params, run.params, args).items():
            result[name][size] = np.nan if run.status == "diverged" else change
    return dict(result)
