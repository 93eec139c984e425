"""Compiles for NVIDIA H100s on a machine that has none."""

import functools

import jax
import numpy as np
from jax.experimental import topologies

jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin would look for a real device

# The H100 SXM's data sheet, as XLA's GpuTargetConfigProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 } "
    "gpu_device_info { cuda_compute_capability { major: 9 } "
    + " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    + " }"
)


@functools.cache
def mesh(count):
    """H100s along the Auto axis "x". With two counts, along "x" and "y"."""
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology=f"1x1x{np.prod(count)}"
    )
    return jax.sharding.Mesh(np.array(found.devices).reshape(count), ("x", "y")[: np.size(count)])


def placed(tree, count, spec_of=lambda x: jax.P()):
    """Abstract arrays like those of `tree`, on `count` devices."""

    def place(x):
        home = jax.NamedSharding(mesh(count), spec_of(x))
        if count == 1:
            home = jax.sharding.SingleDeviceSharding(mesh(1).devices[0])
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=home)

    return jax.tree.map(place, tree)


def initial_state(init, params):
    """The abstract state, sharded as the compiler would shard the result of a jitted `init`."""
    program = jax.jit(init, keep_unused=True).lower(params).compile()
    return jax.tree.map(
        lambda x, home: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=home),
        program.out_info,
        program.output_shardings,
    )


def compile_step(step, params, state, *more):
    """`step` returns the next parameters and state first. Both are donated, and stay in place."""
    homes = jax.tree.map(lambda x: x.sharding, (params, state))
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*homes, None))
    return jitted.lower(params, state, *more).compile()


def peak_bytes(program):
    """On each device: the arguments, the temporaries, and results that reuse no argument."""
    memory = program.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh
