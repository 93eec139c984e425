"""Storing buffers and parameters in fewer bits."""

import copy
import functools
import warnings
from collections.abc import Mapping
from typing import Annotated

import jax.numpy as jnp
from jax.typing import DTypeLike

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import Range
from gradtx.core.pair import GradientTransformation, Half, piece, stage_of
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.storage.codecs import FORMATS
from gradtx.storage.compression import Compression
from gradtx.storage.leaves import Leaf
from gradtx.storage.store import State
from gradtx.trees import Leaves

type Seed = Annotated[int, Range(f"[0, {2**32})", whole=True, scheduled=False)]


def _keeping_layout(
    tx: object, wrapper: Function, **setting: object
) -> GradientTransformation | None:
    half = getattr(tx, "update", None)
    return half.wrapped(wrapper, **setting) if isinstance(half, Half) else None


def _may_divide_exactly(scope: Scope) -> bool:
    """Whether a stage keeps what may be a denominator, in more than 4 bits.

    The noise of a 4-bit momentum is a share of the largest value in its block. A 4-bit second
    moment has a floor that is such a share too. A more exact one magnifies the noise many times.
    """
    return any(
        scope.compression.allowed(buffer.fewest_bits) != FORMATS[0]
        for buffer in scope.stage.buffers.values()
        if buffer.holds == "squares" or buffer.fewest_bits == "int8"
    )


class Compressed(Stage):
    def __init__(self, inner: Stage, storage: str) -> None:
        super().__init__(inner)
        self.storage = storage

    def enter(self, index: int, own: Scope, scope: Scope) -> Scope:
        scope = scope.replace(compression=Compression(self.storage))
        if scope.store or scope.keeps_params:  # after `init`, each row says itself how it is coded
            return scope

        visits = list(scope.replace(keeps_params=True).walk())

        def under(trait: Trait) -> set[str]:
            return {path for x in visits if trait in x.stage.own_traits for path in x.leaves}

        # A second moment would divide the fine code's noise by each element's own, smaller size.
        whitened = under(Trait.WHITENS) - under(Trait.SQUARES)
        sensitive = {path for x in visits if _may_divide_exactly(x) for path in x.leaves}
        return scope.replace(compression=Compression(self.storage, whitened, sensitive))

    def extra_state(self, scope: Scope, params: Leaves) -> State:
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
def compress(tx: GradientTransformation, storage: DTypeLike) -> Stage | GradientTransformation:
    """Saves memory by storing the optimizer's buffers in fewer bits. Arithmetic stays in float32.

    Values are rounded stochastically, so even a slow average moves as it should. A buffer that
    would not bear the noise keeps more bits, and `describe` shows what is saved. "int8" and "int4"
    leave buffers of up to 4,096 elements in float32. An optimizer of `gradtx.optax` stays one, with
    the compressed buffers in the places of Optax's.

    Args:
        storage: "bfloat16" for 2 bytes per value, "int8" for 1, or "int4" for a half. "float32"
            keeps this part of a composition as it is, inside another `compress`.

    Examples:
        >>> state = gradtx.compress(gradtx.adam(1e-3), "int8").init(jnp.ones((128, 128)))
        >>> state["m/momentum"].dtype
        dtype('int8')
    """
    name = storage if isinstance(storage, str) else jnp.dtype(storage).name
    if name not in FORMATS:
        raise ValueError(f"storage must be one of {FORMATS}, but got {storage!r}.")
    if pair := _keeping_layout(tx, functools.partial(compress, storage=name), storage=name):
        return pair
    inner = stage_of(tx)
    if Trait.OPAQUE in inner.traits:
        raise ValueError(
            "compress cannot wrap an Optax stage, L-BFGS or a Wrapper with needs_tree=True. "
            f"Wrap only the other stages of {inner}."
        )
    return Compressed(inner, name)


class Dithered(Stage):
    def __init__(self, inner: Stage, seed: int) -> None:
        super().__init__(inner)
        self.seed = seed

    def mark(self, scope: Scope, leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf | None]:
        own = scope.leaves.keys() & leaves.keys()
        return {path: copy.replace(leaves[path], rounding_seed=self.seed) for path in own}


@piece
def stochastic_rounding(
    tx: GradientTransformation, seed: Seed = 0
) -> Stage | GradientTransformation:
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
    own = _keeping_layout(tx, functools.partial(stochastic_rounding, seed=seed), seed=seed)
    return own or Dithered(stage_of(tx), seed)
