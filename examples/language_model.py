"""A byte-level transformer, and the Python standard library's source as its text."""

import collections
import functools
import pathlib
import re
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np

CONTEXT = 64
HEAD_WIDTH = 32


@functools.cache
def corpus(vocabulary=256):
    """Training and validation rows of CONTEXT + 1 tokens. Every 20th file is held out.

    The tokens are bytes. For a larger `vocabulary` they are the commonest words; 0 is any other.
    """
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[10::20]
    texts = [
        b"".join(path.read_bytes() for path in paths)
        for paths in ([f for f in files if f not in held_out], held_out)
    ]
    if vocabulary == 256:
        tokens = [np.frombuffer(text, np.uint8) for text in texts]
    else:
        words = [re.findall(rb"\w+|\S", text) for text in texts]
        common = collections.Counter(words[0]).most_common(vocabulary - 1)
        number = {word: index for index, (word, _) in enumerate(common, 1)}
        tokens = [np.int32([number.get(word, 0) for word in each]) for each in words]
    training, validation = (
        each[: len(each) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
        for each in tokens
    )
    return training, validation[:: len(validation) // 512][:512]


def init(seed, layers=2, width=64, vocabulary=256, dtype="float32"):
    generator = np.random.default_rng(seed)

    def normal(inputs, outputs, scale=None):
        scale = inputs**-0.5 if scale is None else scale
        return scale * generator.standard_normal((inputs, outputs), np.float32)

    def block():
        return {
            "norm1": {"scale": np.ones(width)},
            "qkv": {"kernel": normal(width, 3 * width)},
            "proj": {"kernel": normal(width, width, 0.02)},
            "norm2": {"scale": np.ones(width)},
            "up": {"kernel": normal(width, 4 * width)},
            "down": {"kernel": normal(4 * width, width, 0.02)},
        }

    params = {
        "embedding": normal(vocabulary, width, 0.1),
        "positions": normal(CONTEXT, width, 0.1),
        "blocks": [block() for _ in range(layers)],
        "norm": {"scale": np.ones(width)},
        "head": {"kernel": normal(width, vocabulary, 0.02)},
    }
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), params)


def _norm(x, layer):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * layer["scale"]


def loss(params, rows):
    """The mean cross-entropy of the next byte, in nats. Activations are float32."""
    params = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    inputs, targets = rows[:, :-1].astype(jnp.int32), rows[:, 1:].astype(jnp.int32)
    x = params["embedding"][inputs] + params["positions"][: inputs.shape[1]]
    for block in params["blocks"]:
        qkv = _norm(x, block["norm1"]) @ block["qkv"]["kernel"]
        q, k, v = jnp.split(qkv.reshape(*inputs.shape, -1, HEAD_WIDTH), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += attended.reshape(x.shape) @ block["proj"]["kernel"]
        x += jax.nn.relu(_norm(x, block["norm2"]) @ block["up"]["kernel"]) @ block["down"]["kernel"]
    log_odds = jax.nn.log_softmax(_norm(x, params["norm"]) @ params["head"]["kernel"])
    return -jnp.take_along_axis(log_odds, targets[..., None], -1).mean()
