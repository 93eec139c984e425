"""A byte-level transformer, and the Python standard library's source as its text."""

import functools
import pathlib
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np

CONTEXT = 64
HEAD_WIDTH = 32


@functools.cache
def corpus():
    """Training and validation rows of CONTEXT + 1 bytes. Every 20th file is held out."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def rows(paths):
        text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
        return text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)

    held_out = files[10::20]
    validation = rows(held_out)
    return rows(f for f in files if f not in held_out), validation[:: len(validation) // 512][:512]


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
