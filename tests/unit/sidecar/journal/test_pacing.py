import heapq
import itertools
import random
from types import SimpleNamespace

import pytest

from provisioner.sidecar.journal import pacing
from provisioner.sidecar.journal.pacing import BATCH, LONGEST_SECONDS, PATIENT_SECONDS, QUIET_SECONDS, STRIKE_SECONDS


class Clock:
    """As much of an event loop as the pacer uses, on virtual time."""

    def __init__(self):
        self._now, self._timers, self._serial = 0.0, [], itertools.count()

    def time(self):
        return self._now

    def call_at(self, moment, callback):
        pending = [callback]
        heapq.heappush(self._timers, (moment, next(self._serial), pending))
        return SimpleNamespace(cancel=pending.clear)

    def run(self):
        while self._timers:
            moment, _, pending = heapq.heappop(self._timers)
            self._now = max(self._now, moment)
            for callback in pending:
                callback()


STEPS = {
    "new": lambda pacer: pacer.entry(patient=False, more_to_come=False),
    "queued": lambda pacer: pacer.entry(patient=False, more_to_come=True),
    "retry": lambda pacer: pacer.entry(patient=True, more_to_come=False),
    "strike": lambda pacer: pacer.remove(),
}


@pytest.fixture
def writes(monkeypatch):
    """The moments of the writes that these (moment, step) pairs lead to."""
    clock = Clock()
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))

    def run(steps):
        moments = []
        pacer = pacing.Pacer(lambda: moments.append(clock.time()))
        for moment, step in steps:
            clock.call_at(moment, lambda step=step: STEPS[step](pacer))
        clock.run()
        return moments

    return run


def test_lone_claims_wait_for_no_timer(writes):
    assert writes([(0, "new"), (0.1, "new"), (5, "new")]) == [0, 0.1, 5]


def test_the_tail_of_a_burst_is_written_as_soon_as_it_is_quiet(writes):
    assert writes([(0, "new"), (0.01, "new"), (0.02, "new")]) == [0, 0.02 + QUIET_SECONDS]


def test_a_full_batch_is_written_at_once(writes):
    assert writes([(1, "queued")] * (2 * BATCH)) == [1, 1]


def test_retries_never_make_a_new_claim_wait(writes):
    assert writes([(0, "retry"), (0.01, "retry"), (0.02, "new")]) == [0.02]


def test_a_strike_travels_with_the_next_entry_or_else_alone(writes):
    assert writes([(0, "strike"), (0.5, "new"), (3, "strike"), (3.5, "strike")]) == [0.5, 3 + STRIKE_SECONDS]


@pytest.mark.parametrize("gap", [0, 0.001, 0.02, 0.049])
def test_a_burst_costs_under_a_fifth_of_a_write_per_claim(writes, gap):
    steps = [(number * gap + delay, step) for number in range(500) for delay, step in ((0, "new"), (0.1, "strike"))]
    assert len(writes(steps)) <= 0.2 * 500


@pytest.mark.parametrize("seed", range(20))
def test_nothing_waits_longer_than_its_limit(writes, seed):
    chance = random.Random(seed)
    limits = {"new": LONGEST_SECONDS, "queued": LONGEST_SECONDS, "retry": PATIENT_SECONDS, "strike": STRIKE_SECONDS}
    gaps = (chance.uniform(0.001, chance.choice([0.04, 0.04, 0.3, 2])) for _ in range(300))
    steps = [(moment, chance.choice(list(STEPS))) for moment in itertools.accumulate(gaps)]
    moments = writes(steps)
    assert len(moments) <= len(steps)
    for moment, step in steps:
        assert any(moment <= written <= moment + limits[step] for written in moments), (moment, step)
