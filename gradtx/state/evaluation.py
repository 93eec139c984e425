"""The parameters to evaluate, where they are not the ones that are trained."""

import jax.numpy as jnp

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.numerics import placement
from gradtx.selectors import Tree
from gradtx.state.formats import checked_state, upgraded
from gradtx.storage import codecs, layouts
from gradtx.storage.store import State
from gradtx.storage.weights import MASTER, exact_value
from gradtx.trees import PyTree


@documented
def eval_params(state: State, params: PyTree) -> PyTree:
    """The parameters to evaluate, under `average_params`, `lookahead` or `schedule_free`.

    Parameters that none of them covers come back as they are. If several do, the first in that
    list decides.

    Examples:
        >>> tx = gradtx.average_params(gradtx.sgd(1.0), 0.5)
        >>> updates, state = tx.update(1.0, tx.init(3.0), 3.0)
        >>> round(float(gradtx.eval_params(state, 3.0 + updates)), 5)
        2.0
    """
    state, tree = upgraded(checked_state(state)), Tree(params)
    masters, chosen = trees.present(state[MASTER]), {}
    marked = (key.rpartition(":eval_") for key in state if ":eval_" in key)
    for key, mark, priority in sorted(marked, key=lambda parts: int(parts[2])):
        (weights,) = trees.present(state[key + mark + priority]).values()
        # The state's own tree, since NNX may be given a whole model of which a part trains.
        paths = sorted(trees.flatten(state[key]))
        positions = (
            dict(zip(paths, range(len(paths)), strict=True))
            if state[key] is not None
            else tree.positions
        )
        for path, slot in layouts.expand(state, key, tree.leaves).items():
            param, copy = tree.leaves[path], codecs.decode(slot)
            exact = exact_value(param, masters[path]) if path in masters else placement.widen(param)
            weight = placement.whole(weights)[positions[path]] if jnp.ndim(weights) else weights
            mixed = jnp.where(weight == 1, copy, exact + weight * (copy - exact))
            chosen[path] = placement.conform(mixed, param)
    return trees.replace(params, chosen)
