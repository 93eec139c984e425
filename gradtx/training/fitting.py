"""Training with one call."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import COUNT, STEPS, Factor, checked
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.pair import GradientTransformation, is_eager, stage_of
from gradtx.core.stage import Trait
from gradtx.selectors import Tree
from gradtx.storage.keys import HYPERPARAMS, Key
from gradtx.training.batching import Order, as_arrays, count_examples, is_stream
from gradtx.training.convergence import Descent
from gradtx.training.feeds import ArrayFeed, StreamFeed, repeated
from gradtx.training.loop import Loop, train
from gradtx.training.losses import Loss, validation_loss
from gradtx.training.problem import Problem, own
from gradtx.training.runs import Run, TracedRun
from gradtx.trees import PyTree
from gradtx.wrappers.hyperparameters import Injected, set_hyperparams


def _start(
    function: Function, params: PyTree, tx: GradientTransformation, **flags: bool
) -> tuple[Loss, Run]:
    loss, arrays = Loss.of(function, params.params if isinstance(params, Run) else params, **flags)
    given = {
        Key.of(scope.key(HYPERPARAMS)).folder + name: value
        for scope in driver.root_scope(stage_of(tx), Tree(arrays)).walk()
        if isinstance(scope.stage, Injected)
        for name, value in scope.stage.settable.items()
    }
    if not isinstance(params, Run):
        return loss, Run(arrays, tx.init(arrays), built_with=given)
    changed = {n: x for n, x in given.items() if (params.built_with or given).get(n, x) != x}
    state = set_hyperparams(params.state, **changed)
    return loss, dataclasses.replace(params, params=arrays, state=state, built_with=given)


def validation_data(validation: PyTree) -> PyTree:
    count_examples(validation := as_arrays(validation), "validation")
    return jax.tree.map(jnp.asarray, validation)


def count_steps(steps: int | None, epochs: int | None, order: Order) -> int:
    if (steps is None) == (epochs is None):
        raise ValueError("Say how long to train with either steps= or epochs=, and not both.")
    if steps is None:
        return STEPS.check("epochs", epochs) * order.per_epoch  # type: ignore[no-any-return]
    return STEPS.check("steps", steps)  # type: ignore[no-any-return]


@documented
def fit(
    loss_fn: Function,
    params: PyTree | Run,
    tx: GradientTransformation,
    data: PyTree,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    replace: bool = False,
    seed: int = 0,
    key: jax.Array | None = None,
    has_aux: bool = False,
    validation: PyTree = None,
    stop: Callable[[Run], bool] | None = None,
    check_every: int | None = None,
    record_path: bool = False,
    progress: bool = False,
) -> Run:
    """Trains with one call, and returns a `Run`. Ctrl-C or divergence keeps the progress so far.

    A short last batch counts by its size, so that every example weighs the same. If the optimizer
    reads the loss, as `reduce_on_plateau` does, that batch is filled up with other examples
    instead.

    Args:
        params: The start, or an earlier `Run` to continue. Your arrays stay valid.
        tx: The optimizer; Optax's work too. It is given the loss and the loss function.
        data: A pytree of arrays with one row per example, or anything that yields batches. A
            DataFrame reaches the loss as one matrix, or by column if the loss asks for
            `batch["x"]`.
        steps: How many batches to train on in this call. A loader is read again until there are
            enough. With neither this nor `epochs`, it is read once.
        check_every: The number of steps between two checks: by default one epoch, or 100 for a
            loader.

    Examples:
        >>> x = jnp.linspace(-1, 1, 100)
        >>> def loss(w, batch):
        ...     return jnp.mean((w * batch["x"] - batch["y"]) ** 2)
        >>> data = {"x": x, "y": 3 * x}
        >>> run = gradtx.fit(loss, 0.0, gradtx.sgd(0.5), data, batch_size=8, epochs=5)
        >>> run.step, round(float(run.params), 3)
        (65, 3.0)
    """
    tx = own(tx)
    loss, start = _start(loss_fn, params, tx, has_aux=has_aux)
    feed: Any
    if is_stream(data):
        if epochs is not None or batch_size is not None or replace:
            raise ValueError("An iterator makes its own batches: drop epochs, batch_size, replace.")
        feed, remainder, every, size = (
            StreamFeed(data if steps is None else repeated(data)),
            0,
            100,
            256,
        )
        steps = None if steps is None else STEPS.check("steps", steps)
    else:
        order = Order.of(data := as_arrays(data), batch_size, replace, seed)
        feed = ArrayFeed(data, order)
        remainder, every, size = order.remainder, order.per_epoch, order.size
        steps = count_steps(steps, epochs, order)
    if validation is not None:
        validation = validation_data(validation)
    validate = jax.jit(functools.partial(validation_loss, loss, size))
    loop = Loop(Problem(loss, tx, remainder, record_path), start, feed, key)

    def check() -> bool:
        if validation is not None:
            value = validate(validation, loop.now.carry, key)
            piece = {
                "validation_loss": np.array([value]),
                "validation_step": np.array([loop.now.step]),
            }
            loop.note(loop.now.carry, 0, piece)
        return stop is not None and bool(stop(loop.run()))

    every = every if check_every is None else COUNT.check("check_every", check_every)
    return train(loop, steps, every, check if stop or validation is not None else None, progress)


@documented
def minimize(
    function: Function,
    params: PyTree | Run,
    tx: GradientTransformation,
    *,
    steps: int,
    gtol: float | None = None,
    ftol: float = 1e-9,
    key: jax.Array | None = None,
    has_aux: bool = False,
    stop: Callable[[Run], bool] | None = None,
    check_every: int = 1,
    record_path: bool = False,
    progress: bool = False,
) -> Run:
    """Minimizes a plain function of the parameters. It is `fit` with no data.

    With `lbfgs` or `ssbroyden`, or if you give `gtol`, it stops when it has converged, and
    `run.status` says why it ended. It then also works under `jit` and `vmap`, with no history.

    Args:
        function: `function(params)` returns the number to minimize.
        params: The start, or an earlier `Run` to continue.
        tx: The optimizer; Optax's work too. It is given the value and the function.
        steps: The most steps to take.
        gtol: It has converged when no element of the gradient is larger than this, leaving out
            what points past a bound. If the first gradient is under 1, this is a share of that.
            With a line search the default is 1e-6, and 0 goes on until rounding stops it.
        ftol: The last step must also have changed the loss by at most this share.
        check_every: The number of steps between two calls of `stop`.

    Examples:
        >>> run = gradtx.minimize(lambda x: x**2, 8.0, gradtx.sgd(0.25), steps=3, record_path=True)
        >>> run.history["path"].tolist(), float(run.params)
        ([8.0, 4.0, 2.0], 1.0)
    """
    tx = own(tx)
    loss, start = _start(function, params, tx, has_aux=has_aux, has_data=False)
    steps, problem = STEPS.check("steps", steps), Problem(loss, tx, 0, record_path)
    if gtol is not None and key is not None:
        raise ValueError("With key=, the function changes at each step, so gtol cannot be met.")
    if gtol is not None or (key is None and Trait.SEARCHES in stage_of(tx).traits):
        gtol = 1e-6 if gtol is None else checked("gtol", Factor, gtol)
        problem = Descent(loss, tx, record_path, gtol, checked("ftol", Factor, ftol))
    if not is_eager():
        if not isinstance(problem, Descent) or stop or record_path or progress:
            raise ValueError(
                "Under jit or vmap, minimize needs gtol= or a line search, and takes no key=, "
                "stop=, record_path= or progress=."
            )
        carry, taken = problem.solve(start.params, start.state, steps)
        status: Any = problem.status(carry)
        return TracedRun(loss.whole(carry[0]), carry[1], start.step + taken, status=status)  # type: ignore[arg-type]
    loop = Loop(problem, start, ArrayFeed(None, Order(1, 1, False, 0)), key)
    check = (lambda: bool(stop(loop.run()))) if stop else None
    every = COUNT.check("check_every", check_every)
    return train(loop, steps, every, check, progress)


@documented
def compare(
    loss_fn: Function,
    params: PyTree,
    optimizers: Mapping[str, GradientTransformation],
    data: PyTree = None,
    **options: Any,
) -> dict[str, Run]:
    """Races optimizers from one start on the same batches, and returns a `Run` for each name.

    Ctrl-C gives the runs so far.

    Args:
        optimizers: A dict from a name to an optimizer.
        data: As in `fit`; a loader's batches are kept in memory for the later runs. With no data,
            the loss is a function of the parameters alone.
        **options: The other arguments of `fit`, or of `minimize`.

    Examples:
        >>> optimizers = {"slow": gradtx.sgd(0.125), "fast": gradtx.sgd(0.5)}
        >>> runs = gradtx.compare(jnp.square, 8.0, optimizers, steps=1)
        >>> {name: float(run.params) for name, run in runs.items()}
        {'slow': 6.0, 'fast': 0.0}
    """
    count, runs = len(optimizers), {}
    if is_stream(data) and options.get("steps") is not None:
        data = repeated(data)
    copies = itertools.tee(data, count) if is_stream(data) else [data] * count
    for (name, tx), each in zip(optimizers.items(), copies, strict=True):
        train = minimize if data is None else functools.partial(fit, data=each)
        runs[name] = train(loss_fn, params, tx, **options)
        if runs[name].status == "interrupted":
            break
    return runs
