"""Optax, for whole programs: `import gradtx.optax as optax`.

Every name is Optax's, and so is every state. gradtx computes the steps wherever it can.
"""

import functools
import sys

try:
    import optax as _optax
except ModuleNotFoundError as error:
    error.add_note("gradtx.optax needs Optax. Install gradtx with its extra, [optax].")
    raise

from gradtx.optax import names as _names
from gradtx.optax import pickles as _pickles

_names.add_submodules()
sys.modules.update({f"{__name__}.state": _pickles, f"{__name__}.nesting": _pickles})
__getattr__, __dir__ = functools.partial(_names.seen, _optax), _optax.__dir__
