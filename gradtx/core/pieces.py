"""The public way to write a piece: `leafwise`, `join` and `at_the_end`."""

from collections.abc import Mapping

from gradtx.arguments.calls import Function
from gradtx.core.ending import AtTheEnd, Effect
from gradtx.core.pair import GradientTransformation, piece, stage_of
from gradtx.core.rules import Rule
from gradtx.core.stage import Stage


@piece
def leafwise(
    rule: Function,
    buffers: Mapping[str, object] | None = None,
    *,
    scalars: Mapping[str, object] | None = None,
    prepare: Function | None = None,
    elementwise: bool = False,
    makes_step: bool | None = None,
    costly: bool = False,
    **arguments: object,
) -> Stage:
    """Makes a transformation from a rule for one array.

    gradtx lifts the rule to trees, and takes care of dtypes, schedules, skipped leaves, sharding,
    `compress` and `packed`. All arrays that the rule sees are float32 or wider.

    Args:
        rule: `rule(g, *buffers, **arguments)` returns the update, or `(update, *buffers)` if it has
            buffers. It gets only the keywords that it names. It may also name `param`, the
            parameter, and `count`, the number of earlier steps that this parameter took.

    Examples:
        >>> def signum(g, m, decay):
        ...     m = decay * m + (1 - decay) * g
        ...     return jnp.sign(m), m
        >>> tx = gradtx.leafwise(signum, {"momentum": 0.0}, decay=0.9, elementwise=True)
        >>> tx.update(jnp.array([3.0, -0.1]), tx.init(jnp.ones(2)))[0]
        Array([ 1., -1.], dtype=float32)
    """
    options = {"elementwise": elementwise, "costly": costly}
    stage = Rule(rule, buffers, arguments, scalars, prepare, makes_step, None, **options)
    stage.refuse_unread()
    return stage


@piece
def join(
    rule: Function,
    buffers: Mapping[str, object] | None = None,
    *,
    into: str | None = None,
    scalars: Mapping[str, object] | None = None,
    prepare: Function | None = None,
    elementwise: bool = False,
    makes_step: bool | None = None,
    costly: bool = False,
    **arguments: object,
) -> Stage:
    """Turns the branches of a `fork` back into one tree, with a rule for one array.

    Args:
        rule: As in `leafwise`, but its first arguments name the branches that it reads. What
            `prepare` hands it must come after a `*`.
        into: Makes the result this branch of the record, and keeps the other branches.

    Examples:
        >>> two_speeds = gradtx.chain(
        ...     gradtx.fork(fast=gradtx.momentum(0.5), slow=gradtx.momentum(0.75)),
        ...     gradtx.join(lambda fast, slow, alpha: fast + alpha * slow, alpha=2.0),
        ... )
        >>> float(two_speeds.update(4.0, two_speeds.init(0.0))[0])
        4.0
    """
    options = {"elementwise": elementwise, "costly": costly, "joins": True}
    stage = Rule(rule, buffers, arguments, scalars, prepare, makes_step, into, **options)
    stage.refuse_unread()
    return stage


@piece
def at_the_end(tx: GradientTransformation, effect: Effect) -> Stage:
    """Runs a transformation on the step that is really taken, after all other stages.

    A piece that keeps a copy of the parameters needs that, since later stages may scale the step
    or skip it. In its own place in the chain, it passes its input through.

    Args:
        effect: What `tx` does to the step. One that only "watches" runs after all the others.
            "adjusts" may change it. "redirects" adds it to other weights than the parameters, so
            a projection cannot be used with it.

    Examples:
        >>> record = gradtx.leafwise(lambda u, _: (u, u), {"last_step": 0.0}, makes_step=False)
        >>> tx = gradtx.chain(gradtx.extend.at_the_end(record, "watches"), gradtx.sgd(0.5))
        >>> float(tx.update(3.0, tx.init(0.0))[1]["last_step"])
        -1.5
    """
    if effect not in ("redirects", "adjusts", "watches"):
        raise ValueError(f"effect must be 'redirects', 'adjusts' or 'watches', not {effect!r}.")
    return AtTheEnd(stage_of(tx), effect)
