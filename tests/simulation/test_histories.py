"""The seeded simulation. docs/testing.md describes it."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import faults
from tests.simulation.history import play
from tests.simulation.plots import PLOTS, histories_of
from tests.simulation.regressions import REGRESSIONS

# The faults that the sidecar still has, by the plot that shows them. A plot that holds must leave this table.
KNOWN_FAILURES = {
    "chaos": {faults.EXPOSED_SECRET, faults.LEAK},
    "claim_is_made_again_for_its_retained_disk": {faults.STARVATION},
    "claim_moves_to_a_node_with_other_ids": {faults.LEAK},
    "crash_during_a_call": {faults.EXPOSED_SECRET},
    "disk_is_kept_beside_a_paused_sidecar": {faults.WRONG_DELETION},
    "disk_is_kept_by_hand_after_a_crash": {faults.WRONG_DELETION},
    "disk_is_kept_during_a_roll_back": {faults.WRONG_DELETION},
    "entry_asks_for_another_volume": {faults.EXPOSED_SECRET},
    "entry_gets_the_policy_delete": {faults.WRONG_VOLUME},
    "entry_holds_nonsense": {faults.EXCEPTION},
    "entry_names_another_secret": {faults.EXPOSED_SECRET},
    "error_after_making_the_disk": {faults.LEAK},
    "larger_claim_is_offered_a_retained_disk": {faults.WRONG_DELETION},
    "namespace_is_restored": {faults.WRONG_DELETION},
    "nodes_are_replaced_while_a_claim_fails": {faults.WRONG_PLACE},
    "page_is_forged": {faults.EXPOSED_SECRET},
    "pages_cannot_be_listed": {faults.STARVATION},
    "secret_is_away_during_recovery": {faults.EXPOSED_SECRET},
    "slow_copy_outlives_its_claim": {faults.LEAK},
}


@pytest.fixture(autouse=True)
def _no_warnings_in_the_log():
    """Writing them would take a good part of the time, and a replay shows them."""
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", PLOTS)
def test_every_history_is_safe_and_live(name):
    failed = False
    for seed in range(histories_of(name)):
        violation = play(PLOTS[name], seed)
        if violation and violation.kind not in KNOWN_FAILURES.get(name, ()):
            pytest.fail(f"{violation}\nReplay it: python -m tests.simulation {name} --replay {seed}")
        failed = failed or bool(violation)
    if name in KNOWN_FAILURES:
        assert failed, "This plot holds now. Take it out of KNOWN_FAILURES."
        pytest.xfail("a known fault of the sidecar")


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_history_fails_when_a_fix_is_taken_out(name):
    """Only the seeds of the test above count, so that test would notice if the fix were lost."""
    take_out, plot, kind = REGRESSIONS[name]
    with take_out():
        violations = (play(PLOTS[plot], seed) for seed in range(histories_of(plot)))
        assert any(violation and violation.kind == kind for violation in violations)


def test_a_failure_says_how_to_replay_it_and_the_replay_is_the_same_each_time():
    failure, advice = simulate("--without", "reading-the-volume-before-deleting").stdout.splitlines()
    arguments = advice.partition("tests.simulation")[2].split()
    first, second = simulate(*arguments), simulate(*arguments)
    assert first.returncode == 1 and failure in first.stdout and "The driver " in first.stdout
    assert first.stdout == second.stdout
