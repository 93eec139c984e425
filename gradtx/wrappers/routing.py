"""Giving a model's hidden matrices to a matrix method, and its other parameters to AdamW."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from gradtx import trees
from gradtx.core.pair import GradientTransformation, piece
from gradtx.core.stage import Scope, Stage
from gradtx.selectors import Selector, Tree
from gradtx.storage import layouts
from gradtx.transforms.matrix.axes import as_glob, layout_of
from gradtx.transforms.matrix.hidden import hidden_matrices
from gradtx.wrappers.groups import Groups


class Route(Groups):
    def __init__(self, matrix: Any, other: Any, matrices: Selector) -> None:
        super().__init__({"matrix": matrix, "other": other})
        self.matrices = matrices

    def members(self, tree: Tree) -> Mapping[Any, set[str]]:
        chosen = (
            hidden_matrices(layout_of(tree))
            if self.matrices is None
            else tree.select(self.matrices)
        )
        return {"matrix": chosen, "other": tree.leaves.keys() - chosen}

    def verify(self, state: Mapping[str, Any], scope: Scope) -> None:
        groups = scope.child(0), scope.child(1)
        first = (
            next(x.keys[name] for name, buffer in x.stage.names.items() if buffer) for x in groups
        )
        matrices, others = (layouts.covered(state, key, scope.tree.leaves) for key in first)
        if moved := (matrices & groups[1].leaves.keys()) | (others & groups[0].leaves.keys()):
            globs = sorted({as_glob(path) for path in matrices})
            picked = {path for glob in globs for path in fnmatch.filter(scope.tree.leaves, glob)}
            selector = (globs if picked == matrices else sorted(matrices)) or False
            raise ValueError(
                f"The saved run and this optimizer differ on whether {trees.listed(moved)} "
                f"are matrices. To continue that run as it was, give matrices={selector}. "
                "To switch, use gradtx.carry_over(state, tx, params, drop=True)."
            )


@piece
def route(
    matrix: GradientTransformation, other: GradientTransformation, matrices: Selector
) -> Stage:
    """A partition into matrices and other leaves. A model may lack either."""
    return Route(matrix, other, matrices)
