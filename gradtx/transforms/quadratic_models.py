"""L-BFGS's estimate B of the Hessian, in the two forms that a bounded step can use.

In both, `moves` and `turns` have a row for each pair, `inverses` is 0 for a pair that is not used,
and `ages` counts back from the newest.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from gradtx.extend import quotient
from gradtx.transforms.vectors import matmul

_BLOCK = 8  # parameters that enter or leave the free ones are looked for in blocks of this many
_ROUNDS, _FEWEST_BLOCKS = 32, 16  # all blocks take that many rounds, of at least this many each


def _times(matrix: Array, vector: Array) -> Array:
    """For a small matrix. Under `vmap`, a CPU takes this faster than a batch of products."""
    return jnp.sum(matrix * vector[None], -1)


def _solved(matrix: Array, right: Array) -> Array:
    """By Gauss-Jordan elimination, for a small matrix whose leading minors are all regular.

    LAPACK takes longer to call than this takes to run, and under `vmap` one matrix at a time.
    """
    size = len(matrix)

    def eliminate(at: Array, rows: Array) -> Array:
        row = (rows[at] / rows[at, at])[None]
        return jnp.where(jnp.arange(size)[:, None] == at, row, rows - rows[:, at, None] * row)

    return lax.fori_loop(0, size, eliminate, jnp.concatenate([matrix, right], 1))[:, size:]  # type: ignore[no-any-return]


def _with_columns(gram: Array, parts: tuple[Array, Array], signs: Array) -> Array:
    """`gram` + W diag(`signs`) Wᵀ, in a time that grows with the signs that are not 0."""
    blocks = jnp.pad(signs, (0, -len(signs) % _BLOCK)).reshape(-1, _BLOCK)
    count = min(max(len(blocks) // _ROUNDS, _FEWEST_BLOCKS), len(blocks))

    def add_some(both: tuple[Array, Array]) -> tuple[Array, Array]:
        is_left, chosen = lax.top_k(both[1], count)
        at = (_BLOCK * chosen[:, None] + jnp.arange(_BLOCK, dtype=chosen.dtype)[None]).ravel()
        columns = jnp.concatenate([jnp.take(x, at, 1, mode="clip") for x in parts])
        own = jnp.where(is_left[:, None] > 0, blocks[chosen], 0).reshape(1, -1)
        return both[0] + matmul(columns * own, columns.T), both[1].at[chosen].set(0)

    left = jnp.any(blocks != 0, 1).astype(jnp.float32)
    return lax.while_loop(lambda both: both[1].max() > 0, add_some, (gram, left))[0]


class Products(NamedTuple):
    """What `Compact` keeps from step to step, since only one pair and a few parameters change."""

    whole: Array  # row i has those of move i with all turns, and then with all moves
    free: Array  # of all turns and moves with each other, over the free parameters
    is_free: Array

    def with_pair(
        self, row: Array, new: tuple[Array, Array], kept: tuple[Array, Array]
    ) -> Products:
        """After the `new` turn and move were put in that `row` of those that are `kept`."""

        def with_all(x: Array) -> Array:
            return jnp.concatenate([matmul(each, x) for each in kept])

        free = self.free
        for at, x in zip((row, row + len(self.whole)), new, strict=True):
            own = with_all(jnp.where(self.is_free, x, 0))
            is_own = jnp.arange(len(free), dtype=row.dtype) == at
            free = jnp.where(
                is_own[:, None], own[None], jnp.where(is_own[None], own[:, None], free)
            )
        return Products(self.whole.at[row].set(with_all(new[1])), free, self.is_free)


class Compact(NamedTuple):
    """B = θ·I - Wᵀ K⁻¹ W (Byrd, Nocedal and Schnabel, 1994). It suits many parameters."""

    theta: Array
    turns: Array
    moves: Array
    weights: Array  # W's rows are those of `turns` and `moves`, times these
    middle: Array  # K
    inverse: Array
    products: Products

    @classmethod
    def of(
        cls,
        theta: Array,
        turns: Array,
        moves: Array,
        inverses: Array,
        ages: Array,
        products: Products,
    ) -> Self:
        # Each pair is scaled to a curvature of 1. Only its products with older pairs are current.
        units, eye = jnp.sqrt(inverses), jnp.eye(len(ages), dtype=theta.dtype)
        older = jnp.where(ages[:, None] < ages[None], jnp.outer(units, units), 0)
        lower, squares = jnp.split(products.whole, 2, 1)
        own = jnp.where(inverses > 0, theta * inverses * jnp.diag(squares), 1)
        lower, squares = older * lower, theta * older * squares
        middle = jnp.block([[-eye, lower.T], [lower, squares + squares.T + eye * own[None]]])
        weights = jnp.concatenate([units, theta * units])
        inverse = _solved(middle, jnp.eye(len(middle), dtype=middle.dtype))
        return cls(theta, turns, moves, weights, middle, inverse, products)

    def image(self, x: Array) -> Array:
        """What the other methods need to know of a vector."""
        return jnp.concatenate([matmul(self.turns, x), matmul(self.moves, x)]) * self.weights

    def curvatures(self, d: Array, images: tuple[Array, Array]) -> tuple[Array, Array]:
        """dᵀ B d and dᵀ B z, given the images of d and of a z that is 0 wherever d is not."""
        solved = _times(self.inverse, images[0])
        return self.theta * jnp.sum(d * d) - jnp.sum(solved * images[0]), -jnp.sum(
            solved * images[1]
        )

    def over(self, is_free: Array) -> Self:
        """The model, for a Newton step of these parameters alone."""
        whole, free, was_free = self.products
        signs = is_free.astype(free.dtype) - was_free.astype(free.dtype)
        free = _with_columns(free, (self.turns, self.moves), signs)
        return self._replace(products=Products(whole, free, is_free))

    def newton(self, g: Array, images: tuple[Array, Array]) -> Array:
        """The free parameters' part of the minimum, with the others at z. Their -g is d."""
        gram = self.products.free * jnp.outer(self.weights, self.weights)
        pull = _times(self.inverse, images[1])
        residual = (images[0] + _times(gram, pull)) / self.theta
        mix = pull + _solved(self.middle - gram / self.theta, residual[:, None])[:, 0]
        of_turns, of_moves = jnp.split(mix * self.weights, 2)
        return (matmul(of_turns, self.turns) + matmul(of_moves, self.moves) - g) / self.theta


class Dense(NamedTuple):
    """B itself, with the methods of `Compact`. For a few parameters it is far less work."""

    theta: Array
    matrix: Array
    is_free: Array | None = None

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

    def over(self, is_free: Array) -> Self:
        return self._replace(is_free=is_free)

    def newton(self, g: Array, images: tuple[Array, Array]) -> Array:
        is_free = self.is_free
        assert is_free is not None
        eye = jnp.eye(len(g), dtype=g.dtype)
        matrix = jnp.where(is_free[:, None] & is_free[None], self.matrix, eye)
        return _solved(matrix, jnp.where(is_free, -g - images[1], 0)[:, None])[:, 0]
