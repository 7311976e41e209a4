"""The image in a driver's own pod, which runs as root. The tests build on each other's changes to its Deployment."""

import json
import re
import time

import pytest

from tests.e2e.kubectl import CSI, affinity, container_status, until

DEPLOYMENT = "deployment/csi-provisioner"
ZONE = "topology.kubernetes.io/zone"
SIDECAR, DRIVER = 0, 1
CLAIM = """
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: now}
provisioner: mock.csi.example.com
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %s}
spec: {storageClassName: now, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
"""


@pytest.fixture(scope="module", autouse=True)
def _driver(k8s):
    with k8s.installed("tests/e2e/root-driver"):
        k8s.wait_for_node_drivers()
        k8s.wait_for_rollout(DEPLOYMENT)
        yield


def add_argument(k8s, container, argument):
    patch = [{"op": "add", "path": f"/spec/template/spec/containers/{container}/args/-", "value": argument}]
    k8s.run("patch", DEPLOYMENT, "--type=json", f"--patch={json.dumps(patch)}", namespace=CSI)
    k8s.wait_for_rollout(DEPLOYMENT)


def in_storage(k8s, script):
    pod = k8s.pods("csi-mock-node")[0]["metadata"]["name"]
    return k8s.shell(pod, f"cd /storage; {script}", container="driver", namespace=CSI)


def disk_names(k8s):
    return [disk["name"] for disk in json.loads(in_storage(k8s, "cat disks.json"))["disks"].values()]


def provision(k8s, name):
    k8s.run("apply", "--filename=-", stdin=CLAIM % name)
    until(lambda: k8s.get("pvc", name)["status"]["phase"] == "Bound")
    return k8s.get("pvc", name)["spec"]["volumeName"]


def leader(k8s):
    for pod in k8s.pods("csi-provisioner"):
        name = pod["metadata"]["name"]
        metrics = k8s.run("get", f"--raw=/api/v1/namespaces/{CSI}/pods/{name}:8080/proxy/metrics")
        if re.search(r"^leader_election_master_status\S* 1", metrics, re.MULTILINE):
            return name
    return None


def test_it_provisions_with_only_the_image_named(k8s):
    assert "runAs" not in json.dumps(k8s.get(DEPLOYMENT, namespace=CSI)["spec"])
    assert [provision(k8s, "first")] == disk_names(k8s)
    k8s.delete_workloads()


def test_a_statefulset_keeps_its_files_in_three_zones_until_its_claims_go(k8s):
    add_argument(k8s, SIDECAR, f"--topology-key-map=topology.mock.csi.example.com/zone={ZONE}")
    pods = k8s.start_example("zonal", replicas=3)
    k8s.wait_for_starts(pods, 1)
    zones = [k8s.node_of(pod) for pod in pods]
    assert sorted(zones) == sorted(k8s.nodes)
    for pod, zone in zip(pods, zones, strict=True):
        volume = k8s.volume_of(pod)
        assert affinity(volume) == [{ZONE: [zone]}]
        assert volume["metadata"]["labels"][ZONE] == zone

    k8s.delete_pods(pods)
    k8s.wait_for_starts(pods, 2)
    assert [k8s.node_of(pod) for pod in pods] == zones

    assert len(in_storage(k8s, "ls volumes/*/starts").split()) == 3
    k8s.delete_workloads()
    assert in_storage(k8s, "ls volumes") == ""
    assert disk_names(k8s) == []


def test_a_swap_that_cannot_open_the_socket_stalls_and_the_old_pods_go_on(k8s):
    def sidecars():
        return {pod["metadata"]["name"]: pod for pod in k8s.pods("csi-provisioner")}

    old_pods = sidecars().keys()
    container = {"name": "csi-provisioner", "securityContext": {"runAsUser": 65532}}
    patch = {"spec": {"template": {"spec": {"containers": [container]}}}}
    k8s.run("patch", DEPLOYMENT, f"--patch={json.dumps(patch)}", namespace=CSI)
    try:
        [new_pod] = until(lambda: sidecars().keys() - old_pods)
        # There is a previous log only once the container has exited.
        logs = ["logs", new_pod, "--container=csi-provisioner", "--previous"]
        until(lambda: "runAsUser" in k8s.run(*logs, namespace=CSI))
        assert not container_status(sidecars()[new_pod], "csi-provisioner")["ready"]
        assert sidecars().keys() == {*old_pods, new_pod}
        provision(k8s, "meanwhile")
    finally:
        k8s.run("rollout", "undo", DEPLOYMENT, namespace=CSI)
    k8s.delete_workloads()


def test_a_leader_that_is_killed_in_mid_create_leaks_no_disk(k8s):
    add_argument(k8s, DRIVER, "--latency=8s")
    pod = until(lambda: leader(k8s))
    find = "grep -la -e '--csi-addres[s]=' /proc/[0-9]*/cmdline | cut -d / -f 3"
    [pid] = k8s.shell(pod, find, container="driver", namespace=CSI).split()

    k8s.run("apply", "--filename=-", stdin=CLAIM % "doomed")
    disk = "pvc-" + k8s.get("pvc", "doomed")["metadata"]["uid"]
    until(lambda: k8s.get("events", "--field-selector=involvedObject.name=doomed,reason=Provisioning"))
    time.sleep(1)  # The event comes just before the call.
    k8s.shell(pod, f"kill -KILL {pid}", container="driver", namespace=CSI)
    k8s.run("delete", "pvc", "doomed")

    # The driver finishes the call, and then there is a disk that only the journal knows of.
    until(lambda: disk_names(k8s) == [disk])
    killed = container_status(k8s.get("pod", pod, namespace=CSI), "csi-provisioner")
    assert (killed["lastState"] or killed["state"])["terminated"]["exitCode"] == 137
    until(lambda: disk_names(k8s) == [])
