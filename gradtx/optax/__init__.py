"""Optax's names, for whole programs: `import gradtx.optax as optax`.

A name is gradtx's own wherever that does what Optax's does. Every other one comes from the
installed Optax.
"""

from gradtx.optax import contrib, schedules, transforms, tree, tree_utils  # noqa: F401
from gradtx.optax.installed import handing_through
from gradtx.optax.names import OWN

__getattr__, __dir__ = handing_through("", OWN)
