"""`leafwise` and `join` for the commonest kind of rule: element by element, and not yet a step."""

import functools

from gradtx.core.declarations import Buffer
from gradtx.core.pieces import join, leafwise

per_element = functools.partial(leafwise, elementwise=True, makes_step=False)
join_per_element = functools.partial(join, elementwise=True, makes_step=False)

GRADIENTS = Buffer(holds="gradients")
