"""GaLore: project, run Adam, project back."""

import jax
import jax.numpy as jnp
from jax import Array

import gradtx
from gradtx.extend import Axes, Count, NonNegative, Roles, Selector, without_derivative

_NO_DERIVATIVE = (
    "GaLore's step has no derivative by its gradients: where two singular values are equal, its "
    "subspace jumps. To ignore that path, apply jax.lax.stop_gradient to the gradients."
)


def _is_wide(x: Array) -> bool:
    return x.shape[-2] <= x.shape[-1]


def _as_matrices(x: Array, axes: Axes) -> Array:
    """`x` itself, if its last two axes are the two sides."""
    return x if {*axes.inputs, *axes.outputs} == {-2, -1} else axes.fold(x)


def _project(x: Array, basis: Array, axes: Axes) -> Array:
    x = _as_matrices(x, axes)  # the basis has a row for each element of the shorter side
    return basis.mT.conj() @ x if _is_wide(x) else x @ basis


def _restore(y: Array, basis: Array, g: Array, axes: Axes) -> Array:
    matrices = _as_matrices(g, axes)
    x = basis @ y if _is_wide(matrices) else y @ basis.mT.conj()
    return x if matrices is g else axes.unfold(x, g)


@gradtx.piece
def galore(
    learning_rate: NonNegative,
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: float = 1.0,
    base_optimizer: gradtx.GradientTransformation | None = None,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
    *,
    roles: Roles | None = None,
) -> gradtx.GradientTransformation:
    """GaLore (Zhao et al., 2024): saves memory by keeping Adam's moments in a low-rank subspace.

        p ← p - learning_rate · (scale · P adam(Pᵀ G) + weight_decay · p)

    P holds the leading singular vectors of a recent gradient, on its shorter side as in the
    authors' code. The parameters that are not projected get plain Adam.

    Args:
        rank: The number of singular vectors.
        update_proj_gap: The number of steps between two singular value decompositions.
        scale: Multiplies the steps of the projected parameters.
        base_optimizer: The direction to compute in the subspace, by default `scale_by_adam()`.
        roles: From `gradtx.roles`, to project the hidden matrices only. Without it, every parameter
            with two axes is projected, and any other whose last two axes are longer than `rank`.

    Examples:
        >>> state = gradtx.contrib.galore(1e-3, rank=4).init({"w": jnp.ones((100, 50))})
        >>> state["low_rank/m/momentum"]["w"].shape
        (100, 4)
    """

    def is_projected(params: gradtx.Params) -> gradtx.Params:
        return jax.tree.map(
            lambda x: jnp.ndim(x) == 2 or (jnp.ndim(x) > 2 and min(x.shape[-2:]) > rank), params
        )

    def first(param: Array, axes: Axes) -> Array:
        *stack, rows, columns = _as_matrices(param, axes).shape
        return jnp.zeros((*stack, min(rows, columns), min(rank, rows, columns)), param.dtype)

    def track(g: Array, basis: Array, count: Array, axes: Axes) -> tuple[Array, Array]:
        def decompose() -> Array:
            x = without_derivative(_as_matrices(g, axes), _NO_DERIVATIVE)
            u, _, vh = jnp.linalg.svd(x, full_matrices=False)
            return (u if _is_wide(x) else vh.mT.conj())[..., : basis.shape[-1]]

        return g, jax.lax.cond(count % update_proj_gap == 0, decompose, lambda: basis)

    adam = gradtx.scale_by_adam() if base_optimizer is None else base_optimizer
    basis = {"projector": gradtx.Buffer(first, "other", narrowest="bfloat16")}
    chosen, axes = (roles.hidden, roles.axes) if roles else (is_projected, {True: (-2, -1)})
    low_rank = gradtx.in_basis(adam, basis, track, _project, _restore, axes=gradtx.MatrixAxes(axes))
    groups = {"low_rank": gradtx.chain(low_rank, gradtx.scale(scale)), "full": adam}
    return gradtx.chain(
        gradtx.partition(groups, where={"low_rank": chosen}),
        gradtx.add_decayed_weights(weight_decay, mask),
        gradtx.scale_by_learning_rate(learning_rate),
    )
