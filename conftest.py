"""Settings shared by the tests and the doctests."""

import gc
import os

import jax
import jax.numpy as jnp
import matplotlib
import pytest

import gradtx

if jax.config.read("jax_disable_most_optimizations") and jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"  # the older, quicker generator

matplotlib.use("agg")
gc.set_threshold(200_000)  # tracing makes many objects, and JAX's caches make collections slow
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gradtx=gradtx, jax=jax, jnp=jnp)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
