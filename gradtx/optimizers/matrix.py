"""Optimizers that treat hidden weights as matrices, and give the other leaves to AdamW.

Their steps are sized like AdamW's, so its learning rate and weight decay are a good start.
"""

from jax import Array
from jax.typing import DTypeLike

from gradtx import GradientTransformation, along, chain, fork, identity, piece
from gradtx.extend import (
    AxesBySelector,
    Count,
    Decay,
    NonNegative,
    Positive,
    Roles,
    Selector,
    on_whole_matrices,
    route,
    with_roles,
)
from gradtx.transforms.adaptive import corrected, scale_by_adam
from gradtx.transforms.corrections import nesterov_correction
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.kronecker import in_eigenbasis, scale_by_shampoo
from gradtx.transforms.moments import divide_by_root, momentum, second_moment
from gradtx.transforms.orthogonal import Coefficients, Portion, orthogonalize, scale_by_shape
from gradtx.transforms.rows import drain_largest_rows, normalize_rows
from gradtx.transforms.scaling import graft, scale_by_learning_rate
from gradtx.transforms.shorthand import join_per_element, stored_as


def _decay_and_rate(
    decay: NonNegative, mask: Selector, rate: NonNegative
) -> GradientTransformation:
    return chain(add_decayed_weights(decay, mask), scale_by_learning_rate(rate))


def _branch_m(m: Array) -> Array:
    return m


def _momentum(beta: Decay, nesterov: bool, dtype: DTypeLike | None) -> GradientTransformation:
    """No plain bias correction: a polar factor does not depend on the size of its matrix."""
    m = stored_as(dtype, momentum(beta))
    return chain(fork(m=m, g=identity()), nesterov_correction(beta)) if nesterov else fork(m=m)


@piece
def muon(
    learning_rate: NonNegative,
    ns_coeffs: Coefficients | None = None,
    ns_steps: Count = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Selector = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_nesterov: bool = False,
    adam_learning_rate: NonNegative | None = None,
    adam_weight_decay: NonNegative | None = None,
    consistent_rms: NonNegative | None = 0.2,
    row_decay: Decay | None = None,
    roles: Roles | None = None,
    matrices: Selector = None,
    axes: AxesBySelector = None,
) -> GradientTransformation:
    """Muon (Jordan et al., 2024): orthogonalized momentum. It needs fewer steps than AdamW.

        m ← beta · m + (1 - beta) · g
        p ← p - learning_rate · (size · orthogonalize(m) + weight_decay · p)

    That is for hidden matrices; embeddings, heads and vectors get AdamW. The steps are sized like
    AdamW's, so its learning rate and weight decay are a good start.

    Args:
        ns_coeffs: The `coefficients` of `orthogonalize`.
        ns_steps: Its number of Newton-Schulz steps.
        beta: How much of the momentum is kept at each step.
        eps: AdamW's `eps`.
        adam_eps_root: AdamW's `eps_root`.
        adam_nesterov: Whether AdamW has Nesterov momentum.
        adam_learning_rate: AdamW's learning rate, if it is not the same.
        adam_weight_decay: AdamW's weight decay, if it is not the same.
        consistent_rms: The root mean square of a matrix's step, before the learning rate (Liu et
            al., 2025). `None` gives the original size, √max(1, outputs / inputs).
        row_decay: A decay such as 0.95 adds `normalize_rows`, and makes it NorMuon (Li et al.,
            2025).

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.ones((4, 4))}
        >>> [row.rule for row in gradtx.describe(gradtx.muon(0.01), params).rows.values()]
        ['adamw', 'muon']
    """
    matrices, axes = with_roles(roles, matrices, axes)
    direction = chain(
        _momentum(beta, nesterov, mu_dtype),
        join_per_element(_branch_m),
        orthogonalize(ns_steps, ns_coeffs, axes=axes),
        identity() if row_decay is None else normalize_rows(row_decay, axes),
        scale_by_shape(consistent_rms, 1.0, axes),
    )
    adam = scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=adam_nesterov)
    step = _decay_and_rate(weight_decay, weight_decay_mask, learning_rate)
    if adam_learning_rate is None and adam_weight_decay is None:
        return chain(route(direction, adam, matrices), step)
    adam_step = _decay_and_rate(
        weight_decay if adam_weight_decay is None else adam_weight_decay,
        weight_decay_mask,
        learning_rate if adam_learning_rate is None else adam_learning_rate,
    )
    return route(chain(direction, step), chain(adam, adam_step), matrices)


@piece
def dion3(
    learning_rate: NonNegative,
    fraction: Portion = 0.25,
    beta: Decay = 0.95,
    row_decay: Decay = 0.95,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
    *,
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    roles: Roles | None = None,
    matrices: Selector = None,
    axes: AxesBySelector = None,
) -> GradientTransformation:
    """Dion3 (arXiv 2608.11612): a cheaper NorMuon, which orthogonalizes only the largest rows.

        m ← m + g
        p ← p - learning_rate · (size · orthogonalize(the largest rows of m) + weight_decay · p)

    The other rows keep their momentum until their turn comes. Unlike in the reference code, the
    step is scaled up as `fraction` falls, so that the learning rate need not change. Embeddings,
    heads and vectors get AdamW.

    Args:
        beta: How much of a row's momentum is kept after it takes a step.
        row_decay: How much of each row's second moment is kept at each step.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.ones((4, 4))}
        >>> [row.rule for row in gradtx.describe(gradtx.dion3(0.01), params).rows.values()]
        ['adamw', 'dion3']
    """
    matrices, axes = with_roles(roles, matrices, axes)
    direction = chain(
        drain_largest_rows(beta, fraction, axes),
        orthogonalize(fraction=fraction, axes=axes),
        normalize_rows(row_decay, axes),
        scale_by_shape(0.2, fraction, axes),
    )
    return chain(
        route(direction, scale_by_adam(adam_b1, adam_b2), matrices),
        _decay_and_rate(weight_decay, mask, learning_rate),
    )


@piece
def soap(
    learning_rate: NonNegative,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
    *,
    nesterov: bool = False,
    kl: bool = False,
    orthogonal: bool = False,
    refresh_every: Count | None = None,
    max_dim: Count = 4096,
    roles: Roles | None = None,
    matrices: Selector = None,
    axes: AxesBySelector = None,
) -> GradientTransformation:
    """SOAP (Vyas et al., 2025): Adam in the eigenbasis of Shampoo's preconditioner.

        p ← p - learning_rate · (Q₁ adam(Q₁ᵀ G Q₂) Q₂ᵀ + weight_decay · p)

    Q₁ and Q₂ hold the eigenvectors of the moving averages of G Gᵀ and Gᵀ G. The first step, which
    the paper spends on finding them, is a step of plain Adam. Embeddings, heads and vectors get
    AdamW.

    Args:
        orthogonal: Whether each matrix's step is then orthogonalized and sized as Muon's is.
        refresh_every: The number of steps between two refreshes of the basis. By default that is 1
            for the first 50 steps, where an old basis makes the loss jump, and then 10.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.ones((4, 4))}
        >>> [row.rule for row in gradtx.describe(gradtx.soap(0.01), params).rows.values()]
        ['adamw', 'soap']
    """
    matrices, axes = with_roles(roles, matrices, axes)
    adam = chain(along(v=corrected(second_moment(b2), b2)), divide_by_root(eps))
    ahead = chain(fork(m=momentum(b1), g=identity(), v=identity()), nesterov_correction(b1))
    direction = chain(
        ahead if nesterov else fork(m=corrected(momentum(b1), b1), v=identity()),
        in_eigenbasis(adam, b2, refresh_every, max_dim, axes, kl),
    )
    if orthogonal:
        direction = chain(direction, orthogonalize(axes=axes), scale_by_shape(0.2, 1.0, axes))
    others = scale_by_adam(b1, b2, eps, nesterov=nesterov)
    return chain(
        route(on_whole_matrices(direction, axes), others, matrices),
        _decay_and_rate(weight_decay, mask, learning_rate),
    )


@piece
def shampoo(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Selector = None,
    *,
    matrix_eps: Positive = 1e-6,
    refresh_every: Count = 10,
    max_dim: Count = 4096,
    roles: Roles | None = None,
    matrices: Selector = None,
    axes: AxesBySelector = None,
) -> GradientTransformation:
    """Shampoo (Gupta et al., 2018): preconditions each side of a matrix, at Adam's step size.

        p ← p - learning_rate · (size · L^(-1/4) m R^(-1/4) + weight_decay · p)

    L and R are the moving averages of G Gᵀ and Gᵀ G. Embeddings, heads and vectors get AdamW.

    Args:
        matrix_eps: This share of the largest eigenvalue of L or R is added to all of them.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.ones((4, 4))}
        >>> [row.rule for row in gradtx.describe(gradtx.shampoo(0.01), params).rows.values()]
        ['adamw', 'shampoo']
    """
    matrices, axes = with_roles(roles, matrices, axes)
    direction = chain(
        fork(m=corrected(momentum(b1), b1), g=identity(), v=corrected(second_moment(b2), b2)),
        fork(
            direction=scale_by_shampoo(b2, refresh_every, max_dim, matrix_eps, axes),
            size=divide_by_root(eps),
        ),
        graft(),
    )
    return chain(
        route(on_whole_matrices(direction, axes), scale_by_adam(b1, b2, eps), matrices),
        _decay_and_rate(weight_decay, mask, learning_rate),
    )
