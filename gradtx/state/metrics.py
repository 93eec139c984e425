"""The numbers worth logging."""

from collections.abc import Mapping

import jax
import numpy as np

from gradtx import trees
from gradtx.arguments.glossary import documented
from gradtx.numerics.placement import on_host
from gradtx.storage import layouts
from gradtx.storage.keys import purpose_of
from gradtx.storage.store import State, checked_state


@documented
def metrics(state: State) -> dict[str, jax.Array]:
    """The numbers worth logging, from the last update. It computes nothing, and works under `jit`.

    There is always "step", the number of steps taken. Where their stages exist there are
    "learning_rate", "grad_norm" (before clipping), "skipped_steps", "skipped_spikes", "loss_scale"
    and "plateau_scale". A group's start with its name, as in "head/learning_rate". `monitor` adds
    numbers for each layer, and a piece of your own does so with `report=True`.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: value.item() for name, value in gradtx.metrics(state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5, 'step': 1}
    """
    state = checked_state(state)
    shown = [key for key in sorted(state) if purpose_of(key, state) != "private"]
    values = {key: trees.unboxed(state[key]) for key in shown}
    numbers = {key: x for key, x in values.items() if not isinstance(x, Mapping)}
    return numbers | by_layer(state)


def by_layer(state: State) -> dict[str, jax.Array]:
    """The numbers in the buffers that are reported, such as those of `monitor`."""
    numbers, packs = {}, layouts.packs_in(state)
    for key in sorted(state):
        if purpose_of(key, state) == "private" or not isinstance(state[key], Mapping):
            continue
        for name, x in trees.present(state[key]).items():
            # NumPy takes an array apart far faster, and a logger wants it on the host anyway.
            x = x if isinstance(x, jax.core.Tracer) else on_host(x)  # type: ignore[assignment]
            for path, own in zip(packs[name], x, strict=True) if name in packs else [(name, x)]:
                for index in np.ndindex(own.shape):
                    numbers["/".join([key, path, *map(str, index)])] = own[index]
    return numbers
