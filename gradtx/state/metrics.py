"""The numbers worth logging."""

import re

import jax

from gradtx.core.stage import State

_METRIC = re.compile(
    r"(.*/)?(step|learning_rate|grad_norm|skipped_steps|loss_scale|plateau_scale)(_\d+)?"
)


def metrics(state: State) -> dict[str, jax.Array]:
    """Scalars that the last update left in the state. It computes nothing, and works under `jit`.

    There is always "step", the number of steps taken. Where their stages exist there are
    "learning_rate", "grad_norm" (before clipping), "skipped_steps", "loss_scale" and
    "plateau_scale". A group's start with its name, as in "head/learning_rate".

    >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
    >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
    >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
    {'grad_norm': 5.0, 'learning_rate': 0.5, 'step': 1}
    """
    # Flax NNX keeps each array in a box, which is a pytree of one leaf.
    return {key: jax.tree.leaves(state[key])[0] for key in sorted(state) if _METRIC.fullmatch(key)}
