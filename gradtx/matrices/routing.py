"""Giving a model's hidden matrices to a matrix method, and its other parameters to AdamW."""

import fnmatch
from collections.abc import Hashable, Mapping
from typing import Any

from gradtx import trees
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.stage import Scope, Stage
from gradtx.matrices.axes import AxesBySelector, MatrixAxes, layout_of
from gradtx.matrices.dealing import devices_of
from gradtx.matrices.hidden import hidden_matrices
from gradtx.selectors import Selector, Tree, as_glob
from gradtx.storage import layouts
from gradtx.storage.store import State
from gradtx.wrappers.groups import Groups
from gradtx.wrappers.spreading import Spread


class Route(Groups):
    def __init__(
        self, matrix: GradientTransformation, other: GradientTransformation, matrices: Selector
    ) -> None:
        super().__init__({"matrix": matrix, "other": other})
        self.matrices = matrices

    def members(self, tree: Tree) -> Mapping[Hashable, set[str]]:
        chosen = (
            hidden_matrices(layout_of(tree))
            if self.matrices is None
            else tree.select(self.matrices)
        )
        return {"matrix": chosen, "other": tree.leaves.keys() - chosen}

    def verify(self, state: State, scope: Scope) -> None:
        groups = scope.child(0), scope.child(1)
        buffers = ([x.state_keys[n] for n, held in x.stage.names.items() if held] for x in groups)
        matrices, others = (
            {*layouts.covered(state, key, scope.tree.leaves) for key in each[:1]}
            for each in buffers
        )
        if moved := (matrices & groups[1].leaves.keys()) | (others & groups[0].leaves.keys()):
            globs = sorted({as_glob(path) for path in matrices})
            picked = {path for glob in globs for path in fnmatch.filter(scope.tree.leaves, glob)}
            selector = (globs if picked == matrices else sorted(matrices)) or False
            raise ValueError(
                f"The saved run and this optimizer differ on whether {trees.listed(moved)} "
                f"are matrices. To continue that run as it was, give matrices={selector}. "
                "To switch, use gradtx.carry_over(state, tx, params, drop=True)."
            )


class _WithItsMatrices(Spread):
    def __init__(self, inner: Stage, axes: AxesBySelector) -> None:
        super().__init__(inner)
        self.per_leaf = {"axes": MatrixAxes(axes)}

    def chosen(self, scope: Scope) -> frozenset[str]:
        def is_dealt(name: str, axes: Any) -> bool:
            param = scope.tree.leaves.get(name)
            if param is None or -param.ndim in axes.inputs + axes.outputs:
                return False
            return bool(len(param) % devices_of(param) == 0)

        return frozenset(
            name for name, axes in scope.facts()["axes"].items() if is_dealt(name, axes)
        )


@piece
def on_whole_matrices(tx: GradientTransformation, axes: AxesBySelector = None) -> Stage:
    """On a mesh, gives each device whole matrices of a stack, and all their state, as SOAP does.

    Only the gradient and the result then travel. It applies where the devices divide axis 0.

    Examples:
        >>> tx = gradtx.extend.on_whole_matrices(gradtx.normalize_rows())
    """
    return _WithItsMatrices(stage_of(tx), axes)


@piece
def route(
    matrix: GradientTransformation, other: GradientTransformation, matrices: Selector = None
) -> Stage:
    """Gives a model's hidden matrices to one transformation, and the rest to another, as Muon does.

    Args:
        matrix: The transformation for the matrices.
        other: The one for embeddings, heads and vectors.

    Examples:
        >>> tx = gradtx.extend.route(gradtx.orthogonalize(), gradtx.scale_by_adam())
    """
    return Route(matrix, other, matrices)
