"""The numbers worth logging."""

import jax

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.storage.keys import purpose_of
from gradtx.storage.store import State, checked_state


@documented
def metrics(state: State) -> dict[str, jax.Array]:
    """The numbers worth logging, from the last update. It computes nothing, and works under `jit`.

    There is always "step", the number of steps taken. Where their stages exist there are
    "learning_rate", "grad_norm" (before clipping), "skipped_steps", "skipped_spikes", "loss_scale"
    and "plateau_scale". A group's start with its name, as in "head/learning_rate". A piece of your
    own adds to them with `Scalar(report=True)`.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5, 'step': 1}
    """
    state = checked_state(state)
    shown = [key for key in sorted(state) if purpose_of(key, state) != "private"]
    return {key: trees.unboxed(state[key]) for key in shown}
