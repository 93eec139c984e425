"""The two names that a state pickled under the switch of 0.3.0 refers to. `carry_over` opens it."""

from gradtx.storage.store import State


class Nesting(tuple[object, ...]):
    def __new__(cls, *fields: object) -> Nesting:
        return super().__new__(cls, fields)


def as_optax(entries: State, nesting: Nesting) -> State:
    return {"entries": entries}
