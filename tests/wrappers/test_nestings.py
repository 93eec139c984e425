"""Random nestings of wrappers, each beside a plain NumPy model of what it should do.

A model maps the gradients that are present to the updates of the leaves that step, or to None if
the step is not taken.
"""

import collections

import jax
import numpy as np
import optax
import pytest

import gradtx as g
from tests.support import step

LEAVES = ("a", "b", "c")


def rate(count):
    return 0.5 / (1 + count)


class Nesting:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.starts, self.scaled, self.guarded, self.averages = {}, (), set(), None
        self.params, self.gates = {name: np.ones(2) for name in LEAVES}, 0
        self.tx, self.model = self.build(LEAVES, 4)

    def build(self, leaves, depth):
        kinds = ["accumulate", "guard", "clip", "freeze"] + ["groups"] * 2 * (len(leaves) > 1)
        kinds += ["loss_scale"] * (not self.scaled) + ["average"] * (self.averages is None)
        kind = self.random.choice(kinds if depth else ["adam", "adam", "optax"])
        return getattr(self, kind)(leaves, depth - 1)

    def adam(self, leaves, depth):
        m, v, t = (collections.defaultdict(float) for _ in range(3))

        def one(name, x, clock):
            m[name], v[name] = 0.9 * m[name] + 0.1 * x, 0.99 * v[name] + 0.01 * x * x
            t[name] += 1
            size = np.sqrt(v[name] / (1 - 0.99 ** t[name])) + 0.1
            return -rate(clock) * m[name] / (1 - 0.9 ** t[name]) / size

        return g.adam(rate, 0.9, 0.99, 0.1), lambda xs, clock: {
            name: one(name, x, clock) for name, x in xs.items()
        }

    def optax(self, leaves, depth):
        v = collections.defaultdict(float)

        def model(xs, clock):
            v.update({name: 0.5 * v[name] + x for name, x in xs.items()})
            return {name: -0.1 * v[name] for name in xs}

        return g.chain(optax.sgd(0.1, 0.5)), model

    def accumulate(self, leaves, depth):
        (tx, inner), every, window = self.build(leaves, depth), self.random.integers(2, 4), []
        self.gates += 1

        def model(xs, clock):
            window.append(xs)
            if len(window) < every:
                return None
            names = set().union(*window)
            means = {name: sum(each.get(name, 0) for each in window) / every for name in names}
            window.clear()
            return inner(means, clock)

        return g.accumulate(tx, int(every)), model

    def guard(self, leaves, depth, wrap=g.skip_nonfinite):
        tx, inner = self.build(leaves, depth)
        self.gates, self.guarded = self.gates + 1, self.guarded | set(leaves)
        return wrap(tx), lambda xs, t: inner(xs, t) if np.isfinite([*xs.values()]).all() else None

    def loss_scale(self, leaves, depth):
        self.scaled = leaves
        return self.guard(leaves, depth, g.dynamic_loss_scale)

    def clip(self, leaves, depth):
        tx, inner = self.build(leaves, depth)

        def model(xs, clock):
            factor = 1 / np.maximum(1, np.linalg.norm([*xs.values()]))
            return inner({name: factor * x for name, x in xs.items()}, clock)

        return g.chain(g.clip_by_global_norm(1.0), tx), model

    def freeze(self, leaves, depth):
        (tx, inner), name = self.build(leaves, depth), str(self.random.choice(leaves))
        until = [None, 1, 3][self.random.integers(3)]
        self.starts[name] = max(until or np.inf, self.starts.get(name, 0))
        return g.freeze(tx, name, until), inner

    def average(self, leaves, depth):
        self.averages = collections.defaultdict(list)
        tx, inner = self.build(leaves, depth)

        def model(xs, clock):
            for name, u in ((updates := inner(xs, clock)) or {}).items():
                self.averages[name].append(self.params[name] + u)
            return updates

        return g.average_params(tx, 0.5), model

    def groups(self, leaves, depth):
        parts, txs, models, clocks = {"x": leaves[:1], "y": leaves[1:]}, {}, {}, {}
        outside = self.gates
        for group, own in parts.items():
            txs[group], models[group] = self.build(own, depth)
            clocks |= {group: 0} if self.gates > outside else {}
            self.gates = outside

        def model(xs, clock):
            result = {}
            for group, own in parts.items():
                updates = models[group](
                    {n: xs[n] for n in own if n in xs}, clocks.get(group, clock)
                )
                if group in clocks:
                    clocks[group] += updates is not None
                result |= updates or {}
            return result

        return g.partition(txs, where={"x": leaves[0]}), model


def check(seed):
    case, clock, scale = Nesting(seed), 0, 2.0**15
    params = jax.tree.map(np.float32, case.params)
    state, run = case.tx.init(params), jax.jit(lambda *args: step(case.tx, *args))
    for call in range(30):
        grads = {name: case.random.standard_normal(2) for name in LEAVES}
        if case.random.random() < 0.3:
            del grads["b"]
        if call in (7, 16) and case.guarded == set(LEAVES):
            grads["c"][0] = np.nan
        shown = {n: np.float32(x * (scale if n in case.scaled else 1)) for n, x in grads.items()}
        params, state = run(params, state, dict.fromkeys(LEAVES) | shown)

        grads = {name: x for name, x in grads.items() if clock >= case.starts.get(name, 0)}
        if "c" in case.scaled and np.isnan(grads.get("c", 0)).any():
            scale /= 2
        updates = case.model(grads, clock)
        clock += updates is not None
        case.params |= {name: case.params[name] + u for name, u in (updates or {}).items()}
        for name in LEAVES:
            message = f"{name} at call {call} of {case.tx}"
            np.testing.assert_allclose(params[name], case.params[name], 1e-4, 1e-5, err_msg=message)
    assert state["step"] == clock
    for name, past in (case.averages or {}).items():
        expected = np.average(past, 0, 2.0 ** np.arange(len(past)))
        np.testing.assert_allclose(g.eval_params(state, params)[name], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_equals_the_model(seed):
    check(seed)
