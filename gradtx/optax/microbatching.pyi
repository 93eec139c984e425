# Written by tests/optax/stubs.py.
# ruff: noqa: E501, I001, RUF100
# fmt: off
from optax.microbatching import AccumulationType as AccumulationType, Accumulator as Accumulator, micro_grad as micro_grad, micro_vmap as micro_vmap, microbatch as microbatch, reshape_batch_axis as reshape_batch_axis
