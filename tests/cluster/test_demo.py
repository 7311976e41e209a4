"""The demo, as a user runs it. It starts a control plane of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from provisioner.devcluster import programs
from provisioner.devcluster.client import ClusterClient
from tests.harness import COMMAND
from tests.harness.manifests import ROOT, WHEELS

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]


@pytest.fixture
def start_demo(workspace):
    """Its files go to the workspace's folder."""

    def start(*args, command=COMMAND, **env):
        not_its_own = {"KUBECONFIG": str(workspace.folder / "absent"), "AWS_PROFILE": "absent"}
        env = os.environ | not_its_own | {"TMPDIR": str(workspace.folder), "COLUMNS": "100", "PYTHONUTF8": "1"} | env
        return workspace.child("demo", [*command, "demo", *args], env).start()

    return start


def descendants(demo):
    return psutil.Process(demo.pid).children(recursive=True)


def assert_nothing_is_left(demo, processes=()):
    assert [process for process in processes if process.is_running()] == []
    assert list(demo.log_file.parent.glob("csi-*")) == []
    assert "Traceback" not in demo.log


def assert_the_story_is_told(output, zone_key):
    assert sorted(re.findall(rf"driver says +{zone_key} = (\S+)", output)) == ZONES
    assert sorted(re.findall(r"PV says +topology.kubernetes.io/zone = (\S+)", output)) == ZONES
    assert len(re.findall(r"is gone, and so is vol-", output)) == 3
    assert "3 volumes compared, no unintended difference" in output and "spec.csi.fsType" in output
    assert "no claim, no PV" in output
    assert "anti-affinity" in output.partition("$ csi-provisioner explain pod/backup")[2]


@pytest.fixture
def installed(tmp_path):
    """The command from a wheel, in an environment of its own. Without `make test` there are no wheels to fill that."""
    if not WHEELS.is_dir():
        return COMMAND
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    for name in ("provisioner", "drivers"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(tmp_path / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run(
        [*pip, "install", "--quiet", "--no-compile", "--no-index", "--find-links", WHEELS, source], check=True
    )
    shutil.rmtree(source)
    return [str(python.with_name("csi-provisioner"))]


def test_the_installed_demo_tells_its_story_and_cleans_up_even_on_an_ascii_terminal(installed, start_demo):
    demo = start_demo(command=installed, PYTHONIOENCODING="ascii", PYTHONPATH="")
    assert demo.wait(180) == 0
    assert_the_story_is_told(demo.log, "topology.mock.csi.example.com/zone")
    assert_nothing_is_left(demo)


def test_on_ebs_and_with_keep_it_stays_up_until_it_is_told_to_end(start_demo):
    demo = start_demo("--keep", "--driver=ebs")
    demo.wait_until(lambda: "tail -f" in demo.log, timeout=180)
    assert_the_story_is_told(demo.log, "topology.ebs.csi.aws.com/zone")

    config = json.loads(Path(re.search(r"export KUBECONFIG=(\S+)", demo.log)[1]).read_text())
    server, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    port = int(server["server"].rpartition(":")[2])
    with closing(ClusterClient(port, server["certificate-authority"], token, "apps")) as api:
        assert api.get("PersistentVolumeClaim", "db-data")["status"]["phase"] == "Bound"

    processes = descendants(demo)
    demo.signal(signal.SIGTERM)
    assert demo.wait() == 0
    assert_nothing_is_left(demo, processes)


def test_ctrl_c_before_the_end_stops_and_removes_everything(start_demo):
    demo = start_demo()
    demo.wait_until(lambda: any(log.read_text() for log in demo.log_file.parent.glob("csi-*/kube-apiserver-*.log")))
    processes = descendants(demo)
    assert len(processes) >= 2
    demo.signal(signal.SIGINT)
    assert demo.wait() == 130
    assert_nothing_is_left(demo, processes)


@pytest.mark.parametrize("broken", ["etcd", "kube-scheduler"], ids=["at the start", "in a step"])
def test_a_server_that_ends_fails_the_demo_with_its_log(start_demo, tmp_path, broken):
    for name in set(programs.CONTROL_PLANE.programs) - {broken}:
        (tmp_path / name).symlink_to(programs.control_plane() / name)
    (tmp_path / broken).write_text("#!/bin/sh\necho no space left; exit 3\n")
    (tmp_path / broken).chmod(0o755)
    demo = start_demo(KUBE_BIN=str(tmp_path))
    assert demo.wait(120) == 1
    assert re.search(f"The demo failed. {broken} ended with status 3.\nno space left", demo.log)
    assert_nothing_is_left(demo)
