"""Small trees, a training loop and a comparison, for all the tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx

SHAPES = {"hidden": {"kernel": (8, 12), "bias": (12,)}, "head": {"kernel": (12, 4)}}


def random_tree(shapes=SHAPES, dtype="float32", seed=0, steps=()):
    generator = np.random.default_rng(seed)

    def leaf(shape):
        x = generator.standard_normal((*np.atleast_1d(steps).astype(int), *shape))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            x = x + 1j * generator.standard_normal(x.shape)
        return jnp.asarray(np.asarray(x).astype(jnp.dtype(dtype)))

    return jax.tree.map(leaf, shapes, is_leaf=lambda node: isinstance(node, tuple))


def step(tx, params, state, grads, /, **extra):
    library = gradtx if isinstance(tx, gradtx.GradientTransformation) else optax
    updates, state = tx.update(grads, state, params, **extra)
    return library.apply_updates(params, updates), state


def scan(tx, params, stream, state=None, pull=0.0, **extra):
    """The parameters and state after a stream of gradients, each plus `pull` * parameter."""

    def body(carry, grads):
        if pull:
            grads = jax.tree.map(lambda g, p: g + pull * p, grads, carry[0])
        return step(tx, *carry, grads, **extra), None

    start = (params, tx.init(params) if state is None else state)
    return jax.jit(lambda start, stream: jax.lax.scan(body, start, stream)[0])(start, stream)


def updates_for(tx, gradients, params=None, **extra):
    """The update for each of a few gradients, with the parameters held still."""
    params = jax.tree.map(jnp.zeros_like, gradients[0]) if params is None else params
    state, result = tx.init(params), []
    for grads in gradients:
        updates, state = tx.update(grads, state, params, **extra)
        result.append(updates)
    return result


def first_update(tx, grads, params=None, **extra):
    return updates_for(tx, [grads], params, **extra)[0]


def _as_numpy(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, tolerance=1e-5, atol=None):
    """Leaf by leaf. A list of numbers may stand for one array."""
    if jax.tree_util.all_leaves([actual]) or isinstance(expected, np.ndarray):
        actual, expected = np.asarray(actual), np.asarray(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        absolute = tolerance if atol is None else atol
        np.testing.assert_allclose(_as_numpy(a), _as_numpy(b), tolerance, absolute, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, 0.0)


def assert_finite(tree):
    assert all(np.isfinite(_as_numpy(x)).all() for x in jax.tree.leaves(tree))


def mesh_of(kind, shape=(2, 2), names=("x", "y")):
    types = (getattr(jax.sharding.AxisType, kind),) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu")[: np.prod(shape)])


def shard(tree, mesh):
    """Splits the last axes of each leaf over the axes of the mesh."""

    def place(x):
        names = mesh.axis_names[-x.ndim :] if x.ndim else ()
        spec = jax.P(*[None] * (x.ndim - len(names)), *names)
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    return jax.tree.map(place, tree)
