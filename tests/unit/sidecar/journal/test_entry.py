"""The invariants of the state machine, checked over all states and outcomes."""

import itertools

import pytest

from provisioner.sidecar.journal.entry import Effect, Outcome, State, transition

FAILURES = (Outcome.NOT_SENT, Outcome.UNKNOWN, Outcome.INTERNAL_ERROR, Outcome.REFUSED, Outcome.STALLED)


def steps():
    return [(state, outcome, *transition(state, outcome)) for state, outcome in itertools.product(State, Outcome)]


def after(*outcomes, state=State.NEW):
    for outcome in outcomes:
        state = transition(state, outcome).state
    return state


@pytest.mark.parametrize("first", [Outcome.UNKNOWN, Outcome.INTERNAL_ERROR, Outcome.DISK_MADE])
def test_once_a_disk_may_exist_no_run_of_failures_ends_the_entry(first):
    for failures in itertools.product(FAILURES, repeat=4):
        assert after(first, *failures) is not State.ENDED


def test_a_first_refusal_ends_the_entry_quietly():
    state, effects = transition(State.NEW, Outcome.REFUSED)
    assert state is State.ENDED
    assert Effect.WARN_ABANDONED not in effects


def test_an_entry_that_may_have_a_disk_ends_quietly_only_if_the_disk_is_accounted_for():
    for state, outcome, following, effects in steps():
        ends = following is State.ENDED and state is not State.ENDED
        accounted_for = outcome in (Outcome.PV_EXISTS, Outcome.DISK_DISPOSED, Outcome.MERGED) or state is State.NEW
        assert (Effect.WARN_ABANDONED in effects) == (ends and not accounted_for), (state, outcome)


def test_whoever_waits_for_an_entry_is_told_when_it_lets_go():
    for state, outcome, following, effects in steps():
        if following is State.ENDED and state is not State.ENDED:
            assert {Effect.REMOVE, Effect.UNBLOCK_DELETION} <= set(effects), (state, outcome)
        assert (Effect.RELEASE_SOURCE in effects) == (state.needs_source and not following.needs_source)


def test_every_entry_can_expire_and_none_comes_back():
    assert {after(Outcome.EXPIRED, state=state) for state in State} == {State.ENDED}
    assert {transition(State.ENDED, outcome) for outcome in Outcome} == {(State.ENDED, ())}


def test_a_stalled_entry_frees_its_claim_and_holds_its_source_until_it_is_overdue():
    assert after(Outcome.UNKNOWN).pins_claim
    for failure in (Outcome.UNKNOWN, Outcome.REFUSED):
        stalled = after(Outcome.UNKNOWN, Outcome.STALLED, failure)
        assert (stalled.pins_claim, stalled.needs_source) == (False, True)
        dormant = after(Outcome.OVERDUE, Outcome.UNKNOWN, state=stalled)
        assert (dormant.pins_claim, dormant.needs_source, dormant.is_parked) == (False, False, True)
