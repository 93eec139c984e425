"""L-BFGS's estimate B of the Hessian, in the two forms that a bounded step can use.

In both, `moves` and `turns` have a row for each pair, `inverses` is 0 for a pair that is not used,
and `ages` counts back from the newest.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from gradtx.extend import quotient
from gradtx.transforms.vectors import matmul


def _times(matrix: Array, vector: Array) -> Array:
    """For a small matrix. Under `vmap`, a CPU takes this faster than a batch of products."""
    return jnp.sum(matrix * vector[None], -1)


class Compact(NamedTuple):
    """B = θ·I - Wᵀ K⁻¹ W (Byrd, Nocedal and Schnabel, 1994). It suits many parameters."""

    theta: Array
    turns: Array
    moves: Array
    weights: Array  # W's rows are those of `turns` and `moves`, times these
    middle: Array  # K
    inverse: Array

    @classmethod
    def of(
        cls, theta: Array, turns: Array, moves: Array, inverses: Array, ages: Array, products: Array
    ) -> Self:
        """Row i of `products` has those of move i with all turns, and then with all moves."""
        # Each pair is scaled to a curvature of 1. Only its products with older pairs are current.
        units, eye = jnp.sqrt(inverses), jnp.eye(len(ages), dtype=theta.dtype)
        older = jnp.where(ages[:, None] < ages[None], jnp.outer(units, units), 0)
        lower, squares = jnp.split(products, 2, 1)
        own = jnp.where(inverses > 0, theta * inverses * jnp.diag(squares), 1)
        lower, squares = older * lower, theta * older * squares
        middle = jnp.block([[-eye, lower.T], [lower, squares + squares.T + eye * own[None]]])
        weights = jnp.concatenate([units, theta * units])
        return cls(theta, turns, moves, weights, middle, jnp.linalg.inv(middle))

    def image(self, x: Array) -> Array:
        """What the other methods need to know of a vector."""
        return jnp.concatenate([matmul(self.turns, x), matmul(self.moves, x)]) * self.weights

    def curvatures(self, d: Array, images: tuple[Array, Array]) -> tuple[Array, Array]:
        """dᵀ B d and dᵀ B z, given the images of d and of a z that is 0 wherever d is not."""
        solved = _times(self.inverse, images[0])
        return self.theta * jnp.sum(d * d) - jnp.sum(solved * images[0]), -jnp.sum(
            solved * images[1]
        )

    def newton(self, is_free: Array, g: Array, images: tuple[Array, Array]) -> Array:
        """The minimum over the free parameters, with the others at z. Their -g is d."""
        rows = jnp.where(is_free[None], jnp.concatenate([self.turns, self.moves]), 0)
        gram = matmul(rows, rows.T) * jnp.outer(self.weights, self.weights)
        pull = _times(self.inverse, images[1])
        residual = (images[0] + _times(gram, pull)) / self.theta
        mix = pull + jnp.linalg.solve(self.middle - gram / self.theta, residual)
        return (matmul(mix * self.weights, rows) - g) / self.theta


class Dense(NamedTuple):
    """B itself, with the methods of `Compact`. For a few parameters it is far less work."""

    theta: Array
    matrix: Array

    @classmethod
    def of(cls, theta: Array, turns: Array, moves: Array, inverses: Array, ages: Array) -> Self:
        def learn(matrix: Array, row: Array) -> tuple[Array, None]:
            s, y, inverse = moves[row], turns[row], inverses[row]
            bs = _times(matrix, s)
            share = jnp.where(inverse > 0, quotient(1, jnp.sum(s * bs)), 0)
            return matrix + inverse * jnp.outer(y, y) - share * jnp.outer(bs, bs), None

        start = theta * jnp.eye(moves.shape[1], dtype=theta.dtype)
        return cls(theta, lax.scan(learn, start, ages, reverse=True)[0])  # age i is in row ages[i]

    def image(self, x: Array) -> Array:
        return _times(self.matrix, x)

    def curvatures(self, d: Array, images: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.sum(d * images[0]), jnp.sum(d * images[1])

    def newton(self, is_free: Array, g: Array, images: tuple[Array, Array]) -> Array:
        """By Gauss-Jordan elimination. Under `vmap`, LAPACK would take one matrix at a time."""
        eye = jnp.eye(len(g), dtype=g.dtype)
        matrix = jnp.where(is_free[:, None] & is_free[None], self.matrix, eye)
        rows = jnp.concatenate([matrix, jnp.where(is_free, -g - images[1], 0)[:, None]], 1)

        def eliminate(at: Array, rows: Array) -> Array:
            row = (rows[at] / rows[at, at])[None]
            return jnp.where(eye[at, :, None] == 1, row, rows - rows[:, at, None] * row)

        return lax.fori_loop(0, len(g), eliminate, rows)[:, -1]  # type: ignore[no-any-return]
