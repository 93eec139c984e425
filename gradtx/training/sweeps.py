"""Many runs in one `vmap`, each in a lane of its own."""

import functools
import inspect
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import COUNT
from gradtx.arguments.glossary import documented
from gradtx.core.pair import GradientTransformation
from gradtx.training.batching import Order, as_arrays, is_stream
from gradtx.training.feeds import LONGEST_CHUNK, ArrayFeed, Chunk
from gradtx.training.fitting import count_steps, validation_data
from gradtx.training.losses import Loss, validation_loss
from gradtx.training.problem import Carry, Problem, Record, all_finite, key_at, own
from gradtx.training.runs import Run, joined
from gradtx.trees import PyTree

type Settings = tuple[list[Any], dict[str, Any]]  # the arguments that make the optimizer


class _Lane(NamedTuple):
    settings: Settings
    key: jax.Array | None
    carry: Carry
    last_sound: Carry  # the last carry whose loss was finite
    sound_steps: PyTree


def _built(optimizer: Any, settings: Settings) -> GradientTransformation:
    return own(optimizer(*settings[0], **settings[1]) if any(settings) else optimizer)


def _advance(
    loss: Loss, optimizer: Any, remainder: int, lanes: _Lane, chunk: Chunk, first: jax.Array
) -> tuple[_Lane, Record]:
    def run(lane: _Lane, rows: PyTree) -> tuple[_Lane, Record]:
        problem = Problem(loss, _built(optimizer, lane.settings), remainder)

        @jax.jit
        def step(index: jax.Array, carry: Carry) -> tuple[Carry, Record]:
            at = None if rows is None else rows[index]
            return problem.step(carry, chunk.data, at, key_at(lane.key, first + index))

        def body(index: jax.Array, both: tuple[_Lane, Record]) -> tuple[_Lane, Record]:
            now, records = both
            carry, record = step(index, now.carry)
            sound = (now.sound_steps == first + index) & problem.is_sound(record)
            kept = jax.tree.map(functools.partial(jnp.where, sound), now.carry, now.last_sound)
            records = {name: records[name].at[index].set(x) for name, x in record.items()}
            return now._replace(
                carry=carry, last_sound=kept, sound_steps=now.sound_steps + sound
            ), records

        shapes = step.eval_shape(chunk.length, lane.carry)[1]
        empty = {name: jnp.zeros(LONGEST_CHUNK, x.dtype) for name, x in shapes.items()}
        return lax.fori_loop(0 * chunk.length, chunk.length, body, (lane, empty))  # type: ignore[no-any-return]

    has_own_rows = chunk.rows is not None and chunk.rows.ndim == 3
    return jax.vmap(run, (0, 0 if has_own_rows else None))(lanes, chunk.rows)


@jax.jit
def _stacked(lanes: list[_Lane]) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *lanes)


def _finished(lane: _Lane, loss: Loss, steps: int, history: Record) -> Run:
    carry, outcome = lane.carry, dict[str, Any]()
    if (sound := int(lane.sound_steps)) < steps or not all_finite(carry[0]):
        carry, steps = lane.last_sound, max(sound - 1, 0)
        outcome = {"status": "diverged", "diverged_at": sound}
    params, state = jax.device_put(carry)
    checks = np.sum(history.get("validation_step", np.zeros(0)) <= steps)
    history = {n: x[: checks if n.startswith("validation_") else steps] for n, x in history.items()}
    return Run(loss.whole(params), state, steps, history, **outcome)


@documented
def sweep(
    loss_fn: Function,
    params: PyTree,
    optimizer: Any,
    data: PyTree,
    *,
    rates: Sequence[float] | None = None,
    grid: Mapping[str, Sequence[float]] | None = None,
    seeds: Sequence[int] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    replace: bool = False,
    key: jax.Array | None = None,
    validation: PyTree = None,
    check_every: int | None = None,
) -> dict[Any, Run]:
    """Tries many hyperparameters or seeds at once, in one `vmap`, and returns a `Run` for each.

    It runs every combination. A run's key is its rate, then its values from `grid`, then its seed,
    as a tuple if that is more than one number. A run that diverges does not disturb the others.

    Args:
        params: The start. With `seeds` it may be a function from `jax.random.key(seed)` to the
            start.
        optimizer: With `rates` or `grid`, a function that makes an optimizer, such as
            `gradtx.adam`. Otherwise the optimizer itself.
        rates: The learning rates to try, as that function's first argument.
        grid: A dict from the names of its other arguments to the values to try.
        seeds: The seeds to try. Each orders the batches, and is folded into `key`.
        check_every: The number of steps between two validations, by default one epoch.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.mean((w - x) ** 2)
        >>> runs = gradtx.sweep(loss, 0.0, gradtx.sgd, jnp.ones(8), rates=[0.5, 1e9], steps=9)
        >>> [run.status for run in runs.values()]
        ['finished', 'diverged']
    """
    if is_stream(data):
        raise TypeError("sweep needs arrays, not an iterator. compare takes either.")
    axes = [np.asarray(x).tolist() for x in (rates, *(grid or {}).values(), seeds) if x is not None]
    if not axes or not all(isinstance(x, list) and x for x in axes):
        raise ValueError("sweep needs a list of rates=, a grid= of lists, or a list of seeds=.")
    if callable(optimizer) != (rates is not None or bool(grid)):
        raise TypeError("optimizer is a function if rates= or grid= is given, else a pair.")
    names, first = list(itertools.product(*axes)), int(rates is not None)
    pairs = [
        (
            (list(x[:first]), dict(zip(grid or {}, x[first:], strict=False))),
            0 if seeds is None else x[-1],
        )
        for x in names
    ]
    data = jax.tree.map(jnp.asarray, as_arrays(data))
    feeds = {seed: ArrayFeed(data, Order.of(data, batch_size, replace, seed)) for _, seed in pairs}
    order = next(iter(feeds.values())).order
    total = count_steps(steps, epochs, order)

    starts, makes_params = [], inspect.isroutine(params) or isinstance(params, functools.partial)
    for settings, seed in pairs:
        loss, arrays = Loss.of(loss_fn, params(jax.random.key(seed)) if makes_params else params)
        carry = arrays, _built(optimizer, settings).init(arrays)
        its_key = key if seeds is None else key_at(key, seed)
        starts.append(_Lane(settings, its_key, carry, carry, np.int32(0)))
    lanes = _stacked(starts)

    every = order.per_epoch if check_every is None else COUNT.check("check_every", check_every)
    validation = None if validation is None else validation_data(validation)
    advance = jax.jit(functools.partial(_advance, loss, optimizer, order.remainder))
    validate = jax.jit(jax.vmap(functools.partial(validation_loss, loss, order.size), (None, 0, 0)))
    step, pieces = 0, []
    while step < total:
        most = total - step if validation is None else min(total - step, every - step % every)
        chunks = {seed: feed.take(step, most) for seed, feed in feeds.items()}
        chunk = next(iter(chunks.values()))
        if len(feeds) > 1 and chunk.rows is not None:
            chunk = chunk._replace(rows=np.stack([chunks[seed].rows for _, seed in pairs]))
        lanes, records = advance(lanes, chunk, step)
        pieces.append({name: np.asarray(x).T[: chunk.length] for name, x in records.items()})
        step += chunk.length
        if validation is not None and (step % every == 0 or step == total):
            losses = np.asarray(validate(validation, lanes.carry, lanes.key))[None]
            pieces.append(
                {"validation_loss": losses, "validation_step": np.full(losses.shape, step)}
            )

    history, lanes, runs = joined(pieces), jax.device_get(lanes._replace(key=None)), {}
    for index, name in enumerate(names):
        lane = jax.tree.map(operator.itemgetter(index), lanes)
        its_history = {entry: x[:, index] for entry, x in history.items()}
        runs[name if len(name) > 1 else name[0]] = _finished(lane, loss, total, its_history)
    return runs
