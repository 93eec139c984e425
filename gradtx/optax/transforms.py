"""`optax.transforms`, with the same replacements as the top level."""

from gradtx.optax.installed import handing_through
from gradtx.optax.names import OWN

__getattr__, __dir__ = handing_through("transforms", OWN)
