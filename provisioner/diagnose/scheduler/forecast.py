"""What the sidecar would do for a claim, found by calling its own pure functions on a snapshot."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec
from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace as changed

from provisioner.csi import csi_pb2 as pb
from provisioner.diagnose.reports import Json
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim, StorageClass, Volume
from provisioner.topology import intree
from provisioner.topology.index import NodeIndex, node_facts, registration
from provisioner.topology.policy import PRESETS, Policy
from provisioner.topology.requirement import Placement, Requirement, node_segment, requirement
from provisioner.topology.segments import Segment
from provisioner.volumes import builder, pv, sources, wire
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.volume_request import SNAPSHOT, VolumeRequest

NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")
# A snapshot does not say what a driver can do, so it is taken to do what a claim asks of it.
CAPABILITIES = frozenset(
    {
        "CREATE_DELETE_VOLUME",
        "CREATE_DELETE_SNAPSHOT",
        "CLONE_VOLUME",
        "MODIFY_VOLUME",
        "VOLUME_ACCESSIBILITY_CONSTRAINTS",
    }
)
_DRIVER_FOR = {plugin.name: plugin.driver for plugin in intree.PLUGINS}


class Forecast(NamedTuple):
    """`volume` is the PV that results if the driver takes the first preferred segment."""

    request: Json
    volume: Volume
    objections: tuple[str, ...]


def driver_of(storage_class: StorageClass) -> str:
    """Empty unless a CSI driver serves the class: their names have no slash."""
    name = _DRIVER_FOR.get(storage_class.provisioner, storage_class.provisioner)
    return "" if "/" in name else name


def plugin_of(volume: Volume) -> intree.Plugin | None:
    return next((plugin for plugin in intree.PLUGINS if plugin.source.of(volume.spec) is not None), None)


def driver_behind(volume: Volume) -> str:
    if volume.spec.csi:
        return volume.spec.csi.driver
    return plugin.driver if (plugin := plugin_of(volume)) else ""


def with_uid(claim: Claim) -> Claim:
    meta = claim.metadata
    made_up = uuid.uuid5(uuid.NAMESPACE_URL, f"{meta.namespace}/{meta.name}")
    return claim if meta.uid else changed(claim, metadata=changed(meta, uid=str(made_up)))


class Sidecar:
    def __init__(self, snapshot: Snapshot, policy: Policy, options: Callable[[str], RequestOptions]) -> None:
        self.policy, self._snapshot, self._options = policy, snapshot, options
        self._indexes: dict[str, NodeIndex] = {}
        self._troubles: dict[str, dict[str, str]] = {}
        self._spelled: dict[tuple[Segment, ...], list[Json]] = {}

    def index(self, driver: str) -> NodeIndex:
        if driver not in self._indexes:
            index = self._indexes[driver] = NodeIndex(driver)
            index.nodes = {name: node_facts(node) for name, node in self._snapshot.nodes.items()}
            index.registrations = {name: registration(one, driver) for name, one in self._snapshot.csi_nodes.items()}
        return self._indexes[driver]

    def options(self, storage_class: StorageClass) -> RequestOptions:
        """A driver that runs on nodes, and registered a key on none of them, is taken to know no topology."""
        driver = driver_of(storage_class)
        options, registered = self._options(driver), {group.registered for group in self.index(driver).groups(())}
        keyless = () in registered and not any(registered) and driver not in PRESETS
        return replace(options, topology=options.topology and not keyless)

    def order(self, claim: Claim, storage_class: StorageClass) -> VolumeRequest:
        """Raises Refusal for all that is wrong wherever the volume goes."""
        options, snapshot = self.options(storage_class), self._snapshot
        order = builder.build_request(with_uid(claim), builder.as_csi(storage_class, options.driver), options)
        if name := order.attributes_class:
            if found := snapshot.attribute_classes.get(name):
                if found.driver_name != options.driver:
                    raise Refusal(f"The VolumeAttributesClass {name} is for {found.driver_name}. Name another.")
                order = changed(order, mutable_parameters=found.parameters)
            elif snapshot.knows("VolumeAttributesClass"):
                raise Refusal(
                    f"The VolumeAttributesClass {name} {snapshot.absent('VolumeAttributesClass')}. Create it."
                )
        return changed(order, source_handle=self._source_handle(order, options))

    def _source_handle(self, order: VolumeRequest, options: RequestOptions) -> str:
        source, snapshot = order.source, self._snapshot
        if source is None:
            return ""
        found = snapshot.tables[source.kind].get((source.namespace, source.name))
        behind = "VolumeSnapshotContent" if source.kind == SNAPSHOT else "PersistentVolume"
        # A source that is only a manifest so far has no status to judge.
        if not (found.metadata.uid if found else snapshot.live) or {source.kind, behind} & snapshot.unread:
            snapshot.note(f"The {source} is not checked as a source: its state is not known.")
            return ""
        if source.kind == SNAPSHOT:
            return sources.check_snapshot(
                order, found, found and snapshot.tables[behind].get(found.content_name), options
            )
        return sources.check_clone(order, found, found and snapshot.volumes.get(found.spec.volume_name), options)

    def troubles(self, storage_class: StorageClass) -> dict[str, str]:
        """For each node that the sidecar would refuse as the selected one, its reason."""
        name, options = storage_class.metadata.name, self.options(storage_class)
        if name not in self._troubles:
            # Strictness changes no refusal, and spares a walk through all segments for each node.
            index, policy, found = self.index(options.driver), replace(self.policy, strict=True), {}
            allowed = builder.as_csi(storage_class, options.driver).allowed_topologies
            for node in index.nodes:
                try:
                    if options.topology:
                        requirement(index, policy, Placement("", name, allowed, node))
                    elif index.keys_of(node) is None:
                        node_segment(index, node)
                except Refusal as refusal:
                    found[node] = str(refusal)
            self._troubles[name] = found
        return self._troubles[name]

    def forecast(self, claim: Claim, storage_class: StorageClass, node: str, with_topology: bool = True) -> Forecast:
        """`node` is the selected one, if any. Raises Refusal."""
        order, driver = self.order(claim, storage_class), driver_of(storage_class)
        index, wanted = self.index(driver), None
        if order.topology and with_topology:
            placement = builder.placement(claim, builder.as_csi(storage_class, driver))._replace(node=node)
            wanted = requirement(index, self.policy, placement)
        place = pv.locate(
            order, [wanted.requisite[wanted.start]] if wanted else [], index, self.policy, self._snapshot.now
        )
        reply = pb.Volume(volume_id=order.name)
        try:
            stored = pv.build_volume(order, reply, place, driver, "")
        except Refusal:  # Some in-tree plugins take the driver's id apart, and ours is made up.
            stored = pv.build_volume(changed(order, provisioner=driver), reply, place, driver, "")
        volume = msgspec.convert(msgspec.to_builtins(stored), Volume)
        return Forecast(self._request(order, wanted), volume, place.translation.objections)

    def _request(self, order: VolumeRequest, wanted: Requirement | None) -> Json:
        spelled = MessageToDict(pb.CreateVolumeRequest.FromString(wire.create_request(order, None, {})))
        if wanted:
            if (places := self._spelled.get(wanted.requisite)) is None:
                places = self._spelled[wanted.requisite] = [{"segments": dict(place)} for place in wanted.requisite]
            preferred = places[wanted.start :] + places[: wanted.start]
            spelled["accessibilityRequirements"] = {"requisite": places, "preferred": preferred}
        return spelled
