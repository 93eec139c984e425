"""`optax.tree_utils`: the functions of `optax.tree` under their longer names."""

from gradtx.optax import tree
from gradtx.optax.installed import handing_through

_OWN = ("get", "get_all_with_path", "set", "map_params")

__getattr__, __dir__ = handing_through(
    "tree_utils", {f"tree_{name}": getattr(tree, name) for name in _OWN}
)
