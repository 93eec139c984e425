"""Programs in the patterns of public training codebases, each run under both imports."""

import functools
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax as real
import pytest
from flax import linen
from flax.training.train_state import TrainState
lazy from flax import nnx

import gradtx
import gradtx.optax as switched
from tests.support import assert_close, mesh_of, random_tree

ROOT = pathlib.Path(__file__).parents[2]
PARAMS = random_tree({"hidden": {"kernel": (4, 6), "bias": (6,)}, "head": {"kernel": (6, 2)}})
X, Y = random_tree((16, 4), seed=1), jnp.arange(16) % 2


def logits(params, x=X):
    hidden = params["hidden"]
    return jnp.tanh(x @ hidden["kernel"] + hidden["bias"]) @ params["head"]["kernel"]


def loss(optax, params):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params), Y).mean()


def train(optax, tx, steps=8, log=lambda state: None, params=PARAMS):
    @jax.jit
    def step(params: optax.Params, state: optax.OptState):
        value, grads = jax.value_and_grad(functools.partial(loss, optax))(params)
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state, log(state)

    state, logs = tx.init(params), []
    for _ in range(steps):
        params, state, logged = step(params, state)
        logs.append(logged)
    return params, logs


def kernels(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def levanter(optax):
    def factory(learning_rate):
        return optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.scale_by_adam(0.9, 0.95, 1e-8),
            optax.add_decayed_weights(0.1, mask=kernels),
            optax.scale(-learning_rate),
        )

    warmup, decay = optax.linear_schedule(0.0, 0.1, 2), optax.cosine_decay_schedule(0.1, 6, 0.1)
    tx = optax.inject_hyperparams(factory)(learning_rate=optax.join_schedules([warmup, decay], [2]))
    return train(optax, tx, log=lambda state: dict(state.hyperparams))


def maxtext(optax):
    mesh, tx = mesh_of("Auto"), optax.adamw(0.1, mu_dtype=jnp.float32)
    homes = jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P("x")), PARAMS)
    state_homes = optax.tree_map_params(
        tx,
        lambda _, home: home,
        jax.eval_shape(tx.init, PARAMS),
        homes,
        transform_non_params=lambda _: jax.NamedSharding(mesh, jax.P()),
    )
    assert isinstance(state_homes[0], optax.ScaleByAdamState) and state_homes[0].mu == homes

    @functools.partial(jax.jit, out_shardings=(homes, state_homes))
    def step(params, state):
        grads = jax.grad(functools.partial(loss, optax))(params)
        grads, _ = optax.clip_by_global_norm(0.1).update(grads, None, None)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.device_put((PARAMS, tx.init(PARAMS)), (homes, state_homes))
    for _ in range(3):
        params, state = step(params, state)
    return params, state[0].nu, state[0].count


def brax(optax):
    adam = optax.inject_hyperparams(optax.adam)(learning_rate=0.1)
    tx = optax.chain(optax.clip_by_global_norm(1.0), adam)

    def body(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(functools.partial(loss, optax))(params)
        updates, state = tx.update(grads, state)
        rate = state[-1].hyperparams["learning_rate"]
        state[-1].hyperparams["learning_rate"] = jnp.where(value > 0.7, rate / 1.5, rate * 1.5)
        return (optax.apply_updates(params, updates), state), rate

    (params, _), rates = jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), length=8)
    assert len(set(rates.tolist())) > 2
    return params, rates


def big_vision(optax):
    def decay(step, exponent):
        return jnp.minimum(0.9, 1 - (step + 1.0) ** -exponent)

    def count(state):
        is_counter = lambda node: isinstance(node, optax.ScaleByScheduleState)  # noqa: E731
        return next(filter(is_counter, jax.tree.leaves(state, is_leaf=is_counter))).count

    frozen = {"hidden": False, "head": True}
    trained = jax.tree.map(lambda x: not x, frozen)
    adafactor = optax.scale_by_factored_rms(min_dim_size_to_factor=4, decay_rate_fn=decay)
    tx = optax.chain(
        optax.masked(optax.clip_by_global_norm(1.0), trained),
        optax.masked(optax.chain(adafactor, optax.ema(0.9, debias=False)), trained),
        optax.scale(0.1),
        optax.add_decayed_weights(0.01, kernels),
        optax.masked(optax.scale_by_schedule(lambda step: 1 / (1 + step)), trained),
        optax.masked(optax.set_to_zero(), frozen),
        optax.scale(-1.0),
    )
    return train(optax, tx, log=count)


def ppo(optax):
    """Many seeds under vmap, in Flax's TrainState, with a Python schedule."""
    policy = linen.Dense(2)

    def run(key):
        adam = optax.adam(lambda count: 0.1 * (1 - count // 2 / 4), eps=1e-5)
        tx = optax.chain(optax.clip_by_global_norm(0.5), adam)
        start = TrainState.create(apply_fn=policy.apply, params=policy.init(key, X), tx=tx)

        def chosen(params):
            return jax.nn.log_softmax(policy.apply(params, X))[jnp.arange(16), Y]

        def objective(params):
            ratio, advantage = jnp.exp(chosen(params) - chosen(start.params)), X[:, 0]
            return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

        def body(_, now):
            return now.apply_gradients(grads=jax.grad(objective)(now.params))

        return jax.lax.fori_loop(0, 6, body, start).params

    return jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2))


def lbfgs(optax):
    def f(w):
        return jnp.sum((X @ w - Y) ** 2) + jnp.sum(w**4)

    tx, value_and_grad = (
        optax.chain(optax.identity(), optax.lbfgs()),
        optax.value_and_grad_from_state(f),
    )

    def body(carry):
        w, state = carry
        value, grad = value_and_grad(w, state=state)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=f)
        return optax.apply_updates(w, updates), state

    def going(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 50) & (optax.tree.norm(grad) > 1e-2))

    w, state = jax.lax.while_loop(going, body, (jnp.ones(4), tx.init(jnp.ones(4))))
    return w, optax.tree.get(state, "count")


def micro_batches(optax):
    sgd = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.0, 9), momentum=0.5)
    tx = optax.MultiSteps(sgd, lambda step: 2 + step, use_grad_mean=False)
    assert tx.inner_opt is not None
    return train(
        optax,
        tx,
        9,
        lambda s: (tx.has_updated(s), s.mini_step, s.gradient_step, s.inner_opt_state.count),
    )


def guard(optax):
    tx, logs = optax.apply_if_finite(optax.sgd(1.0), 1), []
    state = tx.init(jnp.zeros(()))
    for grad in (1.0, np.nan, 2.0, np.inf, np.inf):
        update, state = tx.update(jnp.float32(grad), state)
        logs.append((update, state.notfinite_count, state.last_finite, state.total_notfinite))
    return logs


def groups(optax):
    lion = optax.named_chain(("sign", optax.scale_by_lion()), ("rate", optax.scale(-0.01)))
    adam = optax.inject_hyperparams(optax.adam)(0.1)
    tx = optax.multi_transform({"a": lion, "b": adam}, {"hidden": "a", "head": "b"})
    return train(optax, tx, log=lambda s: s.inner_states["b"].inner_state.hyperparams["b1"])


def plateau(optax):
    cut = optax.contrib.reduce_on_plateau(0.5, patience=2, rtol=0.5)
    tx = optax.chain(optax.adan(0.01), cut, optax.ema(0.5))
    return train(optax, tx, log=lambda s: (optax.tree.get(s, "scale"), s[1].best_value, s[2].ema))


def setting(optax):
    tx = optax.inject_hyperparams(optax.sgd)(1.0, 0.5)
    state = optax.tree_utils.tree_set(tx.init(PARAMS), learning_rate=0.25, trace=PARAMS)
    state = state._replace(hyperparams=state.hyperparams | {"momentum": 0.75})
    return tx.update(PARAMS, state)[0], optax.tree.get(state, "learning_rate")


def muon(optax):
    def numbers(params):
        flipped = optax.contrib.MuonDimensionNumbers(1, 0)
        return {"hidden": {"kernel": flipped, "bias": None}, "head": None}

    options = dict(weight_decay=0.1, adam_weight_decay=0.2, weight_decay_mask=kernels)
    own = optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers, **options)
    return [train(optax, tx, 3)[0] for tx in (optax.contrib.muon(0.02), own)]


def schedule_free(optax):
    def evaluated(tx):
        params, logs = train(optax, tx, log=lambda state: state)
        return optax.contrib.schedule_free_eval_params(logs[-1], params)

    makers = optax.contrib.schedule_free_adamw, optax.contrib.schedule_free_sgd
    return [evaluated(make(0.05, warmup_steps=3, weight_decay=0.1)) for make in makers]


def in_nnx(optax):
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    tx = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1), 2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: optax.l2_loss(m(X)).mean())(model))

    for _ in range(4):
        step(model, optimizer)
    return model.kernel[...], optimizer.opt_state.inner_opt_state.hyperparams["b1"][...]


def looping(optax):
    """Finds a stage's state by going through the chain."""

    def moments(state):
        if type(state) in chains:
            return [mu for part in state for mu in moments(part)]
        return [state.mu] if isinstance(state, optax.ScaleByAdamState) else []

    inner = optax.chain(optax.scale_by_adam(), optax.zero_nans(), optax.scale(-0.1))
    tx = optax.chain(optax.clip_by_global_norm(1.0), inner)
    state = train(optax, tx, 2, lambda state: state)[1][-1]
    chains = type(state), type(state[1])
    _, (adam, nans, _) = state
    alone = train(optax, optax.adam(0.1), 2, lambda state: state)[1][-1]
    counts = [part.count for part in alone if isinstance(part, optax.ScaleByAdamState)]
    (mu,) = moments(state)
    return mu, adam.nu, nans.found_nan, len(state), len(state[1][1:]), counts


def summing(optax):
    inner = optax.chain(optax.trace(0.5), optax.trace(0.9), optax.scale(-0.1))
    tx = optax.MultiSteps(inner, 2, use_grad_mean=False)
    return train(optax, tx, 4, lambda state: state.inner_opt_state[1].trace)


PROGRAMS = [levanter, maxtext, brax, big_vision, ppo, lbfgs, micro_batches, guard, groups]
PROGRAMS += [
    plateau,
    setting,
    muon,
    schedule_free,
    pytest.param(in_nnx, marks=pytest.mark.nnx),
    looping,
    summing,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_same_result_under_both_imports(program):
    assert_close(program(switched), program(real), 1e-4)


def test_it_has_every_name():
    for module in ("", "contrib", "tree", "tree_utils", "schedules", "transforms"):
        ours, theirs = (getattr(x, module) if module else x for x in (switched, real))
        assert all(hasattr(ours, name) for name in dir(theirs) if not name.startswith("_"))
    assert not hasattr(switched, "adamz")
    with pytest.raises(AttributeError, match=r"gradtx\.accumulate"):
        gradtx.MultiSteps  # noqa: B018


def test_bfloat16_trains_with_stages_after_the_optimizer():
    tx = switched.chain(switched.sgd(1e-3), switched.zero_nans(), switched.scale(0.5))
    run = gradtx.minimize(jnp.sum, jnp.ones(2, "bfloat16"), tx, steps=500)
    assert_close(run.params, [0.75, 0.75], 1e-2)


def test_without_optax_it_names_the_extra():
    code = (
        "import sys; sys.modules['optax'] = None; import gradtx; print(gradtx.sgd(1.0).init(1.0))"
    )
    command = [sys.executable, "-c", code + "; import gradtx.optax"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "'step'" in result.stdout and "[optax]" in result.stderr


def test_some_of_optaxs_own_tests():
    files = ["transforms/_combining_test.py", "schedules/_inject_test.py"]
    command = [sys.executable, "-m", "tests.optax.upstream", *files]
    root = pathlib.Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
