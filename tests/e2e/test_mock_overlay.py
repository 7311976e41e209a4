"""deploy/overlays/mock and deploy/examples, as shipped."""

import pytest

from tests.e2e.kubectl import CSI, ROOT, container_status, until

EXAMPLES = ["local-0", "local-1", "zonal-0", "zonal-1", "regional-0", "zone-and-rack-0", "zone-and-rack-1"]


@pytest.fixture(scope="module", autouse=True)
def _overlay(k8s):
    with k8s.installed("deploy/overlays/mock"):
        k8s.wait_for_node_drivers()
        k8s.wait_for_rollout("deployment/csi-provisioner")
        yield


def test_the_examples_write_as_their_own_user_and_outlast_the_node_driver(k8s):
    k8s.run("apply", f"--kustomize={ROOT / 'deploy/examples'}")
    k8s.wait_for_starts(EXAMPLES, 1)
    assert k8s.shell("zonal-0", "id -u; stat -c %g /data").split() == ["1000", "1000"]

    k8s.run("delete", "pods", "--selector=app.kubernetes.io/name=csi-mock-node", namespace=CSI)
    k8s.wait_for_node_drivers()
    k8s.delete_pods(["zonal-0", "local-0"])
    k8s.wait_for_starts(["zonal-0", "local-0"], 2)
    # Nothing of a deleted pod is left mounted.
    until(lambda: _mounted_volumes(k8s) == len(EXAMPLES))


def test_leader_and_standby_are_ready_and_confined_as_the_manifest_says(k8s):
    pods = k8s.pods("csi-provisioner")
    assert len(pods) == 2
    for pod in pods:
        status = container_status(pod, "csi-provisioner")
        assert (status["ready"], status["restartCount"]) == (True, 0)
        name = pod["metadata"]["name"]
        # The kubelet's first liveness probe may not have come yet, so ask for the same path.
        k8s.run("get", f"--raw=/api/v1/namespaces/{CSI}/pods/{name}:8080/proxy/healthz/leader-election")
        script = """
            id -u
            cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes
            grep ' / ' /proc/mounts | cut -d ' ' -f 4 | cut -d , -f 1
        """
        facts = k8s.shell(name, script, container="csi-provisioner", namespace=CSI)
        assert facts.split() == ["65532", str(256 << 20), "ro"]


def _mounted_volumes(k8s):
    mounts = "".join(
        k8s.shell(pod["metadata"]["name"], "cat /proc/mounts", container="driver", namespace=CSI)
        for pod in k8s.pods("csi-mock-node")
    )
    return mounts.count("kubernetes.io~csi")
