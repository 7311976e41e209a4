from types import SimpleNamespace

import pytest

from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import NOW


@pytest.fixture(autouse=True)
def _stopped_clock(monkeypatch):
    monkeypatch.setattr("provisioner.cli.common.time", SimpleNamespace(time=lambda: NOW))


@pytest.fixture
def ask(tmp_path):
    """Runs a command on these objects, in the namespace `apps`, and with `-o json` unless told otherwise."""

    def call(objects, *args, output="json"):
        return run(*args, "-f", saved(tmp_path, objects), "-n", "apps", "-o", output)

    return call
