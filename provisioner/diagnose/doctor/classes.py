"""StorageClasses whose claims get no volume, or get one only on some nodes."""

from collections.abc import Iterator

from provisioner.diagnose.doctor.nodes import ordinary_nodes_without
from provisioner.diagnose.doctor.reports import Finding, Severity
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.volumes.capacity import Demand
from provisioner.diagnose.wording import listed
from provisioner.errors import Refusal
from provisioner.kube.api.plugins import is_removed
from provisioner.kube.api.types import StorageClass
from provisioner.topology.allowed import describe_allowed
from provisioner.volumes import builder
from provisioner.volumes.drivers import driver_of
from provisioner.volumes.parameters import read_parameters


def class_findings(cluster: Cluster, driver: str) -> Iterator[Finding]:
    """For one driver's classes, or with "" for those that no CSI driver serves."""
    for _, storage_class in sorted(cluster.state.classes.items()):
        if driver_of(storage_class) != driver:
            continue
        try:
            _check_provisioner(storage_class, driver)
            _check_nodes(cluster, storage_class, driver)
        except Refusal as refusal:
            yield _finding(storage_class, "problem", refusal.cause, refusal.remedy)
            continue
        if driver and storage_class.waits_for_pod and cluster.state.nodes:
            yield from _capacity(cluster, storage_class, driver)
            yield from _nodes_without_driver(cluster, storage_class, driver)


def _finding(storage_class: StorageClass, severity: Severity, message: str, remedy: str) -> Finding:
    objects = [f"storageclass/{storage_class.metadata.name}"]
    return Finding(check="class", severity=severity, objects=objects, message=message, remedy=remedy)


def _check_provisioner(storage_class: StorageClass, driver: str) -> None:
    if is_removed(storage_class.provisioner):
        raise Refusal(
            f"Its provisioner, the in-tree plugin {storage_class.provisioner}, has been removed from Kubernetes.",
            "Install a CSI driver for that storage, and create a class that names it.",
        )
    if driver:
        read_parameters(builder.as_csi(storage_class, driver))


def _check_nodes(cluster: Cluster, storage_class: StorageClass, driver: str) -> None:
    """Only the scheduler reads allowedTopologies label for label, and it has no part in an Immediate claim."""
    if not cluster.state.nodes:
        return
    allowed = cluster.allowed_by(storage_class)
    knows_driver = driver and cluster.state.knows("CSINode")
    if not allowed and (storage_class.waits_for_pod or not knows_driver):
        raise _allows_no_node(storage_class)
    if not knows_driver:
        return
    with_driver = cluster.with_driver(driver)
    if not with_driver:
        raise Refusal(f"It matches no node: none has the driver {driver}.", "Install the driver, or correct its name.")
    refused = cluster.sidecar.refused_nodes(storage_class).reasons
    candidates = with_driver & allowed if storage_class.waits_for_pod else with_driver
    if candidates - refused.keys():
        return
    if not allowed:
        raise _allows_no_node(storage_class)
    if not with_driver & allowed:
        raise Refusal(f"It matches no node that has the driver {driver}.", "Run the driver's node plugin on one.")
    example = min(with_driver & allowed)
    raise Refusal(
        f"It matches no node that the sidecar would accept. {refused[example]}", "Correct the class or the nodes."
    )


def _allows_no_node(storage_class: StorageClass) -> Refusal:
    terms = describe_allowed(storage_class.allowed_topologies) or "an empty term"
    return Refusal(
        f"It allows only {terms}, which matches no node.", "Correct its allowedTopologies, or add such a node."
    )


def _nodes_with_room(cluster: Cluster, storage_class: StorageClass) -> set[str] | None:
    """With storageCapacity in the CSIDriver, the scheduler uses only these nodes. None if capacity does not count."""
    if not cluster.capacities.counts_for(storage_class):
        return None
    return set(cluster.capacities.with_room(storage_class.metadata.name, Demand(largest=1)))


def _capacity(cluster: Cluster, storage_class: StorageClass, driver: str) -> Iterator[Finding]:
    with_room = _nodes_with_room(cluster, storage_class)
    if with_room is None or not with_room.isdisjoint(cluster.allowed_by(storage_class)):
        return
    state = cluster.state
    if any(pool.storage_class_name == storage_class.metadata.name for pool in state.capacities.values()):
        message = "None of its CSIStorageCapacity objects has room on a node that it allows, so no pod is scheduled."
        yield _finding(storage_class, "problem", message, "Add storage, or check the objects' nodeTopology.")
        return
    # Files that hold no such object at all may just leave the kind out.
    severity: Severity = "problem" if state.knows("CSIStorageCapacity") else "warning"
    message = (
        f"The CSIDriver {driver} has storageCapacity: true, but no CSIStorageCapacity object was found for this "
        "class. Without one, no pod with a new claim of it is scheduled."
    )
    remedy = "Run the sidecar with --enable-capacity, or set storageCapacity: false in the CSIDriver."
    yield _finding(storage_class, severity, message, remedy)


def _nodes_without_driver(cluster: Cluster, storage_class: StorageClass, driver: str) -> Iterator[Finding]:
    """Published capacity keeps the scheduler away from such nodes, and nothing else does."""
    exposed = ordinary_nodes_without(cluster, driver).intersection(cluster.allowed_by(storage_class))
    with_room = _nodes_with_room(cluster, storage_class)
    if with_room is not None:
        exposed &= with_room
    if exposed:
        message = (
            f"It allows {listed('node', exposed)}, where the driver {driver} does not run. The scheduler does not "
            "look at that, and a claim whose pod it puts there gets no volume."
        )
        remedy = "Run the driver's node plugin there, or keep those nodes out with the class's allowedTopologies."
        yield _finding(storage_class, "warning", message, remedy)
