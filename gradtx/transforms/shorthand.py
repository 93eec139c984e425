"""`leafwise` and `join` for the commonest kind of rule: element by element, and not yet a step."""

import functools
from collections.abc import Callable

from gradtx.core.declarations import Buffer
from gradtx.core.pair import GradientTransformation
from gradtx.core.pieces import join, leafwise

_Maker = Callable[..., GradientTransformation]

per_element: _Maker = functools.partial(leafwise, elementwise=True, makes_step=False)
join_per_element: _Maker = functools.partial(join, elementwise=True, makes_step=False)

GRADIENTS = Buffer(holds="gradients")
