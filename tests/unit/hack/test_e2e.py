"""The harness of `make e2e` refuses plainly, and leaves nothing behind. Its cluster is not started here."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hack.e2e import CHECKOUT, sandbox
from hack.e2e.__main__ import check_machine
from provisioner.errors import UsageError

SANDBOXED = """
import signal, sys
from hack.e2e.sandbox import sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with SIGINT ignored.
script = 'mkdir /sys/fs/cgroup/memory/inner; mount -t tmpfs tmpfs "$0"; setsid sleep 60 & echo ready; wait'
with sandbox("csi-e2e-test", ["sh", "-ec", script, sys.argv[1]]) as process:
    process.wait()
"""


def can_sandbox():
    memory = sandbox.own_cgroups().get("memory") if Path("/proc/self/cgroup").exists() else None
    return memory and os.access(memory, os.W_OK) and os.system("unshare --mount --net true 2>/dev/null") == 0


def test_it_says_that_it_needs_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(UsageError, match=r"need root.*sudo"):
        check_machine()


def test_it_names_the_missing_packages(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"apt-get install .*iproute2 mmdebstrap"):
        check_machine()


@pytest.mark.skipif(not can_sandbox(), reason="needs root and cgroup v1")
def test_ctrl_c_leaves_no_process_mount_or_cgroup(tmp_path):
    with subprocess.Popen([sys.executable, "-c", SANDBOXED, tmp_path], cwd=CHECKOUT, stdout=subprocess.PIPE) as harness:
        assert harness.stdout.readline() == b"ready\n"
        cgroups = [parent / f"csi-e2e-test-{harness.pid}" for parent in sandbox.own_cgroups().values()]
        assert all((cgroup / "cgroup.procs").read_text() for cgroup in cgroups)
        assert not tmp_path.is_mount()
        harness.send_signal(signal.SIGINT)
        assert harness.wait(30) == -signal.SIGINT
    # The kernel removes no cgroup that still has a process.
    assert not any(cgroup.exists() for cgroup in cgroups)
