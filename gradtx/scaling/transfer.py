"""A large model's hyperparameters, from those that were tuned on a small one."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp

from gradtx import trees
from gradtx.arguments.calls import Call, Function
from gradtx.arguments.checks import Divisor, Value, checked
from gradtx.arguments.glossary import documented
from gradtx.core.declarations import ByLeaf
from gradtx.core.pair import GradientTransformation, composition
from gradtx.matrices.roles import Role, Roles
from gradtx.numerics.norms import norm, quotient
from gradtx.optimizers.classic import adam, adamw
from gradtx.optimizers.matrix import muon
from gradtx.selectors import as_glob
from gradtx.tables import Table
from gradtx.trees import PyTree


class Growth(NamedTuple):
    """How one parameter of the large model differs from its counterparts in the small one."""

    role: Role
    bases: list[str]  # their paths
    before: tuple[int, int]  # the numbers of inputs and of outputs
    after: tuple[int, int]
    depth: float  # how many times as deep the model is, if the parameter is part of a layer
    folded: float  # a multiplier that the model should have on it, and that its values take over


class Factors(NamedTuple):
    rate: float
    eps: float
    initial: float


def _factors(growth: Growth, sizing: Literal["adam", "rms", "shape"]) -> Factors:
    """CompleteP (Dey et al., 2025). A Muon step keeps a spectral norm of √(outputs / inputs)."""

    def per_norm(inputs: int, outputs: int) -> float:
        has = max(inputs, outputs) if sizing == "rms" else max(1, outputs / inputs)
        return math.sqrt(outputs / inputs / has)

    inputs, outputs = (new / old for new, old in zip(growth.after, growth.before, strict=True))
    rate, eps, initial = 1 / inputs, 1 / (outputs * growth.depth), inputs**-0.5
    if growth.role.kind == "hidden" and sizing != "adam":
        rate = per_norm(*growth.after) / per_norm(*growth.before)
    if growth.role.kind == "head":  # all of its scaling is in the multiplier
        rate, eps, initial = 1, eps / inputs, 1
    return Factors(rate * growth.folded, eps / growth.folded, initial * growth.folded)


def _fans(role: Role, shape: tuple[int, ...]) -> tuple[int, int]:
    others = (*role.inputs, *role.experts, *role.layers)
    inputs = 1 if role.kind == "embedding" else math.prod(shape[axis] for axis in role.inputs)
    return inputs, math.prod(size for axis, size in enumerate(shape) if axis not in others)


def _growths(base: PyTree, roles: Roles, scaled: Collection[str]) -> dict[str, Growth]:
    shapes = {path: x.shape for path, x in trees.present(base).items() if hasattr(x, "shape")}
    small, large = (collections.defaultdict[str, list[str]](list) for _ in range(2))
    for paths, groups in ((shapes, small), (roles.rows, large)):
        for path in paths:
            groups[as_glob(path)].append(path)

    def counterparts(path: str, role: Role) -> list[str]:
        alike = small[as_glob(path)]
        own = [path] if path in shapes and len(alike) == len(large[as_glob(path)]) else alike
        if len({shapes[each] for each in own}) != 1 or len(shapes[own[0]]) != len(role.shape):
            raise ValueError(
                f"It is not clear which parameter of the small model stands for {path!r}, of shape "
                f"{role.shape}. The nearest paths in base are {trees.nearest(path, shapes)}."
            )
        return own

    def layers(paths: Collection[str], role: Role, shape: tuple[int, ...]) -> int:
        return len(paths) * math.prod(shape[axis] for axis in role.layers)

    bases = {path: counterparts(path, role) for path, role in roles.rows.items()}
    counts = {  # how many such parameters each model has
        glob: (
            layers(small[glob], role, shapes[bases[paths[0]][0]]),
            layers(paths, role, role.shape),
        )
        for glob, paths in large.items()
        for role in [roles.rows[paths[0]]]
    }
    growths = {}
    for path, role in roles.rows.items():
        before, after = _fans(role, shapes[bases[path][0]]), _fans(role, role.shape)
        depth = counts[as_glob(path)][1] / counts[as_glob(path)][0]
        if role.is_tied and before != after and "logits" not in scaled:
            raise ValueError(
                f"{path!r} is both the embedding and the head, so no rate can shrink the logits "
                f"alone. Divide them by {after[1] / before[1]:g} in the model, and give "
                "scaled_in_model=['logits']."
            )
        folded = 1 / depth if role.ends_branch and "branches" not in scaled else 1
        folded *= before[0] / after[0] if role.kind == "head" and "logits" not in scaled else 1
        growths[path] = Growth(role, bases[path], before, after, depth, folded)
    return growths


@composition
def _transferred(
    optimizer: Function, arguments: Mapping[str, Any], factors: Mapping[str, Factors], pace: float
) -> GradientTransformation:
    rates = {path: pace * each.rate for path, each in factors.items()}
    decays = {path: pace / each.rate for path, each in factors.items()}
    epsilons = {path: each.eps for path, each in factors.items()}
    scaled = dict.fromkeys(["learning_rate", "adam_learning_rate"], rates) | {"eps": epsilons}
    scaled |= dict.fromkeys(["weight_decay", "adam_weight_decay"], decays)
    own = {
        n: ByLeaf(x, scaled[n]) for n, x in arguments.items() if n in scaled and not _is_nothing(x)
    }
    return optimizer(**{**arguments, **own})  # type: ignore[no-any-return]


def _is_nothing(x: object) -> bool:
    return x is None or (isinstance(x, float) and x == 0)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Transfer(Table):
    """Call it as the optimizer. It prints the factors, for Muon those of its default sizing."""

    optimizer: Function
    base: PyTree
    roles: Roles
    growths: Mapping[str, Growth]
    pace: float
    usual: ClassVar = dict.fromkeys(["rate", "weight decay", "eps", "initial size"], "1")

    def __call__(self, *args: object, **kwargs: object) -> GradientTransformation:
        is_muon = self.optimizer is muon
        arguments = Call(
            self.optimizer, args, kwargs | ({"roles": self.roles} if is_muon else {})
        ).arguments
        if arguments.get("matrices") is not None:
            raise ValueError("Here the roles choose Muon's matrices. Leave out matrices=.")
        sizing: Any = (
            "adam" if not is_muon else "rms" if arguments["consistent_rms"] is not None else "shape"
        )
        factors = {path: _factors(each, sizing) for path, each in self.growths.items()}
        return _transferred(self.optimizer, arguments, factors, self.pace)

    def rescale(self, params: PyTree) -> PyTree:
        """The large model's initial values, each at the size that the small model's implies.

        That holds however the model drew them. `base` must be the small model's initial values.
        """
        small, large, new = trees.present(self.base), trees.present(params), {}
        for path, growth in self.growths.items():
            if not all(trees.is_array(small[each]) for each in growth.bases):
                raise TypeError("rescale needs initial values as base, not only shapes.")
            if path not in large or (x := large[path]).shape != growth.role.shape:
                raise ValueError(f"params needs {path!r} with shape {growth.role.shape}.")
            sizes = jnp.array([norm(small[p]) / math.sqrt(small[p].size) for p in growth.bases])
            size = norm(sizes) / math.sqrt(len(sizes)) * _factors(growth, "adam").initial
            new[path] = (x * quotient(size * math.sqrt(x.size), norm(x))).astype(x.dtype)
        return trees.replace(params, new)

    def cells(self) -> dict[str, dict[str, object]]:
        def row(growth: Growth) -> dict[str, object]:
            rate, eps, initial = _factors(growth, "rms" if self.optimizer is muon else "adam")
            factors = self.pace * rate, self.pace / rate, eps, initial
            return {"role": growth.role.kind} | dict(
                zip(self.usual, map(float, factors), strict=True)
            )

        return {path: row(growth) for path, growth in self.growths.items()}


@documented
def transfer(
    optimizer: Function,
    base: PyTree,
    roles: Roles,
    *,
    scaled_in_model: Collection[Literal["logits", "branches"]] = (),
    batch_ratio: float = 1.0,
    duration_ratio: float = 1.0,
    batch_exponent: float = 0.5,
    duration_exponent: float = -0.5,
) -> Transfer:
    """Trains a wider or deeper model with the hyperparameters that you tuned on a small one.

    It returns a constructor like `optimizer`. Give that the small model's values, and each
    parameter gets a learning rate, a weight decay and an eps of its own (μP, Yang et al., 2022;
    CompleteP, Dey et al., 2025). Also pass the initial values through its `rescale`.

    Two things only the model can do. If attention heads grow wider, it must divide their logits by
    the head's width, not by its root. If the head is the embedding, it must divide the output
    logits by the ratio of the widths. `coordinate_check` shows whether all is set up rightly.

    Args:
        optimizer: `gradtx.adam`, `gradtx.adamw` or `gradtx.muon`.
        base: The small model's initial parameters. Paths must agree, except in layers' numbers.
        roles: The large model's, from `gradtx.roles`.
        scaled_in_model: "logits" if the model divides them by the ratio of the widths. "branches"
            if it divides each residual branch by the ratio of the depths. Otherwise the same effect
            is put into the initial values and the rates.
        batch_ratio: How many times as large the batch is.
        duration_ratio: How many times as many examples the run sees.
        batch_exponent: The learning rate and the weight decay grow by this power of `batch_ratio`.
        duration_exponent: And by this power of `duration_ratio`.

    Examples:
        >>> def model(width):
        ...     return {"a": jnp.ones((3, width)), "b": jnp.eye(width), "c": jnp.ones(width)}
        >>> def loss(p, x):
        ...     return (jnp.tanh(x @ p["a"]) @ p["b"] @ p["c"]).mean()
        >>> roles = gradtx.roles(loss, model(32), jnp.ones((5, 3)))
        >>> gradtx.transfer(gradtx.adamw, model(8), roles)
        path  role    rate  weight decay  eps   initial size
        a     input   1     1             0.25  1
        b     hidden  0.25  4             0.25  0.5
        c     head    0.25  4             1     0.25
    """
    if optimizer not in (adam, adamw, muon):
        raise ValueError(f"transfer has rules for adam, adamw and muon, not for {optimizer!r}.")
    scaled = [scaled_in_model] if isinstance(scaled_in_model, str) else list(scaled_in_model)
    if not {*scaled} <= {"logits", "branches"}:
        raise ValueError(f"scaled_in_model takes 'logits' and 'branches', but got {scaled}.")
    roles.of_kind()  # raises for those that could not be read
    pace = checked("batch_ratio", Divisor, batch_ratio) ** checked(
        "batch_exponent", Value, batch_exponent
    )
    pace *= checked("duration_ratio", Divisor, duration_ratio) ** checked(
        "duration_exponent", Value, duration_exponent
    )
    return Transfer(optimizer, base, roles, _growths(base, roles, scaled), pace)
