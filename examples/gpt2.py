"""GPT-2 in plain JAX, from a Hugging Face checkpoint. Its layers are stacked along axis 0."""

import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

FILES = ("config.json", "tokenizer.json", "model.safetensors")


class GPT2:
    """`name` is a model on the hub, or a folder that holds FILES."""

    def __init__(self, name):
        folder = pathlib.Path(name)
        self.config, tokenizer, self.weights = (
            folder / file if folder.is_dir() else huggingface_hub.hf_hub_download(name, file)
            for file in FILES
        )
        self.config = json.loads(pathlib.Path(self.config).read_text())
        if self.config.get("model_type") != "gpt2":
            raise ValueError(f"it is a {self.config.get('model_type')}, and not a GPT-2")
        self.tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer)).compile()

    def pretrained(self, dtype):
        stored = safetensors.numpy.load_file(self.weights)
        arrays = {name.removeprefix("transformer."): x for name, x in stored.items()}
        masks = ("h.0.attn.bias", "h.0.attn.masked_bias")
        names = [n.removeprefix("h.0.") for n in arrays if n.startswith("h.0.") and n not in masks]
        depth = range(self.config["n_layer"])
        params = {n: arrays[n] for n in ("wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias")}
        params["layers"] = {n: np.stack([arrays[f"h.{i}.{n}"] for i in depth]) for n in names}
        return jax.tree.map(lambda x: jnp.array(x.astype(jnp.dtype(dtype))), params)

    def _norm(self, weights, name, x):
        x = jax.nn.standardize(x, epsilon=self.config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def embed(self, params, rows):
        """Activations are float32 throughout."""
        tokens = params["wte.weight"][rows[:, :-1]].astype("float32")
        return tokens + params["wpe.weight"][: tokens.shape[1]]

    def block(self, layer, x):
        def dense(name, x):
            return x @ layer[f"{name}.weight"] + layer[f"{name}.bias"]

        qkv = dense("attn.c_attn", self._norm(layer, "ln_1", x))
        heads = qkv.reshape(*x.shape[:2], 3 * self.config["n_head"], -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += dense("attn.c_proj", attended.reshape(x.shape))
        return x + dense("mlp.c_proj", jax.nn.gelu(dense("mlp.c_fc", self._norm(layer, "ln_2", x))))

    def head(self, params, x, rows):
        """The mean cross-entropy of the next token. The output shares the embedding's weights."""
        log_odds = jax.nn.log_softmax(self._norm(params, "ln_f", x) @ params["wte.weight"].T)
        return -jnp.take_along_axis(log_odds, rows[:, 1:, None], -1).mean()

    def loss(self, params, rows):
        body = jax.checkpoint(lambda x, layer: (self.block(layer, x), None))
        x, _ = jax.lax.scan(body, self.embed(params, rows), params["layers"])
        return self.head(params, x, rows)
