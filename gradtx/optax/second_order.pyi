# Written by tests/optax/stubs.py.
# ruff: noqa: E501, I001, RUF100
# fmt: off
from optax.second_order import fisher_diag as fisher_diag, hessian_diag as hessian_diag, hvp as hvp
