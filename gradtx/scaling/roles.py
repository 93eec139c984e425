"""Each parameter's role, from the ways in which the traced loss uses it."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr

from gradtx import trees
from gradtx.arguments.calls import Function
from gradtx.arguments.glossary import documented
from gradtx.backward.outline import outlined
from gradtx.matrices.axes import fitted
from gradtx.matrices.roles import Kind, Role, Roles
from gradtx.scaling.reader import Reader, Use, reached
from gradtx.selectors import Selector, Tree
from gradtx.trees import PyTree

_KINDS = ("embedding", "input", "hidden", "head", "vector")


def traced(
    loss: Function, params: PyTree, args: Sequence[PyTree]
) -> tuple[Jaxpr, dict[str, Any], list[Any]]:
    """The loss's program, and its arguments: first the parameters by path, and then the rest."""
    params = trees.read(params)
    floats = {
        path: x
        for path, x in trees.present(params).items()
        if hasattr(x, "dtype") and jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)
    }
    others, rebuild = outlined((trees.replace(params, dict.fromkeys(floats)), args))

    def flat(values: list[jax.Array], others: list[jax.Array]) -> PyTree:
        rest, args = rebuild(others)
        given = trees.present(rest) | dict(zip(floats, values, strict=True))
        return outlined(loss(trees.replace(params, given), *args))[0]

    return jax.make_jaxpr(flat)([*floats.values()], others), floats, others


class _Order:
    """Where each layer stands among the others."""

    def __init__(self, reader: Reader) -> None:
        children = collections.defaultdict(list)
        for node, parents in enumerate(reader.parents):
            for parent in parents:
                children[parent].append(node)
        inputs = [node for node in reader.layers.values() if node is not None]
        self.follows = reached(children, reader.layers)
        self.precedes = reached(reader.parents, inputs)
        self.chooses = reached(reader.parents, reader.choices, reader.layers.keys())
        later = (node for node, source in reader.layers.items() if source in self.follows)
        self.is_deep = reached(children, later)

    def kind(self, use: Use) -> Kind:
        if use.node not in self.precedes or use.node in self.chooses:  # a router is a head too
            return "head"
        return "hidden" if use.source in self.follows else "input"


def _role(shape: tuple[int, ...], uses: list[Use], order: _Order, ends_branch: bool) -> Role:
    if not uses:
        return Role("unused", shape)
    by_kind = {
        how: [x for x in uses if x.how == how] for how in ("lookup", "product", "unread", "added")
    }
    use = next((each[0] for each in by_kind.values() if each), uses[0])
    layers, experts = use.view.layers, use.view.experts - use.view.layers
    inputs, outputs = use.inputs, use.outputs
    # Outputs on both sides of the inputs, as in (experts, in, out), are separate matrices.
    if use.how == "product" and max(outputs, default=0) > min(inputs):
        experts |= {axis for axis in outputs if axis < min(inputs)}
        outputs -= experts
    own = [axis for axis, size in enumerate(shape) if size > 1 and axis not in layers | experts]
    stacks = tuple(sorted(experts)), tuple(sorted(layers))
    vector = Role("vector", shape, (), (), *stacks, ends_branch=ends_branch)
    if use.how == "added" and use.source not in order.is_deep:  # a table of positions
        return Role("embedding", shape, tuple(own[:-1]), tuple(own[-1:]), *stacks)
    if use.how not in ("lookup", "product"):
        return vector._replace(kind="unknown", why=use.note) if use.note and own[1:] else vector
    if inputs & outputs or (inputs | outputs) & (use.view.layers | use.view.experts):
        return vector._replace(kind="unknown", why="is reshaped so that one axis has two roles")
    role = vector._replace(inputs=tuple(sorted(inputs)), outputs=tuple(sorted(outputs)))
    kinds = {order.kind(each) for each in by_kind["product"]}
    if use.how == "lookup":
        return role._replace(kind="embedding", is_tied=bool(kinds)) if outputs else vector
    kind = "hidden" if len(kinds) > 1 else kinds.pop()
    is_thin = min(math.prod(shape[axis] for axis in side) for side in (inputs, outputs)) == 1
    if kind == "hidden":
        return vector if is_thin else role._replace(kind=kind)
    return role._replace(kind=kind, ends_branch=False)


def _told(path: str, role: Role, said: Any) -> Role:
    parts: Any = (said,) if isinstance(said, str) else said
    kind, *axes = parts
    if kind not in _KINDS:
        raise ValueError(f"A role is one of {_KINDS}, but {path!r} got {kind!r}.")
    if kind == "vector":
        return role._replace(kind=kind, inputs=(), outputs=(), why="")
    if not axes and not role.inputs:
        raise ValueError(f"{path!r} needs its axes too: ({kind!r}, input axes, output axes).")
    rank, sides = len(role.shape), fitted(path, tuple(axes) or role[2:4], role.shape)
    inputs, outputs = (tuple(axis + rank for axis in side) for side in sides[:2])
    rest = [axis for axis in range(rank) if axis not in inputs + outputs]
    layers, experts = (tuple(a for a in rest if (a in role.layers) == x) for x in (True, False))
    return Role(kind, role.shape, inputs, outputs, experts, layers, ends_branch=role.ends_branch)


@documented
def roles(
    loss: Function, params: PyTree, *args: PyTree, known: Mapping[Selector, Any] | None = None
) -> Roles:
    """Reads what each parameter is from how the loss uses it. Names play no part, and nothing runs.

    A parameter is an "embedding", the "input" layer, a "hidden" matrix, a "head" or a "vector". The
    result prints as a table. Its `embeddings`, `inputs`, `hidden`, `heads` and `vectors` are
    selectors, and so is `matrices`, which is all but embeddings and vectors. The matrix methods and
    `transfer` take it as `roles=`.

    Args:
        loss: `loss(params, *args)`.
        params: The parameters, or their shapes from `jax.eval_shape`.
        *args: Its other arguments, such as a batch. Shapes are enough here too.
        known: For what the loss does not show, as when a weight goes into a custom kernel: a dict
            from a selector to a role, or to `(role, input axes, output axes)`.

    Examples:
        >>> def loss(p, tokens):
        ...     return (jnp.tanh(p["a"][tokens] @ p["b"] + p["c"]) @ p["d"].T).mean()
        >>> shapes = {"a": (9, 4), "b": (4, 6), "c": (6,), "d": (9, 6)}
        >>> params = {name: jnp.ones(shape) for name, shape in shapes.items()}
        >>> gradtx.roles(loss, params, jnp.arange(3))
        path  shape   role       inputs  outputs
        a     (9, 4)  embedding  0       1
        b     (4, 6)  hidden     0       1
        c     (6,)    vector
        d     (9, 6)  head       1       0
    """
    jaxpr, floats, _ = traced(loss, params, args)
    order = _Order(reader := Reader(jaxpr, list(floats)))
    rows = {
        path: _role(x.shape, reader.uses[path], order, path in reader.branch_ends)
        for path, x in floats.items()
    }
    for selector, said in reversed(list((known or {}).items())):
        chosen = Tree(params).select(selector) & rows.keys()
        rows |= {path: _told(path, rows[path], said) for path in chosen}
    return Roles(rows)
