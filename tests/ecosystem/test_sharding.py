"""Several devices, and several processes."""

import contextlib
import functools
import os
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gradtx as g
from gradtx.matrices import dealing
from tests.support import assert_close, assert_same, mesh_of, random_tree, shard, step

SHAPES = {"kernel": (64, 128), "bias": (128,), "gain": (128,)}
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, seed=1)
ADAMW = g.chain(g.clip_by_global_norm(1.0), g.adamw(0.01))
COMPACT = g.stochastic_rounding(g.compress(g.packed(ADAMW), "int8"))
KINDS = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def three_steps(tx, params, grads, state=None):
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: step(tx, *args), n=1))
    now = params, tx.init(params) if state is None else state
    for _ in range(3):
        now = run(*now, grads)
    return now


@KINDS
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("in_context", [False, True])
def test_state_is_sharded_like_its_parameter(kind, jitted, in_context):
    mesh, tx = mesh_of(kind), g.accumulate(g.average_params(g.compress(ADAMW, "int8")), 2)
    params = shard(random_tree(SHAPES, "bfloat16"), mesh)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        state = (jax.jit(tx.init) if jitted else tx.init)(params)
    for key in ("m/momentum", "v/second_moment", "master", "mean_gradient", "average"):
        for path, param in params.items():
            assert state[key][path].sharding.is_equivalent_to(param.sharding, param.ndim), key


@KINDS
@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (ADAMW, "float32"),
        (g.accumulate(g.skip_nonfinite(ADAMW), 2), "bfloat16"),
        (g.stochastic_rounding(g.compress(ADAMW, "int8")), "bfloat16"),
    ],
)
def test_equals_one_device_and_gathers_nothing(kind, tx, dtype):
    whole = random_tree(SHAPES, dtype), GRADS
    params, grads = shard(whole, mesh_of(kind))
    result, _ = three_steps(tx, params, grads)
    assert_close(result, three_steps(tx, *whole)[0], 1e-6 if dtype == "float32" else 1e-2)
    text = (
        jax.jit(functools.partial(step, tx))
        .lower(params, tx.init(params), grads)
        .compile()
        .as_text()
    )
    assert "all-reduce" in text and "all-gather" not in text and "all-to-all" not in text


@KINDS
def test_replicas_round_alike_and_small_leaves_still_pack(kind):
    everywhere = jax.NamedSharding(mesh_of(kind), jax.P())
    result, state = three_steps(
        COMPACT, *jax.device_put((random_tree(SHAPES, "bfloat16"), GRADS), everywhere)
    )
    assert state["packs"]
    for replica in result["kernel"].addressable_shards:
        assert_same(replica.data, result["kernel"])


@pytest.mark.parametrize(
    "tx", [g.skip_nonfinite(ADAMW), g.lamb(0.01), g.chain(g.clip_by_block_rms(0.1), g.sgd(1.0))]
)
def test_shard_map_uses_whole_norms(tx):
    mesh, tx = mesh_of("Auto"), g.in_shard_map(tx, ("x", "y"))
    params, grads = shard((PARAMS, GRADS), mesh)
    args = params, tx.init(params), grads
    specs = jax.tree.map(lambda x: x.sharding.spec, args)
    run = jax.shard_map(functools.partial(step, tx), mesh=mesh, in_specs=specs, out_specs=specs[:2])
    assert_close(jax.jit(run)(*args), step(tx, PARAMS, tx.init(PARAMS), GRADS))


def on_two_devices(function, *args, specs):
    mesh = mesh_of("Auto", (2,), ("x",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P("x")))(*args)


def test_shard_map_with_replicated_parameters_clips_each_gradient_alone():
    tx, grads = g.clip_by_global_norm(1.0), jnp.array([3.0, 4, 30, 40])
    clip = lambda p, x: tx.update(x, tx.init(p), p)[0]  # noqa: E731
    assert_close(
        on_two_devices(clip, jnp.ones(2), grads, specs=(jax.P(), jax.P("x"))), [0.6, 0.8] * 2
    )


def test_shard_map_asks_whether_parameters_are_shards_or_runs():
    guarded, grads = g.skip_nonfinite(g.sgd(1.0)), jnp.array([1.0, 2.0, jnp.nan, 4.0])

    def updates(tx):
        run = lambda x: tx.update(x, tx.init(jnp.nan_to_num(x)), jnp.nan_to_num(x))[0]  # noqa: E731
        return on_two_devices(run, grads, specs=jax.P("x"))

    assert_same(updates(g.in_shard_map(guarded, shards=())), [-1, -2, 0, 0])
    assert_same(updates(g.in_shard_map(guarded, shards="x")), [0, 0, 0, 0])
    assert_same(updates(g.sgd(1.0))[:2], [-1, -2])  # element by element, it makes no difference
    for unsure in (guarded, g.lamb(1.0), g.leafwise(lambda x: x / x.max())):
        with pytest.raises(ValueError, match=r"in_shard_map\(tx, shards=\('x',\)\)"):
            updates(unsure)
    with pytest.raises(ValueError, match=r"names the axes \['y'\]"):
        updates(g.in_shard_map(guarded, shards="y"))


def test_global_norm_in_shard_map():
    def norm(**options):
        x = jnp.array([3e19, 4e19])
        return on_two_devices(lambda x: g.global_norm(x, **options) + 0 * x, x, specs=jax.P("x"))

    assert_close(norm(shards="x"), [5e19, 5e19])
    assert_close(norm(shards=()), [3e19, 4e19])
    with pytest.raises(ValueError, match="shards="):
        norm()


@KINDS
def test_packs_do_not_depend_on_how_init_is_called(kind):
    params, grads = shard((random_tree(SHAPES, "bfloat16"), GRADS), mesh_of(kind))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    states = [COMPACT.init(params), jax.jit(COMPACT.init)(params)]
    states += [jax.eval_shape(COMPACT.init, each) for each in (params, shapes)]
    assert len({jax.tree.structure(state) for state in states}) == 1
    whole = three_steps(COMPACT, random_tree(SHAPES, "bfloat16"), GRADS)[0]
    assert_close(three_steps(COMPACT, params, grads)[0], whole, 1e-2)


@KINDS
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("make", [g.soap, g.shampoo])
def test_preconditioners_are_spread_over_the_mesh(make, jitted, kind):
    tx, params = make(0.1), shard(random_tree({"kernel": (8, 12)}), mesh_of(kind))
    state = (jax.jit(tx.init) if jitted else tx.init)(params)
    for each in (state, three_steps(tx, params, params, state)[1]):
        (sides,) = (entry for key, entry in each.items() if key.endswith("kronecker"))
        assert all(x.addressable_shards[0].data.size == x.size // 4 for x in jax.tree.leaves(sides))


@pytest.mark.parametrize(
    "tx", [ADAMW, g.compress(g.average_params(ADAMW), "int8"), g.adafactor(0.1)]
)
def test_offloaded_parameters_get_an_offloaded_state(tx):
    host = jax.NamedSharding(mesh_of("Auto"), jax.P(), memory_kind="pinned_host")
    whole = random_tree(SHAPES, "bfloat16")
    params = jax.device_put(whole, host)
    state = tx.init(params)
    assert state["master"]["kernel"].sharding.memory_kind == "pinned_host"
    result, state = step(tx, params, state, GRADS)
    assert state["master"]["kernel"].sharding.memory_kind == "pinned_host"
    assert_close(jax.device_get(result), step(tx, whole, tx.init(whole), GRADS)[0], 1e-2)


@pytest.mark.parametrize("tx", [g.muon(0.1), g.adafactor(0.1)])
def test_shard_map_refuses_what_needs_whole_arrays(tx):
    tx = g.in_shard_map(tx, "x")
    run = jax.shard_map(
        lambda p: step(tx, p, tx.init(p), p)[0],
        mesh=mesh_of("Auto"),
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    with pytest.raises(ValueError, match="whole arrays"):
        jax.jit(run)(PARAMS["kernel"])


@KINDS
def test_state_sharded_under_replicated_parameters(kind):
    mesh = mesh_of(kind)
    params, grads = jax.device_put((PARAMS, GRADS), jax.NamedSharding(mesh, jax.P()))
    state = ADAMW.init(params)
    now = (
        params,
        state | shard({key: state[key] for key in ("m/momentum", "v/second_moment")}, mesh),
    )
    places = jax.tree.map(lambda x: x.sharding, now)
    run = jax.jit(functools.partial(step, ADAMW), out_shardings=places if kind == "Auto" else None)
    for _ in range(3):
        now = run(*now, grads)
    assert_close(now, three_steps(ADAMW, PARAMS, GRADS))
    assert now[0]["kernel"].is_fully_replicated
    assert now[1]["m/momentum"]["kernel"].addressable_shards[0].data.shape == (32, 64)


@pytest.mark.parametrize("tx", [ADAMW, g.compress(ADAMW, "int8"), g.compress(ADAMW, "int4")])
def test_a_checkpoint_moves_to_another_mesh(tx, tmp_path):
    first, second = mesh_of("Auto"), mesh_of("Auto", (2,), ("z",))
    saved = three_steps(tx, *shard((PARAMS, GRADS), first))
    target = shard(PARAMS, second), tx.init(shard(PARAMS, second))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "saved", target)
    assert_same((params, state), saved)
    assert state["m/momentum"]["kernel"].sharding.mesh == second
    moved = three_steps(tx, params, shard(GRADS, second), state)[0]
    assert_close(moved, three_steps(tx, saved[0], shard(GRADS, first), saved[1])[0], 2e-3)


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import gradtx as g
place = jax.NamedSharding(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
params = jax.make_array_from_callback((8,), place, lambda at: np.arange(8, dtype="float32")[at])
tx = g.skip_nonfinite(g.chain(g.clip_by_global_norm(1.0), g.adamw(0.01)))
state = tx.init(params)
for _ in range(3):
    updates, state = tx.update(params, state, params)
    params = g.apply_updates(params, updates)
assert not state["m/momentum"].is_fully_addressable
# Each process has another hash seed, so sets iterate in another order.
import optax
many = {name: params for name in "abcdefgh"}
compact = g.compress(g.partition({"p": tx, "q": tx}, where={"p": "[abc]"}), "bfloat16")
theirs = optax.adamw(0.01).init(many)
for moved in (g.carry_over(tx.init(many), compact, many), g.from_optax(theirs, tx, many)):
    assert float(g.global_norm([x for key, x in moved.items() if "momentum" in key])) == 0
print("result", float(g.metrics(state)["grad_norm"]), float(g.global_norm(params)))
"""


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in "01":
            command = [sys.executable, "-c", WORKER, address, rank]
            own = environment | {"PYTHONHASHSEED": f"1{rank}"}
            workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=own))
            stack.callback(workers[-1].kill)
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    now = jnp.arange(8.0), ADAMW.init(jnp.arange(8.0))
    for _ in range(3):
        now = step(ADAMW, *now, now[0])
    for output in outputs:
        numbers = [float(word) for word in output.partition("result")[2].split()[:2]]
        assert_close(numbers, [now[1]["grad_norm"], g.global_norm(now[0])])


def test_an_optax_stage_gets_shards_only_if_it_treats_each_element_alone():
    def updates(stage):
        tx = g.in_shard_map(g.chain(stage, g.sgd(1)), "x")
        return on_two_devices(
            lambda x: tx.update(x, tx.init(x), x)[0], jnp.array([3.0, 4]), specs=jax.P("x")
        )

    assert_close(updates(optax.scale_by_adam()), [-1, -1], 1e-4)
    with pytest.raises(ValueError, match="needs whole arrays"):
        updates(optax.clip_by_global_norm(1.0))


def test_each_shard_draws_bits_of_its_own_and_gets_int8():
    tx = g.in_shard_map(g.stochastic_rounding(g.compress(g.sgd(1e-3, 0.9), "int8")), "x")

    def run(params):
        moved, state = step(tx, params, tx.init(params), jnp.cos(jnp.arange(64.0)) * params)
        return jnp.stack([moved, state["trace"].astype(moved.dtype)], 1), state["trace"]

    both, trace = on_two_devices(run, jnp.ones((128, 64), jnp.bfloat16), specs=jax.P("x"))
    assert trace.dtype == jnp.int8 and (both[:64] != both[64:]).any((0, 2)).all()


@pytest.mark.parametrize("seed", range(6))
def test_matrix_methods_in_random_layouts_equal_one_device(seed, monkeypatch):
    monkeypatch.setattr(dealing, "ELEMENTS_PER_BATCH", 64)  # so that long stacks take rounds
    random = np.random.default_rng(seed)
    mesh = mesh_of(
        ["Auto", "Explicit"][seed % 2], *[[(4,), ("x",)], [(2, 2), ("x", "y")]][seed % 4 // 2]
    )
    make = [g.muon, g.dion3, functools.partial(g.shampoo, matrix_eps=0.01)][seed // 2]
    tx = make(0.1, matrices=True, axes={True: (-2, -1)})
    stacks = [(), (), (), (4,), (5,), (2, 2), (3, 8)]
    shapes = [(*stacks[at], *random.choice([4, 8], 2).tolist()) for at in random.permutation(7)[:5]]

    def home(shape):
        spec = [None] * len(shape)
        for name, size in mesh.shape.items():
            axis = random.integers(len(shape))
            spec[axis] = name if shape[axis] % size == 0 else spec[axis]
        return jax.NamedSharding(mesh, jax.P(*spec))

    params, grads, homes = random_tree(shapes), random_tree(shapes, seed=1), [*map(home, shapes)]
    run = jax.jit(lambda params, grads: step(tx, params, tx.init(params), grads)[0])
    assert_close(run(*jax.device_put((params, grads), (homes, homes))), run(params, grads), 2e-3)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shard_state_keeps_the_state_split_and_the_parameters_whole(kind):
    inner, mesh = (
        g.chain(g.clip_by_global_norm(1.0), g.compress(g.adamw(0.1), "int8")),
        mesh_of(kind),
    )
    tx, (params, grads) = (
        g.shard_state(inner),
        jax.device_put((PARAMS, GRADS), jax.NamedSharding(mesh, jax.P())),
    )
    run = jax.jit(functools.partial(step, tx))
    for state in (tx.init(params), jax.jit(tx.init)(params)):
        now, state = run(*run(params, state, grads), grads)
        assert state["m/momentum"]["kernel"].addressable_shards[0].data.shape == (16, 128)
        assert now["kernel"].sharding.is_fully_replicated
    expected = step(inner, *step(inner, PARAMS, inner.init(PARAMS), GRADS), GRADS)[0]
    assert_close(now["bias"], expected["bias"])
    assert np.mean(abs(now["kernel"] - np.array(expected["kernel"])) > 1e-5) < 0.01
    with pytest.raises(ValueError, match="Replicate those on a mesh"):
        tx.init(PARAMS)
