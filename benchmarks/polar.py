"""How close each Muon gets to the exact polar factor, on the gradients of a real model."""

import jax
import numpy as np
import optax

import gradtx
from benchmarks import timing
from examples import language_model


def momenta(width, steps=40):
    """The hidden matrices' gradient at step 0, and their momentum after some training."""
    params, (train, _) = language_model.init(0, width=width), language_model.corpus()
    tx = gradtx.adamw(1e-3, b1=0.95)
    first = jax.jit(jax.grad(language_model.loss))(params, train[:: len(train) // 16][:16])
    run = gradtx.fit(language_model.loss, params, tx, train, batch_size=16, steps=steps)
    return {"first gradient": first, f"momentum at step {steps}": run.state["m/momentum"]}


def distance(approximation, matrix):
    u, _, vt = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    return np.linalg.norm(np.asarray(approximation) - u @ vt) / np.sqrt(len(vt))


def accuracy():
    """The distance of each Muon from the exact polar factor."""
    title = "Distance from the exact polar factor, relative to its norm (gradtx / Optax)"
    names = ["qkv", "proj", "up", "down"]
    timing.header(title, "Width", "Input", *names)
    contestants = gradtx.orthogonalize(), optax.contrib.scale_by_muon(nesterov=False)
    for width in (128, 512):
        for label, tree in momenta(width).items():
            cells = []
            for name in names:
                matrix = tree["blocks"][1][name]["kernel"]
                results = (jax.jit(tx.update)(matrix, tx.init(matrix))[0] for tx in contestants)
                cells.append(" / ".join(f"{distance(x, matrix):.3f}" for x in results))
            timing.row(width, label, *cells)
