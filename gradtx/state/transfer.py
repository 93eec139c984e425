"""Continuing a run with another transformation, another layout, or from Optax."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core import driver, layouts, trees
from gradtx.core.checks import STEPS
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.rules import Rule
from gradtx.core.stage import Context, State, Tree
from gradtx.core.trees import Leaves, PyTree
from gradtx.state.metrics import metrics
from gradtx.transforms.moments import log_decay

_OPTAX_BUFFERS = {
    "mu": "momentum",
    "ema": "momentum",
    "nu": "second_moment",
    "nu_max": "maximum",
    "trace": "trace",
    "sum_of_squares": "sum_of_squares",
}


def _rules(tx: GradientTransformation, params: PyTree) -> Iterator[tuple[Rule, Context]]:
    stage = stage_of(tx)
    ctx = driver.root_context(stage, Tree(trees.arrays_only(params)), 0, {})
    return ((each, its_ctx) for each, its_ctx in stage.walk(ctx) if isinstance(each, Rule))


def _fill(new: State, found: dict[str, Leaves], params: PyTree) -> tuple[State, set[str]]:
    """`new` with the values in `found`, and the parameters that a shared buffer had none for."""
    leaves, filled, lacking = trees.flatten(params), dict(new), set()
    for key in found.keys() & new.keys():
        values = layouts.expand(new, key, leaves)
        for path, fresh in values.items():
            if path not in found[key]:
                lacking |= set() if key == "master" else set(trees.ancestors(path)) & leaves.keys()
            elif jnp.shape(found[key][path]) != fresh.shape:
                raise ValueError(
                    f"The old state's {key!r} has shape {jnp.shape(found[key][path])} at {path!r}, "
                    f"but the new one needs {fresh.shape}."
                )
        filled |= layouts.contract(new, key, values | found[key])
    return filled, lacking


def carry_over(state: State, tx: GradientTransformation, params: PyTree) -> State:
    """A state for `tx` that keeps, by name, all of `state` that it has a place for.

    New stages start fresh, and entries of removed ones are dropped. Buffers convert between
    float32, compressed and packed layouts. `state` may be a checkpoint restored with no target.

    >>> params = jnp.ones(3)
    >>> old = gradtx.adam(1e-3)
    >>> _, state = old.update(params, old.init(params))
    >>> new = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-4))
    >>> gradtx.carry_over(state, new, params)["m/momentum"]
    Array([0.1, 0.1, 0.1], dtype=float32)
    """
    new, leaves = tx.init(params), trees.flatten(params)
    _check_names(state, new)
    shared = [key for key in state if key in new and not layouts.is_companion(key)]
    found = {key: layouts.expand(state, key, leaves) for key in shared}
    filled, lacking = _fill(new, found, params)
    for rule, ctx in _rules(tx, params):
        for path in sorted(lacking & ctx.leaves.keys()) if rule.clock else ():
            if rule.clock_key(ctx, ctx.leaves[path].start) in found and int(state["step"]):
                raise ValueError(
                    f"Parameter {path!r} starts with empty moments, but would share the old "
                    "bias correction. Give it its own, with "
                    f"freeze(tx, {path!r}, until={int(state['step'])})."
                )
    return filled


def _check_names(old: State, new: State) -> None:
    for key in sorted((old.keys() ^ new.keys()) - {*metrics(old), *metrics(new)}):
        stem = re.sub(r"_\d+$", "", key)
        if ":from_" in key:
            if key in old and key.partition(":")[0] in new:
                raise ValueError(
                    f"The old state has {key!r}, for parameters unfrozen at that step. "
                    "Keep the same freeze(..., until=...) in the new transformation."
                )
        elif stem != key and stem in old and stem in new:
            raise ValueError(
                f"The two states have different numbers of {stem!r} entries, so it is not clear "
                "which is which. Wrap the added or removed stage in gradtx.named."
            )


def _optax_fields(node: Any) -> Iterator[tuple[str, Any]]:
    """The buffers and scalars of an Optax state, with their field names."""
    if hasattr(node, "_asdict"):
        for name, value in node._asdict().items():
            if name in _OPTAX_BUFFERS or trees.is_array(value):
                yield name, value
            elif "state" in name:
                yield from _optax_fields(value)
            elif any(jnp.ndim(x) for x in jax.tree.leaves(value)):
                yield name, value
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _optax_fields(child)


def from_optax(
    optax_state: Any, tx: GradientTransformation, params: PyTree, step: int | None = None
) -> State:
    """A state for `tx` that continues a run of Optax's Adam, AdamW, SGD, RMSProp or AdaGrad.

    `tx` must be the same optimizer. Give `step` if the Optax state has no count, as with SGD at a
    constant rate, and `tx` has a schedule.
    """
    sources: dict[str, Leaves] = {}
    counts = [0]
    for field, value in _optax_fields(optax_state):
        if field in _OPTAX_BUFFERS:
            known, arrays = sources.setdefault(_OPTAX_BUFFERS[field], {}), trees.present(value)
            if known.keys() & arrays.keys():
                raise ValueError(f"The Optax state has {field!r} twice for one parameter.")
            known |= arrays
        elif field == "count":
            counts.append(int(value))
        elif not trees.is_array(value) or jnp.ndim(value):
            raise ValueError(f"from_optax does not know the Optax state's {field!r}.")
    steps = max(counts) if step is None else STEPS.check("step", step)

    found, used = {"step": {trees.ROOT: jnp.int32(steps)}}, set()
    for rule, ctx in _rules(tx, params):
        for name in rule.initial:
            if missing := sorted(ctx.leaves.keys() - sources.get(name, {}).keys()):
                raise ValueError(
                    f"{rule} needs a {name} for {missing[0]!r}; Optax's state has none."
                )
            found[rule.key(ctx, name)] = sources.get(name, {})
            used.add(name)
        if rule.clock and rule.clock.name.endswith("bias_correction"):
            decay = rule.hyperparameters["decay"]
            past = jax.vmap(decay)(jnp.arange(steps)) if callable(decay) else decay
            log_product = jnp.sum(log_decay(past)) * (1 if callable(decay) else steps)
            found[rule.clock_key(ctx, 0)] = {trees.ROOT: log_product}
        elif rule.clock:
            found[rule.clock_key(ctx, 0)] = {trees.ROOT: jnp.int32(steps)}
    if unused := sources.keys() - used:
        raise ValueError(f"The Optax state has a {', '.join(sorted(unused))} that tx would drop.")
    return _fill(tx.init(params), found, params)[0]


def to_optax(tx: GradientTransformation) -> Any:
    """`tx` as Optax's own class, for code that checks the type or forwards keywords only to it."""
    import optax

    return optax.GradientTransformationExtraArgs(*tx)
