"""A transformer of Llama's design, with its layers stacked along axis 0."""

import jax
import jax.numpy as jnp

HEAD_WIDTH = 128
LLAMA_8B = dict(layers=32, width=4096, hidden=14336, key_heads=8, vocabulary=128_256)


def shapes(dtype, layers, width, hidden, key_heads, vocabulary):
    keys = key_heads * HEAD_WIDTH
    layer = {"q": (width, width), "k": (width, keys), "v": (width, keys), "o": (width, width)}
    layer |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layer |= {"attention_norm": (width,), "mlp_norm": (width,)}

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    return {
        "embedding": array(vocabulary, width),
        "layers": {name: array(layers, *shape) for name, shape in layer.items()},
        "norm": array(width),
        "head": array(width, vocabulary),
    }


def _norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * scale


def embed(params, tokens):
    return params["embedding"][tokens[:, :-1]]


def block(layer, x):
    y = _norm(x, layer["attention_norm"])
    q, k, v = ((y @ layer[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["o"]
    y = _norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]


def head(params, x, tokens):
    logits = (_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()


def loss(params, tokens):
    """Scanned, and rematerialized layer by layer."""
    body = jax.checkpoint(lambda x, layer: (block(layer, x), None))
    return head(params, jax.lax.scan(body, embed(params, tokens), params["layers"])[0], tokens)
