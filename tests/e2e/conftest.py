"""These tests need a throw-away cluster whose three nodes have the image. `make e2e` makes one.

Any other such cluster will do, if it has no volumes and no CSI driver. The tests relabel its nodes, and delete every
pod and claim in the namespace `default`. It needs three nodes without taints that share the folder /var/lib/csi-mock,
and that have or can pull busybox:1.37. This recipe for kind has not been tried:

    mkdir -p /tmp/csi-mock
    kind create cluster --kubeconfig=kind.kubeconfig --config=- <<END
    apiVersion: kind.x-k8s.io/v1alpha4
    kind: Cluster
    nodes:
      - role: control-plane
      - &worker {role: worker, extraMounts: [{hostPath: /tmp/csi-mock, containerPath: /var/lib/csi-mock}]}
      - *worker
      - *worker
    END
    make image .venv/installed IMAGE=csi-provisioner:e2e && kind load docker-image csi-provisioner:e2e
    .venv/bin/pytest tests/e2e --kubeconfig=kind.kubeconfig --image=csi-provisioner:e2e
"""

from pathlib import Path

import pytest

from tests.e2e.kubectl import Cluster


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", type=Path, help="the cluster to test on; there is no default")
    parser.addoption("--image", help="the name under which the cluster's nodes have the image")


@pytest.fixture(scope="session")
def k8s(pytestconfig):
    kubeconfig, image = pytestconfig.getoption("kubeconfig"), pytestconfig.getoption("image")
    if not (kubeconfig and image):
        pytest.exit("tests/e2e needs --kubeconfig=FILE and --image=NAME. `make e2e` makes a cluster and gives both.", 4)
    cluster = Cluster(kubeconfig, image)
    # The tests delete what they install, so they must not find any of it there.
    taken = [name for name in cluster.names("namespaces") if name.startswith("csi-provisioner")]
    if taken or cluster.names("pv,statefulsets,csidrivers"):
        pytest.exit("This cluster has volumes, a CSI driver or csi-provisioner in it. Use an empty one.", 4)
    if len(cluster.nodes) != 3:
        pytest.exit(f"tests/e2e needs three nodes without taints, and this cluster has {len(cluster.nodes)}.", 4)
    # To the mock driver, each node is a zone of its own name.
    for node in cluster.nodes:
        cluster.run("label", "--overwrite", "node", node, f"topology.kubernetes.io/zone={node}")
    return cluster


@pytest.fixture(autouse=True)
def _show_cluster_on_failure(k8s):
    """pytest shows a test's output only if it fails."""
    yield
    print(k8s.run("get", "pods,pvc,pv", "--all-namespaces", "--output=wide"))
    print(k8s.run("get", "events", "--all-namespaces", "--field-selector=type=Warning,reason!=MissingClusterDNS"))
