"""Prints the tables of docs/benchmarks.md, measured on JAX's default device."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too

import jax

from benchmarks import (
    accelerator,
    backward,
    catalogue,
    full_batch,
    learning,
    loops,
    polar,
    quality,
    steps,
    timing,
    transfer,
)

STEP_SUITES = [steps.core, steps.interfaces, steps.torch, catalogue.wrappers, steps.compact]
STEP_SUITES += [steps.packed, steps.matrix, steps.switched]
OTHERS = [catalogue.catalogue, catalogue.nnx, polar.accuracy, loops.fit, loops.finder]
OTHERS += [backward.backward, backward.peaks, accelerator.accelerator, accelerator.large]
OTHERS += [full_batch.equations, full_batch.bounded, transfer.transfer, transfer.coordinates]
OTHERS += [quality.quality, quality.accumulation, learning.tune, learning.time_to_loss]
SUITES = {suite.__name__: suite for suite in STEP_SUITES + OTHERS}

parser = argparse.ArgumentParser(
    description=__doc__,
    epilog="\n".join(f"{name:14}{suite.__doc__}" for name, suite in SUITES.items()),
    formatter_class=argparse.RawTextHelpFormatter,
)
parser.add_argument("suites", nargs="*", help="by default, the first eight")
names = parser.parse_args().suites or [suite.__name__ for suite in STEP_SUITES]
if unknown := set(names) - SUITES.keys():
    parser.error(f"no such suite: {', '.join(sorted(unknown))}")

device, bandwidth = jax.devices()[0].device_kind, timing.copy_bandwidth() / 1e9
print(f"{device}, jax {jax.__version__}, copy bandwidth {bandwidth:.0f} GB/s")
for name in names:
    SUITES[name]()
