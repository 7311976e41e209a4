"""The demo, as a user runs it. It starts a control plane of its own."""

import os
import re
import signal

import psutil
import pytest

from provisioner.devcluster import programs
from tests.harness import eventually
from tests.harness.demo import assert_nothing_is_left, assert_the_story_is_told, start_demo


def descendants(demo):
    return psutil.Process(demo.pid).children(recursive=True)


def test_it_tells_its_story_and_cleans_up_even_on_an_ascii_terminal(workspace):
    demo = start_demo(workspace, PYTHONIOENCODING="ascii")
    assert demo.wait(180) == 0
    assert_the_story_is_told(demo.log, "topology.mock.csi.example.com/zone")
    assert_nothing_is_left(demo)


def test_on_ebs_and_with_keep_it_stays_up_until_it_is_told_to_end(workspace, tmp_path):
    (tmp_path / "kubectl").touch(mode=0o755)  # So that none is fetched.
    demo = start_demo(workspace, "--keep", "--driver=ebs", PATH=f"{tmp_path}:{os.environ['PATH']}")
    demo.wait_until(lambda: "To go back, see" in demo.log, timeout=180)
    assert_the_story_is_told(demo.log, "topology.ebs.csi.aws.com/zone")

    printed = re.findall(r"^  \$ (.+)$", demo.log.partition("Your turn")[2], re.MULTILINE)
    settings, _, _, explain, kill, _, _, _, _, dry_run, swap = printed

    def in_a_terminal(command):
        return workspace.child("terminal", ["sh", "-c", f"{settings} && exec {command}"]).start()

    answer = in_a_terminal(explain)
    assert answer.wait() == 1
    move = re.search(r"`(csi-provisioner\smove[^`]+)`", answer.log)[1].split()
    first_sidecar = psutil.Process(int(kill.removeprefix("kill ")))
    first_sidecar.terminate()
    eventually(lambda: first_sidecar.status() == psutil.STATUS_ZOMBIE)
    watching = in_a_terminal(dry_run)
    watching.wait_until(lambda: "0 missing" in watching.log)
    in_a_terminal(swap)
    mending = in_a_terminal(" ".join([*move, "--apply"]))
    assert mending.wait(60) == 0
    assert "Done: claim data-queue-0" in mending.log

    processes = descendants(demo)
    demo.signal(signal.SIGTERM)
    assert demo.wait() == 0
    assert_nothing_is_left(demo, processes)


def test_ctrl_c_before_the_end_stops_and_removes_everything(workspace):
    demo = start_demo(workspace)
    demo.wait_until(lambda: any(log.read_text() for log in demo.log_file.parent.glob("csi-*/kube-apiserver-*.log")))
    processes = descendants(demo)
    assert len(processes) >= 2
    demo.signal(signal.SIGINT)
    assert demo.wait() == 130
    assert_nothing_is_left(demo, processes)


@pytest.mark.parametrize("broken", ["etcd", "kube-scheduler"], ids=["at the start", "in a step"])
def test_a_server_that_ends_fails_the_demo_with_its_log(workspace, tmp_path, broken):
    for name in set(programs.CONTROL_PLANE.programs) - {broken}:
        (tmp_path / name).symlink_to(programs.control_plane() / name)
    (tmp_path / broken).write_text("#!/bin/sh\necho no space left; exit 3\n")
    (tmp_path / broken).chmod(0o755)
    demo = start_demo(workspace, KUBE_BIN=str(tmp_path))
    assert demo.wait(120) == 1
    assert re.search(f"The demo failed. {broken} ended with status 3.\nno space left", demo.log)
    assert_nothing_is_left(demo)
