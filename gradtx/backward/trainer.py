"""The public face of the layer-by-layer step."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from gradtx.arguments.checks import COUNT
from gradtx.arguments.glossary import documented
from gradtx.backward.model import Model, Pass, Stacked
from gradtx.backward.step import Step
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.storage.store import State, entries_of, like
from gradtx.trees import PyTree


class Trainer:
    """What `update_in_backward` returns."""

    def __init__(self, tx: GradientTransformation, model: Model, layers: str, donate: bool) -> None:
        self.tx, self.model, self.layers = tx, model, layers
        take = functools.partial(_take, tx, model, layers)
        self._step = jax.jit(take, donate_argnums=(0, 1) if donate else ())

    def init(self, params: PyTree) -> State:
        """The optimizer's state, which is just `tx.init(params)`."""
        Stacked(params, self.layers)
        return self.tx.init(params)  # type: ignore[no-any-return]

    def step(
        self, params: PyTree, state: State, batch: PyTree, key: Any = None, **keywords: Any
    ) -> tuple[PyTree, State, jax.Array]:
        """The next parameters and state, and the loss before the step. `keywords` go to `tx`."""
        return self._step(params, state, batch, key, keywords)  # type: ignore[no-any-return]

    def loss(self, params: PyTree, batch: PyTree, key: Any = None) -> jax.Array:
        """The model's loss as an ordinary function, to evaluate or to differentiate."""
        return Pass(self.model, Stacked(params, self.layers), batch, key).loss()


def _take(
    tx: Any,
    model: Model,
    layers: str,
    params: PyTree,
    state: State,
    batch: PyTree,
    key: Any,
    keywords: Any,
) -> Any:
    run = Pass(model, Stacked(params, layers), batch, key)
    params, entries, loss = Step(
        stage_of(tx), run, params, dict(entries_of(state)), keywords
    ).take()
    return params, like(state, entries), loss


@documented
def update_in_backward(
    tx: GradientTransformation,
    embed: Callable[..., Any],
    block: Callable[..., Any],
    head: Callable[..., Any],
    *,
    layers: str = "layers",
    microbatches: int = 1,
    block_loss: bool = False,
    donate: bool = True,
) -> Trainer:
    """Trains a scanned model without the memory for its gradient: each layer is updated in turn.

    It returns a trainer with `init(params)`, `step(params, state, batch, key=None)` and
    `loss(params, batch, key=None)`. A step gives what an ordinary step of `tx` gives, and the state
    is the ordinary one. Stages that need the whole gradient, such as global clipping and the
    guards, cost one more backward pass, which only measures. A stage that cannot be exact is
    refused by name.

    Args:
        tx: The optimizer. It gets the loss as `value=`, and a loss scale in it is applied.
        embed: `embed(params, batch)` returns the first activations `x`, which may be any pytree.
        block: `block(layer, x)` returns the next. It may also name `batch`, for masks and
            positions; `index`, the layer's number; and `params`, for weights that layers share.
        head: `head(params, x, batch)` returns the mean loss. Each of the three functions may also
            name `key`, and then gets a PRNG key of its own, as for dropout.
        layers: The path of the parameters that are stacked along axis 0, such as "params/blocks".
            In the `params` that the functions get, it holds `None`.
        microbatches: Splits the batch into this many equal parts, to save activation memory. The
            loss is the mean of theirs, and each layer's gradient is summed in float32.
        block_loss: Says that `block` returns `(x, loss)`, as a mixture of experts does. These are
            added to the head's loss.
        donate: Updates `params` and `state` in place, so that the old arrays can no longer be
            used. False keeps them, and doubles their memory.

    Examples:
        >>> trainer = gradtx.update_in_backward(
        ...     gradtx.sgd(0.25),
        ...     embed=lambda params, batch: batch,
        ...     block=lambda layer, x: layer * x,
        ...     head=lambda params, x, batch: x.mean(),
        ... )
        >>> params = {"layers": jnp.array([2.0, 4.0])}
        >>> params, state, loss = trainer.step(params, trainer.init(params), jnp.ones(3))
        >>> params["layers"].tolist(), float(loss)
        ([1.0, 3.5], 8.0)
    """
    if not hasattr(stage := stage_of(tx), "call"):
        raise TypeError(f"{stage} is not gradtx's, so it cannot update one layer at a time.")
    if "value_fn" in stage.keywords:
        raise ValueError(f"{tx} evaluates the loss again, so it cannot update layer by layer.")
    model = Model(embed, block, head, block_loss, COUNT.check("microbatches", microbatches))
    return Trainer(tx, model, layers, donate)
