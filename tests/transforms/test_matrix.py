"""The matrix methods against SVDs and float64 NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import gradtx as g
from gradtx.matrices import coefficients, polar
from tests.support import assert_close, first_update, mesh_of, random_tree, scan, shard

HALF = jax.default_backend() != "cpu"  # accelerators multiply in half precision
EXACT = g.orthogonalize(steps=10)


def polar_factor(x):
    u, s, vt = np.linalg.svd(np.asarray(x, np.complex128 if np.iscomplexobj(x) else float), False)
    return (u * (s > 1e-9 * s.max())) @ vt


def with_spectrum(shape, values):
    generator = np.random.default_rng(0)
    u, v = (np.linalg.qr(generator.standard_normal((n, len(values))))[0] for n in shape)
    return u, v, jnp.float32((u * values) @ v.T)


@pytest.mark.parametrize(("low", "high"), [(0.02, 1.0), (0.1, 1.9), (0.7, 1.3)])
def test_each_polynomial_is_the_minimax_one(low, high):
    powers = np.linspace(low, high, 4000)[:, None] ** np.array([1, 3, 5])
    ones = np.ones((4000, 1))
    within = np.block([[powers, -ones], [-powers, -ones]])
    best = scipy.optimize.linprog([0, 0, 0, 1], within, np.append(ones, -ones), bounds=(None, None))
    assert_close(np.append(*coefficients._closest_to_one(low, high)), best.x, 1e-3)


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
@pytest.mark.parametrize(
    ("dtype", "slack"), [("float32", 0.01), ("float16", 0.05), ("bfloat16", 0.2)]
)
def test_singular_values_land_near_one(shape, dtype, slack):
    u, v, x = with_spectrum(shape, np.geomspace(1, 2e-3, 32))
    result = polar._polar(x, coefficients.polar_express(5), True, jnp.dtype(dtype))
    assert np.linalg.norm(result, 2) < 1.15 + slack
    assert_close(np.diag(u.T @ result @ v)[:24], np.ones(24), 0, atol=0.15 + slack)


@pytest.mark.parametrize("shape", [(64, 256), (256, 64)])
@pytest.mark.parametrize("values", [np.geomspace(1, 2e-3, 64), np.ones(64), np.array([1.0, 0.3])])
def test_polar_switch_in_float16(shape, values):
    u, v, x = with_spectrum(shape, values)
    result = np.float32(polar._switched(polar._normalized(x, jnp.float16))) / polar._UNIT
    assert np.linalg.norm(result, 2) < 1.12
    assert_close(np.diag(u.T @ result @ v), np.ones(len(values)), 0, atol=0.14)
    assert np.linalg.norm(result - u @ v.T, 2) < 0.2


def test_the_reach_is_a_share_of_the_bound_that_the_help_gives():
    u, v, x = with_spectrum((256, 256), np.append(np.ones(255), 1.1e-3 * 255 ** (1 / 8)))
    assert abs(np.diag(u.T @ first_update(g.orthogonalize(), x) @ v) - 1).max() < (
        0.2 if HALF else 0.16
    )


@pytest.mark.parametrize(
    ("derive", "steps", "low", "error"),
    [
        (coefficients.polar_express, 4, 3e-3, 0.25),
        (coefficients.polar_express, 5, 1e-3, 0.15),
        (coefficients.polar_express, 6, 1e-3, 3e-3),
        (coefficients.with_rational_start, 5, 1e-3, 0.16),
        (coefficients.with_rational_start, 6, 1e-3, 3e-3),
    ],
)
def test_documented_bounds(derive, steps, low, error):
    s = np.geomspace(low, 1, 10_000)
    for step in derive(steps):
        a, b, c = step
        is_rational = isinstance(step, coefficients.Rational)
        s *= a + b / (1 + c * s**2) if is_rational else a + b * s**2 + c * s**4
    assert np.abs(s - 1).max() <= error


@pytest.mark.parametrize("shape", [(200, 200), (100, 400)])
def test_default_keeps_its_bounds_and_the_singular_vectors(shape):
    u, v, x = with_spectrum(shape, np.geomspace(1, 1e-7, 100))
    rotated = u.T @ first_update(g.orthogonalize(), x) @ v
    assert_close(np.diag(rotated)[:40], np.ones(40), 0, atol=0.2 if HALF else 0.16)
    assert_close(rotated, np.diag(np.diag(rotated)), 0, atol=0.1 if HALF else 2e-3)


@pytest.mark.parametrize("shape", [(6, 6), (4, 30), (30, 4), (1, 9), (9, 1)])
def test_converges_to_the_svds_answer_at_any_scale(shape):
    x = random_tree(shape)
    for size in (1e-30, 1.0, 1e30):
        assert_close(first_update(EXACT, x * size), polar_factor(x), 1e-2 if HALF else 1e-4)
    assert not first_update(EXACT, 0 * x).any()
    assert_close(first_update(EXACT, x.astype("float16")), polar_factor(x), 1e-2)


def test_complex_and_float64(x64):
    for shape in [(4, 12), (12, 4), (5, 5)]:
        x = random_tree(shape, "complex128")
        assert_close(first_update(EXACT, x), polar_factor(x), 1e-10)


@pytest.mark.parametrize("shape", [(16, 16), (16, 64)])
def test_rank_deficient_input_keeps_its_rank(shape):
    u, v, x = with_spectrum(shape, np.array([1.0, 0.3]))
    assert_close(first_update(g.orthogonalize(6), x), u @ v.T, 0, atol=0.2 if HALF else 0.01)


MODEL = {
    "embed": {"embedding": (50, 8)},
    "conv": {"kernel": (3, 3, 2, 8), "bias": (8,)},
    "eqx_conv": {"weight": (8, 2, 3, 3), "bias": (8, 1, 1)},
    "multi_head_attention": {
        "query": {"kernel": (8, 2, 6), "bias": (2, 6)},
        "out": {"kernel": (2, 6, 8)},
    },
    "layers": {"mlp": {"kernel": (3, 8, 16)}, "gate": (3, 8)},
    "lm_head": {"kernel": (8, 50)},
}
AS_MATRICES = {
    "conv/kernel": (1, 18, 8),
    "eqx_conv/weight": (1, 8, 18),
    "multi_head_attention/query/kernel": (1, 8, 12),
    "multi_head_attention/out/kernel": (1, 12, 8),
    "layers/mlp/kernel": (3, 8, 16),
}


def orthogonalized(tx, params):
    return {path for path, row in g.describe(tx, params).rows.items() if row.rule == "muon"}


def test_default_routing_axes_scale_and_decay():
    params, grads = random_tree(MODEL), random_tree(MODEL, seed=1)
    tx = g.muon(1.0, ns_steps=10, weight_decay=0.5)
    assert orthogonalized(tx, params) == AS_MATRICES.keys()
    trees = first_update(tx, grads, params), grads, params
    for (keys, u), x, p in zip(
        jax.tree.leaves_with_path(trees[0]), *map(jax.tree.leaves, trees[1:]), strict=True
    ):
        direction = np.sign(x)
        if shape := AS_MATRICES.get(jax.tree_util.keystr(keys, simple=True, separator="/")):
            factors = np.array([polar_factor(matrix) for matrix in x.reshape(shape)])
            direction = 0.2 * np.sqrt(max(shape[1:])) * factors.reshape(x.shape)
        assert_close(u, -direction - 0.5 * p, 1e-2 if HALF else 1e-4)


def test_last_numbered_layer_is_the_head_and_a_selector_overrides():
    params = random_tree({"params": {f"Dense_{i}": {"kernel": (4, 4)} for i in (0, 2, 10)}})
    assert orthogonalized(g.muon(0.1), params) == {f"params/Dense_{i}/kernel" for i in (0, 2)}
    assert len(orthogonalized(g.muon(0.1, matrices="*/kernel"), params)) == 3


def test_an_unclear_shape_asks_for_its_axes():
    params = random_tree({"mixer": (5, 4, 6)})
    with pytest.raises(ValueError, match=r"'mixer', of shape \(5, 4, 6\)\n.*axes="):
        g.muon(0.1).init(params)
    with pytest.raises(ValueError, match="do not fit 'mixer'"):
        g.muon(0.1, axes={"mixer": (0, 3)}).init(params)
    result = first_update(g.orthogonalize(10, axes={"mixer": (0, 2)}), params)["mixer"]
    assert_close(result[:, 1], polar_factor(params["mixer"][:, 1]), 1e-2)


def test_reproduces_optax(x64):
    ours = g.muon(
        0.01,
        ns_coeffs=(3.4445, -4.7750, 2.0315),
        consistent_rms=None,
        adam_nesterov=True,
        matrices=g.leaves_where(lambda leaf: leaf.ndim == 2),
    )
    params, stream = random_tree(dtype="float64"), random_tree(dtype="float64", seed=1, steps=200)
    assert_close(*(scan(tx, params, stream)[0] for tx in (ours, optax.contrib.muon(0.01))), 1e-7)


def row_normalized(s, o):
    moved = np.any(o != 0, axis=0)
    s["rows"] = np.where(moved, 0.95 * s["rows"] + 0.05 * np.mean(o**2, axis=0), s["rows"])
    even = o / np.sqrt(np.where(moved, s["rows"], 1))
    rank = min(len(o), moved.sum())
    return even * np.linalg.norm(o) / np.linalg.norm(even) * 0.2 * np.sqrt(o.size / rank)


def normuon(s, grad, t):
    s["m"] = 0.95 * s["m"] + 0.05 * grad
    return row_normalized(s, polar_factor(s["m"]))


def dion3(s, grad, t):
    s["m"] = s["m"] + grad
    rows, o = np.argsort(-np.abs(s["m"]).sum(axis=0))[:3], np.zeros_like(grad)
    x = s["m"][:, rows] / np.sum(np.linalg.svd(s["m"][:, rows])[1] ** 8) ** (1 / 8)
    if not HALF:
        (a, b, c), *steps = coefficients.with_rational_start(5)
        x = a * x + b * x @ np.linalg.inv(np.eye(3) + c * x.T @ x)
    for a, b, c in coefficients.polar_express(5) if HALF else steps:
        x = a * x + b * x @ x.T @ x + c * x @ x.T @ x @ x.T @ x
    o[:, rows] = x
    s["m"][:, rows] *= 0.95
    return row_normalized(s, o)


def grams(s, grad):
    s["left"] = 0.95 * s["left"] + 0.05 * grad @ grad.T
    s["right"] = 0.95 * s["right"] + 0.05 * grad.T @ grad
    return s["left"], s["right"]


def whitened_grams(s, grad):
    """Lin et al.'s factors: each side averages G S⁻¹ Gᵀ / n, where S is the other's estimate."""
    bases = s.get("bases", [np.eye(n) for n in grad.shape])
    old = s.get("sides", [np.mean(grad**2) ** 0.5 * np.eye(n) for n in grad.shape])
    left, right = (q / np.diag(q.T @ x @ q) @ q.T / len(q) for x, q in zip(old, bases, strict=True))
    new = grad @ right @ grad.T, grad.T @ left @ grad
    s["sides"] = [0.95 * a + 0.05 * b for a, b in zip(old, new, strict=True)]
    return s["sides"]


def soap(s, grad, t, grams=grams, nesterov=False):
    s["m"], sides = 0.95 * s["m"] + 0.05 * grad, grams(s, grad)
    left, right = s.get("bases", map(np.eye, grad.shape))
    s["v"] = 0.95 * s["v"] + 0.05 * (left.T @ grad @ right) ** 2
    ahead = 0.95 * s["m"] / (1 - 0.95 ** (t + 1)) + 0.05 * grad / (1 - 0.95**t)
    m = ahead if nesterov else s["m"] / (1 - 0.95**t)
    rotated = left.T @ m @ right / (np.sqrt(s["v"] / (1 - 0.95**t)) + 1e-8)
    if t == 1:
        s["bases"] = [np.linalg.eigh(side)[1][:, ::-1] for side in sides]
    elif t % 3 == 1:
        s["bases"] = list(s["bases"])
        for axis, (side, q) in enumerate(zip(sides, s["bases"], strict=True)):
            order = np.argsort(-np.diag(q.T @ side @ q))  # as the authors' code does, v moves too
            s["bases"][axis] = np.linalg.qr(side @ q[:, order])[0]
            s["v"] = s["v"].take(order, axis)
    return left @ rotated @ right.T


def orthogonal_soap(s, grad, t):
    polar, direction = g.orthogonalize(), soap(s, grad, t, nesterov=True)
    return 0.2 * 12**0.5 * np.array(polar.update(direction, polar.init(direction))[0])


def shampoo(s, grad, t):
    s["m"], s["v"], sides = (
        0.9 * s["m"] + 0.1 * grad,
        0.95 * s["v"] + 0.05 * grad**2,
        grams(s, grad),
    )
    if t <= 3 or t % 3 == 1:
        pairs = map(np.linalg.eigh, sides)
        s["roots"] = [(q * (w + 1e-6 * w.max()) ** -0.25) @ q.T for w, q in pairs]
    direction = s["roots"][0] @ s["m"] @ s["roots"][1]
    adam = s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] / (1 - 0.95**t)) + 1e-8)
    return direction * np.linalg.norm(adam) / np.linalg.norm(direction)


@pytest.mark.parametrize(
    ("tx", "direction"),
    [
        (g.muon(0.01, ns_steps=12, nesterov=False, row_decay=0.95), normuon),
        (g.dion3(0.01), dion3),
        (g.soap(0.01, refresh_every=3), soap),
        (g.soap(0.01, refresh_every=3, kl=True), functools.partial(soap, grams=whitened_grams)),
        (g.soap(0.01, refresh_every=3, nesterov=True, orthogonal=True), orthogonal_soap),
        (g.shampoo(0.01, refresh_every=3), shampoo),
    ],
)
def test_follows_numpy(tx, direction, x64):
    start, stream = random_tree((11, 12), "float64"), random_tree((11, 12), "float64", 1, steps=30)
    p, state = np.array(start), dict.fromkeys(["m", "v", "rows", "left", "right"], 0.0)
    for t, grad in enumerate(np.array(stream), 1):
        p = p - 0.01 * direction(state, grad, t)
    assert_close(scan(tx, start, stream)[0], p, 1e-5)


def test_soap_refreshes_at_every_step_at_first():
    tx, stream = g.soap(0.01), random_tree((4, 6), seed=1, steps=72)

    def basis(state, grad):
        state = tx.update(grad, state, grad)[1]
        return state, state["matrix/kronecker"]["param"]["inputs"]["factor"]

    bases = jax.lax.scan(basis, tx.init(stream[0]), stream)[1]
    changes = 1 + np.flatnonzero(np.diff(bases, axis=0).any((1, 2, 3)))
    assert changes.tolist() == [*range(1, 51), 60, 70]


@pytest.mark.parametrize("make", [g.soap, g.shampoo])
def test_long_sides_get_no_preconditioner(make):
    state = make(0.1, max_dim=8).init(jnp.ones((8, 9)))
    (sides,) = (entry["param"] for key, entry in state.items() if key.endswith("kronecker"))
    assert sides.keys() == {"inputs"}


@pytest.mark.parametrize("make", [g.muon, g.dion3, g.soap, g.shampoo])
def test_rank_one_gradients_give_bounded_steps(make):
    stream = jnp.broadcast_to(with_spectrum((8, 12), np.ones(1))[2], (12, 8, 12))
    final, _ = scan(make(1.0), jnp.zeros((8, 12)), stream)
    assert np.sum(final * stream[0]) < 0 and np.sqrt(np.mean(final**2)) <= 12.1


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_whole_matrices_are_dealt_out_to_devices(kind):
    tx, grads = g.orthogonalize(), random_tree([(8, 32)] * 7)
    sharded = shard(grads, mesh_of(kind))
    program = jax.jit(tx.update).lower(sharded, tx.init(sharded)).compile()
    assert_close(
        program(sharded, tx.init(sharded))[0], first_update(tx, grads), 1e-2 if HALF else 1e-4
    )
    computations = program.as_text().split("\n}\n")
    assert any("f32[2,8,32]" in text for text in computations)  # 7 matrices, padded to 8, over 4
    (entry,) = (text for text in computations if "ENTRY" in text)
    collective = re.compile(r"all-(gather|reduce|to-all)|collective-permute")
    assert " while(" in entry and " dot(" not in entry
    assert not any(collective.search(text) for text in computations if text is not entry)


@pytest.mark.parametrize("make", [g.soap, g.shampoo])
def test_preconditioners_ask_for_full_precision(make):
    tx, params = make(0.1), {"kernel": jnp.ones((4, 6))}
    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(tx.update).trace(params, tx.init(params), params)
        text = program.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("shape", [(32, 2**19), (512, 512)])
def test_half_precision_survives_a_large_constant_matrix(shape):
    factor = polar._polar(jnp.ones(shape), coefficients.polar_express(5), True, jnp.float16)
    assert 0.8 < np.linalg.norm(np.float64(factor)) < 3
