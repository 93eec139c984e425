"""A wrapper written with public names gets what the built-in ones get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.support import assert_close, assert_same, first_update, random_tree, updates_for


class Peek(g.Wrapper):
    """Returns one of its child's buffers in place of the child's result."""

    def __init__(self, tx, name, **declared):
        super().__init__(tx, **declared)
        self.name = name

    def update(self, updates, runner):
        runner.run(0, updates)
        return runner.buffer(0, self.name)


@g.piece
def peek(tx, name, **declared):
    return Peek(tx, name, **declared)


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.packed, lambda tx: g.compress(tx, "int8")])
def test_it_reads_a_childs_buffer_in_any_storage(wrap):
    grads = random_tree({"a": (80, 80), "b": (3,), "c": (2, 2)})
    second = updates_for(wrap(peek(g.scale_by_adam(0.5), "m/momentum")), [grads] * 2)[1]
    assert_close(second, jax.tree.map(lambda x: 0.75 * x, grads), 0.2, atol=1e-3)


def test_a_missing_buffer_is_named():
    with pytest.raises(ValueError, match=r"no buffer 'mu'.*'m/momentum', 'v/second_moment'"):
        first_update(peek(g.scale_by_adam(), "mu"), 1.0)


@pytest.mark.parametrize("wrap", [g.packed, lambda tx: g.compress(tx, "int8")])
def test_one_that_needs_the_tree_is_refused_where_it_would_not_get_it(wrap):
    with pytest.raises(ValueError, match=r"needs_tree=True"):
        wrap(peek(g.trace(0.9), "trace", needs_tree=True))


def test_it_joins_branches():
    class Larger(g.Wrapper):
        def update(self, updates, runner):
            a, b = (runner.measure("norm", updates[name]) for name in "ab")
            return jax.tree.map(lambda x, y: jnp.where(a > b, x, y), updates["a"], updates["b"])

    larger = g.piece(lambda: Larger(joins=["a", "b"]))()
    tx = g.chain(g.fork(a=g.identity(), b=g.scale_by_sign()), larger)
    assert_same(updates_for(tx, [[3.0, -4.0], [0.3, -0.4]]), [[3, -4], [1, -1]])
    with pytest.raises(ValueError, match="reads the branches a, b, but follows no fork"):
        first_update(larger, 1.0)


@pytest.mark.parametrize("wrap", [lambda tx: tx, g.packed])
def test_it_gets_matrix_axes(wrap):
    class PerNeuron(g.Wrapper):
        def update(self, updates, runner):
            def unit(x, axes):
                return x / jnp.linalg.vector_norm(x, axis=axes.inputs, keepdims=True)

            return {name: unit(x, runner.axes[name]) for name, x in updates.items()}

    tx = wrap(g.piece(lambda: PerNeuron(axes=g.MatrixAxes()))())
    grads = random_tree({name: {"kernel": (3, 5)} for name in "ab"} | {"c": {"weight": (3, 5)}})
    result = first_update(tx, grads)
    assert_close(np.linalg.norm(result["b"]["kernel"], axis=0), np.ones(5))
    assert_close(np.linalg.norm(result["c"]["weight"], axis=1), np.ones(3))
