"""The seeded simulation. docs/testing.md describes it."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.simulation.history import play
from tests.simulation.regressions import REGRESSIONS

HISTORIES = 2000
PROCESSES = 2 if (os.cpu_count() or 1) < 4 else 4


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)


def test_every_history_is_safe_and_live():
    count = HISTORIES // PROCESSES
    with ThreadPoolExecutor(PROCESSES) as pool:
        runs = list(pool.map(lambda first: simulate("--first", first, "--count", count), range(0, HISTORIES, count)))
    output = "".join(run.stdout + run.stderr for run in runs)
    assert output == f"{count} of {count} histories hold\n" * PROCESSES, output


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_history_fails_when_a_fix_is_taken_out(name, caplog):
    caplog.set_level(logging.ERROR)
    take_out, plot, kind = REGRESSIONS[name]
    with take_out():
        violations = (play(plot, seed) for seed in range(1000))
        assert any(violation and violation.kind == kind for violation in violations)


def test_a_failure_says_how_to_replay_it_and_the_replay_is_the_same_each_time():
    failure, advice = simulate("--without", "reading-the-volume-before-deleting").stdout.splitlines()
    arguments = advice.partition("tests.simulation")[2].split()
    first, second = simulate(*arguments), simulate(*arguments)
    assert first.returncode == 1 and failure in first.stdout and "The driver makes" in first.stdout
    assert first.stdout == second.stdout
