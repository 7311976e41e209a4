"""What the scheduler does not check, though the pod's volumes cannot be made or mounted there."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from provisioner.diagnose import remedies
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.rules import Rule, confining
from provisioner.diagnose.scheduler.volumes.capacity import Demand
from provisioner.diagnose.scheduler.volumes.copies import source_rules
from provisioner.diagnose.scheduler.volumes.limits import DiskIdentity, disk_of
from provisioner.diagnose.scheduler.volumes.rules import Storage
from provisioner.diagnose.state.cluster_state import key_of
from provisioner.diagnose.wording import listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import Volume
from provisioner.volumes.drivers import driver_behind

READ_WRITE_ONCE = "readWriteOnce"


def risks(cluster: Cluster, pod: Pod, storage: Storage) -> Iterator[Rule]:
    """A rule that is not `certain` depends on the driver or on the version of Kubernetes."""
    for name, volume in storage.bound.items():
        if volume.metadata.deletion_timestamp:
            yield _volume_deleted(cluster, name, volume)
        if is_attached_to_one_node(cluster, volume):
            yield from _attached_elsewhere(cluster, pod, name, volume)
    yield from _mounted_twice(cluster, pod, storage)
    yield from _total_capacity(cluster, storage)
    for claim in storage.waiting.values():
        yield from source_rules(cluster, claim)


def _is_attached(cluster: Cluster, volume: Volume) -> bool:
    """Without a CSIDriver object, Kubernetes takes it that a driver's volumes must be attached."""
    name = driver_behind(volume)
    driver = cluster.state.drivers.get(name)
    return driver.spec.attach_required if driver else bool(name)


def is_attached_to_one_node(cluster: Cluster, volume: Volume) -> bool:
    """Kubernetes enforces ReadWriteOnce only when it attaches, and goes by the PV's modes."""
    modes = volume.spec.access_modes
    return bool(modes) and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes) and _is_attached(cluster, volume)


def _volume_deleted(cluster: Cluster, name: str, volume: Volume) -> Rule:
    """A volume that is attached already stays usable on that node."""
    attached = (one.spec.node_name for one in cluster.evidence.attachments_of(volume) if one.status.attached)
    rule = confining(
        "volumeDeleted",
        cluster.nodes.all - cluster.nodes.named(attached),
        f"the PV {volume.metadata.name} of claim {name} is being deleted, and such a PV is not attached to a node",
        remedies.outlast_deletion(volume),
        "its PV is being deleted",
    )
    return rule._replace(certain=_is_attached(cluster, volume))


def _attached_elsewhere(cluster: Cluster, pod: Pod, name: str, volume: Volume) -> Iterator[Rule]:
    nodes = cluster.nodes
    attached = [one for one in cluster.evidence.attachments_of(volume) if one.status.attached]
    if any(one.spec.node_name == pod.spec.node_name for one in attached):
        return
    users = cluster.pod_index.users[pod.metadata.namespace, name]
    others = [other for key, other in users.items() if key != key_of(pod)]
    holders = [other for other in others if other.started] or others
    gist = "its ReadWriteOnce volume is in use on another node"
    if holders:
        places = nodes.named(other.spec.node_name for other in holders)
        pods = listed("pod", (other.metadata.name for other in holders))
        text = f"its claim {name} is ReadWriteOnce, and in use by {pods} on {places.listed()}"
        remedy = (
            "Stop the other pod, keep both on one node, or use a ReadWriteMany volume. "
            "A Deployment with such a claim needs one replica and the strategy Recreate."
        )
        remedy = remedies.retain_before_pods_go(cluster.state, holders, remedy)
        yield confining(READ_WRITE_ONCE, nodes.all - places, text, remedy, gist)
    elif attached and pod.spec.node_name:
        node = attached[0].spec.node_name
        text = (
            f"its claim {name} is ReadWriteOnce, and VolumeAttachment {attached[0].metadata.name} "
            f"still holds it on node {node}"
        )
        if node in nodes.all:
            remedy = f"Wait for the volume to be detached, or see the attacher's log. {remedies.FENCE_NODE}"
        else:
            text += f", which {cluster.state.absent('Node')}"
            gist = "its ReadWriteOnce volume is still attached to a node that is gone"
            remedy = remedies.detach_from_lost_node(attached[0])
        yield confining(READ_WRITE_ONCE, nodes.all - {node}, text, remedy, gist)


def _mounted_twice(cluster: Cluster, pod: Pod, storage: Storage) -> Iterator[Rule]:
    """The kubelet knows a volume by its driver and handle. It mounts one of two, and waits for the other for ever."""
    by_disk: dict[DiskIdentity, list[Volume]] = defaultdict(list)
    for volume in storage.bound.values():
        if volume.spec.csi and volume.spec.csi.volume_handle:
            by_disk[disk_of(volume)].append(volume)
    for disk, volumes in by_disk.items():
        if len(volumes) > 1:
            names = [volume.metadata.name for volume in volumes]
            text = f"its {listed('PV', names)} have the same volumeHandle, {disk.identity}, so only one is mounted"
            remedy = remedies.retain_first(
                volumes,
                "Mount one claim at both paths. Or create the PVs again, each with a volumeHandle of its own and "
                f"{remedies.RESERVED_FOR_CLAIM}.",
            )
            yield confining("sameVolume", cluster.nodes.all, text, remedy, "two of its PVs have the same volumeHandle")
    for name, count in Counter(pod.claim_names).items():
        if count > 1:
            text = f"{count} of its volumes name the same claim {name}, of which a kubelet may mount only one"
            remedy = "Name the claim in one volume, and give that volume several volumeMounts."
            rule = confining("sameVolume", cluster.nodes.all, text, remedy, "it names the same claim twice")
            yield rule._replace(certain=bool(pod.spec.node_name and pod.status.phase))


def _total_capacity(cluster: Cluster, storage: Storage) -> Iterator[Rule]:
    """The scheduler holds each claim against the whole capacity, as if the others did not exist."""
    by_class: dict[str, dict[str, int]] = defaultdict(dict)
    for name, claim in storage.waiting.items():
        by_class[cluster.state.class_name_of(claim)][name] = claim.size
    for class_name, sizes in by_class.items():
        if len(sizes) > 1 and cluster.capacities.counts_for(cluster.state.classes[class_name]):
            yield _total_capacity_rule(cluster, storage, class_name, sizes)


def _total_capacity_rule(cluster: Cluster, storage: Storage, class_name: str, sizes: dict[str, int]) -> Rule:
    capacities, nodes = cluster.capacities, cluster.nodes
    demand = Demand(max(sizes.values()), sum(sizes.values()))
    short = capacities.with_room(class_name, Demand(demand.largest)) - capacities.with_room(class_name, demand)
    # A free PV takes no room, and a node with several pools may get one volume from each.
    with_free_volume = nodes.union(offers.nodes for name, offers in storage.offers.items() if name in sizes)
    spared = capacities.with_several_pools(class_name) | with_free_volume

    def words(names: NodeSet) -> str:
        return (
            f"its {listed('claim', sizes)} need {format_bytes(demand.total)} together, and no CSIStorageCapacity "
            f"of class {class_name} has that much room for {nodes.describe(names)}"
        )

    gist = f"no CSIStorageCapacity of class {class_name} has room for all of its claims"
    return Rule("totalCapacity", short - spared, words, "Add storage there, or ask for less.", gist)
