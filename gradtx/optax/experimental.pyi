# Written by tests/optax/stubs.py.
# ruff: noqa: E501, I001, RUF100
# fmt: off
