"""The orders of stages that a chain refuses, because one stage would defeat another."""

from gradtx.core.foreign import Foreign
from gradtx.core.rules import Rule
from gradtx.core.stage import Stage, Trait


def check(chain: Stage) -> None:
    _check_decay(list(chain.descendants()))
    for index, later in enumerate(chain.children):
        for earlier in chain.children[:index]:
            _check_pair(earlier, later)


def _check_decay(order: list[Stage]) -> None:
    steps = [i for i, each in enumerate(order) if Trait.STEPS in each.own_traits]
    tail = order[steps[-1] :] if steps else []
    if any(Trait.MAY_STEP in each.own_traits for each in tail):
        return  # that stage may yet apply a learning rate
    if any(Trait.DECAYS in each.own_traits for each in tail[1:]):
        raise ValueError(
            f"Weight decay comes after {tail[0]}, so the weights would grow. The order is "
            "chain(..., add_decayed_weights(...), scale_by_learning_rate(...))."
        )


def _changes_its_input(stage: Stage) -> bool:
    return isinstance(stage, Foreign) or (isinstance(stage, Rule) and not stage.only_records)


def _check_pair(earlier: Stage, later: Stage) -> None:
    if Trait.SEARCHES in later.traits and (
        change := next(filter(_changes_its_input, earlier.descendants()), None)
    ):
        raise ValueError(
            f"{later} searches along the loss itself, so it would not see what {change} does to "
            "the gradient. Leave that out. For weight decay, add a penalty to the loss."
        )
    if Trait.BOUNDS in later.traits and Trait.SEARCHES in earlier.traits:
        raise ValueError(
            f"{later} would cut short the step that the line search found, and the run would end "
            "at a wrong point. For bounds, write lbfgs(lower=..., upper=...)."
        )
    both = earlier.traits | later.traits
    if Trait.BOUNDS in both and Trait.REDIRECTS in both:
        raise ValueError(
            "A projection bounds the parameters' own step, but schedule_free adds that step to "
            "other weights. Leave one of the two out."
        )
    if Trait.BOUNDS in earlier.traits and Trait.STEPS in later.traits & ~earlier.traits:
        raise ValueError(f"{earlier} bounds a step, so it has to come after {later}.")
    if Trait.POOLS in earlier.traits and (
        name := next((n for n, each in later.inputs.items() if each.is_of_batch), None)
    ):
        raise ValueError(
            f"{later} reads {name}=, and after accumulate it would get that of a window's last "
            "call alone. Put it inside accumulate."
        )
