"""Every public piece, as a function that puts it beside or around another optimizer."""

import jax.numpy as jnp

import gradtx as g
from tests.test_contract import OPTIMIZERS

RATE, AXES = 0.02, {"layers": (1, 2)}


def before(*pieces):
    return lambda tx: g.chain(*pieces, tx)


def after(piece):
    return lambda tx: g.chain(tx, piece)


def beside(optimizer):
    return lambda tx: g.partition({"own": optimizer, "rest": tx}, where={"own": "layers"})


def on_layers(*pieces):
    return before(g.masked(g.chain(*pieces), "layers"))


class Doubling(g.Wrapper):
    def update(self, updates, runner):
        return {path: 2 * x for path, x in runner.run(0, updates).items()}


MOMENTS = g.fork(m=g.momentum(0.5), v=g.second_moment(0.5))
WITH_GRADIENT = g.fork(m=g.momentum(0.5), g=g.identity())
RATIO, FIRST = g.divide_by_root(0.1), g.join(lambda m: m, elementwise=True, makes_step=False)
IN_BASIS = g.chain(g.along(v=g.second_moment(0.5)), RATIO)
MATRICES = dict(matrices="layers", axes=AXES)

# These decide whether, on what, or with which inputs another runs. The full run pairs each of
# them with every entry.
WRAPPERS = {
    "partition": beside(g.sgd(RATE)),
    "freeze": lambda tx: g.freeze(tx, "head", until=1),
    "accumulate": lambda tx: g.accumulate(tx, 2),
    "skip_nonfinite": g.skip_nonfinite,
    "skip_spikes": lambda tx: g.skip_spikes(tx, window=16),
    "dynamic_loss_scale": lambda tx: g.dynamic_loss_scale(tx, 64.0, period=2),
    "inject_hyperparams": lambda tx: g.inject_hyperparams(lambda x: g.chain(tx, g.scale(x)))(0.5),
    "average_params": lambda tx: g.average_params(tx, 0.5),
    "lookahead": lambda tx: g.lookahead(tx, 2, 0.5),
    "schedule_free": lambda tx: g.schedule_free(tx, RATE),
    "cautious": g.cautious,
    "compress": lambda tx: g.compress(tx, "bfloat16"),
    "stochastic_rounding": g.stochastic_rounding,
    "packed": g.packed,
    "shard_state": g.shard_state,  # refused, unless the parameters are on a mesh
    "monitor": lambda tx: g.monitor(tx, 2, stacked="layers"),
    "in_shard_map": lambda tx: g.in_shard_map(tx, ()),
    "named": lambda tx: g.named("inner", tx),
    "masked": lambda tx: g.chain(g.masked(tx, g.all_but("head")), g.masked(g.sgd(RATE), "head")),
    "sam": g.contrib.sam,
    "Wrapper": lambda tx: g.piece(Doubling)(tx),
    "at_the_end": after(g.extend.at_the_end(g.scale(0.5), "adjusts")),
    "project_onto_box": after(g.project_onto_box(-0.7, {"bias": 0.1})),
    "reduce_on_plateau": after(g.reduce_on_plateau(0.5, 1, rtol=0.5)),
    "sophia": beside(g.contrib.sophia(RATE, gamma=9.0)),
    "polyak_sgd": beside(g.polyak_sgd(0.1)),
    "lbfgs": beside(g.lbfgs(memory_size=2, lower=-0.7)),
}
ENTRIES = (
    {
        name: beside(make(RATE))
        for name, make in OPTIMIZERS.items()
        if hasattr(g, name) and name not in WRAPPERS
    }
    | {
        name: beside(getattr(g, name)(RATE, **MATRICES))
        for name in ("muon", "dion3", "soap", "shampoo")
    }
    | {
        "ssbroyden": beside(g.ssbroyden()),
        "galore": beside(OPTIMIZERS["galore"](RATE)),
        "dadapt_adamw": beside(OPTIMIZERS["dadapt_adamw"](RATE)),
        "route": lambda tx: g.extend.route(g.sgd(RATE), tx, "layers"),
        "on_whole_matrices": on_layers(g.extend.on_whole_matrices(g.momentum(0.5), AXES)),
        "chain": g.chain,
        "identity": before(g.identity()),
        "fork": before(MOMENTS, RATIO),
        "divide_by_root": before(MOMENTS, RATIO),
        "along": before(MOMENTS, g.along(m=g.bias_correction(0.5)), RATIO),
        "join": before(WITH_GRADIENT, g.join(lambda m, g: m + g, makes_step=False)),
        "leafwise": before(g.leafwise(lambda g, n: (g + n, g), {"last": 0.0}, makes_step=False)),
        "nesterov_correction": before(WITH_GRADIENT, g.nesterov_correction(0.5), FIRST),
        "graft": before(g.fork(direction=g.momentum(0.5), size=g.identity()), g.graft()),
        "in_basis": on_layers(
            g.in_basis(
                g.momentum(0.5),
                {"basis": lambda p: jnp.ones(p.shape[0])},
                lambda g, basis: (g, basis),
                lambda x, basis: jnp.tensordot(basis, x, 1),
                lambda y, basis, g: jnp.tensordot(basis, y, 0),
            )
        ),
        "in_eigenbasis": on_layers(
            g.fork(m=g.momentum(0.5), v=g.identity()), g.in_eigenbasis(IN_BASIS, axes=AXES)
        ),
        "scale_by_shampoo": on_layers(WITH_GRADIENT, g.scale_by_shampoo(eps=0.01, axes=AXES)),
        "orthogonalize": on_layers(g.orthogonalize(axes=AXES)),
        "normalize_rows": on_layers(g.normalize_rows(0.5, AXES)),
        "momentum": before(g.momentum(0.5)),
        "trace": after(g.trace(0.5)),
        "second_moment": before(g.second_moment(0.5)),
        "sum_of_squares": before(g.sum_of_squares()),
        "running_maximum": before(g.running_maximum()),
        "difference": before(g.difference()),
        "bias_correction": before(g.bias_correction(0.5)),
        "ema": before(g.ema(0.5)),
        "scale_by_rss": before(g.scale_by_rss()),
        "scale_by_rms": before(g.scale_by_rms()),
        "scale_by_adam": before(g.scale_by_adam()),
        "scale_by_factored_rms": before(g.scale_by_factored_rms(min_dim_size_to_factor=2)),
        "scale": after(g.scale(0.5)),
        "scale_by_schedule": after(g.scale_by_schedule(g.linear_schedule(1.0, 0.5, 3))),
        "scale_by_learning_rate": before(g.scale_by_learning_rate(0.5, flip_sign=False)),
        "scale_by_path": after(g.scale_by_path({"head": 0.5})),
        "scale_by_layer": after(g.scale_by_layer([0.5, 1.0], "layers")),
        "scale_by_sign": before(g.scale_by_sign()),
        "scale_by_trust_ratio": before(g.scale_by_trust_ratio()),
        "scale_by_param_block_rms": after(g.scale_by_param_block_rms()),
        "set_to_zero": after(g.masked(g.set_to_zero(), "head")),
        "add_decayed_weights": before(g.add_decayed_weights(0.1)),
        "clip": before(g.clip(0.1)),
        "clip_by_global_norm": before(g.clip_by_global_norm(0.1)),
        "clip_by_recent_norm": before(g.clip_by_recent_norm(0.9, stacked="layers")),
        "clip_by_block_rms": before(g.clip_by_block_rms(0.01)),
        "adaptive_grad_clip": before(g.adaptive_grad_clip(0.01)),
        "add_noise": before(g.add_noise(0.01, 0.5)),
        "centralize": before(g.centralize()),
        "project_onto_ball": after(g.project_onto_ball(2.0)),
    }
    | WRAPPERS
)
