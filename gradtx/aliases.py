"""Type names for annotations, and the way from Optax's names to gradtx's."""

import re
from typing import Any

type Params = Any  # any pytree of arrays
type Updates = Any  # a pytree like the parameters
type OptState = dict[str, Any]

_SPELLINGS = {
    "multi_transform": "gradtx.partition(transforms, labels)",
    "MultiSteps": "gradtx.accumulate(tx, every)",
    "apply_every": "gradtx.accumulate(tx, every)",
    "apply_if_finite": "gradtx.skip_nonfinite(tx)",
    "skip_not_finite": "gradtx.skip_nonfinite(tx)",
    "skip_large_updates": "gradtx.skip_spikes(tx)",
    "named_chain": "gradtx.chain(gradtx.named(name, tx), ...)",
    "selective_transform": "gradtx.freeze(tx, where)",
    "flatten": "gradtx.packed(tx)",
    "GradientTransformationExtraArgs": "gradtx.GradientTransformation, which takes keywords",
    "with_extra_args_support": "gradtx.chain(tx)",
    "stateless_with_tree_map": "gradtx.leafwise(rule)",
    "keep_params_nonnegative": "gradtx.project_onto_box(lower=0.0)",
    "incremental_update": "gradtx.average_params(tx, decay), for an average of the parameters",
    "optimistic_adam": "gradtx.optimistic_adam_v2",
    "inject_stateful_hyperparams": "gradtx.inject_hyperparams",
    "MaskedNode": "None, which is what the state holds for a parameter that is left out",
    "LookaheadParams": "ordinary parameters, and gradtx.eval_params(state, params)",
    "schedule_free_eval_params": "gradtx.eval_params(state, params)",
    "schedule_free_adamw": "gradtx.schedule_free(base_optimizer, learning_rate)",
    "schedule_free_sgd": "gradtx.schedule_free(base_optimizer, learning_rate)",
}


def for_optax_name(name: str) -> str:
    """The message for a name that gradtx does not have."""
    hint = "If it is Optax's, as the losses and tree functions are,"
    if name in _SPELLINGS:
        hint = f"Here it is {_SPELLINGS[name]}. Or"
    elif re.fullmatch(r"[A-Z]\w+State", name):
        hint = "A state here is one dict, with keys such as 'm/momentum'. For Optax's class,"
    elif match := re.fullmatch(r"scale_by_(\w+)", name):
        hint = f"If gradtx has {match[1]}, that with a learning rate of 1 is its negative. Or"
    return (
        f"module 'gradtx' has no attribute {name!r}. {hint} write `import gradtx.optax as optax`, "
        "which has all of Optax's names."
    )
