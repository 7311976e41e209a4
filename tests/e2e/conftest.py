"""These tests need a throw-away cluster whose three nodes have the image. `make e2e` makes one: see docs/e2e.md."""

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
