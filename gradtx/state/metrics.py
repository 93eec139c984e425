"""The numbers worth logging."""

import re

import jax

from gradtx.arguments.glossary import documented
from gradtx.core.stage import METRICS
from gradtx.storage.store import State, entries_of

_METRIC = re.compile(rf"(.*/)?(step|{'|'.join(METRICS)})(_\d+)?")  # no buffer may be named so


@documented
def metrics(state: State) -> dict[str, jax.Array]:
    """The numbers worth logging, from the last update. It computes nothing, and works under `jit`.

    There is always "step", the number of steps taken. Where their stages exist there are
    "learning_rate", "grad_norm" (before clipping), "skipped_steps", "skipped_spikes", "loss_scale"
    and "plateau_scale". A group's start with its name, as in "head/learning_rate".

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5, 'step': 1}
    """
    state = entries_of(state)
    # Flax NNX keeps each array in a box, which is a pytree of one leaf.
    return {key: jax.tree.leaves(state[key])[0] for key in sorted(state) if _METRIC.fullmatch(key)}
