"""Llama and its relatives in Flax Linen, with the layers scanned and rematerialized."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    frequencies: tuple[float, ...]  # of the rotary embedding; a head is twice as wide
    epsilon: float
    is_tied: bool
    dtype: str  # of the activations


def rotated(x, frequencies):
    angles = np.arange(x.shape[1])[:, None, None] * jnp.array(frequencies)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, _):
        config = self.config

        def dense(name, features, x):
            return nn.Dense(features, use_bias=False, dtype=config.dtype, name=name)(x)

        def heads(name, count, x):
            size = 2 * len(config.frequencies)
            return dense(name, count * size, x).reshape(*x.shape[:2], count, size)

        y = nn.RMSNorm(config.epsilon, dtype=config.dtype, name="input_layernorm")(x)
        q = rotated(heads("q_proj", config.heads, y), config.frequencies)
        k = rotated(heads("k_proj", config.key_heads, y), config.frequencies)
        y = jax.nn.dot_product_attention(q, k, heads("v_proj", config.key_heads, y), is_causal=True)
        x += dense("o_proj", config.width, y.reshape(*x.shape[:2], -1))
        y = nn.RMSNorm(config.epsilon, dtype=config.dtype, name="post_attention_layernorm")(x)
        y = nn.silu(dense("gate_proj", config.hidden, y)) * dense("up_proj", config.hidden, y)
        return x + dense("down_proj", config.width, y), None


class Transformer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens):
        config = self.config
        embed = nn.Embed(config.vocabulary, config.width, dtype=config.dtype, name="embed")
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        layers = nn.scan(nn.remat(Block), length=config.layers, **options)(config, name="layers")
        x = layers(embed(tokens), None)[0]
        x = nn.RMSNorm(config.epsilon, dtype=config.dtype, name="norm")(x)
        if config.is_tied:
            return embed.attend(x)
        return nn.Dense(config.vocabulary, use_bias=False, dtype=config.dtype, name="head")(x)


def frequencies(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    plain = rope.get("rope_theta", config.get("rope_theta", 1e4)) ** -(np.arange(0, size, 2) / size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"its rotary embedding is of the kind {kind!r}, which is not implemented")
    # Llama 3.1 slows the long waves down, and blends into the unchanged short ones.
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])


class Llama:
    decayed = ("*/kernel", "*/embedding")

    def __init__(self, checkpoint):
        checkpoint.require(hidden_act="silu", attention_bias=False, mlp_bias=False)
        checkpoint.require(attention_dropout=0, rope_interleaved=False, partial_rotary_factor=1)
        checkpoint.require(quantization_config=None)
        self.checkpoint, config = checkpoint, checkpoint.config
        self.context = config["max_position_embeddings"]
        self.config = Config(
            config["vocab_size"],
            config["num_hidden_layers"],
            config["hidden_size"],
            config["intermediate_size"],
            config["num_attention_heads"],
            config.get("num_key_value_heads") or config["num_attention_heads"],
            tuple(frequencies(config)),
            config["rms_norm_eps"],
            config.get("tie_word_embeddings", False),
            "float32",
        )

    def pretrained(self, dtype):
        read, depth = self.checkpoint.read, self.config.layers
        matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
            f"mlp.{x}_proj" for x in ("gate", "up", "down")
        ]
        layers = {
            name.partition(".")[2]: {
                "kernel": read(f"layers.{{}}.{name}.weight", dtype, depth, True)
            }
            for name in matrices
        }
        for name in ("input_layernorm", "post_attention_layernorm"):
            layers[name] = {"scale": read(f"layers.{{}}.{name}.weight", dtype, depth)}
        params = {"embed": {"embedding": read("embed_tokens.weight", dtype)}, "layers": layers}
        params["norm"] = {"scale": read("norm.weight", dtype)}
        if not self.config.is_tied:
            params["head"] = {"kernel": read("lm_head.weight", dtype, transposed=True)}
        return params

    def logits(self, params, tokens):
        """An accelerator computes in the weights' dtype. A CPU is faster in float32."""
        dtype = "float32" if jax.default_backend() == "cpu" else params["norm"]["scale"].dtype.name
        model = Transformer(dataclasses.replace(self.config, dtype=dtype))
        return model.apply({"params": params}, tokens).astype("float32")
