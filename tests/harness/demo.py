"""The demo, as a user runs it. It starts a control plane of its own."""

import os
import re

from tests.harness import COMMAND

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]


def start_demo(workspace, *args, command=COMMAND, **env):
    """Its files go to the workspace's folder."""
    not_its_own = {"KUBECONFIG": str(workspace.folder / "absent"), "AWS_PROFILE": "absent"}
    env = os.environ | not_its_own | {"TMPDIR": str(workspace.folder), "COLUMNS": "100", "PYTHONUTF8": "1"} | env
    return workspace.child("demo", [*command, "demo", *args], env).start()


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
    assert "1 claim done." in output.partition("$ csi-provisioner move pvc/backup-data")[2]
