"""The states of a journal entry, and what moves it from one to the next. Pure.

An entry stands for one CreateVolume request that may have made a disk which has no PV. Its state says what is known
about that disk. Whoever learns something reports an Outcome, and `transition` alone decides what follows.

These invariants hold for every state and outcome:

- Once a call may have reached the driver, an error never proves that there is no disk. Only the first answer to an
  entry's first call can do that.
- An entry ends without a warning only if its disk has a PV, is deleted, was never made, or has another entry.
- Every state has a way to ENDED that needs neither the driver nor a person.
- ENDED is final.
"""

from enum import Enum, auto
from typing import NamedTuple


class State(Enum):
    NEW = auto()  # No call has reached the driver.
    OPEN = auto()  # The outcome of a call is unknown, and the driver may still be at work.
    STALLED = auto()  # The same, but for so long that the claim may try another request.
    PARKED = auto()  # The driver is no longer at work, and may have made the disk before it failed.
    DORMANT = auto()  # The claim went long ago, and the call still fails.
    UNVERIFIED = auto()  # The PV may exist, and only the API server can tell. Recovered entries start here.
    DISPLACED = auto()  # A PV of this name is for another disk, or another node is about to write one.
    WITHDRAWN = auto()  # Somebody has taken the entry out of its page.
    ENDED = auto()

    @property
    def pins_claim(self) -> bool:
        """Whether the claim must wait for this entry, so that no other request may be sent for it."""
        return self not in (State.STALLED, State.PARKED, State.DORMANT, State.ENDED)

    @property
    def needs_source(self) -> bool:
        """A driver may refuse to find a copy without its source. The other states can last for days, so they let go."""
        return self in (State.NEW, State.OPEN, State.STALLED, State.PARKED, State.UNVERIFIED)

    @property
    def is_parked(self) -> bool:
        """The metrics' wider meaning of the word: the entry is not expected to end soon."""
        return self in (State.STALLED, State.PARKED, State.DORMANT, State.DISPLACED)


class Outcome(Enum):
    NOT_SENT = auto()  # The call did not leave the sidecar.
    UNKNOWN = auto()  # It timed out or broke off, or the driver says that it may still be at work.
    INTERNAL_ERROR = auto()  # The driver answered INTERNAL, UNKNOWN or DATA_LOSS.
    REFUSED = auto()  # Any other error of the driver, a missing Secret, or a PV that the API server rejects.
    DISK_MADE = auto()  # The driver returned a volume, and its PV is about to be written.
    DISK_DISPOSED = auto()  # The disk is deleted, or it belongs to a PV of another name.
    PV_EXISTS = auto()
    NO_PV = auto()
    FOREIGN_PV = auto()  # The PV of this name is for another disk, or another node has the claim.
    STALLED = auto()  # Many calls in a row have failed, or the claim's class no longer gives this request.
    OVERDUE = auto()  # The claim went so long ago that its source must not wait for the copy any longer.
    MERGED = auto()  # Another entry has taken over its segments.
    REMOVED_BY_HAND = auto()
    EXPIRED = auto()  # The entry has outlived its claim for too long.
    GIVEN_UP = auto()  # The entry cannot be followed any further.


class Effect(Enum):
    REMOVE = auto()  # Take the entry out of its page.
    WARN_ABANDONED = auto()  # Say that a disk may be left behind.
    RELEASE_SOURCE = auto()  # The snapshot or claim that was being copied may go.
    UNBLOCK_DELETION = auto()  # The entry no longer holds up the deletion of the PV of its name.
    RECONCILE = auto()  # Look at the claim again.


class Transition(NamedTuple):
    state: State
    effects: tuple[Effect, ...] = ()


_FROM_ANY_STATE = {
    Outcome.PV_EXISTS: State.ENDED,
    Outcome.DISK_DISPOSED: State.ENDED,
    Outcome.MERGED: State.ENDED,
    Outcome.EXPIRED: State.ENDED,
    Outcome.GIVEN_UP: State.ENDED,
    Outcome.DISK_MADE: State.UNVERIFIED,
    Outcome.FOREIGN_PV: State.DISPLACED,
    Outcome.REMOVED_BY_HAND: State.WITHDRAWN,
}
# These come before the rules above. An outcome that neither table names leaves the state as it is.
_FROM_STATE = {
    State.NEW: {
        Outcome.NOT_SENT: State.ENDED,
        Outcome.REFUSED: State.ENDED,
        Outcome.UNKNOWN: State.OPEN,
        Outcome.INTERNAL_ERROR: State.PARKED,
    },
    State.OPEN: {
        Outcome.INTERNAL_ERROR: State.PARKED,
        Outcome.REFUSED: State.PARKED,
        Outcome.STALLED: State.STALLED,
    },
    State.STALLED: {
        Outcome.INTERNAL_ERROR: State.PARKED,
        Outcome.REFUSED: State.PARKED,
        Outcome.OVERDUE: State.DORMANT,
    },
    State.PARKED: {Outcome.UNKNOWN: State.OPEN, Outcome.OVERDUE: State.DORMANT},
    State.DORMANT: {},
    State.UNVERIFIED: {Outcome.NO_PV: State.OPEN, Outcome.REFUSED: State.PARKED},
    State.DISPLACED: {Outcome.NO_PV: State.OPEN, Outcome.DISK_MADE: State.DISPLACED},
    State.WITHDRAWN: {
        Outcome.NO_PV: State.ENDED,
        Outcome.FOREIGN_PV: State.ENDED,
        Outcome.DISK_MADE: State.WITHDRAWN,
    },
}


def transition(state: State, outcome: Outcome) -> Transition:
    if state is State.ENDED:
        return Transition(state)
    following = _FROM_STATE[state].get(outcome) or _FROM_ANY_STATE.get(outcome, state)
    if following is state:
        return Transition(state)
    effects = []
    if following in (State.ENDED, State.WITHDRAWN):
        effects.append(Effect.REMOVE)
    if following is State.ENDED and _may_leave_a_disk(state, outcome):
        effects.append(Effect.WARN_ABANDONED)
    if state.needs_source and not following.needs_source:
        effects.append(Effect.RELEASE_SOURCE)
    if following in (State.ENDED, State.DISPLACED):
        effects.append(Effect.UNBLOCK_DELETION)
    if following is State.WITHDRAWN:
        effects.append(Effect.RECONCILE)
    return Transition(following, tuple(effects))


def _may_leave_a_disk(state: State, outcome: Outcome) -> bool:
    return state is not State.NEW and outcome not in (Outcome.PV_EXISTS, Outcome.DISK_DISPOSED, Outcome.MERGED)
