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
import orbax.checkpoint as ocp
import pytest

import gradtx as g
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
        (COMPACT, "bfloat16"),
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
    mesh = mesh_of("Auto")
    params, grads = shard((PARAMS, GRADS), mesh)
    args = params, tx.init(params), grads
    specs = jax.tree.map(lambda x: x.sharding.spec, args)
    run = jax.shard_map(functools.partial(step, tx), mesh=mesh, in_specs=specs, out_specs=specs[:2])
    assert_close(jax.jit(run)(*args), step(tx, PARAMS, tx.init(PARAMS), GRADS))


@pytest.mark.parametrize("tx", [g.muon(0.1), g.adafactor(0.1)])
def test_shard_map_refuses_what_needs_whole_arrays(tx):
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
    now = params, shard(ADAMW.init(params), mesh)
    places = jax.tree.map(lambda x: x.sharding, now)
    run = jax.jit(functools.partial(step, ADAMW), out_shardings=places if kind == "Auto" else None)
    for _ in range(3):
        now = run(*now, grads)
    assert_close(now, three_steps(ADAMW, PARAMS, GRADS))
    assert now[0]["kernel"].is_fully_replicated
    assert now[1]["m/momentum"]["kernel"].addressable_shards[0].data.shape == (32, 64)


@pytest.mark.parametrize("tx", [ADAMW, g.compress(ADAMW, "int8")])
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
            workers.append(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
            )
            stack.callback(workers[-1].kill)
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    now = jnp.arange(8.0), ADAMW.init(jnp.arange(8.0))
    for _ in range(3):
        now = step(ADAMW, *now, now[0])
    for output in outputs:
        numbers = [float(word) for word in output.partition("result")[2].split()[:2]]
        assert_close(numbers, [now[1]["grad_norm"], g.global_norm(now[0])])
