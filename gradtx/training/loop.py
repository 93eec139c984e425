"""The training loop: compiled stretches of steps, with Python in between."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.training.feeds import LONGEST_CHUNK, Chunk
from gradtx.training.problem import Carry, Problem, Record, all_finite, key_at
from gradtx.training.runs import Run, joined

_SECONDS_PER_CHUNK = 0.25  # how long Ctrl-C and the progress bar may have to wait
_BYTES_OF_RECORDS = 2**26


def _advance(
    problem: Problem, carry: Carry, chunk: Chunk, first: jax.Array, key: jax.Array | None
) -> tuple[Carry, Record, jax.Array, jax.Array]:
    """A scan whose length is an argument, so that chunks of any length share one program."""

    @jax.jit
    def step(index: jax.Array, carry: Carry) -> tuple[Carry, Record]:
        rows = None if chunk.rows is None else chunk.rows[index]
        return problem.step(carry, chunk.data, rows, key_at(key, first + index))

    def body(now: tuple[jax.Array, Carry, Record]) -> tuple[jax.Array, Carry, Record]:
        carry, record = step(*now[:2])
        put = functools.partial(lax.dynamic_update_index_in_dim, index=now[0], axis=0)
        return now[0] + 1, carry, jax.tree.map(put, now[2], record)

    record = step.eval_shape(chunk.length, carry)[1]
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(record))
    length = min(max(_BYTES_OF_RECORDS // size, 1), LONGEST_CHUNK)
    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), record)
    taken, carry, records = lax.while_loop(
        lambda now: (now[0] < chunk.length) & problem.goes_on(now[1]),
        body,
        (jnp.zeros_like(chunk.length), carry, empty),
    )
    return carry, records, all_finite(carry[0]), taken


class _Progress(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C cannot leave it half done."""

    carry: Carry
    step: int
    pieces: int  # how many stretches of the history belong to it


class Loop:
    def __init__(self, problem: Problem, start: Run, feed: Any, key: jax.Array | None) -> None:
        self.problem, self.feed, self.key = problem, feed, key
        # Compiled for this call alone: the loss may read values that have changed since the last.
        self.compiled, self.built_with = (
            jax.jit(functools.partial(_advance, problem)),
            start.built_with,
        )
        self.history = [start.history]
        self.now = _Progress(problem.start(start.params, start.state), start.step, 1)
        self.before: tuple[_Progress, Chunk] | None = None  # the last chunk, to step back into
        self.pace = self.room = 1  # the steps in the next chunk, and the most that records fit

    def run(self, **outcome: Any) -> Run:
        (params, state, *_), history = self.now.carry, joined(self.history[: self.now.pieces])
        return Run(
            self.problem.loss.whole(params),
            state,
            self.now.step,
            history,
            built_with=self.built_with,
            **outcome,
        )

    def note(self, carry: Carry, steps: int, piece: Record) -> None:
        self.history[self.now.pieces :] = [piece]
        self.now = _Progress(carry, self.now.step + steps, self.now.pieces + 1)

    def _take(self, chunk: Chunk) -> tuple[Carry, Record, bool]:
        carry, records, finite, taken = self.compiled(
            self.now.carry, chunk, self.now.step, self.key
        )
        self.room = len(records["loss"])
        records = jax.tree.map(lambda x: np.array(np.asarray(x)[: int(taken)]), records)
        return carry, records, finite

    def advance(self, most: int) -> int | None:
        """Takes up to `most` steps. Returns the step at which it diverged, if it did."""
        chunk, began = self.feed.take(self.now.step, min(most, self.pace)), time.perf_counter()
        if not chunk.length:
            return None
        carry, records, finite = self._take(chunk)
        chunk = chunk._replace(length=len(records["loss"]))
        rate = chunk.length / (time.perf_counter() - began)
        self.pace = int(min(max(rate * _SECONDS_PER_CHUNK, 1), self.room))
        sound = np.append(self.problem.is_sound(records), bool(finite))
        if sound.all():
            self.before = self.now, chunk
            self.note(carry, chunk.length, records)
            return None
        return self._step_back(chunk, int(sound.argmin()))

    def _step_back(self, chunk: Chunk, bad: int) -> int:
        """Replays up to the last good step. Testing each step in the loop would slow all runs."""
        while bad > 1 and not self._take(chunk._replace(length=bad - 1))[2]:
            bad -= 1  # under a guard, only the parameters themselves tell
        diverged_at = self.now.step + bad
        if not bad and self.before:
            self.now, chunk = self.before
            bad = chunk.length
        if bad:
            carry, records, _ = self._take(chunk._replace(length=bad - 1))
            self.note(carry, bad - 1, records)
        return diverged_at


def train(
    loop: Loop, steps: int | None, every: int, check: Callable[[], bool] | None, progress: bool
) -> Run:
    first, outcome = loop.now.step, {}
    last = math.inf if steps is None else first + steps
    if progress:
        from tqdm.auto import tqdm

        bar = tqdm(total=steps, unit="step")
    try:
        while (step := loop.now.step) < last and loop.problem.goes_on(loop.now.carry):
            until_check = every - step % every if check else LONGEST_CHUNK
            if (diverged_at := loop.advance(int(min(last - step, until_check)))) is not None:
                outcome = {"status": "diverged", "diverged_at": diverged_at}
                message = (
                    f"Diverged at step {diverged_at}. Kept the parameters of step {loop.now.step}."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                break
            if loop.now.step == step:
                if step == 0:
                    raise ValueError("data is empty: the iterator gave no batch.")
                if check and step % every and step > first:  # the iterator has run out
                    check()
                break
            if progress:
                bar.set_postfix(loss=loop.history[-1]["loss"].mean(), refresh=False)
                bar.update(loop.now.step - step)
            if check and (loop.now.step % every == 0 or loop.now.step == last) and check():
                outcome = {"status": "stopped"}
                break
    except KeyboardInterrupt:
        outcome = {"status": "interrupted"}
    if progress:
        bar.close()
    return loop.run(**outcome or {"status": loop.problem.ending(loop.now.carry)})
