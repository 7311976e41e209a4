"""A move under real kubelets. The mock driver copies the files, and the test snapshotter takes the snapshots."""

import json
import shlex

from tests.e2e.kubectl import CSI, affinity, until

KINDS = ("volumesnapshots", "volumesnapshotcontents", "volumesnapshotclasses")
SNAPSHOT_CLASS = """
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: mock}
driver: mock.csi.example.com
deletionPolicy: Delete
"""


def test_a_pods_file_survives_a_move(k8s):
    with k8s.installed("tests/e2e/snapshots"):
        k8s.wait_for_node_drivers()
        k8s.wait_for_rollout("deployment/csi-provisioner")
        until(lambda: k8s.run("apply", "--filename=-", stdin=SNAPSHOT_CLASS))
        [pod] = k8s.start_example("zonal", 1)
        k8s.wait_for_starts([pod], 1)
        k8s.shell(pod, "echo written before the move > /data/file")
        target = next(node for node in k8s.nodes if node != k8s.node_of(pod))

        report = k8s.own_command("move", "sts/zonal", "-n", "default", f"--to-zone={target}", "--apply", "-o", "json")
        [group] = json.loads(report)["groups"]
        print(f"The pod was down for {group['downtimeSeconds']} s.")
        assert (k8s.node_of(pod), k8s.shell(pod, "cat /data/file")) == (target, "written before the move\n")
        assert [list(term.values()) for term in affinity(k8s.volume_of(pod))] == [[[target]]]
        k8s.wait_for_starts([pod], 2)

        k8s.run(*shlex.split(group["freeOldDisks"])[1:])
        until(lambda: len(k8s.names("pv")) == 1)
    k8s.run("delete", "namespace", f"{CSI}-repair")
    k8s.run("delete", "customresourcedefinitions", *(f"{kind}.snapshot.storage.k8s.io" for kind in KINDS))
