"""`optax.tree`. The functions that look into a state know gradtx's too."""

from collections.abc import Callable
from typing import Any

import jax

from gradtx.core.stage import entry_name
from gradtx.optax.installed import handing_through, original
from gradtx.optax.state import (
    WRITABLE,
    State,
    fields_of,
    is_optax_state,
    missing,
    unwritable,
)
from gradtx.storage.store import entries_of


def _is_state(node: Any) -> bool:
    return isinstance(node, State) or (isinstance(node, dict) and {"step", "master"} <= node.keys())


def _states_in(tree: Any) -> list[Any]:
    return list(filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)))


def _on_states(function: Callable[..., Any], tree: Any, *more: Any) -> Any:
    """`tree`, with `function` applied to each gradtx state in it."""

    def visit(node: Any, *others: Any) -> Any:
        return function(node, *others) if _is_state(node) else others[0] if others else node

    return jax.tree.map(visit, tree, *more, is_leaf=_is_state)


def get_all_with_path(tree: Any, key: Any, filtering: Any = None) -> Any:
    """As in Optax. In a gradtx state, "count" is found once, and is the number of steps taken."""

    def readable(state: Any) -> Any:
        entries = entries_of(state)
        fields = fields_of(state)
        if key == "count":
            return fields["step"]
        if not any(key in x.get("hyperparams", ()) for x in fields.values() if type(x) is dict):
            fields |= {n: {key: x} for n, x in entries.items() if f"/{n}".endswith(f"/{key}")}
        return [_on_states(readable, x) for x in fields.values()]

    return original("tree.get_all_with_path")(_on_states(readable, tree), key, filtering)


def get(tree: Any, key: Any, default: Any = ..., filtering: Any = None) -> Any:
    """As in Optax, but if a gradtx state lacks `key` and there is no `default`, it is an error."""
    found = get_all_with_path(tree, key, filtering)
    if len(found) > 1:
        raise KeyError(f"Found multiple values for {key!r}. Choose one with filtering=.")
    if found or default is not ...:
        return found[0][1] if found else default
    for state in _states_in(tree):
        raise KeyError(missing(key, entries_of(state)))
    return None


def set(tree: Any, filtering: Any = None, /, **kwargs: Any) -> Any:
    """As in Optax, for hyperparameters, moments and the states of Optax stages."""

    def writable(state: Any) -> dict[str, Any]:
        fields = fields_of(state)
        own = {k: x for k, x in fields.items() if is_optax_state(x) or entry_name(k) in WRITABLE}
        for key in fields.keys() - own.keys():
            for name in fields[key].keys() & kwargs.keys():
                raise ValueError(unwritable(name, key))
        return own

    def written(state: Any, new: list[Any]) -> Any:
        values = (x if is_optax_state(x) else x[max(x, key=kwargs.__contains__)] for x in new)
        return type(state)(entries_of(state) | dict(zip(writable(state), values, strict=True)))

    if not _states_in(tree):
        return original("tree.set")(tree, filtering, **kwargs)
    shown = _on_states(lambda state: list(writable(state).values()), tree)
    return _on_states(written, tree, original("tree.set")(shown, filtering, **kwargs))


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Any,
    /,
    *rest: Any,
    transform_non_params: Callable[..., Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """As in Optax. The master copy counts as parameters, and where a buffer has `None` it stays."""

    def initial(placeholder: Any) -> Any:
        def whole(fresh: Any, real: Any) -> Any:
            entries = (
                dict.fromkeys(entries_of(real), 0) | entries_of(fresh) | {"master": placeholder}
            )
            return type(real)({key: entries[key] for key in entries_of(real)})

        return jax.tree.map(
            lambda x, real: whole(x, real) if _is_state(x) else x,
            getattr(initable, "init", initable)(placeholder),
            state,
            is_leaf=lambda x: _is_state(x) or type(x) is type(placeholder),
        )

    def is_gap(node: Any) -> bool:
        return node is None and not (is_leaf and is_leaf(node))

    return original("tree.map_params")(
        initial,
        lambda x, *others: None if is_gap(x) else f(x, *others),
        state,
        *rest,
        transform_non_params=transform_non_params
        and (lambda x: jax.tree.map(transform_non_params, x)),
        is_leaf=lambda node: node is None or bool(is_leaf and is_leaf(node)),
    )


__getattr__, __dir__ = handing_through("tree", {})
