"""Storing buffers and parameters in fewer bits."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gradtx.arguments.checks import Seed
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.storage.codecs import FORMATS
from gradtx.storage.compression import Compression


class Compressed(Stage):
    def __init__(self, inner: Stage, storage: str) -> None:
        super().__init__(inner)
        self.storage = storage

    def enter(self, index: int, scope: Scope) -> Scope:
        scope = scope.replace(compression=Compression(self.storage))
        if scope.store or scope.keeps_params:  # after `init`, each row says itself how it is coded
            return scope

        def under(trait: Trait) -> set[str]:
            visits = scope.replace(keeps_params=True).walk()
            return {path for x in visits if trait in x.stage.own_traits for path in x.leaves}

        # A second moment would divide the fine code's noise by each element's own, smaller size.
        whitened = under(Trait.WHITENS) - under(Trait.SQUARES)
        return scope.replace(compression=Compression(self.storage, whitened))

    def extra_state(self, scope: Scope, params: Mapping[str, Any]) -> dict[str, Any]:
        formats = {
            each.key(name): each.compression.allowed(buffer.fewest_bits)
            for each in scope.walk()
            for name, buffer in each.stage.buffers.items()
        }
        if self.storage != "float32" and set(formats.values()) == {"float32"}:
            message = (
                f"compress saves nothing here, since {', '.join(formats)} must stay float32. In a "
                "rule of your own, gradtx.Buffer(..., narrowest=) says what a buffer can bear."
            )
            warnings.warn(message, stacklevel=5)
        return {}


@piece
def compress(tx: GradientTransformation, storage: Any) -> Stage:
    """Saves memory by storing the optimizer's buffers in fewer bits. Arithmetic stays in float32.

    Values are rounded stochastically, so even a slow average moves as it should. A buffer that
    would not bear the noise keeps more bits, and `describe` shows what is saved. "int8" leaves
    buffers of up to 4,096 elements in float32.

    Args:
        storage: "bfloat16" for 2 bytes per value, or "int8" for 1. "float32" keeps this part of a
            composition as it is, inside another `compress`.

    Examples:
        >>> state = gradtx.compress(gradtx.adam(1e-3), "int8").init(jnp.ones((128, 128)))
        >>> state["m/momentum"].dtype
        dtype('int8')
    """
    name = storage if isinstance(storage, str) else jnp.dtype(storage).name
    if name not in FORMATS:
        raise ValueError(f"storage must be one of {FORMATS}, but got {storage!r}.")
    inner = stage_of(tx)
    if Trait.OPAQUE in inner.traits:
        raise ValueError(
            "compress cannot wrap an Optax stage, L-BFGS or a Wrapper with needs_tree=True. "
            f"Wrap only the other stages of {inner}."
        )
    return Compressed(inner, name)


def stored_as(dtype: Any, tx: GradientTransformation) -> GradientTransformation:
    """`tx`, compressed if Optax's `mu_dtype` or `accumulator_dtype` asks for few bits."""
    if dtype is None or jnp.dtype(dtype).itemsize >= 4:
        return tx
    return compress(tx, "bfloat16" if jnp.dtype(dtype) == jnp.float16 else dtype)


class Dithered(Stage):
    def __init__(self, inner: Stage, seed: int) -> None:
        super().__init__(inner)
        self.seed = seed

    def mark(self, scope: Scope, leaves: Any) -> Any:
        return {path: {"rounding_seed": self.seed} for path in scope.leaves}


@piece
def stochastic_rounding(tx: GradientTransformation, seed: Seed = 0) -> Stage:
    """Saves 4 bytes on each bfloat16 or float16 parameter, by training it with no float32 copy.

    Each parameter lands on one of the two values next to its exact target, at random and without
    bias, so that small steps still add up.

    Args:
        seed: The random bits are a hash of this, the step, the path and the index. Runs therefore
            repeat exactly, and all replicas agree.

    Examples:
        >>> state = gradtx.stochastic_rounding(gradtx.sgd(0.1)).init(jnp.ones(3, "bfloat16"))
        >>> print(state["master"])
        None
    """
    return Dithered(stage_of(tx), seed)
