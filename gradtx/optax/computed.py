"""An Optax optimizer that gradtx computes. Its state is converted both ways while tracing."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from gradtx import trees
from gradtx.arguments.calls import Call, Function, signature
from gradtx.core import driver
from gradtx.core.context import next_step
from gradtx.core.gate import Gate
from gradtx.core.pair import GradientTransformation, stage_of
from gradtx.core.stage import Stage, Trait
from gradtx.numerics import placement, xla
from gradtx.optax import natives
from gradtx.optax.containers import HandedThrough
from gradtx.optax.parts import Setting, is_bfloat16, rounded_like, widened
from gradtx.selectors import Tree
from gradtx.state.optax_fields import COUNTS, Links, nodes, replaced
from gradtx.storage.codecs import format_with_scales
from gradtx.storage.keys import MASTER, STEP
from gradtx.storage.leaves import Condition, hold
from gradtx.storage.store import Store
from gradtx.trees import PyTree

type Fixed = tuple[tuple[str, PyTree], ...]  # arguments by name, all hashable

_MASKS = ("mask", "weight_decay_mask", "trust_ratio_mask")
_DTYPES = ("mu_dtype", "accumulator_dtype", "dtype_momentum")  # the state already has them
_AXES = "muon_weight_dimension_numbers"
# The arguments that Optax takes as schedules, with the class in which each counts its steps.
_CLOCKS = dict.fromkeys(
    ["weight_decay", "weight_decay_rate", "adam_weight_decay"], "WeightDecaySchedule"
)
_CLOCKS |= dict.fromkeys(
    ["learning_rate", "adam_learning_rate", "step_size_fn"], "ScaleByScheduleState"
)


class Computed(HandedThrough):
    """Whatever gradtx would refuse or do differently is left to Optax's own code."""

    def __init__(self, constructor: Function, call: Call, name: str) -> None:
        super().__init__(constructor, call)
        self.name, rate = (
            name,
            call.arguments.get("step_size", call.arguments.get("step_size_fn", 0)),
        )
        self.makes_step |= (
            name in ("adafactor", "polyak_sgd") or not isinstance(rate, int | float) or rate < 0
        )

    def _arguments(self) -> dict[str, PyTree]:
        """Those that the native constructor takes. The others have to be at their defaults."""
        known, usual = (
            signature(natives.NATIVES[self.name]).parameters,
            signature(self.constructor).parameters,
        )
        given = {n: x for n, x in self.call.arguments.items() if n not in _DTYPES}
        if self.name == "muon" and given["adam_learning_rate"] is None:
            given["adam_learning_rate"] = given["learning_rate"]
        for name in given.keys() - known.keys() - {_AXES}:
            if (x := given.pop(name)) is not usual[name].default and x != usual[name].default:
                raise TypeError(f"gradtx has no {name}.")
        return {n: x for n, x in given.items() if not (callable(x) and x is usual[n].default)}

    def twin(self) -> GradientTransformation:
        if self.name not in natives.TWINS:
            return super().twin()
        arguments = self._arguments() | {
            n: x for n, x in self.call.arguments.items() if n in _DTYPES
        }
        if self.children:
            arguments["base_optimizer"] = self.children[0].twin_or_itself()
        if self.name == "muon":
            arguments[_AXES] = functools.partial(_axes, arguments[_AXES])
            if (mask := arguments["weight_decay_mask"]) is not None:
                arguments["weight_decay_mask"] = lambda tree: _selector(_chosen(mask, tree))(tree)
        return natives.TWINS[self.name](**arguments)  # type: ignore[no-any-return]

    def _split(self, state: PyTree, tree: PyTree) -> tuple[Fixed, dict[str, PyTree]]:
        """The arguments that are compiled in, and the values that may change from call to call."""
        fixed, values = dict[str, PyTree](), {}
        for name, x in self._arguments().items():
            if name == _AXES:
                fixed[name] = _axes(x, tree)
            elif name in _MASKS:
                fixed[name] = None if x is None else _chosen(x, tree)
            elif callable(x):
                own = (n for n in nodes(state) if ("adam" in n.place) == name.startswith("adam_"))
                if not (clock := next((n for n in own if n.kind == _CLOCKS.get(name)), None)):
                    raise TypeError(f"{name} has no count of its own.")
                values[name] = x(clock.count)
            elif isinstance(x, jax.Array) or (name.endswith("learning_rate") and x is not None):
                values[name] = x
            else:
                fixed[name] = _hashable(x)
        return tuple(fixed.items()), values

    def _applies(self, storage: str | None, *given: PyTree) -> bool:
        is_wanted = storage or self.name not in natives.ONLY_COMPRESSED
        leaves = jax.tree.leaves(given)
        is_usual = all(
            trees.is_trainable(x) or (hasattr(x, "dtype") and x.dtype == jax.dtypes.float0)
            for x in leaves
        )
        return bool(is_wanted and leaves and is_usual and self.name not in natives.NOT_COMPUTED)

    def init(self, params: PyTree, setting: Setting) -> PyTree:
        if not setting.storage or not self._applies(setting.storage, params):
            return self.plain.init(params)

        def compressed(params: PyTree) -> PyTree:
            state = self.plain.init(params)
            try:
                fixed, values = self._split(state, params)
                stage = _native(self.name, fixed, values, setting.storage)
            except ValueError, TypeError:
                return state
            links = Links(driver.root_scope(stage, Tree(params)), list(nodes(state)))
            return replaced(state, links.changes(driver.init(stage, params)))

        # Compiled, so that Optax's own buffers are never made.
        return placement.beside(jax.jit(compressed)(params), jax.tree.leaves(params)[0])

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree,
        setting: Setting,
        extra: Mapping[str, PyTree],
    ) -> tuple[PyTree, PyTree]:
        if self._applies(setting.storage, updates) and (
            setting.storage
            or not _has_dtype_of_its_own(state, updates if params is None else params)
        ):
            try:
                fixed, values = self._split(state, updates)
                trained = trees.arrays_only(params)
                options = self.name, fixed, setting.storage, setting.is_rare
                return _update(  # type: ignore[no-any-return]
                    *options, values, updates, state, trained, setting.is_open, setting.seed
                )
            except ValueError, TypeError:
                if any(map(format_with_scales, jax.tree.leaves(state))):
                    raise
        return super().update(updates, state, params, setting, extra)


def _has_dtype_of_its_own(state: PyTree, params: PyTree) -> bool:
    """Whether a buffer is float16, or was asked to be narrower than the parameters."""

    def dtypes(tree: PyTree) -> set[np.dtype]:
        return {jax.typeof(x).dtype for x in jax.tree.leaves(tree) if trees.is_trainable(x)}

    kept = dtypes([node.fields[name] for node in nodes(state) for name in node.buffers])
    least = min((each.itemsize for each in dtypes(params)), default=0)
    return any(x.itemsize < least or (x.itemsize < 4 and x != jnp.bfloat16) for x in kept)


def _hashable(x: PyTree) -> PyTree:
    x = x.tolist() if isinstance(x, np.ndarray) else x
    return tuple(map(_hashable, x)) if isinstance(x, list | tuple) else x


def _spread(labels: PyTree, tree: PyTree, is_label: Function) -> dict[str, PyTree]:
    """Each parameter's label by path, from a prefix tree or a function that returns one."""
    leaves = jax.tree.leaves(labels)
    labels = labels(tree) if leaves and all(map(callable, leaves)) else labels
    structure: PyTree
    own, structure = jax.tree.flatten(labels, is_leaf=is_label)
    each = [
        x
        for x, part in zip(own, structure.flatten_up_to(tree), strict=True)
        for _ in jax.tree.leaves(part)
    ]
    return dict(zip(trees.present(tree), each, strict=True))


def _chosen(mask: PyTree, tree: PyTree) -> frozenset[str]:
    return frozenset(path for path, x in _spread(mask, tree, lambda _: False).items() if x)


def _selector(paths: frozenset[str]) -> Function:
    return lambda tree: trees.replace(tree, {path: path in paths for path in trees.present(tree)})


def _axes(numbers: PyTree, tree: PyTree) -> frozendict[str, PyTree]:
    """For each parameter, Muon's `(input axes, output axes)`, or `None` if it goes to Adam."""
    if numbers is None:
        return frozendict(
            {p: (0, 1) if np.ndim(x) == 2 else None for p, x in trees.present(tree).items()}
        )
    specs = _spread(
        numbers, tree, lambda x: x is None or isinstance(x, optax.contrib.MuonDimensionNumbers)
    )
    return frozendict({path: _hashable(x) for path, x in specs.items()})


def _native(name: str, fixed: Fixed, values: Mapping[str, PyTree], storage: str | None) -> Stage:
    arguments = {n: _selector(x) if isinstance(x, frozenset) else x for n, x in fixed} | dict(
        values
    )
    if (axes := arguments.get(_AXES)) is not None:
        arguments[_AXES] = lambda tree: axes
    tx = natives.NATIVES[name](**arguments)
    return stage_of(gradtx.compress(tx, storage) if storage else tx)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _update(
    name: str,
    fixed: Fixed,
    storage: str | None,
    is_rare: bool,
    values: Mapping[str, PyTree],
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    is_open: Condition,
    seed: jax.Array,
) -> tuple[PyTree, PyTree]:
    if any(map(jnp.ndim, values.values())):
        raise TypeError("gradtx takes scalars only.")
    has_bfloat16 = any(map(is_bfloat16, jax.tree.leaves(state)))
    stage = _native(name, fixed, values, storage or ("bfloat16" if has_bfloat16 else None))
    tree, given, found = (
        Tree(updates if params is None else params),
        trees.flatten(updates),
        list(nodes(state)),
    )
    links = Links(root := driver.root_scope(stage, tree), found)
    if any(links.missing()) or any(
        trees.has_gradient(x) and p not in root.leaves for p, x in given.items()
    ):
        raise ValueError("The gradients, the state and the parameters do not match.")
    step = next((x.count for x in found if x.count is not None), jnp.int32(1))
    old = links.entries(step) | {STEP: jnp.asarray(step, jnp.int32), MASTER: None}
    wide = {}  # the buffers that gradtx would not compress, and so are rounded here
    for scope in links.scopes:
        old |= {
            scope.key(n): jnp.zeros((), scope.dtype)
            for n, x in scope.stage.scalars.items()
            if x.shared
        }
        # As real arrays, since a GPU merges the kernels of leaves that read the same one.
        counts = (scope.scalar_key(n) for n, x in scope.stage.scalars.items() if not x.shared)
        old |= {key: xla.ahead(old[key]) for key in counts}
        for own, buffer in scope.stage.buffers.items():
            if scope.compression.allowed(buffer.fewest_bits) == "float32":
                wide[scope.key(own)] = widened(old[scope.key(own)])

    def run(is_open: Condition) -> tuple[PyTree, PyTree]:
        store = Store(old | wide)
        deltas, _ = driver.advance(
            stage, tree, given, store, params is not None, {}, Gate(is_open), seed
        )
        new = store.finish()
        new |= rounded_like({key: new[key] for key in wide}, {key: old[key] for key in wide}, seed)
        changes = links.changes(new)
        for node in found:
            counts = {n: next_step(node.fields[n]) for n in COUNTS if n in node.fields}
            counts |= {n: jnp.array(False) for n in ["is_initial_step"] if n in node.fields}
            changes |= {
                (*node.place, n): hold(is_open, x, node.fields[n]) for n, x in counts.items()
            }
        rest = {
            p: jnp.zeros_like(tree.leaves[p], bool if params is None else None)
            for p, x in trees.present(updates).items()
            if p not in deltas
        }
        typed = {
            p: placement.conform(x, placement.widen(placement.on_device(tree.leaves[p])))
            for p, x in deltas.items()
        }
        return trees.replace(updates, typed | rest), replaced(state, changes)

    if is_rare and Trait.COSTLY in stage.traits and not placement.by_layer.value:
        nothing = jax.tree.map(jnp.zeros_like, (lazy := jax.jit(lambda: run(None))).eval_shape()[0])
        return jax.lax.cond(is_open, lazy, lambda: (nothing, state))  # type: ignore[no-any-return]
    return run(is_open)
