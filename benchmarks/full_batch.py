"""Quasi-Newton methods in float64, beside SciPy's, Optax's, and JAXopt's and jinns's if present."""

import functools
import importlib.util
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import gradtx
from benchmarks import timing
from examples import physics
from tests.optimizers import problems

ERROR, CHECK_EVERY, GTOL = 1e-3, 50, 1e-6
HAS = {name: importlib.util.find_spec(name) is not None for name in ("jaxopt", "jinns")}


def _stepper(tx, loss, reuse, **keywords):
    def step(carry, _):
        params, state = carry
        value, grad = reuse(params, state=state)
        updates, state = tx.update(
            grad,
            state,
            params,
            value=value,
            value_fn=loss,
            **{name: make(grad) for name, make in keywords.items()},
        )
        return (optax.apply_updates(params, updates), state), None

    return tx.init, lambda carry: jax.lax.scan(step, carry, length=CHECK_EVERY)[0]


def _contestants(loss, memory_sizes):
    yield "ssbroyden", _stepper(gradtx.ssbroyden(), loss, gradtx.value_and_grad_from_state(loss))
    from_state = optax.value_and_grad_from_state(loss)
    if HAS["jinns"]:
        from jinns.optimizers._ssbroyden import scale_by_SSBroyden_family

        def reuse(params, state):
            return from_state(params, state=state.linesearch_state)

        more = dict(grad_pt=lambda grad: grad, grad_fn=lambda _: jax.grad(loss))
        yield "jinns's", _stepper(scale_by_SSBroyden_family(), loss, reuse, **more)
    for size in memory_sizes:
        tx = optax.lbfgs(memory_size=size)
        yield f"Optax's L-BFGS, memory {size}", _stepper(tx, loss, from_state, grad=lambda x: x)


def _race(name, equation, seed=0, memory_sizes=(50, 200)):
    start = gradtx.minimize(equation.loss, physics.init(seed), gradtx.adam(3e-3), steps=500).params
    ours = None
    for label, (init, advance) in _contestants(equation.loss, memory_sizes):
        carry = start, init(start)
        carry = jax.tree.map(
            lambda x, y: jnp.array(x, y.dtype), carry, jax.eval_shape(advance, carry)
        )
        compiling, program = timing.timed(jax.jit(advance).lower(carry).compile)
        seconds, steps, error = 0, 0, np.inf
        while not error <= ERROR and seconds < (10.5 * ours if ours else 120):
            taken, carry = timing.timed(lambda c=carry, f=program: jax.block_until_ready(f(c)))
            seconds, steps, error = seconds + taken, steps + CHECK_EVERY, equation.error(carry[0])
        ours, more = ours or seconds, "" if error <= ERROR else "over "
        cells = f"{error:.1e}", timing.figure(seconds), f"{more}{seconds / ours:.1f}x"
        timing.row(name, label, steps, *cells, timing.figure(compiling))


def equations():
    """Time until a physics-informed network's error is 1e-3."""
    timing.header(
        "Differential equations",
        "Equation",
        "Optimizer",
        "Steps",
        "Error",
        "Time, s",
        "Of gradtx's",
        "Compile, s",
    )
    with jax.enable_x64():
        _race("Burgers", physics.burgers())
        for seed in (1, 2, 3):  # the steps vary by a fifth from one start to the next
            _race(f"Burgers, start {seed}", physics.burgers(), seed, ())
        _race("Helmholtz", physics.helmholtz())
        _race("Liouville", physics.liouville())


def _bounded_problems():
    for side in (10, 32, 100, 316):
        edge = problems.to_the_edge(side)
        yield "torsion", problems.Problem(problems.torsion, np.zeros(side**2), -edge, edge)
    for size in (100, 10_000):
        scales, centre = np.geomspace(1, 1e3, size), np.random.default_rng(0).normal(size=size)

        def smooth(x, scales=scales, centre=centre):
            return jnp.sum(scales * jnp.logaddexp(x - centre, centre - x)) + problems.squares(
                10 * jnp.diff(x)
            )

        yield (
            "smoothing",
            problems.Problem(smooth, np.zeros(size), np.full(size, -0.5), np.ones(size)),
        )


def _scipy(both, start, lower, upper, *args):
    bounds, options = scipy.optimize.Bounds(lower, upper), dict(gtol=GTOL, ftol=1e-15, maxiter=9999)
    return scipy.optimize.minimize(
        both, start, args, "L-BFGS-B", True, bounds=bounds, options=options
    )


def _median(function, *args):
    """The median seconds of a second's calls, or of five, and the result. A slow one runs once."""
    first, result = timing.timed(lambda: jax.block_until_ready(function(*args)))
    more = []
    while first <= 5 and (len(more) < 5 or sum(more) < 1):
        more.append(timing.timed(lambda: jax.block_until_ready(function(*args)))[0])
    return statistics.median(more or [first]), result


def _bounded_row(name, problem):
    function, start, lower, upper = problem
    both, tx = jax.jit(jax.value_and_grad(function)), gradtx.lbfgs(lower=lower, upper=upper)

    def projected(x):
        return abs(np.clip(-both(x)[1], lower - x, upper - x)).max()

    theirs, result = _median(lambda: dict(_scipy(both, start, lower, upper), hess_inv=None))
    # SciPy stops short of GTOL where the loss no longer changes. All are asked for what it reached.
    gtol = max(GTOL, projected(result["x"]))
    # gradtx's tolerance is a share of a first gradient that is under 1.
    solve = functools.partial(
        gradtx.minimize, function, tx=tx, steps=9999, gtol=gtol / min(projected(start), 1)
    )
    compiling, program = timing.timed(lambda: jax.jit(solve).lower(start).compile())
    ours, run = _median(program, start)
    cells = [
        f"{run.step} / {result['nit']}",
        f"{function(run.params) - result['fun']:.0e}",
        timing.figure(ours * 1e3),
        f"{theirs / ours:.2f}x",
    ]
    if HAS["jaxopt"]:
        import jaxopt

        peer = jax.jit(jaxopt.LBFGSB(function, tol=gtol, maxiter=2 * result["nit"]).run)
        peer = peer.lower(start, (lower, upper)).compile()
        cells.append(f"{_median(peer, start, (lower, upper))[0] / ours:.2f}x")
    timing.row(name, len(start), *[*cells, "-"][:5], timing.figure(compiling))


def bounded():
    """L-BFGS-B beside SciPy's with a jitted gradient, on large problems and on many small ones."""
    columns = "Steps / SciPy's", "Loss above SciPy's", "Time, ms", "Against SciPy", "Against JAXopt"
    timing.header("Bounded problems", "Problem", "Variables", *columns, "Compile, s")
    with jax.enable_x64():
        for each in _bounded_problems():
            _bounded_row(*each)
        many_fits()


def many_fits(count=1000):
    random, (_, start, lower, upper) = np.random.default_rng(0), problems.PROBLEMS["curve fit"]
    a, rate, c = random.uniform([1, 0.3, 0], [3, 1.5, 0.7], (count, 3)).T[..., None]
    observed = a * np.exp(-rate * problems.TIMES) + c + 0.05 * random.normal(size=(count, 40))
    start, both = np.array(start, float), jax.jit(jax.value_and_grad(problems.decay_fit))
    both(start, observed[0])
    theirs, results = timing.timed(lambda: [_scipy(both, start, lower, upper, y) for y in observed])

    def fit(observed):
        loss = functools.partial(problems.decay_fit, observed=observed)
        return gradtx.minimize(loss, start, gradtx.lbfgs(lower=lower, upper=upper), steps=999)

    compiling, program = timing.timed(lambda: jax.jit(jax.vmap(fit)).lower(observed).compile())
    ours, runs = _median(program, observed)
    excess = jax.vmap(problems.decay_fit)(runs.params, observed) - np.array(
        [x.fun for x in results]
    )
    steps = f"{runs.step.mean():.0f} / {np.mean([x.nit for x in results]):.0f}"
    cells = f"{excess.max():.0e}", timing.figure(ours * 1e3), f"{theirs / ours:.2f}x", "-"
    timing.row(f"{count:,} curve fits under `vmap`", 3, steps, *cells, timing.figure(compiling))
    return runs
