"""Continuing a run with another transformation, in another layout, or after Optax began it."""

from collections.abc import Iterable, Mapping
from typing import Literal

import jax
lazy import optax

from gradtx import trees
from gradtx.arguments.checks import STEPS
from gradtx.arguments.glossary import documented
from gradtx.core import driver
from gradtx.core.pair import GradientTransformation, Init, stage_of
from gradtx.selectors import Tree
from gradtx.state.formats import unwrapped, with_native_stages
from gradtx.state.optax_states import Pairing
from gradtx.state.transfer import moved
from gradtx.storage.keys import MASTER
from gradtx.storage.layouts import refilled
from gradtx.storage.store import checked_state
from gradtx.trees import PyTree

type OptaxPair = optax.GradientTransformationExtraArgs  # an alias, so that `help` imports nothing


@documented
def carry_over(
    state: PyTree,
    tx: GradientTransformation,
    params: PyTree,
    *,
    drop: bool | str | Iterable[str] = False,
    rename: Mapping[str, str] | None = None,
    hyperparams: Literal["saved", "new"] | None = None,
) -> PyTree:
    """Continues a run with another transformation: returns a state for `tx` that holds `state`.

    New stages and new parameters start fresh. Buffers convert between float32, compressed and
    packed layouts, and follow their parameter into or out of a group. Whatever `tx` has no place
    for is listed in an error, so that nothing is lost unnoticed.

    Args:
        state: The old state. It may be a checkpoint that was restored with no target, or one that
            an earlier version of gradtx saved. If `tx` is from `gradtx.optax`, it may be Optax's.
        tx: The new transformation.
        drop: True lets go of whatever has no place. Or give the keys, or globs, that may go.
        rename: A dict from a key of the old state to the key that means the same in the new one.
        hyperparams: Needed if `inject_hyperparams` has other values in `tx` than in `state`:
            "saved" keeps those of the state, and "new" takes those of `tx`.

    Examples:
        >>> params = jnp.ones(3)
        >>> old = gradtx.adam(1e-3)
        >>> _, state = old.update(params, old.init(params))
        >>> new = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-4))
        >>> gradtx.carry_over(state, new, params)["m/momentum"]
        Array([0.1, 0.1, 0.1], dtype=float32)
    """
    if hyperparams not in ("saved", "new", None):
        raise ValueError(f"hyperparams must be 'saved' or 'new', but got {hyperparams!r}.")
    if (
        not (is_native := type(tx.init) is Init)
        and (same := refilled(tx.init(params), state)) is not None
    ):
        return same
    stage = stage_of(tx)
    root, fresh = (
        driver.root_scope(stage, Tree(trees.arrays_only(params))),
        driver.init(stage, params),
    )
    saved = unwrapped(state)
    if not is_native and not (isinstance(saved, Mapping) and MASTER in saved):
        saved = Pairing(root, fresh, state).as_gradtx(None)
    saved = with_native_stages(checked_state(saved), root, fresh)
    if is_native:
        return moved(saved, root, fresh, drop, rename or {}, hyperparams)
    pairing = Pairing(root, fresh, tx.init(params))
    saved = pairing.without_schedules(saved)
    return pairing.as_optax(moved(saved, root, fresh, drop, rename or {}, hyperparams or "saved"))


@documented
def from_optax(
    optax_state: PyTree, tx: GradientTransformation, params: PyTree, step: int | None = None
) -> PyTree:
    """Continues a run that Optax began: returns the state for `tx` that matches Optax's.

    It knows every optimizer that `gradtx.optax` computes, and Prodigy, the schedule-free ones and
    `reduce_on_plateau`, also inside Optax's usual wrappers. Whatever it cannot place is named in
    an error.

    Args:
        optax_state: The state, as Optax made it or as a checkpoint restored it with no target.
        tx: The same optimizer, built from gradtx.
        step: The number of steps so far. It is needed if the Optax state has no count, as with SGD
            at a constant learning rate, and `tx` has a schedule.

    Examples:
        >>> import optax
        >>> _, state = optax.adam(1e-3).update(2.0, optax.adam(1e-3).init(jnp.ones(())))
        >>> round(float(gradtx.from_optax(state, gradtx.adam(1e-3), 1.0)["m/momentum"]), 4)
        0.2
    """
    stage = stage_of(tx)
    root = driver.root_scope(stage, Tree(trees.arrays_only(params)))
    shapes = jax.eval_shape(lambda: driver.init(stage, params))
    given = None if step is None else STEPS.check("step", step)
    if type(tx.init) is not Init:
        return carry_over(optax_state, tx, params)
    return carry_over(
        Pairing(root, shapes, optax_state).as_gradtx(given), tx, params, hyperparams="saved"
    )


@documented
def to_optax(tx: GradientTransformation) -> OptaxPair:
    """Returns `tx` as Optax's own class, for code that checks the type, as NumPyro does.

    Optax's wrappers also forward keywords such as `value=` only to that class.

    Args:
        tx: Any gradtx transformation.

    Examples:
        >>> import optax
        >>> isinstance(gradtx.to_optax(gradtx.adam(1e-3)), optax.GradientTransformation)
        True
    """
    return optax.GradientTransformationExtraArgs(*tx)
