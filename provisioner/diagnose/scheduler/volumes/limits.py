"""How many volumes of each driver a node can still attach, counted as the scheduler's NodeVolumeLimits plugin counts.

A CSINode gives the limit. Each volume of a pod on the node takes one place, also while it is only a claim, and so does
a volume that no pod there uses but that still has a VolumeAttachment. A pod needs no place for a volume that another
pod on the node uses.

A scheduler before 1.32 overlooks the VolumeAttachments, and may choose a node where the volume must wait for a detach.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.volumes.binding import claims_of
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.wording import counted
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.drivers import driver_behind, driver_of


class DiskIdentity(NamedTuple):
    driver: str
    identity: str


def disk_of(volume: Volume) -> DiskIdentity:
    return DiskIdentity(
        driver_behind(volume), volume.spec.csi.volume_handle if volume.spec.csi else volume.metadata.name
    )


class VolumeLimits:
    def __init__(self, state: ClusterState, nodes: Nodes) -> None:
        self._state = state
        self._nodes = nodes
        self._limits = {
            (entry.name, name): entry.volume_limit
            for name, csi_node in state.csi_nodes.items()
            for entry in csi_node.spec.drivers or ()
            if entry.volume_limit is not None and name in state.nodes
        }
        self._free = dict(self._limits)  # By driver and node.
        self._free_by_driver: dict[str, Levels] = {}
        for (driver, node), limit in self._limits.items():
            self._free_by_driver.setdefault(driver, Levels({})).put(nodes.only(node), limit)
        self._users: Counter[tuple[DiskIdentity, str]] = Counter()  # The pods that use a disk on a node.
        self._used_on: dict[DiskIdentity, NodeSet] = defaultdict(lambda: nodes.none)
        self._counted: dict[Key, tuple[str, set[DiskIdentity]]] = {}  # The node and the disks of each pod.
        self._attached = set(self._attachments())
        for disk, node in self._attached:
            self._take_places(disk.driver, node, 1)
        for pod in state.pods_with_claims():
            self.add(pod)

    def add(self, pod: Pod) -> None:
        node = pod.spec.node_name
        if node in self._state.nodes and not pod.finished and (disks := self._disks_of(pod)):
            self._counted[key_of(pod)] = (node, disks)
            for disk in disks:
                self._count(disk, node, 1)

    def remove(self, key: Key) -> None:
        node, disks = self._counted.pop(key, ("", set()))
        for disk in disks:
            self._count(disk, node, -1)

    def rules(self, pod: Pod) -> Iterator[Rule]:
        disks = self._disks_of(pod)
        for driver in sorted({disk.driver for disk in disks}):
            yield self._rule(pod, driver, [disk for disk in disks if disk.driver == driver])

    def _rule(self, pod: Pod, driver: str, disks: list[DiskIdentity]) -> Rule:
        everywhere = self._nodes.all
        needed = Levels({0: everywhere})
        for disk in disks:
            needed = needed.plus(Levels({1: everywhere - self._used_on[disk]}))
        if node := pod.spec.node_name:
            # The pod has been counted already. It lacks a place only if one of its volumes is not attached yet.
            lacking = any((disk, node) not in self._attached for disk in disks)
            concerned = self._nodes.named([node] if lacking else [])
        else:
            concerned = needed.where(lambda count: count > 0, everywhere)
        excluded = self._free_by_driver[driver].plus(needed, -1).where(lambda left: left < 0, concerned)

        def words(names: NodeSet) -> str:
            limit = self._limits[driver, names.first]
            taken = limit - self._free[driver, names.first]
            if pod.spec.node_name:
                numbers = f"its pods need {taken}, and the limit is {limit}"
            else:
                numbers = f"{taken} of {limit} are in use" + (f" on {names.first}" if len(names) > 1 else "")
            return (
                f"its {counted(len(disks), 'volume')} of {driver} would exceed the max volume count "
                f"of {self._nodes.describe(names)} ({numbers})"
            )

        remedy = "Add a node, move pods with volumes off these nodes, or give the pod fewer volumes."
        return Rule("volumeLimit", excluded, words, remedy, f"nodes are at their max volume count for {driver}")

    def _disks_of(self, pod: Pod) -> set[DiskIdentity]:
        """Only those whose driver has a limit on some node."""
        if not self._limits:
            return set()
        disks = (self._disk_behind(claim) for claim in claims_of(self._state, pod).values() if claim)
        return {disk for disk in disks if disk.driver in self._free_by_driver}

    def _disk_behind(self, claim: Claim) -> DiskIdentity:
        if volume := self._state.volumes.get(claim.spec.volume_name):
            return disk_of(volume)
        storage_class = self._state.classes.get(self._state.class_name_of(claim))
        return DiskIdentity(driver_of(storage_class) if storage_class else "", f"claim {'/'.join(key_of(claim))}")

    def _attachments(self) -> Iterator[tuple[DiskIdentity, str]]:
        for attachment in self._state.attachments.values():
            volume = self._state.volumes.get(attachment.spec.source.persistent_volume_name)
            if volume and volume.spec.csi:
                yield DiskIdentity(attachment.spec.attacher, volume.spec.csi.volume_handle), attachment.spec.node_name

    def _count(self, disk: DiskIdentity, node: str, change: int) -> None:
        was_used = self._users[disk, node] > 0
        self._users[disk, node] += change
        if was_used == (self._users[disk, node] > 0):
            return
        used_on = self._used_on[disk]
        self._used_on[disk] = used_on - self._nodes.only(node) if was_used else used_on | self._nodes.only(node)
        if (disk, node) not in self._attached:
            self._take_places(disk.driver, node, change)

    def _take_places(self, driver: str, node: str, count: int) -> None:
        if (before := self._free.get((driver, node))) is not None:
            self._free[driver, node] = before - count
            self._free_by_driver[driver].move(self._nodes.only(node), before, before - count)
