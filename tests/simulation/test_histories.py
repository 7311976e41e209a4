"""The seeded simulation. docs/CONTRIBUTING.md says how to run it.

The plot `chaos` mixes faults at random: the sidecar is killed, paused or cut off, requests are refused or arrive late,
watches lag, and the driver is away or fails after it has made the disk. Each other plot stages one thing that chance
would seldom bring about. There are no in-tree volumes, and no clock jumps. A seed gives the same history only with the
same code and version of Python.
"""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.history import play
from tests.simulation.plots import PLOTS, histories_of
from tests.simulation.regressions import REGRESSIONS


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
    for seed in range(histories_of(name)):
        if violation := play(PLOTS[name], seed):
            pytest.fail(f"{violation}\nReplay it: python -m tests.simulation {name} --replay {seed}")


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
