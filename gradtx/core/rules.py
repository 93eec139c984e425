"""Lifts a rule for one array to trees: buffers, dtypes, schedules, storage and sharding."""

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core import buffers, codecs, gates, placement, rounding
from gradtx.core.pair import piece
from gradtx.core.stage import (
    Context,
    Leaf,
    Record,
    Stage,
    State,
    Trait,
    next_step,
    one_tree,
    with_branches,
)

_SPECIAL = {"param", "count", "leaf_id", "setting"}


class Copy(enum.Enum):
    """The initial value of a buffer that starts as the parameter, and is never compressed."""

    OF_PARAM = enum.auto()


class Clock(NamedTuple):
    """Scalars that all of a rule's leaves share. They stand still while the leaves are frozen."""

    name: str
    initial: Callable[[Context], Any]
    tick: Callable[..., tuple[Any, dict[str, Any]]]  # to its next value, and keywords for the rule


def counter(name: str, keywords: Callable[..., dict[str, Any]]) -> Clock:
    """A clock that counts a rule's earlier calls, and hands it `keywords(count, **values)`."""
    return Clock(
        f"{name}_count",
        lambda ctx: jnp.zeros((), jnp.int32),
        lambda count, **values: (next_step(count), keywords(count, **values)),
    )


class _Slot(NamedTuple):
    """One leaf's part of one buffer."""

    values: Any
    scales: jax.Array | None = None


class Rule(Stage):
    """`function`, leaf by leaf. `leafwise` describes the calling convention."""

    def __init__(
        self,
        function: Callable[..., Any],
        initial: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        *,
        traits: Trait = Trait.NONE,
        clock: Clock | None = None,
        joins: bool = False,
        into: str | None = None,
        by_axis: bool = False,
        setting: Callable[[str, Context], Hashable] | None = None,
    ) -> None:
        self.function, self.initial = function, dict(initial or {})
        self.hyperparameters = dict(hyperparameters or {})
        self.into, self.by_axis, self._setting = into, by_axis, setting
        parameters = inspect.signature(function).parameters
        self.wants = set(parameters)
        if clock is None and "count" in self.wants:
            name = next(iter(self.initial), function.__name__.strip("_<>"))
            clock = counter(name, lambda count, **_: {"count": count})
        self.clock = clock
        positional = (name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD)
        plain = [name for name in positional if name not in _SPECIAL | set(self.hyperparameters)]
        self.fields = plain[: len(plain) - len(self.initial)] if joins else None
        self.rate = ["learning_rate"] if "learning_rate" in self.hyperparameters else []
        if by_axis or any(map(callable, self.initial.values())):
            traits |= Trait.SHAPED
        entries = [*self.initial, *self.rate, *([clock.name] if clock else [])]
        super().__init__(entries=entries, traits=traits)

    def setting(self, path: str, ctx: Context) -> Hashable:
        return self._setting(path, ctx) if self._setting else None

    def clock_key(self, ctx: Context, start: int) -> str:
        assert self.clock is not None
        return self.key(ctx, self.clock.name) + (f":from_{start}" if start else "")

    def init(self, ctx: Context) -> State:
        state = {
            self.key(ctx, n): ctx.scalar(ctx.value(self.hyperparameters[n])) for n in self.rate
        }
        if self.clock:
            for start in {0, *(leaf.start for leaf in ctx.leaves.values())}:
                state[self.clock_key(ctx, start)] = self.clock.initial(ctx)
        for name, initial in self.initial.items():
            state |= self._init_buffer(self.key(ctx, name), initial, ctx)
        return state

    def _init_buffer(self, key: str, initial: Any, ctx: Context) -> State:
        params = ctx.need_params(self)
        values, scales = {}, {}
        for path, leaf in ctx.leaves.items():
            if callable(initial):
                keywords = {"setting": self.setting(leaf.members[0], ctx)} if self._setting else {}
                make = functools.partial(initial, **keywords)
                made = (jax.vmap(make) if leaf.stacked else make)(placement.widen(params[path]))
                values[path] = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), made)
            elif initial is Copy.OF_PARAM:
                values[path] = jnp.array(params[path], leaf.dtype)
            else:
                x = placement.filled(params[path], initial)
                dtype = codecs.dtype_for(ctx.storage, x, leaf.members != (path,))
                values[path], its_scales = codecs.store(x, dtype)
                scales |= {} if its_scales is None else {path: its_scales}
        if callable(initial):
            return buffers.by_path(ctx, key, values)
        return buffers.mirrored(ctx, key, values, scales)

    def update(self, updates: Any, state: State, ctx: Context) -> tuple[Any, State]:
        inputs = self._inputs(updates)
        params = ctx.need_params(self) if "param" in self.wants else None
        values = {name: ctx.value(value) for name, value in self.hyperparameters.items()}
        changes = {self.key(ctx, name): values[name] for name in self.rate}
        keys = [self.key(ctx, name) for name in self.initial]
        stored = [self._read(name, state, ctx) for name in self.initial]
        numbers = {name: x for name, x in values.items() if not isinstance(x, jax.Array)}
        traced = {name: x for name, x in values.items() if name not in numbers}
        scalars = {}
        for start in sorted({leaf.start for leaf in ctx.leaves.values()}):
            scalars[start] = traced | self._tick(start, values, state, changes, ctx)
        leaf_seed = rounding.leaf_seeds(ctx.step, 0)

        # Compiled apart, the rule is traced once per shape, not once per leaf.
        run = jax.jit(functools.partial(self._one_leaf, numbers), static_argnums=(0, 1))
        result, written = {}, {}
        for path, leaf in ctx.leaves.items():
            slots = [each[path] for each in stored]
            special = {} if params is None else {"param": params[path]}
            if "leaf_id" in self.wants:
                ids = np.array([rounding.name_hash(member) for member in leaf.members])
                special["leaf_id"] = ids if leaf.stacked else ids[0]
            seeds = [
                (leaf_seed(path), rounding.name_hash(key)) if _is_coded(slot) else None
                for key, slot in zip(keys, slots, strict=True)
            ]
            result[path], written[path] = run(
                Leaf(leaf.shape, leaf.dtype, (), leaf.stacked),
                self.setting(leaf.members[0], ctx),
                ([each[path] for each in inputs], slots, special, seeds),
                scalars[leaf.start],
                leaf.live,
                ctx.go,
            )

        for index, (key, initial) in enumerate(zip(keys, self.initial.values(), strict=True)):
            new = {path: slots[index].values for path, slots in written.items()}
            scales = {path: slots[index].scales for path, slots in written.items()}
            if callable(initial):
                entries = {key: state[key] | new}
            else:
                entries = buffers.write(state, key, new, scales)
            ctx.held.update(entries)
            changes |= entries
        return (Record({**updates, self.into: result}) if self.into else result), changes

    def _inputs(self, updates: Any) -> list[dict[str, Any]]:
        if self.fields is None:
            return [one_tree(updates, self)]
        return [with_branches(updates, self.fields, self)[name] for name in self.fields]

    def _read(self, name: str, state: State, ctx: Context) -> dict[str, _Slot]:
        key = self.key(ctx, name)
        if callable(self.initial[name]):
            return {path: _Slot(buffers.need(state[key], path, key)) for path in ctx.leaves}
        values, scales = buffers.read(state, key, ctx), state.get(key + buffers.SCALES, {})
        return {path: _Slot(values[path], scales.get(path)) for path in ctx.leaves}

    def _tick(self, start: int, values: Any, state: State, changes: State, ctx: Context) -> Any:
        if self.clock is None:
            return {}
        key = self.clock_key(ctx, start)
        ticked, keywords = self.clock.tick(jax.tree.map(jnp.asarray, state[key]), **values)
        if start:
            ticked = jax.tree.map(
                functools.partial(jnp.where, ctx.step >= start), ticked, state[key]
            )
        changes[key] = ticked
        return keywords

    def _one_leaf(
        self,
        numbers: Any,
        leaf: Leaf,
        setting: Hashable,
        arrays: Any,
        scalars: Any,
        live: Any,
        go: Any,
    ) -> tuple[jax.Array, list[_Slot]]:
        inputs, slots, special, seeds = arrays
        keywords = numbers | {"setting": setting} | jax.tree.map(_like(leaf.dtype), scalars)
        old = [codecs.decode(*slot) if _is_coded(slot) else slot.values for slot in slots]
        if self.by_axis and placement.manual_axes(inputs[0]):
            raise ValueError(f"{self} needs whole arrays. Call it outside shard_map, under jit.")

        def apply(inputs: Any, old: Any, special: Any, keywords: Any = keywords) -> Any:
            wanted = {name: x for name, x in (keywords | special).items() if name in self.wants}
            outputs = self.function(*inputs, *old, **wanted)
            return self._checked(outputs, inputs[0], old)

        lifted = jax.vmap(apply) if leaf.stacked and Trait.SHAPED in self.traits else apply
        if Trait.SHAPED in self.traits:
            like = (inputs[0], old)
            update, new = placement.auto_sharded(lifted, inputs, old, special, like=like)
        else:
            update, new = lifted(inputs, old, special)

        written = []
        for x, before, slot, seed in zip(new, old, slots, seeds, strict=True):
            is_update = x is update
            if live is not None:
                x = jax.tree.map(functools.partial(_where_live, live), x, before)
            stored = (
                _Slot(x) if seed is None else _Slot(*codecs.encode(x, slot.values.dtype, *seed))
            )
            stored = gates.hold(go, stored, slot)
            if is_update and (seed is not None or go is not None):
                stored = placement.settled(stored)
                update = codecs.decode(*stored)
            written.append(stored)
        return (update if live is None else _where_live(live, update, 0)), written

    def _checked(self, outputs: Any, first_input: jax.Array, old: list[Any]) -> Any:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        expected = jax.tree.map(jnp.shape, (first_input, *old))
        if jax.tree.map(jnp.shape, outputs) != expected:
            raise ValueError(
                f"{self} must return the update and then its {len(old)} buffers, with shapes "
                f"{expected}, but returned shapes {jax.tree.map(jnp.shape, outputs)}."
            )
        return outputs[0], list(outputs[1:])


def _is_coded(slot: _Slot) -> bool:
    return hasattr(slot.values, "dtype") and codecs.is_coded(slot.values)


def _like(dtype: Any) -> Callable[[jax.Array], jax.Array]:
    """Casts float scalars, so that one float64 leaf does not widen the arithmetic of the rest."""
    return lambda x: x.astype(placement.real(dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _where_live(live: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    return jnp.where(jnp.expand_dims(live, range(live.ndim, new.ndim)), new, old)


def _traits(elementwise: bool, hyperparameters: Mapping[str, Any]) -> Trait:
    shaped = Trait.NONE if elementwise else Trait.SHAPED
    return shaped | (Trait.DESCENDS if "learning_rate" in hyperparameters else Trait.NONE)


@piece
def leafwise(
    rule: Callable[..., Any],
    buffers: Mapping[str, Any] | None = None,
    *,
    elementwise: bool = False,
    **hyperparameters: Any,
) -> Stage:
    """Makes a transformation from a rule for one array.

    `rule(g, *buffers, **hyperparameters)` returns the update, or `(update, *buffers)` if it has
    buffers. All arrays are float32 or wider, and schedules arrive evaluated. A rule that has an
    argument named `param` gets the parameter; one named `count` gets the number of earlier calls.

    Args:
        rule: The function.
        buffers: State entry names, each with a number to fill an array like the parameter with,
            or a function from the parameter to an initial value of any shape.
        elementwise: A promise that `rule` treats each element alone, which lets `packed` put
            leaves of different shapes together.
        **hyperparameters: Numbers, traced values or schedules. One named `learning_rate` shows in
            `metrics`, and says that the result is a step to add to the parameters.

    >>> def signum(g, m, decay):
    ...     m = decay * m + (1 - decay) * g
    ...     return jnp.sign(m), m
    >>> tx = gradtx.leafwise(signum, {"momentum": 0.0}, decay=0.9)
    >>> tx.update(jnp.array([3.0, -0.1]), tx.init(jnp.ones(2)))[0]
    Array([ 1., -1.], dtype=float32)
    """
    return Rule(rule, buffers, hyperparameters, traits=_traits(elementwise, hyperparameters))


@piece
def join(
    rule: Callable[..., Any],
    buffers: Mapping[str, Any] | None = None,
    *,
    into: str | None = None,
    elementwise: bool = False,
    **hyperparameters: Any,
) -> Stage:
    """Turns the record from a `fork` back into one tree, leaf by leaf.

    The first arguments of `rule` name the branches that it reads; the rest is as in `leafwise`.
    With `into`, the result becomes that branch of the record, and the other branches stay.

    >>> two_speeds = gradtx.chain(
    ...     gradtx.fork(fast=gradtx.momentum(0.5), slow=gradtx.momentum(0.99)),
    ...     gradtx.join(lambda fast, slow, alpha: fast + alpha * slow, alpha=5.0),
    ... )
    """
    traits = _traits(elementwise, hyperparameters)
    return Rule(rule, buffers, hyperparameters, traits=traits, joins=True, into=into)
