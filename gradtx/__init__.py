"""Composable gradient transformations for JAX."""

from typing import TYPE_CHECKING, NoReturn

from gradtx.aliases import OptState, Params, Updates, for_optax_name
from gradtx.arguments.checks import ScalarOrSchedule, Schedule
from gradtx.core.combinators import along, chain, fork, identity, masked, named
from gradtx.core.declarations import (
    Buffer,
    Hyperparameter,
    Keyword,
    LayerIndex,
    RandomKey,
    Recomputed,
    Scalar,
    Statistic,
)
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.pieces import join, leafwise
from gradtx.core.wrapper import Runner, Wrapper
from gradtx.matrices.axes import MatrixAxes
from gradtx.numerics.apply import apply_updates
from gradtx.numerics.shards import global_norm
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    inverse_sqrt_schedule,
    inverse_time_schedule,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    step_decay_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from gradtx.selectors import all_but, leaves_where
from gradtx.wrappers.accumulation import accumulate
from gradtx.wrappers.basis import in_basis
from gradtx.wrappers.caution import cautious
from gradtx.wrappers.compression import compress, stochastic_rounding
from gradtx.wrappers.devices import in_shard_map
from gradtx.wrappers.groups import freeze, partition
from gradtx.wrappers.guards import dynamic_loss_scale, skip_nonfinite, skip_spikes
from gradtx.wrappers.hyperparameters import inject_hyperparams, set_hyperparams
from gradtx.wrappers.packing import packed
from gradtx.wrappers.spreading import shard_state

# isort: split
# What follows is written with the names above.
from gradtx.backward.trainer import update_in_backward
from gradtx.optimizers.adam_variants import (
    adabelief,
    adamax,
    adamaxw,
    adan,
    ademamix,
    adopt,
    laprop,
    radam,
    yogi,
)
from gradtx.optimizers.classic import adagrad, adam, adamw, amsgrad, nadam, nadamw, rmsprop, sgd
from gradtx.optimizers.layerwise import adafactor, fromage, lamb, lars, novograd, sm3
from gradtx.optimizers.matrix import dion3, muon, shampoo, soap
from gradtx.optimizers.perturbed import noisy_sgd, optimistic_adam_v2, optimistic_gradient_descent
from gradtx.optimizers.quasi_newton import lbfgs, ssbroyden
from gradtx.optimizers.self_tuning import adadelta, polyak_sgd, prodigy
from gradtx.optimizers.signs import lion, rprop, sign_sgd, signum
from gradtx.scaling.coordinates import coordinate_check
from gradtx.scaling.roles import roles
from gradtx.scaling.transfer import transfer
from gradtx.state.continuing import carry_over, from_optax, to_optax
from gradtx.state.description import describe
from gradtx.state.evaluation import eval_params, value_and_grad_from_state
from gradtx.state.metrics import metrics
from gradtx.training.batching import batches
from gradtx.training.diagnostics import find_spikes, gradient_noise
from gradtx.training.fitting import compare, fit, minimize
from gradtx.training.rate_finder import find_learning_rate
from gradtx.training.runs import Run
from gradtx.training.sweeps import sweep
from gradtx.transforms.adaptive import ema, scale_by_adam, scale_by_rms, scale_by_rss
from gradtx.transforms.averaging import average_params, lookahead, schedule_free
from gradtx.transforms.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_recent_norm,
)
from gradtx.transforms.corrections import bias_correction, nesterov_correction
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.factored import scale_by_factored_rms
from gradtx.transforms.kronecker import in_eigenbasis, scale_by_shampoo
from gradtx.transforms.moments import (
    difference,
    divide_by_root,
    momentum,
    running_maximum,
    second_moment,
    sum_of_squares,
    trace,
)
from gradtx.transforms.monitoring import monitor
from gradtx.transforms.noise import add_noise, centralize
from gradtx.transforms.orthogonal import orthogonalize
from gradtx.transforms.projection import project_onto_ball, project_onto_box
from gradtx.transforms.rows import normalize_rows
from gradtx.transforms.scaling import (
    graft,
    scale,
    scale_by_layer,
    scale_by_learning_rate,
    scale_by_param_block_rms,
    scale_by_path,
    scale_by_schedule,
    scale_by_sign,
    scale_by_trust_ratio,
    set_to_zero,
)
from gradtx.transforms.step_sizes import reduce_on_plateau

# isort: split
from gradtx import contrib, extend, plots

__all__ = [
    # The pair and the algebra
    "GradientTransformation",
    "apply_updates",
    "chain",
    "fork",
    "along",
    "masked",
    "named",
    "identity",
    "global_norm",
    "leaves_where",
    "all_but",
    # Writing your own
    "leafwise",
    "join",
    "in_basis",
    "piece",
    "Buffer",
    "Scalar",
    "Hyperparameter",
    "Statistic",
    "Keyword",
    "RandomKey",
    "MatrixAxes",
    "LayerIndex",
    "Recomputed",
    "Wrapper",
    "Runner",
    # Pieces
    "momentum",
    "trace",
    "second_moment",
    "sum_of_squares",
    "running_maximum",
    "difference",
    "bias_correction",
    "nesterov_correction",
    "divide_by_root",
    "ema",
    "scale_by_rss",
    "scale_by_rms",
    "scale_by_adam",
    "scale_by_factored_rms",
    "scale",
    "scale_by_schedule",
    "scale_by_learning_rate",
    "scale_by_path",
    "scale_by_layer",
    "scale_by_sign",
    "scale_by_trust_ratio",
    "scale_by_param_block_rms",
    "graft",
    "set_to_zero",
    "add_decayed_weights",
    "clip",
    "clip_by_global_norm",
    "clip_by_recent_norm",
    "clip_by_block_rms",
    "adaptive_grad_clip",
    "add_noise",
    "centralize",
    "project_onto_box",
    "project_onto_ball",
    "reduce_on_plateau",
    "orthogonalize",
    "normalize_rows",
    "in_eigenbasis",
    "scale_by_shampoo",
    # Optimizers
    "sgd",
    "adagrad",
    "rmsprop",
    "adam",
    "adamw",
    "nadam",
    "nadamw",
    "amsgrad",
    "adamax",
    "adamaxw",
    "adabelief",
    "radam",
    "yogi",
    "adan",
    "ademamix",
    "adopt",
    "laprop",
    "lamb",
    "lars",
    "fromage",
    "novograd",
    "adafactor",
    "sm3",
    "sign_sgd",
    "signum",
    "lion",
    "rprop",
    "adadelta",
    "polyak_sgd",
    "prodigy",
    "noisy_sgd",
    "optimistic_gradient_descent",
    "optimistic_adam_v2",
    "muon",
    "dion3",
    "soap",
    "shampoo",
    "lbfgs",
    "ssbroyden",
    "value_and_grad_from_state",
    # Wrappers
    "partition",
    "freeze",
    "accumulate",
    "skip_nonfinite",
    "skip_spikes",
    "dynamic_loss_scale",
    "inject_hyperparams",
    "set_hyperparams",
    "average_params",
    "lookahead",
    "schedule_free",
    "eval_params",
    "cautious",
    "compress",
    "stochastic_rounding",
    "packed",
    "in_shard_map",
    "shard_state",
    "monitor",
    # Schedules
    "constant_schedule",
    "linear_schedule",
    "polynomial_schedule",
    "exponential_decay",
    "step_decay_schedule",
    "inverse_time_schedule",
    "inverse_sqrt_schedule",
    "cosine_decay_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "linear_onecycle_schedule",
    "cosine_onecycle_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "sgdr_schedule",
    "join_schedules",
    # State
    "metrics",
    "describe",
    "carry_over",
    "from_optax",
    "to_optax",
    # Training
    "batches",
    "fit",
    "minimize",
    "compare",
    "update_in_backward",
    "Run",
    "sweep",
    "find_learning_rate",
    "find_spikes",
    "gradient_noise",
    # From a small model to a large one
    "roles",
    "transfer",
    "coordinate_check",
    # Types
    "Params",
    "Updates",
    "OptState",
    "Schedule",
    "ScalarOrSchedule",
    # Modules
    "plots",
    "contrib",
    "extend",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(for_optax_name(name))
