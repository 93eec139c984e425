"""For each of Optax's constructors that gradtx can compute, the same in gradtx's words."""

import functools
from collections.abc import Mapping

import gradtx
from gradtx import trees
from gradtx.arguments.calls import Function, signature
from gradtx.core.pair import GradientTransformation
from gradtx.extend import Number
from gradtx.trees import PyTree

_SAME = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw amsgrad fromage lamb lars
lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent polyak_sgd radam rmsprop
sgd sign_sgd signum sm3 yogi adaptive_grad_clip add_decayed_weights centralize clip
clip_by_block_rms clip_by_global_norm ema identity scale scale_by_adam scale_by_factored_rms
scale_by_learning_rate scale_by_param_block_rms scale_by_rms scale_by_rss scale_by_schedule
scale_by_sign scale_by_trust_ratio set_to_zero trace ademamix adopt prodigy reduce_on_plateau"""


def _like(native: Function, **fixed: object) -> Function:
    """Gives a function the signature of `native`, less the `fixed` arguments."""

    def decorate(function: Function) -> Function:
        kept = [x for name, x in signature(native).parameters.items() if name not in fixed]
        vars(function)["annotated_signature"] = signature(native).replace(parameters=kept)
        return function

    return decorate


@_like(gradtx.adan)
def _adan(b2: Number, **arguments: PyTree) -> GradientTransformation:
    return gradtx.adan(b2=b2, difference_weight=1 - b2, **arguments)


def _direction(optimizer: Function, **fixed: object) -> Function:
    """A `scale_by_` transformation, which is its optimizer at a rate of -1."""

    @_like(optimizer, learning_rate=1.0, **fixed)
    def build(**arguments: PyTree) -> GradientTransformation:
        return gradtx.chain(optimizer(learning_rate=1.0, **fixed, **arguments), gradtx.scale(-1.0))

    return build  # type: ignore[no-any-return]


@_like(gradtx.muon, adam_nesterov=None, matrices=None, axes=None)
def _muon(
    muon_weight_dimension_numbers: Function, weight_decay_mask: PyTree, **arguments: PyTree
) -> GradientTransformation:
    """`muon_weight_dimension_numbers` gives each parameter's axes, or `None` if it goes to Adam."""

    def flags(test: Function, tree: PyTree) -> PyTree:
        marks = muon_weight_dimension_numbers(tree)
        return trees.replace(
            tree, {path: test(path, marks.get(path)) for path in trees.present(tree)}
        )

    def axes(tree: PyTree) -> Mapping[Function, PyTree]:
        kinds = set(muon_weight_dimension_numbers(tree).values()) - {None}
        return {functools.partial(flags, lambda _, x, own=own: x == own): own for own in kinds}

    def decaying(tree: PyTree) -> PyTree:
        """Optax's mask is for the matrices alone."""
        chosen = trees.present(weight_decay_mask(tree))
        return flags(lambda path, own: own is None or chosen[path], tree)

    return gradtx.muon(
        weight_decay_mask=None if weight_decay_mask is None else decaying,
        adam_nesterov=arguments["nesterov"],
        matrices=functools.partial(flags, lambda _, own: own is not None),
        axes=axes,
        **arguments,
    )


def _schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: PyTree,
    b1: Number,
    weight_lr_power: Number,
) -> GradientTransformation:
    """In Optax, a step's weight comes from the next step's rate."""
    ahead = (lambda step: learning_rate(step + 1)) if callable(learning_rate) else learning_rate
    return gradtx.schedule_free(base_optimizer, ahead, b1, weight_lr_power)


def _schedule_free_sgd(
    learning_rate: Number,
    warmup_steps: int | None,
    b1: Number,
    weight_decay: Number | None,
    weight_lr_power: Number,
    *,
    direction: PyTree = None,
) -> GradientTransformation:
    rate = (
        learning_rate
        if warmup_steps is None
        else gradtx.warmup_constant_schedule(0.0, learning_rate, warmup_steps)
    )
    decay = gradtx.add_decayed_weights(0.0 if weight_decay is None else weight_decay)
    base = gradtx.chain(direction or gradtx.identity(), decay, gradtx.sgd(rate))
    return _schedule_free(base, rate, b1, weight_lr_power)


def _schedule_free_adamw(
    learning_rate: Number,
    warmup_steps: int | None,
    b1: Number,
    b2: Number,
    eps: Number,
    weight_decay: Number,
    weight_lr_power: Number,
) -> GradientTransformation:
    rms = gradtx.scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True)
    return _schedule_free_sgd(
        learning_rate, warmup_steps, b1, weight_decay, weight_lr_power, direction=rms
    )


# These also stand in for Optax's inside gradtx's own wrappers.
TWINS: dict[str, Function] = {name: getattr(gradtx, name) for name in _SAME.split()} | {
    "adan": _adan,
    "muon": _muon,
    "schedule_free": _schedule_free,
    "schedule_free_sgd": _schedule_free_sgd,
    "schedule_free_adamw": _schedule_free_adamw,
}
NATIVES: dict[str, Function] = TWINS | {
    "scale_by_adadelta": _direction(gradtx.adadelta),
    "scale_by_adamax": _direction(gradtx.adamax),
    "scale_by_adan": _direction(_adan),
    "scale_by_ademamix": _direction(gradtx.ademamix),
    "scale_by_adopt": _direction(gradtx.adopt),
    "scale_by_amsgrad": _direction(gradtx.amsgrad),
    "scale_by_belief": _direction(gradtx.adabelief),
    "scale_by_lion": _direction(gradtx.lion, weight_decay=0.0),
    "scale_by_novograd": _direction(gradtx.novograd),
    "scale_by_radam": _direction(gradtx.radam),
    "scale_by_stddev": _direction(gradtx.rmsprop, centered=True),
    "scale_by_yogi": _direction(gradtx.yogi),
}
# Optax's own code runs these. Their scalars follow from no count, or gradtx's results differ.
NOT_COMPUTED = {"polyak_sgd", "prodigy", "reduce_on_plateau", "identity", "set_to_zero"}
NOT_COMPUTED |= {"schedule_free", "schedule_free_sgd", "schedule_free_adamw"}
ONLY_COMPRESSED = {"radam", "scale_by_radam"}  # Optax's rectifier has other rounding errors
