"""The names of Optax's top level for which gradtx has its own."""

from typing import Any

import gradtx
from gradtx.optax import tree, wrappers
from gradtx.optax.installed import IS_INSTALLED
from gradtx.optax.pair import standing_in

_AS_THEY_ARE = """apply_updates global_norm Params Updates Schedule ScalarOrSchedule
constant_schedule cosine_decay_schedule cosine_onecycle_schedule exponential_decay join_schedules
linear_onecycle_schedule linear_schedule piecewise_constant_schedule piecewise_interpolate_schedule
polynomial_schedule sgdr_schedule warmup_constant_schedule warmup_cosine_decay_schedule
warmup_exponential_decay_schedule"""

_CONSTRUCTORS = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw amsgrad fromage
lamb lars lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent polyak_sgd radam
rmsprop sgd sign_sgd signum sm3 yogi
adaptive_grad_clip add_decayed_weights centralize chain clip clip_by_block_rms clip_by_global_norm
ema identity scale scale_by_adam scale_by_factored_rms scale_by_learning_rate
scale_by_param_block_rms scale_by_rms scale_by_rss scale_by_schedule scale_by_sign
scale_by_trust_ratio set_to_zero trace"""


def _adan(
    learning_rate: Any,
    b1: Any = 0.98,
    b2: Any = 0.92,
    b3: Any = 0.99,
    eps: Any = 1e-8,
    eps_root: Any = 1e-8,
    weight_decay: Any = 0.0,
    mask: Any = None,
) -> Any:
    """`gradtx.adan`, with the difference of gradients weighted by 1 - b2 as in Optax."""
    arguments = learning_rate, b1, b2, b3, eps, eps_root, weight_decay, mask
    return gradtx.adan(*arguments, difference_weight=1 - b2)


OWN: dict[str, Any] = {
    **{name: getattr(gradtx, name) for name in _AS_THEY_ARE.split()},
    **{name: standing_in(name, getattr(gradtx, name)) for name in _CONSTRUCTORS.split()},
    **{
        name: standing_in(name, getattr(wrappers, name))
        for name in ("apply_if_finite", "named_chain", "freeze", "selective_transform")
    },
    "masked": standing_in("masked", gradtx.masked, mask_compatible_extra_args=False),
    **{
        name: standing_in(name, gradtx.partition, mask_compatible_extra_args=False)
        for name in ("partition", "multi_transform")
    },
    "adan": standing_in("adan", _adan),
    "MultiSteps": wrappers.MultiSteps,
    "inject_hyperparams": wrappers.inject_hyperparams,
    "value_and_grad_from_state": wrappers.value_and_grad_from_state,
    "tree_map_params": tree.map_params,
    "OptState": Any,
}
if not IS_INSTALLED:
    OWN["GradientTransformation"] = gradtx.GradientTransformation
