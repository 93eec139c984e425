"""Prodigy's estimate of the distance to the solution."""

import jax.numpy as jnp
from jax import Array

from gradtx import Buffer, Keyword, Runner, Scalar, ScalarOrSchedule, Wrapper, piece
from gradtx.extend import Leaves, Number, quotient
from gradtx.transforms.clipping import clipped
from gradtx.transforms.corrections import expm1, log_decay
from gradtx.transforms.moments import Pair
from gradtx.transforms.shorthand import per_element


def _range_of(x: Array) -> float:
    return float(jnp.finfo(x.dtype).max)


def _scaled(g: Array, factor: Array) -> Array:
    return clipped(g, _range_of(g) ** 0.7) * factor


def _gain(g: Array, origin: Array, param: Array, is_first: Array) -> Pair:
    origin = jnp.where(is_first, param, origin)  # the weights may have been loaded after `init`
    # Of the raw gradient, or XLA would store the limited one.
    return (g.conj() * (origin - param)).real, origin


def _weighted_sum(g: Array, total: Array, factor: Array, decay: Number) -> Pair:
    total = decay * total + _scaled(g, factor)
    return total, total


class Distance(Wrapper):
    def __init__(
        self, initial: Number, safeguard_warmup: bool, *settings: ScalarOrSchedule
    ) -> None:
        factor = Keyword("prodigy_factor")
        super().__init__(
            per_element(_gain, {"origin": Buffer(holds="parameters")}, is_first=lambda t: t == 0),
            per_element(
                _weighted_sum, {"trace": Buffer(holds="other")}, factor=factor, decay=settings[3]
            ),
            per_element(_scaled, factor=factor),
            per_element(lambda g, factor: jnp.full_like(g, factor), factor=factor),
            scalars={"distance": initial, "progress": 0.0, "learning_rate": Scalar(report=True)},
            branches=("m", "v", "d", "rate"),
        )
        self.initial, self.safeguard_warmup, self.settings = initial, safeguard_warmup, settings

    def update(self, updates: Leaves, runner: Runner) -> dict[str, Leaves]:
        def run(child: int, factor: Array) -> Leaves:
            return runner.run(child, updates, keywords={"prodigy_factor": factor})

        rate, beta1, beta2, beta3, coefficient = map(runner.value, self.settings)
        d, t = runner.load("distance"), runner.step.astype(runner.dtype) + 1
        first, second = (-expm1(t * log_decay(beta)) for beta in (beta1, beta2))
        rate = d * rate * jnp.sqrt(second) / first

        gain = runner.measure("sum", runner.run(0, updates))
        gain = jnp.where(jnp.abs(gain) < _range_of(gain) ** 0.5, gain, 0)  # a spike is no progress
        progress = beta3 * runner.load("progress") + d / self.initial * rate * gain
        sums = run(1, d / self.initial * (d if self.safeguard_warmup else rate))
        length = runner.measure("sum", {path: jnp.abs(total) for path, total in sums.items()})
        new_d = jnp.maximum(d, coefficient * quotient(progress, length))
        # Steps that all round away would never show any progress. They have to reach the last bits.
        weights = runner.params(updates).values()
        is_stuck = (runner.step > 0) & (gain == 0) & (runner.load("learning_rate") * length > 0)
        last_bits = 64 * max((jnp.finfo(x.dtype).eps for x in weights), default=0)
        least = last_bits * runner.measure("max", runner.params(updates)).astype(runner.dtype)
        new_d = jnp.where(is_stuck, jnp.maximum(new_d, least), new_d)

        for name, value in {"distance": new_d, "progress": progress, "learning_rate": rate}.items():
            runner.store(name, value)
        return dict.fromkeys("mv", run(2, d)) | {"d": run(3, new_d), "rate": run(3, rate)}


@piece
def estimate_distance(
    learning_rate: ScalarOrSchedule,
    beta1: ScalarOrSchedule,
    beta2: ScalarOrSchedule,
    beta3: ScalarOrSchedule,
    estim_lr0: Number,
    estim_lr_coef: ScalarOrSchedule,
    safeguard_warmup: bool,
) -> Wrapper:
    """Returns a record: `m` and `v` are d · g, `d` is the new bound, and `rate` the step size."""
    return Distance(estim_lr0, safeguard_warmup, learning_rate, beta1, beta2, beta3, estim_lr_coef)
