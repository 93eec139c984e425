"""Settings shared by the tests and the doctests."""

import gc

import jax
import jax.numpy as jnp
import matplotlib
import pytest

import gradtx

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
