"""GaLore: project, run Adam, project back."""

import jax
import jax.numpy as jnp
from jax import Array

import gradtx
from gradtx.extend import Count, NonNegative, Selector, without_derivative

_NO_DERIVATIVE = (
    "GaLore's step has no derivative by its gradients: where two singular values are equal, its "
    "subspace jumps. To ignore that path, apply jax.lax.stop_gradient to the gradients."
)


def _is_wide(x: Array) -> bool:
    return x.shape[-2] <= x.shape[-1]


def _project(x: Array, basis: Array) -> Array:
    # The basis has a row for each element of the shorter side.
    return basis.mT.conj() @ x if _is_wide(x) else x @ basis


def _restore(y: Array, basis: Array, g: Array) -> Array:
    return basis @ y if _is_wide(g) else y @ basis.mT.conj()


@gradtx.piece
def galore(
    learning_rate: NonNegative,
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: float = 1.0,
    base_optimizer: gradtx.GradientTransformation | None = None,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
) -> gradtx.GradientTransformation:
    """GaLore (Zhao et al., 2024): saves memory by keeping Adam's moments in a low-rank subspace.

        p ← p - learning_rate · (scale · P adam(Pᵀ G) + weight_decay · p)

    P holds the leading singular vectors of a recent gradient, on its shorter side as in the
    authors' code. With more than two axes, the last two form the matrices of a stack, unless one
    of them is no longer than `rank`. Other parameters get plain Adam.

    Args:
        rank: The number of singular vectors.
        update_proj_gap: The number of steps between two singular value decompositions.
        scale: Multiplies the steps of the projected parameters.
        base_optimizer: The direction to compute in the subspace, by default `scale_by_adam()`.

    Examples:
        >>> state = gradtx.contrib.galore(1e-3, rank=4).init({"w": jnp.ones((100, 50))})
        >>> state["low_rank/m/momentum"]["w"].shape
        (100, 4)
    """

    def groups(params: gradtx.Params) -> gradtx.Params:
        def group(x: Array) -> str:
            is_stack = jnp.ndim(x) > 2 and min(x.shape[-2:]) > rank
            return "low_rank" if jnp.ndim(x) == 2 or is_stack else "full"

        return jax.tree.map(group, params)

    def first(param: Array) -> Array:
        short = min(param.shape[-2:])
        return jnp.zeros((*param.shape[:-2], short, min(rank, short)), param.dtype)

    def track(g: Array, basis: Array, count: Array) -> tuple[Array, Array]:
        def decompose() -> Array:
            u, _, vh = jnp.linalg.svd(without_derivative(g, _NO_DERIVATIVE), full_matrices=False)
            return (u if _is_wide(g) else vh.mT.conj())[..., : basis.shape[-1]]

        return g, jax.lax.cond(count % update_proj_gap == 0, decompose, lambda: basis)

    adam = gradtx.scale_by_adam() if base_optimizer is None else base_optimizer
    basis = {"projector": gradtx.Buffer(first, "other", narrowest="bfloat16")}
    low_rank = gradtx.in_basis(adam, basis, track, _project, _restore)
    return gradtx.chain(
        gradtx.partition(
            {"low_rank": gradtx.chain(low_rank, gradtx.scale(scale)), "full": adam}, groups
        ),
        gradtx.add_decayed_weights(weight_decay, mask),
        gradtx.scale_by_learning_rate(learning_rate),
    )
