"""Several runs on the same batches."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.core.pair import GradientTransformation
from gradtx.core.trees import PyTree
from gradtx.training.batching import Order, as_arrays, is_stream
from gradtx.training.feeds import LONGEST_CHUNK, ArrayFeed, Chunk
from gradtx.training.fitting import count_steps, fit, minimize
from gradtx.training.problem import Loss, Problem, all_finite, is_sound, key_at, own
from gradtx.training.runs import Run, joined


def compare(
    loss_fn: Callable[..., Any],
    params: PyTree,
    optimizers: Mapping[str, GradientTransformation],
    data: Any = None,
    **options: Any,
) -> dict[str, Run]:
    """`fit`, or with no data `minimize`, for each optimizer, from one start on the same batches.

    An iterator's batches are kept in memory for the later runs. Ctrl-C gives the runs so far.
    """
    count, runs = len(optimizers), {}
    copies = itertools.tee(data, count) if is_stream(data) else [data] * count
    for (name, tx), each in zip(optimizers.items(), copies, strict=True):
        train = minimize if data is None else functools.partial(fit, data=each)
        runs[name] = train(loss_fn, params, tx, **options)
        if runs[name].status == "interrupted":
            break
    return runs


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _advance_all(
    loss: Loss, optimizer: Any, remainder: int, row_axis: Any, lanes: Any, chunk: Chunk, first: Any
) -> Any:
    def lane(rate: Any, key: Any, carry: Any, kept: Any, sound_steps: Any, rows: Any) -> Any:
        problem = Problem(loss, own(optimizer if rate is None else optimizer(rate)), remainder)

        def step(index: Any, carry: Any) -> Any:
            at = None if rows is None else rows[index]
            return problem.step(carry, chunk.data, at, key_at(key, first + index))

        def body(index: Any, loop: Any) -> Any:
            carry, kept, sound_steps, records = loop
            moved, record = step(index, carry)
            sound = (sound_steps == first + index) & is_sound(record, carry[1])
            kept = jax.tree.map(lambda new, old: jnp.where(sound, new, old), carry, kept)
            records = {name: records[name].at[index].set(x) for name, x in record.items()}
            return moved, kept, sound_steps + sound, records

        step = jax.jit(step)
        shapes = jax.eval_shape(step, chunk.count, carry)[1]
        empty = {name: jnp.zeros(LONGEST_CHUNK, x.dtype) for name, x in shapes.items()}
        return lax.fori_loop(0 * chunk.count, chunk.count, body, (carry, kept, sound_steps, empty))

    return jax.vmap(lane, in_axes=(0, 0, 0, 0, 0, row_axis))(*lanes, chunk.rows)


def sweep(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: Any,
    data: PyTree,
    *,
    rates: Sequence[float] | None = None,
    seeds: Sequence[int] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    replace: bool = False,
    key: jax.Array | None = None,
) -> dict[Any, Run]:
    """One run for each rate or each seed, all in one `vmap`. The other arguments are `fit`'s.

    With `rates`, `optimizer` is a function from a rate to a transformation, such as `gradtx.adam`.
    With `seeds` it is a transformation. Each seed orders the batches and is folded into `key`, and
    `params` may be a function from `jax.random.key(seed)` to the start. Given both, it runs every
    pair, keyed by `(rate, seed)`. A run that diverges does not disturb the others.

    >>> def loss(w, x):
    ...     return jnp.mean((w - x) ** 2)
    >>> runs = gradtx.sweep(loss, 0.0, gradtx.sgd, jnp.ones(8), rates=[0.5, 1e9], steps=9)
    >>> [run.status for run in runs.values()]
    ['finished', 'diverged']
    """
    if is_stream(data):
        raise TypeError("sweep needs arrays, not an iterator. compare takes either.")
    given = [np.asarray(values).tolist() for values in (rates, seeds) if values is not None]
    if not given or not all(given):
        raise ValueError("sweep needs a list of rates=, of seeds=, or both.")
    if callable(optimizer) != (rates is not None):
        raise TypeError("optimizer is a function of the rate if rates= is given, else a pair.")
    pairs = list(
        itertools.product(
            given[0] if rates is not None else [None], given[-1] if seeds is not None else [0]
        )
    )

    data = jax.tree.map(jnp.asarray, as_arrays(data))
    feeds = {seed: ArrayFeed(data, Order.of(data, batch_size, replace, seed)) for _, seed in pairs}
    order = feeds[pairs[0][1]].order
    total, makes_params = (
        count_steps(steps, epochs, order),
        inspect.isroutine(params) or isinstance(params, functools.partial),
    )
    starts = []
    for rate, seed in pairs:
        loss, arrays = Loss.of(loss_fn, params(jax.random.key(seed)) if makes_params else params)
        starts.append((arrays, own(optimizer if rate is None else optimizer(rate)).init(arrays)))
    carry = kept = jax.tree.map(lambda *xs: np.stack(xs), *starts)
    lane_rates = None if rates is None else np.array([rate for rate, _ in pairs], float)
    keys = (
        None
        if key is None
        else jnp.stack([key if seeds is None else key_at(key, s) for _, s in pairs])
    )

    step, sound_steps, pieces = 0, np.zeros(len(pairs), np.int32), []
    while step < total:
        chunks = {seed: feed.take(step, total - step) for seed, feed in feeds.items()}
        chunk = chunks[pairs[0][1]]
        row_axis = 0 if len(feeds) > 1 and chunk.rows is not None else None
        if row_axis == 0:
            chunk = chunk._replace(rows=np.stack([chunks[seed].rows for _, seed in pairs]))
        lanes = (lane_rates, keys, carry, kept, sound_steps)
        carry, kept, sound_steps, records = _advance_all(
            loss, optimizer, order.remainder, row_axis, lanes, chunk, step
        )
        pieces.append({name: np.asarray(x).T[: chunk.count] for name, x in records.items()})
        step += chunk.count

    history, runs = joined(pieces), {}
    carry, kept, sound_steps = jax.device_get((carry, kept, sound_steps))
    for lane, name in enumerate(itertools.product(*given)):
        final, last_sound = (
            jax.tree.map(lambda x, lane=lane: jnp.asarray(x[lane]), tree) for tree in (carry, kept)
        )
        sound = int(sound_steps[lane])
        outcome: dict[str, Any] = {}
        if sound < total or not all_finite(final[0]):
            final, outcome = last_sound, {"status": "diverged", "diverged_at": sound}
        taken = max(sound - 1, 0) if outcome else total
        own_history = {key: x[:taken, lane] for key, x in history.items()}
        runs[name if len(name) > 1 else name[0]] = Run(
            loss.whole(final[0]), final[1], taken, own_history, **outcome
        )
    return runs
