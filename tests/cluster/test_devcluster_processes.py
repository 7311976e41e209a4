"""Children never outlive their parent, and a control plane that cannot be had says why."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from provisioner.devcluster import programs
from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import StartError
from provisioner.errors import UsageError
from tests.harness import eventually

PARENT = """
import signal
from provisioner.devcluster.processes import Workspace

signal.signal(signal.SIGINT, signal.default_int_handler)
with Workspace() as workspace:
    workspace.child("stubborn", ["sh", "-c", "trap '' TERM INT HUP; sleep 600 & touch up; wait"],
                    ready=(workspace.folder / "up").exists).start()
    workspace.child("paused", ["sleep", "600"]).start().signal(signal.SIGSTOP)
    print(workspace.folder, flush=True)
    signal.pause()
"""


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_process_or_file_outlives_the_parent(ending):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        folder = Path(parent.stdout.readline().strip())
        descendants = psutil.Process(parent.pid).children(recursive=True)
        was_up = (folder / "up").exists()
        parent.send_signal(ending)
    assert was_up
    assert len(descendants) == 4
    eventually(lambda: all(map(has_ended, descendants)) and not folder.exists())


def test_a_server_that_fails_to_start_is_reported_with_its_log(tmp_path, monkeypatch):
    for name in programs.CONTROL_PLANE.programs:
        (tmp_path / name).write_text("#!/bin/sh\necho no space left; exit 3\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("KUBE_BIN", str(tmp_path))
    cluster = ControlPlane()
    with pytest.raises(StartError, match="etcd ended with status 3:\nno space left"), cluster:
        pass
    assert not cluster.folder.exists()


def test_an_incomplete_kube_bin_is_refused_with_what_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "etcd").touch(0o755)
    monkeypatch.setenv("KUBE_BIN", str(tmp_path))
    with pytest.raises(UsageError, match="no executable kube-apiserver, kube-controller-manager, kube-scheduler"):
        programs.control_plane()


@pytest.mark.parametrize(("index", "cause"), [("{}", "has no build of kubernetes-server"), (None, "Cannot fetch")])
def test_a_failed_fetch_points_to_kube_bin_and_leaves_the_cache_empty(tmp_path, monkeypatch, index, cause):
    if index:
        (tmp_path / "channel/noarch").mkdir(parents=True)
        (tmp_path / "channel/noarch/repodata.json").write_text(index)
    (tmp_path / "cache/csi-provisioner/fetching/left-by-an-interrupted-fetch").mkdir(parents=True)
    monkeypatch.setattr(programs, "CHANNEL", (tmp_path / "channel").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KUBE_BIN", raising=False)
    with pytest.raises(UsageError, match=f"(?s){cause}.*set KUBE_BIN"):
        programs.control_plane()
    assert list((tmp_path / "cache/csi-provisioner").iterdir()) == []
