"""deploy/webhook: the API server calls its pods through their Service, with the certificate that they made."""

import json

import pytest

from tests.e2e.kubectl import affinity, until

NAMESPACE = "csi-provisioner-webhook"
ZONE = "topology.kubernetes.io/zone"


def admit(k8s, handle):
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "mock.csi.example.com", "volumeHandle": handle},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "by-hand"}, "spec": spec}
    return json.loads(k8s.run("create", "--dry-run=server", "--output=json", "--filename=-", stdin=json.dumps(volume)))


def test_a_hand_made_volume_gets_its_disks_zone(k8s):
    zone = k8s.nodes[1]
    with k8s.installed("tests/e2e/webhook"):
        k8s.run("create", "configmap", "disk", f"--from-literal=ZONE={zone}", namespace=NAMESPACE)
        k8s.wait_for_rollout("deployment/csi-provisioner-webhook", NAMESPACE)

        until(lambda: "nodeAffinity" in admit(k8s, "old")["spec"])
        volume = admit(k8s, "old")
        assert affinity(volume) == [{ZONE: [zone]}]
        assert volume["metadata"]["labels"][ZONE] == zone
        with pytest.raises(AssertionError, match=r"denied the request.*missing"):
            admit(k8s, "missing")
