"""The user's loss function, and its mean over many examples."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.numerics import placement
from gradtx.state.evaluation import eval_params
from gradtx.storage.store import State
from gradtx.training import frames
from gradtx.training.batching import as_arrays, count_examples
from gradtx.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Loss:
    """The user's function, called one way whatever it takes."""

    function: Function
    structure: jax.tree_util.PyTreeDef
    constants: tuple[object, ...]  # the parameter tree's leaves that are not arrays
    has_aux: bool = False
    has_data: bool = True

    @classmethod
    def of(cls, function: Function, params: PyTree, **flags: bool) -> tuple[Loss, PyTree]:
        """The loss, and the arrays among `params`."""
        leaves, structure = jax.tree.flatten(as_arrays(params))
        # In a model that holds functions, as Equinox's do, Python numbers are settings.
        is_model = not all(map(trees.is_array, leaves))
        if not is_model:
            # A list that mixes 0 and 0.5 has become one array of floats.
            _refuse_integers(as_arrays(params, only_floats=True))
        arrays = [
            placement.cast(x, jax.typeof(x).dtype)
            if hasattr(x, "dtype") or not (is_model or isinstance(x, int))
            else None
            for x in leaves
        ]
        if not any(map(trees.is_trainable, arrays)):
            raise ValueError("params has nothing to train. Use floats, such as 1.0 in place of 1.")
        constants = tuple(
            x if array is None else None for x, array in zip(leaves, arrays, strict=True)
        )
        return cls(function, structure, constants, **flags), jax.tree.unflatten(structure, arrays)

    def whole(self, params: PyTree) -> PyTree:
        """`params` with the constants put back."""
        arrays = iter(jax.tree.leaves(params))
        return self.structure.unflatten([next(arrays) if x is None else x for x in self.constants])

    def __call__(self, params: PyTree, batch: PyTree, key: Array | None) -> tuple[Array, PyTree]:
        def call(batch: PyTree) -> PyTree:
            args = [*([batch] if self.has_data else []), *([] if key is None else [key])]
            return self.function(self.whole(params), *args)

        try:
            result = call(frames.as_matrices(batch))
        except TypeError, IndexError:  # as from a matrix that is asked for a column by name
            if not any(map(frames.is_frame, jax.tree.leaves(batch, is_leaf=frames.is_frame))):
                raise
            result = call(batch)
        if self.has_aux != isinstance(result, tuple):
            raise TypeError(
                f"has_aux is {self.has_aux}, but the loss function returned a "
                f"{type(result).__name__}. It returns (loss, aux) with has_aux=True, else the loss."
            )
        loss, aux = result if self.has_aux else (result, None)
        if jnp.shape(loss):
            raise ValueError(
                f"The loss must be a scalar, but has shape {loss.shape}. Take its mean."
            )
        return placement.widen(loss), aux

    def gradient(
        self, params: PyTree, batch: PyTree, key: Array | None, scale: Array | float = 1.0
    ) -> tuple[Array, PyTree, PyTree]:
        """The loss, the auxiliary output, and the direction uphill times `scale`."""

        def scaled(params: PyTree) -> PyTree:
            loss, aux = self(params, batch, key)
            return loss * scale, (loss, aux)

        grads, (loss, aux) = jax.grad(scaled, has_aux=True, allow_int=True)(params)
        return loss, aux, jax.tree.map(lambda g: g.conj() if trees.is_trainable(g) else None, grads)


def mean_over(function: Callable[[PyTree], PyTree], data: PyTree, size: int) -> PyTree:
    """The mean of `function` over all of `data`, in batches that each count by their size."""
    examples = count_examples(data)
    size = min(size, examples)
    whole, rest = divmod(examples, size)

    def share(start: Array | int, length: int) -> PyTree:
        batch = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), data)
        return jax.tree.map(lambda x: placement.widen(x) * (length / examples), function(batch))

    def add(index: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, share(index * size, size))

    if rest:
        return lax.fori_loop(0, whole, add, share(whole * size, rest))
    return lax.fori_loop(
        0, whole, add, jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: share(0, size)))
    )


def validation_loss(
    loss: Loss, size: int, data: PyTree, carry: tuple[PyTree, State], key: Array | None
) -> PyTree:
    params = eval_params(carry[1], carry[0])
    return mean_over(lambda batch: loss(params, batch, key)[0], data, size)


def _refuse_integers(params: PyTree) -> None:
    """`{"b": 0}` may mean a start or a setting. In a model's own class it is a setting."""
    plain = jax.tree_util.DictKey, jax.tree_util.SequenceKey
    for keys, x in jax.tree.leaves_with_path(params):
        # `jnp.array(0)` is weakly typed, as 0 is. `np.int32(0)` is not.
        is_bare = trees.is_array(x) and (kind := jax.typeof(x)).weak_type and kind.dtype.kind == "i"
        if is_bare and all(isinstance(key, plain) for key in keys):
            path = jax.tree_util.keystr(keys, simple=True, separator="/") or "params"
            raise ValueError(
                f"{path!r} is the integer {x}, so there is nothing to train in it. Write {x}.0 to "
                f"train it, or np.int32({x}) to leave it alone."
            )
