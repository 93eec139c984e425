"""The training run that the quality and time-to-loss benchmarks share."""

import concurrent.futures
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.interfaces import step_of
from examples import language_model

LONGEST = 800


def _kernels(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


DECAY = dict(weight_decay=0.1, mask=_kernels)
MUON = dict(weight_decay=0.1, weight_decay_mask="blocks/*/kernel", adam_b2=0.95)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(loss, make, params, rate, steps, batches, validation, *settings):
    """Clipping at 1, 10% warmup and a cosine to 0. The length is traced, so it compiles once."""

    def schedule(step):
        done = step / steps
        return rate * jnp.minimum(
            done / 0.1, jnp.cos(jnp.pi / 2 * jnp.maximum(done - 0.1, 0) / 0.9) ** 2
        )

    inner = make(schedule, *settings)
    library = gradtx if isinstance(inner, gradtx.GradientTransformation) else optax
    tx = library.chain(library.clip_by_global_norm(1.0), inner)

    def body(index, carry):
        grads = jax.grad(loss)(carry[0], jax.tree.map(lambda x: x[index], batches))
        return step_of(tx)(carry, grads)

    return loss(jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0], validation)


def stacked_batches(data, size, seed, steps=LONGEST):
    stream = gradtx.batches(data, size, epochs=None, replace=True, seed=seed)
    return jax.tree.map(lambda *xs: jnp.array(np.stack(xs)), *(next(stream) for _ in range(steps)))


@functools.cache
def text(size, seed, steps=LONGEST, vocabulary=256):
    rows, validation = language_model.corpus(vocabulary)
    return stacked_batches(rows, size, seed, steps), validation


def final_loss(
    make, rate, steps, seed=0, dtype="float32", batch_size=32, width=128, vocabulary=256
):
    params = language_model.init(seed, width=width, vocabulary=vocabulary, dtype=dtype)
    data = text(batch_size, seed, max(steps, LONGEST), vocabulary)
    return float(train(language_model.loss, make, params, rate, steps, *data))


def each(function, items):
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))
