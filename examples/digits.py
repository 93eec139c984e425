"""Trains a small network on scikit-learn's handwritten digits with seven optimizers.

python -m examples.digits [picture.png]
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import gradtx

OPTIMIZERS = {
    "SGD": gradtx.sgd(0.3),
    "momentum": gradtx.sgd(0.05, momentum=0.9),
    "Nesterov": gradtx.sgd(0.05, momentum=0.9, nesterov=True),
    "AdaGrad": gradtx.adagrad(0.2),
    "RMSProp": gradtx.rmsprop(2e-3),
    "Adam": gradtx.adam(3e-3),
    "AdamW": gradtx.adamw(3e-3, weight_decay=0.1, mask="*/kernel"),
}


def load():
    """1,437 images to train on and 360 held out, as (pixels, labels)."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    pixels, labels = pixels[order].astype(np.float32) / 16, labels[order]
    return (pixels[360:], labels[360:]), (pixels[:360], labels[:360])


def init(sizes=(64, 128, 10), seed=0):
    normal = np.random.default_rng(seed).standard_normal
    return [
        {"kernel": jnp.array(normal((m, n)) * m**-0.5), "bias": jnp.zeros(n)}
        for m, n in itertools.pairwise(sizes)
    ]


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def loss(params, batch):
    pixels, labels = batch
    return cross_entropy(logits(params, pixels), labels)


def main(picture="demo.png"):
    train, (pixels, labels) = load()
    runs = gradtx.compare(loss, init(), OPTIMIZERS, train, batch_size=32, epochs=30)
    print("optimizer  held-out accuracy")
    for name, run in runs.items():
        print(f"{name:10} {np.mean(logits(run.params, pixels).argmax(1) == labels):.1%}")
    gradtx.plots.convergence(runs, smooth=45).figure.savefig(picture, dpi=120)
    print(f"The training curves are in {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
