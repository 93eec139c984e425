"""Stages made from a rule for one array."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp

from gradtx.arguments.calls import Function, name_of, signature
from gradtx.arguments.checks import is_concrete
from gradtx.core.bounds import Box
from gradtx.core.declarations import (
    Hyperparameter,
    Keyword,
    LayerIndex,
    PerLeaf,
    RandomKey,
    Recomputed,
    Scalar,
    Statistic,
)
from gradtx.core.plan import Plan, Register, Value, one_tree, with_branches
from gradtx.core.stage import Scope, Stage, Trait
from gradtx.numerics.norms import bounded
from gradtx.trees import listed

_HANDED = (Statistic, Keyword, RandomKey, LayerIndex, Recomputed, PerLeaf, Box)


def asked_for(function: Function, skip: int) -> frozenset[str]:
    """The names of the arguments of `function`, after the first `skip`."""
    return frozenset(list(signature(function).parameters)[skip:])


class Rule(Stage):
    """`function`, leaf by leaf. `leafwise` describes the arguments."""

    def __init__(
        self,
        function: Function,
        buffers: Mapping[str, object] | None,
        arguments: Mapping[str, object],
        scalars: Mapping[str, object] | None = None,
        prepare: Function | None = None,
        makes_step: bool | None = None,
        into: str | None = None,
        *,
        elementwise: bool = False,
        costly: bool = False,
        joins: bool = False,
    ) -> None:
        buffers, scalars, arguments = dict(buffers or {}), dict(scalars or {}), dict(arguments)
        self.function, self.prepare, self.into = function, prepare, into
        self.arguments, self.elementwise = arguments, elementwise
        self.hyperparameters: dict[str, Any] = {
            name: x.value if isinstance(x, Hyperparameter) else x
            for name, x in arguments.items()
            if not isinstance(x, _HANDED)
        }
        self.per_leaf = self.declared(PerLeaf)
        self._read_signature(joins, len(buffers))

        self.prepared = list(scalars)  # the scalars that `prepare` gets
        self.prepare_wants = asked_for(prepare, len(scalars)) if prepare else frozenset()
        self.count = None
        if "count" in self.wants | self.prepare_wants or self.declared(RandomKey):
            self.count = f"{next(iter(buffers), name_of(function).strip('_<>'))}_count"
            scalars[self.count] = Scalar(0)
        for rate in self.with_role("learning_rate")[:1]:
            scalars["learning_rate"] = Scalar(self.hyperparameters[rate], shared=True, report=True)
            makes_step = True if makes_step is None else makes_step

        self.makes_step = makes_step
        keywords = self.declared(Keyword).values()
        traits = self._traits(buffers) | (Trait.COSTLY if costly else Trait.NONE)
        super().__init__(buffers=buffers, scalars=scalars, keywords=keywords, traits=traits)
        sharing = {self.scalars[name].shared for name in self.prepared}
        if len(sharing | ({False} if "count" in self.prepare_wants else set())) > 1:
            raise ValueError(
                "`prepare` gets either shared scalars, or each parameter's own and `count`."
            )
        self.shares_scalars = False not in sharing and "count" not in self.prepare_wants

    def _read_signature(self, joins: bool, buffers: int) -> None:
        parameters = signature(self.function).parameters
        positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        plain = [name for name in positional if name not in {"param", "count", *self.arguments}]
        self.branches = plain[: len(plain) - buffers] if joins else None
        self.wants = set(parameters) - set(plain if joins else positional[: 1 + buffers])
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise TypeError(
                f"{name_of(self.function)} takes ** keywords, but a rule gets only those that it "
                "names. Name each one."
            )

    def refuse_unread(self, *helpers: Function) -> None:
        """Raises for an argument that none of the functions names, since it would do nothing."""
        others = [self.prepare, *helpers, *(x.of for x in self.declared(Statistic).values())]
        others += [buffer.initial for buffer in self.buffers.values()]
        known = self.wants.union(*(asked_for(each, 0) for each in others if callable(each)))
        if unread := self.arguments.keys() - known - {*self.with_role("learning_rate")}:
            raise TypeError(
                f"{name_of(self.function)} has no argument {listed(unread)}. "
                f"It can be given: {listed(known - {'param', 'count'}) or 'none'}."
            )

    def _traits(self, buffers: Mapping[str, object]) -> Trait:
        traits = Trait.DECAYS if self.with_role("weight_decay") else Trait.NONE
        traits |= Trait.BOUNDS if self.with_role("bound") or self.declared(Box) else Trait.NONE
        factors = [self.hyperparameters[name] for name in self.with_role("multiplier")]
        if self.makes_step or any(is_concrete(factor) and factor < 0 for factor in factors):
            traits |= Trait.STEPS
        elif not is_concrete(*factors) or (self.makes_step is None and not factors):
            traits |= Trait.MAY_STEP
        reshapes = any(callable(getattr(each, "initial", each)) for each in buffers.values())
        needs_layout = any(map(self.declared, (PerLeaf, RandomKey, LayerIndex)))
        is_shaped = not self.elementwise or self.measures_leaves or reshapes or needs_layout
        return traits | Trait.SHAPED if is_shaped else traits

    def declared[T](self, kind: type[T]) -> dict[str, T]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, kind)}

    def with_role(self, role: str) -> list[str]:
        return [name for name, x in self.declared(Hyperparameter).items() if x.role == role]

    @property
    def measures_leaves(self) -> bool:
        return any(each.over != "tree" for each in self.declared(Statistic).values())

    @property
    def only_records(self) -> bool:
        return bool(self.buffers) and all(each.report for each in self.buffers.values())

    @property
    def takes_sums(self) -> bool:
        """Whether it reduces each leaf, as one that records is taken to do."""
        return self.measures_leaves or self.only_records

    @property
    def reads_param(self) -> bool:
        is_lazy = any(each.lazily for each in self.declared(Recomputed).values())
        return (
            is_lazy
            or "param" in self.wants
            or any(
                each.of == "param" or (callable(each.of) and "param" in asked_for(each.of, 0))
                for each in self.declared(Statistic).values()
            )
        )

    def plan(self, plan: Plan, value: Value, scope: Scope) -> Value:
        if self.branches is None:
            value = one_tree(value, self)
            if Trait.SQUARES in self.own_traits:
                value = limited(plan, value, scope)
            return self.plan_on(plan, (value,), scope)
        record = with_branches(value, self.branches, self)
        result = self.plan_on(plan, tuple(record[name] for name in self.branches), scope)
        return record | {self.into: result} if self.into else result

    def plan_on(
        self, plan: Plan, inputs: tuple[Register, ...], scope: Scope, **more: Mapping[str, Register]
    ) -> Register:
        by_layer = any(each.over == "layer" for each in self.declared(Statistic).values())
        needs_whole = by_layer or any(map(self.declared, (RandomKey, LayerIndex)))
        if needs_whole or not self.elementwise:
            scope.refuse_shards()
        for index in self.declared(LayerIndex).values():
            for path in (path for leaf in scope.leaves.values() for path in leaf.members):
                shape = jnp.shape(scope.tree.leaves[path])
                if not shape or index.layers not in (None, shape[0]):
                    raise ValueError(
                        f"{self} needs {index.layers or 'its'} layers along axis 0, "
                        f"but {path!r} has shape {shape}."
                    )
        # A whole leaf's own statistic is measured inside the rule's kernel, and needs no term.
        parts = scope.only({path for path, x in scope.leaves.items() if x.shards or x.undeclared})
        measured = {}
        for name, statistic in self.declared(Statistic).items():
            if statistic.over == "tree" and statistic.of is None:
                measured[name] = inputs[0]
            elif statistic.over == "tree" or parts.leaves:
                its_scope = scope if statistic.over == "tree" else parts
                measured[name] = plan.add("term", its_scope, inputs, name)
        return plan.add("rule", scope, inputs, "", measured=measured, **more)


def limited(plan: Plan, value: Value, scope: Scope, apart: Collection[str] = ()) -> Any:
    """`value`, limited so that its squares are finite. Branches share the work, unless `apart`."""

    @functools.cache
    def limit(register: Register, is_apart: bool) -> Register:
        if register not in plan.limited:
            register = plan.add("rule", scope.replace(stage=_LIMITS[is_apart]), (register,))
            plan.limited.add(register)
        return register

    if isinstance(value, int):
        return limit(value, False)
    return {name: limit(each, name in apart) for name, each in value.items()}


# The second is spelled differently, or XLA would store one result for RMSProp's two kernels.
_LIMITS = [
    Rule(limit, None, {}, elementwise=True, makes_step=False)
    for limit in (lambda x: bounded(x), lambda x: -bounded(-x))
]
