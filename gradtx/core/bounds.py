"""Bounds on the parameters, from the forms in which users give them."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradtx import trees
from gradtx.numerics import placement
from gradtx.selectors import Tree
from gradtx.trees import Leaves, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """Hands a rule its parameter's lower and upper bounds, as a pair of arrays of its shape.

    Each may be a number, a schedule, an array, or a tree of numbers and arrays. A chain treats the
    rule as it does one with `Hyperparameter(..., "bound")`.
    """

    lower: PyTree = None
    upper: PyTree = None

    def sides(
        self, tree: Tree, paths: Iterable[str], now: Callable[[object], PyTree]
    ) -> tuple[Leaves, Leaves]:
        """Each side by path. `now` gives a schedule's value."""
        lower = _spread("lower", self.lower, -np.inf, tree, now)
        upper = _spread("upper", self.upper, np.inf, tree, now)

        def like(path: str, x: ArrayLike) -> jax.Array:
            kind = jax.typeof(tree.leaves[path])
            return jnp.broadcast_to(jnp.asarray(x, placement.wide(kind.dtype)), kind.shape)

        for path in (paths := list(paths)):
            if jnp.iscomplexobj(tree.leaves[path]):
                raise TypeError(f"{path!r} is complex, so it cannot be kept between bounds.")
            low, high = lower[path], upper[path]
            is_known = not any(isinstance(x, jax.core.Tracer) for x in (low, high))
            if is_known and not np.all(np.less_equal(low, high)):
                raise ValueError(f"The lower bound of {path!r} exceeds its upper bound, or is NaN.")
        return {p: like(p, lower[p]) for p in paths}, {p: like(p, upper[p]) for p in paths}


def _spread(
    side: str, bounds: PyTree, none: float, tree: Tree, now: Callable[[object], PyTree]
) -> dict[str, PyTree]:
    is_schedule = callable(bounds) and jax.tree_util.all_leaves([bounds])
    flat = trees.flatten(now(bounds) if is_schedule else bounds)
    given = {path: none if x is None else x for path, x in flat.items()}
    result, unused = {}, set(given)
    for path, param in trees.present(tree.value).items():
        if owner := next((above for above in trees.ancestors(path) if above in given), None):
            own, x = [owner], given[owner]
        else:  # a list with a number for each element, as SciPy's users write it
            own = [each for each in given if path in trees.ancestors(each)]
            numbers = [given[each] for each in own]
            is_traced = any(isinstance(each, jax.core.Tracer) for each in numbers)
            x = (jnp if is_traced else np).array(numbers) if own else none
            x = x.reshape(jnp.shape(param)) if own and x.size == jnp.size(param) else x  # type: ignore[union-attr]
        sizes = zip(np.shape(x)[::-1], jnp.shape(param)[::-1], strict=False)
        if np.ndim(x) > jnp.ndim(param) or any(have not in (1, want) for have, want in sizes):
            raise ValueError(
                f"{side} has shape {np.shape(x)} for {path!r}, which has shape {jnp.shape(param)}."
            )
        result[path], unused = x, unused - set(own)
    if unknown := [
        path for path in unused if flat[path] is not None and not trees.is_absent(path, tree.leaves)
    ]:
        raise ValueError(
            f"{side} has an entry {unknown[0]!r} that the parameters lack. "
            f"Nearest paths: {trees.nearest(unknown[0], tree.leaves)}."
        )
    return result
