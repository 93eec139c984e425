"""One training step, from a loss function, an optimizer and a batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import trees
from gradtx.core import driver
from gradtx.core.combinators import chain
from gradtx.core.foreign import Foreign
from gradtx.core.loss_scaling import LossScaling
from gradtx.core.pair import GradientTransformation, Init, stage_of
from gradtx.core.stage import ALL_KEYWORDS, Trait
from gradtx.numerics.apply import apply_updates
from gradtx.numerics.norms import norm_in_a_loop
from gradtx.selectors import Tree
from gradtx.state.evaluation import value_and_grad_from_state
from gradtx.state.metrics import by_layer, metrics
from gradtx.storage.keys import Key
from gradtx.storage.store import State
from gradtx.storage.weights import is_low_precision
from gradtx.training.batching import count_examples
from gradtx.training.losses import Loss
from gradtx.trees import PyTree
from gradtx.wrappers.guards import Guard

type Carry = tuple[PyTree, State, *tuple[Any, ...]]
type Record = dict[str, PyTree]  # what the history keeps of a step


def own(tx: GradientTransformation) -> GradientTransformation:
    """`tx` as a gradtx transformation, if it is another library's."""
    return tx if hasattr(stage_of(tx), "call") and type(tx.init) is Init else chain(tx)


class Problem:
    def __init__(
        self, loss: Loss, tx: GradientTransformation, remainder: int = 0, records_path: bool = False
    ) -> None:
        """`remainder` is the size of a short batch, if there are any."""
        self.loss, self.tx, self.stage = loss, tx, stage_of(tx)
        self.remainder, self.records_path = remainder, records_path

    def feasible(self, params: PyTree, state: State) -> PyTree:
        """Where to start. A bounded search never evaluates the loss outside its bounds."""
        if Trait.SEARCHES | Trait.BOUNDS not in self.stage.traits:
            return params
        own = driver.root_scope(self.stage, tree := Tree(params)).leaves
        zeros = {path: jnp.zeros_like(tree.leaves[path]) for path in own}
        return apply_updates(
            params, tree.mirror(driver.projected(self.stage, state, params, zeros))
        )

    def start(self, params: PyTree, state: State) -> Carry:
        return self.feasible(params, state), state

    def goes_on(self, carry: Carry) -> Array | bool:
        return True

    def ending(self, carry: Carry) -> str:
        """The status of a run that ends here of itself."""
        return "finished"

    def step(
        self, carry: Carry, data: PyTree, rows: Any, key: Array | None
    ) -> tuple[Carry, Record]:
        """One step on the `rows` of `data`: all for `None`, or a vector, or one stacked batch."""
        params, state = carry[:2]
        scale = LossScaling(driver.root_scope(self.stage, Tree(params)), state).scale
        remainder = self.remainder
        if remainder and self._reads_loss(carry):
            # A few examples' loss would look like a record or a spike, so the batch is filled up.
            remainder, rows = 0, jnp.where(rows < 0, ~rows, rows)
        on_batch = functools.partial(self._on_batch, data, rows, remainder)

        def evaluate(batch: PyTree, share: float) -> PyTree:
            size = count_examples(batch) if self.loss.has_data else 1
            if rows is None and key is None and self.ends_where_it_searched(params, state):
                reused = value_and_grad_from_state(lambda p: self.loss(p, batch, None)[0])
                loss, grads = reused(params, state=state)
                return loss, None, jax.tree.map(jnp.conj, grads), share, size
            return *self.loss.gradient(params, batch, key, share * scale), share, size

        def value_fn(params: PyTree) -> PyTree:
            return on_batch(lambda batch, share: share * self.loss(params, batch, key)[0])

        loss, aux, grads, share, size = on_batch(evaluate)
        updates, state, record = self.update(params, state, loss, aux, grads, value_fn, share, size)
        return (apply_updates(params, updates), state), record

    def update(
        self,
        params: PyTree,
        state: State,
        loss: Array,
        aux: PyTree,
        grads: PyTree,
        value_fn: Callable[[PyTree], Array],
        share: float = 1.0,
        size: int = 1,
    ) -> tuple[PyTree, State, Record]:
        """The optimizer's part of a step. `grads` are times the loss scale and `share`."""
        root = driver.root_scope(self.stage, Tree(params))
        scaling = LossScaling(root, state)
        trained = {path: x for path, x in trees.present(grads).items() if path in root.leaves}
        record = {"loss": loss, "grad_norm": norm_in_a_loop(trained) / (share * scaling.scale)}
        grads = trees.replace(grads, trained := scaling.expected(trained))
        true = trees.replace(grads, scaling.unscaled(trained))
        keywords = {"value": loss, "grad": true, "value_fn": value_fn}
        keywords |= {"weight": size} if "weight" in self.stage.keywords else {}
        updates, state = self.tx.update(grads, state, params, **keywords)

        record |= {
            name: x for name, x in metrics(state).items() if Key.of(name).name == "learning_rate"
        }
        record |= by_layer(state)
        record |= {"aux": aux} if self.loss.has_aux else {}
        record |= {"path": params} if self.records_path else {}
        return updates, state, record

    def _reads_loss(self, carry: Carry) -> bool:
        if self.stage.keywords & {"value", "value_fn"} or ALL_KEYWORDS not in self.stage.keywords:
            return bool(self.stage.keywords & {"value", "value_fn"})
        try:  # Optax's chain takes any keyword, whether or not a stage in it needs one
            jax.eval_shape(lambda params, state: self.tx.update(params, state, params), *carry)
        except TypeError:
            return True
        return False

    def ends_where_it_searched(self, params: PyTree, state: State) -> bool:
        """Whether the state holds the loss and gradient at the very parameters of the next step."""
        is_exact = all(map(trees.is_trainable, leaves := jax.tree.leaves(params)))
        is_exact &= not any(map(is_low_precision, leaves))
        return (
            Trait.SEARCHES in self.stage.own_traits
            and "line_search" in state
            and is_exact
            and not self.loss.has_aux
        )

    def _on_batch(
        self, data: PyTree, rows: Any, remainder: int, function: Callable[[PyTree, float], PyTree]
    ) -> PyTree:
        """`function(batch, share)`, where a short batch has less than a full share."""

        def run(rows: Any, share: float = 1.0) -> Any:
            batch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), data)
            return function(batch, share)

        if not remainder:
            return function(data, 1.0) if rows is None else run(rows)
        share = 1.0 if "weight" in self.stage.keywords else remainder / len(rows)  # by `accumulate`
        full = jax.jit(lambda: run(rows))

        def short() -> PyTree:
            return jax.tree.map(_padded, run(rows[:remainder], share), full.eval_shape())

        return lax.cond(rows[-1] < 0, short, full)

    @property
    def is_guarded(self) -> bool:
        return any(
            isinstance(each, Guard)
            or (isinstance(each, Foreign) and each.name == "apply_if_finite")
            for each in self.stage.descendants()
        )

    def is_sound(self, record: Record) -> Array:
        """Whether a step's loss and gradient were finite, or a guard was there to skip it."""
        return self.is_guarded | ((abs(record["loss"]) < jnp.inf) & (record["grad_norm"] < jnp.inf))  # type: ignore[no-any-return]


def _padded(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    """A result with a row for each example, filled up with NaN, or with 0 if it holds no floats."""
    if jnp.shape(x) == like.shape:
        return x
    widths = [(0, want - have) for have, want in zip(x.shape, like.shape, strict=True)]
    return jnp.pad(x, widths, constant_values=jnp.nan if trees.is_trainable(x) else 0)


@jax.jit
def all_finite(params: PyTree) -> Array:
    finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(params) if trees.is_trainable(x)]
    return jnp.stack(finite).all()


def key_at(key: Array | None, step: Array | int) -> Array | None:
    return None if key is None else jax.random.fold_in(key, step)
