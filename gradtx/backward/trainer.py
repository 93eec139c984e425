"""The public face of the step that updates during the backward pass."""

import copy
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import COUNT
from gradtx.arguments.glossary import documented
from gradtx.backward.microbatches import Microbatches
from gradtx.backward.outline import Outline, arrays_of, outlined
from gradtx.backward.report import Report
from gradtx.backward.step import Step
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.selectors import Selector
from gradtx.trees import PyTree


class Trainer:
    """What `update_in_backward` returns."""

    def __init__(self, step: Step, donate: bool) -> None:
        def run(own: PyTree, others: PyTree, outline: Outline) -> PyTree:
            results, schedule = step.reordered(*outline([*own, *others]))
            return *outlined(results), Report.of(schedule)

        self._step, self._donates = step, donate
        self._compiled = jax.jit(run, static_argnums=2, donate_argnums=(0,) if donate else ())

    def init(self, params: PyTree) -> PyTree:
        """The optimizer's state, which is that of `tx.init` for the arrays of `params`."""
        return self._step.tx.init(arrays_of(_numbers_as_arrays(params)))

    def step(
        self, params: PyTree, state: PyTree, *args: PyTree, **keywords: PyTree
    ) -> tuple[PyTree, PyTree, PyTree]:
        """The next parameters and state, and the loss's result. `keywords` go to `tx.update`."""
        own, others, outline = _operands(params, state, args, keywords)
        own = _unshared(own, others) if self._donates else own
        arrays, results, _ = self._compiled(own, others, outline)
        return tuple(results(arrays))

    def describe(self, params: PyTree, state: PyTree, *args: PyTree, **keywords: PyTree) -> Report:
        """How `step` would update each parameter, and its peak memory.

        It compiles `step` and runs nothing, so the arguments may be `jax.ShapeDtypeStruct`s.
        """
        lowered = self._compiled.lower(*_operands(params, state, args, keywords))
        memory = lowered.compile().memory_analysis()
        assert memory
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        report: Report = lowered.out_info[2]
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh
        return copy.replace(report, peak_bytes=peak)


def _operands(
    params: PyTree, state: PyTree, args: PyTree, keywords: PyTree
) -> tuple[list[PyTree], list[PyTree], Outline]:
    """The arrays that a step replaces, those that it only reads, and the outline of all."""
    args = tuple(map(_numbers_as_arrays, args))
    own = _numbers_as_arrays(params), _numbers_as_arrays(state)
    arrays, outline = outlined((*own, args, _numbers_as_arrays(keywords)))
    count = len(outlined(own)[0])
    return arrays[:count], arrays[count:], outline


def _numbers_as_arrays(tree: PyTree) -> PyTree:
    """Beside functions or flags, as in an Equinox model, Python numbers are settings and stay."""
    kinds = {type(x) for x in jax.tree.leaves(tree) if not hasattr(x, "dtype")}
    if not kinds or not kinds <= {int, float, complex}:
        return tree
    return jax.tree.map(lambda x: jnp.asarray(x) if type(x) in kinds else x, tree)


def _unshared(own: Sequence[PyTree], others: Sequence[PyTree]) -> list[PyTree]:
    """An array can be donated only if it is passed once, so any repeat becomes a copy."""
    seen, arrays = set(map(id, others)), []
    for x in own:
        arrays.append(x.copy() if id(x) in seen else x)
        seen.add(id(x))
    return arrays


@documented
def update_in_backward(
    tx: GradientTransformation,
    loss: Function,
    *,
    has_aux: bool = False,
    microbatches: int = 1,
    split: Selector = None,
    weight: Function | Literal["rows"] | None = None,
    donate: bool = True,
) -> Trainer:
    """Trains without the memory for the whole gradient: each layer is updated as soon as it can be.

    It returns a trainer. `trainer.step(params, state, *args)` is compiled, and gives the
    parameters, the state and the loss that an ordinary step of `tx` gives. `trainer.describe` takes
    the same arguments, and shows what has to be updated whole and why, and the step's peak memory.
    A statistic of the whole gradient, as in global clipping, costs one more backward pass.

    Args:
        tx: Any optimizer. It gets the loss as `value=`, and a loss scale in it is applied.
        loss: `loss(params, *args)`, as `jax.value_and_grad` takes it.
        has_aux: Says that it returns `(loss, aux)`. The step then returns that pair too.
        microbatches: Takes the batch in this many parts, to save activation memory. The loss has to
            be a mean over the rows. Each part gets PRNG keys of its own. In `aux`, a statistic of
            the batch has one entry for each part, along a new first axis.
        split: For micro-batches: what to split by rows. 0 is all of `args[0]`, and "0/tokens" is a
            path inside it. A list of these works too.
        weight: For micro-batches: "rows" if the loss is a plain mean. For a masked mean, a function
            that is called with one part's `args`, and returns the number that the loss divides by.
        donate: Updates `params` and `state` in place, so that the old arrays can no longer be
            used. False keeps them, and doubles their memory.

    Examples:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (w * x, None), x, params["layers"])[0].mean()
        >>> trainer = gradtx.update_in_backward(gradtx.sgd(0.25), loss)
        >>> params = {"layers": jnp.array([2.0, 4.0])}
        >>> params, state, value = trainer.step(params, trainer.init(params), jnp.ones(3))
        >>> params["layers"].tolist(), float(value)
        ([1.0, 3.5], 8.0)
    """
    stage_of(tx)
    parts = None
    if (count := COUNT.check("microbatches", microbatches)) > 1:
        if split is None or not (weight == "rows" or callable(weight)):
            raise ValueError(
                "With microbatches, say what is split by rows, as in split=0 for the first "
                'argument after the parameters. Also say how a part is weighed: weight="rows" for '
                'a plain mean, or weight=lambda batch: batch["mask"].sum() for a masked one.'
            )
        parts = Microbatches(count, split, weight)
    return Trainer(Step(tx, loss, has_aux, parts), donate)
