"""The files of a Hugging Face model, from the hub or from a folder."""

import json
import pathlib

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
import tokenizers


class Checkpoint:
    def __init__(self, name):
        self.name = name
        self.config = json.loads(self._file("config.json").read_text())
        tokenizer = tokenizers.Tokenizer.from_file(str(self._file("tokenizer.json")))
        tokenizer.truncation = tokenizer.padding = None  # or a long text would be cut short
        self.tokenizer = tokenizer.compile()

    def _file(self, file):
        if pathlib.Path(self.name).is_dir():
            return (pathlib.Path(self.name) / file).resolve(strict=True)
        return pathlib.Path(huggingface_hub.hf_hub_download(self.name, file))

    def require(self, **implemented):
        """Refuses a configuration with any other value. A missing one is taken to be the usual."""
        for name, value in implemented.items():
            if self.config.get(name, value) != value:
                raise ValueError(
                    f"{name} is {self.config[name]!r}, but only {value!r} is implemented"
                )

    def open(self):
        """Finds the weights, which may be in one file or in several."""
        try:
            files = [self._file("model.safetensors")]
        except FileNotFoundError, huggingface_hub.errors.EntryNotFoundError:
            index = json.loads(self._file("model.safetensors.index.json").read_text())
            files = map(self._file, sorted(set(index["weight_map"].values())))
        shards = [safetensors.safe_open(file, "np") for file in files]
        # The names differ by whether the model was saved with its head.
        self.tensors = {
            name.removeprefix("model.").removeprefix("transformer."): (shard, name)
            for shard in shards
            for name in shard.keys()  # noqa: SIM118
        }

    def read(self, name, dtype, layers=None, transposed=False):
        """One array. With `layers`, `name` has {} for the layer, and they are stacked."""

        def one(name):
            shard, stored = self.tensors[name]
            x = shard.get_tensor(stored).astype(jnp.dtype(dtype))
            return x.T if transposed else x

        if layers is None:
            return jnp.array(one(name))
        return jnp.array(np.stack([one(name.format(layer)) for layer in range(layers)]))
