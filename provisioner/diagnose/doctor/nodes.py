"""The nodes on which a driver's volumes cannot be mounted."""

from provisioner.diagnose.scheduler.cluster import Cluster

_REPELLING_EFFECTS = ("NoSchedule", "NoExecute")


def ordinary_nodes_without(cluster: Cluster, driver: str) -> set[str]:
    """Those that lack the driver and take any pod. A new node is left out, since its driver may yet start."""
    if not cluster.state.knows("CSINode"):
        return set()
    settled_before = cluster.state.now - cluster.sidecar.policy.node_grace
    found = set()
    for name in cluster.nodes.all - cluster.with_driver(driver):
        node = cluster.state.nodes[name]
        created = node.metadata.creation_timestamp
        is_new = created is not None and created.timestamp() > settled_before
        repels_pods = node.spec.unschedulable or any(taint.effect in _REPELLING_EFFECTS for taint in node.spec.taints)
        if not is_new and not repels_pods:
            found.add(name)
    return found
