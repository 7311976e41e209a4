"""The harness's forks stand in for new processes."""

import os
import socket

import psutil
import pytest

from tests.harness import COMMAND


@pytest.fixture
def dead_end():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def test_a_fork_has_its_own_environment_and_the_workspaces_group_and_a_restart_is_no_fork(workspace, dead_end):
    command = [*COMMAND, "--csi-address=absent.sock", f"--master={dead_end}", "--node-deployment"]
    refused = workspace.child("refused", command).start()
    assert (refused.wait(), "NODE_NAME is not set" in refused.log) == (2, True)

    waiting = workspace.child("waiting", command, os.environ | {"NODE_NAME": "a-1"}).start()
    waiting.wait_until(lambda: "Waiting for the driver" in waiting.log)
    stranger = workspace.child("stranger", ["sleep", "600"]).start()
    assert os.getpgid(waiting.pid) == os.getpgid(stranger.pid) != os.getpgrp()
    assert psutil.Process(waiting.pid).ppid() != os.getpid()
    assert psutil.Process(waiting.restart().pid).ppid() == os.getpid()
