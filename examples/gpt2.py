"""GPT-2 in plain JAX, from a Hugging Face checkpoint. Its layers are stacked along axis 0."""

import jax
import jax.numpy as jnp


class GPT2:
    decayed = ("*.c_*.weight", "wte.weight")

    def __init__(self, checkpoint):
        checkpoint.require(activation_function="gelu_new", tie_word_embeddings=True)
        checkpoint.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.context = self.config["n_positions"]

    def pretrained(self, dtype):
        read, parts = self.checkpoint.read, ("weight", "bias")
        modules = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
        params = {
            n: read(n, dtype) for n in ("wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias")
        }
        names = [f"{module}.{part}" for module in modules for part in parts]
        return params | {
            "layers": {n: read("h.{}." + n, dtype, self.config["n_layer"]) for n in names}
        }

    def _norm(self, weights, name, x):
        x = jax.nn.standardize(x, epsilon=self.config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def _block(self, layer, x):
        def dense(name, x):
            return x @ layer[f"{name}.weight"] + layer[f"{name}.bias"]

        qkv = dense("attn.c_attn", self._norm(layer, "ln_1", x))
        heads = qkv.reshape(*x.shape[:2], 3 * self.config["n_head"], -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += dense("attn.c_proj", attended.reshape(x.shape))
        return x + dense("mlp.c_proj", jax.nn.gelu(dense("mlp.c_fc", self._norm(layer, "ln_2", x))))

    def logits(self, params, tokens):
        """Activations are float32 throughout. The output shares the embedding's weights."""
        x = params["wte.weight"][tokens].astype("float32") + params["wpe.weight"][: tokens.shape[1]]
        body = jax.checkpoint(lambda x, layer: (self._block(layer, x), None))
        x, _ = jax.lax.scan(body, x, params["layers"])
        return self._norm(params, "ln_f", x) @ params["wte.weight"].T
