# Written by tests/optax/stubs.py.
# ruff: noqa: E501, I001, RUF100
# fmt: off
from optax.perturbations import Gumbel as Gumbel, Normal as Normal, make_perturbed_fun as make_perturbed_fun
