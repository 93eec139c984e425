"""A transformer of Llama's design, with its layers stacked along axis 0."""

import jax
import jax.numpy as jnp

HEAD_WIDTH, CHUNK = 128, 512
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


def _attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def _chunked_attention(q, k, v):
    def rows(start):
        own = jax.lax.dynamic_slice_in_dim(q, start, CHUNK, 1)
        mask = start + jnp.arange(CHUNK)[:, None] >= jnp.arange(k.shape[1])
        return jax.nn.dot_product_attention(own, k, v, mask=mask)

    return jnp.moveaxis(jax.lax.map(jax.checkpoint(rows), jnp.arange(0, q.shape[1], CHUNK)), 0, 1)


def block(layer, x, attention=_attention):
    y = _norm(x, layer["attention_norm"])
    q, k, v = ((y @ layer[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in "qkv")
    x += attention(q, k, v).reshape(x.shape) @ layer["o"]
    y = _norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]


def loss(params, tokens, axis=0):
    """Rematerialized layer by layer. The layers are stacked along `axis`, or in a list."""
    x, step = params["embedding"][tokens[:, :-1]], jax.checkpoint(block)
    parts = params["layers"] if isinstance(params["layers"], list) else [params["layers"]]
    for part in parts:
        if part["q"].ndim == 2:
            x = step(part, x)
        else:
            stack = jax.tree.map(lambda w: jnp.moveaxis(w, axis, 0), part)
            x = jax.lax.scan(lambda x, layer: (step(layer, x), None), x, stack)[0]
    return _head(params, x, tokens[:, 1:])


def _head(params, x, targets):
    logits = (_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


def chunked_loss(params, tokens):
    """The same, but attention and the logits are computed for a few positions at a time."""
    body = jax.checkpoint(lambda x, layer: (block(layer, x, _chunked_attention), None))
    x = jax.lax.scan(body, params["embedding"][tokens[:, :-1]], params["layers"])[0]
    chunks = x.reshape(-1, CHUNK, x.shape[-1]), tokens[:, 1:].reshape(-1, CHUNK)
    return jax.lax.map(jax.checkpoint(lambda each: _head(params, *each)), chunks).mean()


def rearranged(params, change):
    """`params` with each stacked array's shape replaced by `change` of it."""
    layers = jax.tree.map(lambda x: x.update(shape=change(x.shape)), params["layers"])
    return params | {"layers": layers}


def as_list(params):
    layer = rearranged(params, lambda shape: shape[1:])["layers"]
    return params | {"layers": [layer] * params["layers"]["q"].shape[0]}
