"""Optax's modules, seen with switched constructors in the places of its own."""

import functools
import inspect
import sys
import types

import optax

import gradtx
from gradtx.arguments.calls import Call, Function
from gradtx.core.pair import GradientTransformation
from gradtx.optax import containers, gates, natives, pair
from gradtx.optax.computed import Computed
from gradtx.optax.parts import Part
from gradtx.schedules import CalledSchedule

_PAIRS = optax.GradientTransformation, optax.GradientTransformationExtraArgs
_UNANNOTATED = ("scale_by_factored_rms", "dog", "dowg")
# These run a function of the user's, which has to see what it would in Optax.
_LEFT_ALONE = ("stateless", "stateless_with_tree_map", "with_extra_args_support")


def _returned(function: object) -> object:
    """The annotation of a function's result."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.get_annotations(function).get("return") if inspect.isfunction(function) else None


def _part(name: str, original: Function, call: Call) -> Part:
    if name == "apply_if_finite":
        return gates.Guarded(**call.arguments)
    if name in containers.ARRANGERS:
        return containers.Container(original, call, containers.ARRANGERS[name])
    if name in natives.NATIVES:
        return Computed(original, call, name)
    return containers.HandedThrough(original, call)


def _standing_in(module: str, name: str, original: Function) -> Function:
    @functools.wraps(original)
    def construct(*args: object, **kwargs: object) -> GradientTransformation | CalledSchedule:
        call = Call(construct, args, kwargs, checks=False)
        if _returned(original) != optax.Schedule:
            return pair.switched(call, _part(name, original, call))
        return CalledSchedule(call, original(*call.args, **call.kwargs))  # so that it pickles

    construct.__module__, construct.__name__, construct.__qualname__ = (
        f"gradtx.{module}",
        name,
        name,
    )
    return construct


def _replacements() -> dict[int, object]:
    """By the identity of Optax's object, since most have several names."""
    own = {"MultiSteps": gates.MultiSteps, "inject_hyperparams": containers.inject_hyperparams}
    own |= {"apply_updates": pair.apply_updates, "global_norm": gradtx.global_norm}
    found: dict[int, object] = {id(getattr(optax, name)): x for name, x in own.items()}
    for module in (optax, optax.contrib, optax.schedules, optax.transforms):
        for name, x in vars(module).items():
            is_wanted = name in _UNANNOTATED or _returned(x) in (*_PAIRS, optax.Schedule)
            if is_wanted and name not in _LEFT_ALONE:
                found.setdefault(id(x), _standing_in(module.__name__, name, x))
    return found


_REPLACEMENTS = _replacements()


def seen(original: types.ModuleType, name: str) -> object:
    """What the stand-in of one of Optax's modules has under `name`."""
    if name.startswith("__") and name not in ("__all__", "__version__"):
        raise AttributeError(name)
    x = getattr(original, name)
    if isinstance(x, types.ModuleType):
        return sys.modules.get(f"gradtx.{x.__name__}", x)
    return _REPLACEMENTS.get(id(x), x)


def add_submodules() -> None:
    """Makes `import gradtx.optax.losses` and the like work, for each module that Optax loads."""
    for name, original in list(sys.modules.items()):
        if name.startswith("optax."):
            module = sys.modules[f"gradtx.{name}"] = types.ModuleType(
                f"gradtx.{name}", original.__doc__
            )
            vars(module).update(
                __getattr__=functools.partial(seen, original), __dir__=original.__dir__, __path__=[]
            )
