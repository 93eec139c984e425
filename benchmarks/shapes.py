"""Parameter trees of known models, as shapes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np


def dense(inputs, outputs):
    return {"kernel": (inputs, outputs), "bias": (outputs,)}


def norm(width):
    return {"scale": (width,), "bias": (width,)}


def transformer(layers, width, vocabulary):
    block = {
        "norm1": norm(width),
        "qkv": dense(width, 3 * width),
        "proj": dense(width, width),
        "norm2": norm(width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
    }
    return {"embedding": (vocabulary, width), "blocks": [block] * layers, "norm": norm(width)}


def resnet50():
    def conv(size, inputs, outputs):
        return {"conv": (size, size, inputs, outputs), **norm(outputs)}

    layers, inputs = [conv(7, 3, 64)], 64
    for width, blocks in zip((64, 128, 256, 512), (3, 4, 6, 3), strict=True):
        layers.append(conv(1, inputs, 4 * width))
        for _ in range(blocks):
            layers += [conv(1, inputs, width), conv(3, width, width), conv(1, width, 4 * width)]
            inputs = 4 * width
    return {"blocks": layers, "head": dense(inputs, 1000)}


TREES = {
    "tiny MLP": [dense(64, 32), dense(32, 32), dense(32, 10)],
    "1,000 leaves": [dense(32, 32)] * 500,
    "1,000 mixed leaves": [dense(8 + 4 * (i % 7), 16 + 8 * (i % 5)) for i in range(500)],
    "ResNet-50": resnet50(),
    "28M": transformer(6, 512, 16384),
    "124M": transformer(12, 768, 50304),
    "1B": transformer(18, 2048, 50304),
    "28M matrices": transformer(6, 512, 16384)["blocks"],
    "124M matrices": transformer(12, 768, 50304)["blocks"],
    "1B matrices": transformer(18, 2048, 50304)["blocks"],
    "12 narrow layers": transformer(12, 128, 256)["blocks"],
    # Odd sizes, and no shape twice.
    "large odd": [dense(1700 + 330 * i, 2030 + 330 * i) for i in range(3)],
}


def _is_shape(node):
    return isinstance(node, tuple)


def size(tree):
    return sum(map(math.prod, jax.tree.leaves(TREES[tree], is_leaf=_is_shape)))


def arrays(tree, dtype="float32", seed=0):
    """Random arrays in the named shapes, cut from one pool so that nothing needs compiling."""
    pool = (np.random.default_rng(seed).standard_normal(2**20 + 7) * 0.02).astype(jnp.dtype(dtype))

    @functools.cache
    def first(shape):
        return jnp.array(np.resize(pool, shape))

    def array(shape):
        return jax.device_put(first(shape), may_alias=False)

    return jax.tree.map(array, TREES[tree], is_leaf=_is_shape)
