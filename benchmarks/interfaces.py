"""The ways that users call an optimizer, each as a contestant."""

import time

import jax
import optax

import gradtx
from benchmarks import shapes
from benchmarks.timing import ON_GPU, Contestant, compiled, nbytes, repeated


def step_of(tx, **extra):
    library = gradtx if isinstance(tx, gradtx.GradientTransformation) else optax

    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params, **extra)
        return library.apply_updates(params, updates), state

    return step


def _start(tx, tree, dtype):
    params = shapes.arrays(tree, dtype)
    # The copy lets Optax's states that hold the parameters themselves be donated.
    state = jax.tree.map(lambda x: x.copy(), tx.init(params))
    return params, state, shapes.arrays(tree, dtype, seed=1)


def jitted(tx, tree, dtype="float32", **extra):
    """Update and apply under one `jit`, with parameters and state donated."""
    params, state, grads = _start(tx, tree, dtype)
    reads_twice = any(name in repr(tx) for name in ("clip_by_global_norm", "skip_nonfinite"))
    result = compiled(step_of(tx, **extra), (params, state), grads)
    result.state_bytes = nbytes(state)
    result.moved_bytes = 2 * nbytes((params, state)) + nbytes(grads) * (1 + reads_twice)
    return result


def eager(tx, tree, **extra):
    params, state, grads = _start(tx, tree, "float32")
    return Contestant(repeated(step_of(tx, **extra), (params, state), grads))


def scanned(tx, tree, length=20):
    """`length` steps in one `lax.scan`. The gradient changes, or XLA would hoist its norm."""
    params, state, grads = _start(tx, tree, "float32")
    step = step_of(tx)

    def many(carry, grads):
        def body(both, _):
            carry, grads = both
            return (step(carry, grads), jax.tree.map(lambda g: -g, grads)), None

        return jax.lax.scan(body, (carry, grads), length=length)[0][0]

    return compiled(many, (params, state), grads)


def in_nnx(tx, tree, **extra):
    """`nnx.Optimizer.update`, split once and merged under `jit`, which is NNX's fast path."""
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, seed):
            self.weights = nnx.data(jax.tree.map(nnx.Param, shapes.arrays(tree, seed=seed)))

    model = Model(0)
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
    leaves, structure = jax.tree.flatten(state)
    grads, grads_structure = jax.tree.flatten(nnx.state(Model(1)))

    def step(leaves, grads):
        model, optimizer = nnx.merge(graph, structure.unflatten(leaves))
        optimizer.update(model, grads_structure.unflatten(grads), **extra)
        return jax.tree.leaves(nnx.state((model, optimizer)))

    return compiled(step, [x.copy() for x in leaves], grads)


def in_torch(make, tree, clip=False, keep=lambda x: True):
    """A PyTorch optimizer, `make(torch.optim, params)`, after `clip_grad_norm_` if asked."""
    import torch

    def tensors(seed):
        leaves = filter(keep, jax.tree.leaves(shapes.arrays(tree, seed=seed)))
        return [torch.from_dlpack(x).clone() for x in leaves]

    params = tensors(0)
    for param, grad in zip(params, tensors(1), strict=True):
        param.grad = grad
    optimizer = make(torch.optim, params)

    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
        launching = time.perf_counter() - start
        if ON_GPU:
            torch.cuda.synchronize()
        return launching

    return Contestant(run)
