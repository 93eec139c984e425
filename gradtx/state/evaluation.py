"""What a state knows about evaluating the loss: at which parameters, and with what result."""

import jax
import jax.numpy as jnp
from jax import lax

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.arguments.glossary import documented
from gradtx.numerics import placement
from gradtx.selectors import Tree
from gradtx.state.formats import upgraded
from gradtx.storage import codecs, keys, layouts, vectors
from gradtx.storage.store import State, checked_state
from gradtx.storage.weights import exact_value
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
    masters, chosen = trees.present(state[keys.MASTER]), {}
    for marked in keys.evaluations(state):
        (weights,), key = trees.present(state[marked]).values(), keys.companion(marked, "")
        weights = placement.replicated(placement.on_device(weights))
        # The state's own tree, since NNX may be given a whole model of which a part trains.
        whole = tree if state[key] is None else Tree(state[key])
        positions = vectors.own_positions(marked, state) or whole.positions
        for path, slot in layouts.expand(state, key, tree.leaves).items():
            arrays = tree.leaves[path], slot, masters.get(path)
            param, slot, master = jax.tree.map(placement.on_device, arrays)
            exact = placement.widen(param) if master is None else exact_value(param, master)
            weight, copy = (
                weights[positions[path]] if weights.ndim else weights,
                codecs.decode(slot),
            )
            mixed = jnp.where(weight == 1, copy, exact + weight * (copy - exact))
            chosen[path] = placement.conform(mixed, tree.leaves[path])
    return trees.replace(params, chosen)


def searched(state: State, like: PyTree) -> tuple[jax.Array, PyTree]:
    """The loss and the direction uphill where the last line search ended, in the form of `like`."""
    zeros = jax.tree.map(jnp.zeros_like, like)
    kinds, found = trees.present(zeros), trees.present(state["line_search_gradient"])
    found = {path: x.astype(kinds[path].dtype) for path, x in found.items()}
    return state["line_search"]["value"], trees.replace(zeros, found)


@documented
def value_and_grad_from_state(value_fn: Function) -> Function:
    """Like `jax.value_and_grad`, but reuses what the line search found at this point.

    Call the result as `f(params, *args, state=state)`. It saves one evaluation at every step,
    unless the parameters are not where the search ended.

    Args:
        value_fn: The loss, which is the same function at every step.

    Examples:
        >>> value_and_grad = gradtx.value_and_grad_from_state(jnp.square)
        >>> value, grad = value_and_grad(3.0, state=gradtx.lbfgs().init(3.0))
        >>> float(value), float(grad)
        (9.0, 6.0)
    """

    def value_and_grad(params: PyTree, *args: object, state: State, **kwargs: object) -> PyTree:
        def fresh() -> PyTree:
            return jax.value_and_grad(value_fn)(params, *args, **kwargs)

        if "line_search" not in state:
            raise ValueError("This state has no line search. It must be lbfgs's or ssbroyden's.")

        def stored() -> PyTree:
            value, gradient = jax.eval_shape(fresh)
            found, uphill = searched(state, gradient)
            return found.astype(value.dtype), jax.tree.map(jnp.conj, uphill)

        now, is_known = trees.present(params), state["line_search"]["size"] > 0
        for path, point in trees.present(state["line_search_point"]).items():
            is_known &= jnp.allclose(now[path], point, 4 * jnp.finfo(point.dtype).eps, 0)
        return lax.cond(is_known, stored, fresh)

    return value_and_grad
