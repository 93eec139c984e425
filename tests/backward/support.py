"""A small scanned model, and the ordinary step that a trainer has to equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx as g
from tests.support import assert_close, step

LAYERS = {"up": {"kernel": (3, 8, 12)}, "down": {"kernel": (3, 12, 8)}, "norm": {"scale": (3, 8)}}
SHAPES = {"embedding": (600, 8), "layers": LAYERS, "gain": (8,), "bias": (600,), "unused": (2,)}
STACKS = {"layers/up/kernel", "layers/down/kernel", "layers/norm/scale"}
TOKENS = np.random.default_rng(0).integers(600, size=(4, 6))
CLIP, RATE = g.clip_by_global_norm(0.1), g.linear_schedule(0.05, 0.01, 4)
GUARDED = g.skip_nonfinite(g.chain(CLIP, g.adam(RATE, eps=1e-4)))


def block(layer, x, gain=1.0):
    hidden = jnp.tanh(x * layer["norm"]["scale"] @ layer["up"]["kernel"] / 4)
    return x + gain * (hidden @ layer["down"]["kernel"]) / 4


def token_losses(params, tokens):
    body = jax.checkpoint(lambda x, layer: (block(layer, x, params["gain"]), None))
    x = jax.lax.scan(body, params["embedding"][tokens[:, :-1]], params["layers"])[0]
    logits = (x @ params["embedding"].T / 4 + params["bias"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def loss(params, tokens):
    return token_losses(params, tokens).mean()


def ordinary(tx, function, params, *args, has_aux=False, steps=3, state=None):
    @jax.jit
    def advance(params, state):
        scale = state.get("loss_scale", 1.0) if isinstance(state, dict) else 1.0

        def scaled(params):
            result = function(params, *args)
            return scale * (result[0] if has_aux else result), result

        grads, result = jax.grad(scaled, has_aux=True)(params)
        extra = {"value": result[0] if has_aux else result, "value_fn": lambda p: scaled(p)[0]}
        return *step(tx, params, state, grads, **extra), result

    now = params, tx.init(params) if state is None else state, None
    for _ in range(steps):
        now = advance(*now[:2])
    return now


def layerwise(trainer, params, *args, steps=3, state=None):
    now = jax.tree.map(jnp.copy, params), trainer.init(params) if state is None else state, None
    for _ in range(steps):
        now = trainer.step(*now[:2], *args)
    return now


def check(tx, function, params, *args, tolerance=1e-4, has_aux=False, **options):
    """Compares three steps, and returns the trainer's description."""
    trainer = g.update_in_backward(tx, function, has_aux=has_aux, donate=False, **options)
    expected = ordinary(tx, function, params, *args, has_aux=has_aux)
    assert_close(layerwise(trainer, params, *args), expected, tolerance)
    return trainer.describe(params, trainer.init(params), *args)
