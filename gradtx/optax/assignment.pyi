# Written by tests/optax/stubs.py.
# ruff: noqa: E501, I001, RUF100
# fmt: off
from optax.assignment import base_hungarian_algorithm as base_hungarian_algorithm, hungarian_algorithm as hungarian_algorithm
