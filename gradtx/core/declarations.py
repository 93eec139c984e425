"""The words in which a piece says what it keeps, and what it needs to be handed."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

from jax.typing import ArrayLike

from gradtx.arguments.calls import Function
from gradtx.arguments.checks import Finite, NonNegative, ScalarOrSchedule, checked
from gradtx.numerics.shards import Measure
from gradtx.selectors import Tree
from gradtx.storage.codecs import FORMATS, narrowest_for
from gradtx.storage.keys import Purpose


def _one_of(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array that a piece keeps for each parameter. A bare `initial` is short for this.

    Args:
        initial: A number to fill an array like the parameter with, or a function from the
            parameter to an array or a pytree of any shape.
        holds: What is in it. "gradients" is a sum or an average of the piece's input. "squares"
            makes gradtx limit that input, so that no square overflows. "parameters" starts as a
            copy of the parameter. "other" is none of these. `None` is treated like "squares".
        narrowest: The fewest bits that `compress` may give it: "int4", "int8", "bfloat16" or
            "float32". By default that is "int4" for a filled array that holds "gradients" or
            "squares", "int8" for any other filled one, and "float32" for the rest.
        sharded: Spreads a large buffer of another shape over the devices of the parameter's mesh.
        report: Says that it holds a few numbers that are only there to be logged. `metrics` shows
            each as "<name>/<path>", and `carry_over` may drop them. A rule that keeps nothing else
            passes its input on as it is.

    Examples:
        >>> total = gradtx.Buffer(0.0, holds="gradients", narrowest="bfloat16")
        >>> tx = gradtx.leafwise(lambda g, total: (total + g, total + g), {"total": total})
        >>> gradtx.compress(tx, "int8").init(jnp.ones((99, 99)))["total"].dtype
        dtype(bfloat16)
    """

    initial: Any = 0.0
    holds: Literal["gradients", "squares", "parameters", "other"] | None = None
    narrowest: str | None = None
    sharded: bool = False
    report: bool = False

    def __post_init__(self) -> None:
        _one_of("holds", self.holds, ["gradients", "squares", "parameters", "other", None])
        _one_of("narrowest", self.narrowest, [*FORMATS, None])

    @property
    def fewest_bits(self) -> str:
        is_filled = not callable(self.initial) and self.holds != "parameters"
        return self.narrowest or (narrowest_for(self.holds) if is_filled else "float32")


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number that a piece keeps. A bare `initial` is short for this.

    A rule has one for each parameter, which stands still while that parameter gets no gradient.

    Args:
        initial: An int for an int32 count, a float, or a dict of them.
        shared: Keeps one for all parameters. A `Wrapper`'s scalars are always shared.
        report: Says that it is only there to be logged: `metrics` shows it, and `carry_over` may
            drop it.
        evaluate: Makes it the weight w of the buffer of the same name, for `eval_params`, which
            returns p + w · (buffer - p). Where several cover a parameter, the highest number wins.
        metric: Has `metrics` show it, although the piece needs it too.
        from_params: Says that `initial` is a function of the parameters, a dict by path. That is
            for a shared array whose shape depends on all of them.

    Examples:
        >>> tx = gradtx.leafwise(
        ...     lambda g, calls: g / calls,
        ...     scalars={"calls": gradtx.Scalar(0)},
        ...     prepare=lambda calls: ({"calls": calls + 1}, calls + 1),
        ... )
        >>> tx.update(6.0, tx.init(0.0))[1]["calls"]
        Array([1], dtype=int32)
    """

    initial: Any = 0.0
    shared: bool = False
    report: bool = False
    evaluate: int | None = None
    metric: bool = False
    from_params: bool = False

    @property
    def purpose(self) -> Purpose:
        return "report" if self.report else "metric" if self.metric else "private"


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    """A hyperparameter whose meaning the rest of gradtx should know. Any other is given bare.

    Args:
        value: A number, a traced value or a schedule.
        role: A "learning_rate" shows in `metrics`, and makes the result a step. A "weight_decay"
            must come before the learning rate. A "multiplier" makes a step wherever it is
            negative. `describe` lists those two. A "bound" limits where the parameters may go,
            so it must come after the learning rate, and not after a line search.

    Examples:
        >>> shrink = gradtx.Hyperparameter(0.1, "weight_decay")
        >>> tx = gradtx.leafwise(lambda g, param, shrink: g + shrink * param, shrink=shrink)
        >>> gradtx.describe(tx, {"w": 1.0}).rows["w"].decay
        0.1
    """

    value: ScalarOrSchedule
    role: Literal["learning_rate", "weight_decay", "multiplier", "bound"]

    def __post_init__(self) -> None:
        _one_of("role", self.role, ["learning_rate", "weight_decay", "multiplier", "bound"])
        if self.role != "bound":
            checked(self.role, Finite if self.role == "multiplier" else NonNegative, self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class ByLeaf:
    """A hyperparameter times a factor for each parameter. As a schedule, it is the bare value."""

    value: ScalarOrSchedule
    factors: Mapping[str, float]

    def __call__(self, step: ArrayLike) -> ArrayLike:
        return self.value(step) if callable(self.value) else self.value

    def __repr__(self) -> str:
        return f"{self.value!r} times each parameter's factor"


@dataclasses.dataclass(frozen=True)
class Statistic:
    """Hands a rule a number that is measured first. It stays exact for shards and packs.

    Args:
        kind: "norm", "rms", "sum", or "max" for the largest magnitude.
        of: What to measure: by default the rule's first input; a branch's name; "param"; or a
            function that is called as the rule is, and may also name its shared scalars.
        over: "tree" measures all parameters together, and "leaf" each one alone. "layer" measures
            each slice along axis 0, for a stack of layers; the result broadcasts against the leaf.

    Examples:
        >>> tx = gradtx.leafwise(lambda g, size: g / size, size=gradtx.Statistic("norm"))
        >>> tx.update([0.0, -4.0], tx.init([0.0, 0.0]))[0]
        [Array(0., dtype=float32), Array(-1., dtype=float32)]
    """

    kind: Measure
    of: str | Function | None = None
    over: Literal["tree", "leaf", "layer"] = "tree"

    def __post_init__(self) -> None:
        _one_of("kind", self.kind, ["norm", "rms", "sum", "max"])
        _one_of("over", self.over, ["tree", "leaf", "layer"])


@dataclasses.dataclass(frozen=True)
class Keyword:
    """Hands a rule what the caller gives to `update` as a keyword.

    Args:
        name: The keyword.
        default: What stands in if the caller gives none. Without a default, that is an error.
        per_leaf: Says that it is a tree like the parameters, or `None`. The rule gets its own leaf.
            Like the gradient, it is averaged by `accumulate`.
        only_if: For one that only some calls bring: the name of a boolean keyword that says so.
            Where that is false, `accumulate` and the guards ignore this one.

    Examples:
        >>> tx = gradtx.leafwise(lambda g, loss: g / loss, loss=gradtx.Keyword("value"))
        >>> float(tx.update(6.0, tx.init(0.0), value=3.0)[0])
        2.0
    """

    name: str
    default: object = ...
    per_leaf: bool = False
    only_if: str | None = None

    @property
    def is_of_batch(self) -> bool:
        """Whether it comes from the batch, as the gradient does, and is no setting."""
        return self.per_leaf or self.name in ("value", "value_fn")


@dataclasses.dataclass(frozen=True)
class RandomKey:
    """Hands a rule a PRNG key that differs from parameter to parameter and from step to step.

    Args:
        seed: An int or a PRNG key.

    Examples:
        >>> def jitter(g, key):
        ...     return g * jax.random.uniform(key, g.shape)
        >>> tx = gradtx.leafwise(jitter, key=gradtx.RandomKey(0))
    """

    seed: ArrayLike = 0


@dataclasses.dataclass(frozen=True)
class LayerIndex:
    """Hands a rule each element's index along axis 0: its layer, in a stack of scanned layers.

    Args:
        layers: The length that axis 0 must have. By default any will do.

    Examples:
        >>> tx = gradtx.leafwise(lambda g, layer: g * 0.5**layer, layer=gradtx.LayerIndex())
        >>> tx.update(jnp.ones(3), tx.init(jnp.ones(3)))[0].tolist()
        [1.0, 0.5, 0.25]
    """

    layers: int | None = None


@dataclasses.dataclass(frozen=True)
class Recomputed:
    """Hands a rule its first input again, computed a second time. It only saves memory.

    If both a buffer and the update are made from the input, XLA on a CPU stores the input. With
    one of them made from this copy, it does not.

    Args:
        lazily: Hands it a function that returns the input and the parameter, computed from what
            was stored before this step. In a branch, it costs nothing unless that is taken.

    Examples:
        >>> def keep_last(g, last, again):
        ...     return g - last, again
        >>> tx = gradtx.leafwise(keep_last, {"last": 0.0}, again=gradtx.Recomputed())
    """

    lazily: bool = False


class PerLeaf:
    """Hands a rule a fact about each parameter that is known before any step, as its axes are."""

    def choose(self, tree: Tree, paths: Iterable[str]) -> Mapping[str, Hashable]:
        raise NotImplementedError
