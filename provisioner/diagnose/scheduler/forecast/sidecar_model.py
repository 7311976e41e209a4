"""What the sidecar would do for a claim, found by calling its own pure functions on a cluster's state."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace
from msgspec.structs import replace as changed

from provisioner.csi import csi_pb2 as pb
from provisioner.diagnose.reports import Json, LateJson
from provisioner.diagnose.scheduler.forecast.lookups import StateLookups
from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.sharing import SharedParts
from provisioner.diagnose.state.sidecars import InstalledSidecar, sidecar_for
from provisioner.errors import Refusal
from provisioner.kube.api.selectors import without_fields
from provisioner.kube.api.types import Claim, StorageClass, Volume
from provisioner.sidecar.settings import Settings, request_options
from provisioner.topology.index import NodeFacts, NodeIndex, registration
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.requirement import NodeTrouble, Placement, Requirement, check_selector, requirement
from provisioner.topology.segments import Segment
from provisioner.volumes import pv, wire
from provisioner.volumes.builder import as_csi, source_of
from provisioner.volumes.drivers import driver_of
from provisioner.volumes.lookups import at_once
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.preparation import ResolvedClaim, may_take_claim, requirement_for, resolve_claim
from provisioner.volumes.volume_request import VolumeRequest

NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")
# Nothing in a cluster says what a driver can do, so it is taken to do what a claim asks of it.
CAPABILITIES = frozenset(
    {
        "CREATE_DELETE_VOLUME",
        "CREATE_DELETE_SNAPSHOT",
        "CLONE_VOLUME",
        "MODIFY_VOLUME",
        "VOLUME_ACCESSIBILITY_CONSTRAINTS",
    }
)


class Forecast(NamedTuple):
    """`volume` is the PV that results if the driver takes the first preferred segment."""

    request: LateJson
    volume: Volume
    objections: tuple[str, ...]


def with_uid(claim: Claim) -> Claim:
    meta = claim.metadata
    made_up = uuid.uuid5(uuid.NAMESPACE_URL, f"{meta.namespace}/{meta.name}")
    return claim if meta.uid else changed(claim, metadata=changed(meta, uid=str(made_up)))


class RefusedNodes(NamedTuple):
    """The nodes with the driver that the sidecar would refuse as a claim's selected node, and its reason for each."""

    nodes: NodeSet
    reasons: dict[str, Refusal]


class SidecarModel:
    """Stands for the sidecars of all drivers. One that is not among `installed` is taken to have `settings`."""

    def __init__(
        self, state: ClusterState, nodes: Nodes, settings: Settings, installed: Sequence[InstalledSidecar]
    ) -> None:
        self._state = state
        self._nodes = nodes
        self._settings = settings
        self._installed = installed
        self._lookups = StateLookups(state)
        self.policy = settings.policy
        self._indexes: dict[str, NodeIndex] = {}
        self._options: dict[str, RequestOptions] = {}
        self._refused: dict[str, RefusedNodes] = {}  # By class.
        self._spelled: dict[tuple[Segment, ...], list[Json]] = {}
        self._last_resolved: tuple[Claim, StorageClass, ResolvedClaim] | None = None
        self._shared = SharedParts()
        self._locations: dict[tuple[str, tuple[Segment, ...]], pv.VolumeLocation] = {}

    def settings(self, driver: str) -> Settings:
        found = sidecar_for(self._installed, driver)
        if found is None:
            return self._settings
        self._state.note(f"The sidecar's flags for {driver} are those of {found.title} in namespace {found.namespace}.")
        return found.settings

    def index(self, driver: str) -> NodeIndex:
        if driver not in self._indexes:
            index = self._indexes[driver] = NodeIndex(driver)
            index.nodes = {
                name: NodeFacts(node.metadata.labels, node.metadata.created_at or 0.0)
                for name, node in self._state.nodes.items()
            }
            index.registrations = {name: registration(one, driver) for name, one in self._state.csi_nodes.items()}
        return self._indexes[driver]

    def options(self, driver: str) -> RequestOptions:
        """A driver that runs on nodes, and registered a key on none of them, is taken to know no topology."""
        if driver not in self._options:
            options = request_options(self.settings(driver), driver, CAPABILITIES)
            registered = {group.registered for group in self.index(driver).groups(())}
            keyless = () in registered and not any(registered) and driver not in PRESETS
            self._options[driver] = replace(options, topology=options.topology and not keyless)
        return self._options[driver]

    def resolve(self, claim: Claim, storage_class: StorageClass) -> ResolvedClaim:
        """Raises Refusal for all that is wrong wherever the volume goes."""
        if self._last_resolved:
            last_claim, last_class, resolved = self._last_resolved
            if last_claim is claim and last_class is storage_class:
                return resolved
        options = self.options(driver_of(storage_class))
        resolved = at_once(resolve_claim(with_uid(claim), storage_class, options, self._lookups))
        # A claim is asked about for its pod's rules, and then for its volume. In between, a plan may bind its source.
        self._last_resolved = None if source_of(claim) else (claim, storage_class, resolved)
        return resolved

    def refused_nodes(self, storage_class: StorageClass) -> RefusedNodes:
        """Raises Refusal for an in-tree class that cannot be translated."""
        class_name = storage_class.metadata.name
        if class_name not in self._refused:
            driver = driver_of(storage_class)
            # Strictness changes no refusal, and spares a walk through all segments for each node.
            policy = replace(self.settings(driver).policy, strict=True)
            index = self.index(driver)
            allowed = as_csi(storage_class, driver).allowed_topologies
            reasons = {}
            for node in (node for node in index.nodes if index.keys_of(node) is not None):
                try:
                    check_selector(index, policy, node)
                    if self.options(driver).topology:
                        requirement(index, policy, Placement("", class_name, allowed, node))
                except Refusal as refusal:
                    reasons[node] = refusal
            self._refused[class_name] = RefusedNodes(self._nodes.named(reasons), reasons)
        return self._refused[class_name]

    def forecast(self, claim: Claim, storage_class: StorageClass, node: str, *, with_topology: bool = True) -> Forecast:
        """`node` is the selected one, if any. Raises Refusal."""
        driver = driver_of(storage_class)
        policy = self.settings(driver).policy
        index = self.index(driver)
        resolved = self.resolve(claim, storage_class)
        wanted = None
        if with_topology:
            if policy.per_node:
                node = node or self._volunteer(claim, storage_class, resolved)
                index = _only(index, node)
            wanted = self._requirement(resolved, storage_class, index, node)
        request = resolved.request
        segments = [wanted.requisite[wanted.start]] if wanted else []
        location = self._locate(request, tuple(segments), index, policy)
        reply = pb.Volume(volume_id=request.name)
        try:
            stored = pv.build_volume(request, reply, location, driver, "")
        except Refusal:  # Some in-tree plugins take the driver's id apart, and ours is made up.
            stored = pv.build_volume(changed(request, provisioner=driver), reply, location, driver, "")
        volume = msgspec.convert(msgspec.to_builtins(stored), Volume)
        self._shared.share("PersistentVolume", volume)
        return Forecast(LateJson(partial(self._as_json, request, wanted)), volume, location.translation.objections)

    def _locate(
        self, request: VolumeRequest, segments: tuple[Segment, ...], index: NodeIndex, policy: Policy
    ) -> pv.VolumeLocation:
        """Volumes in one place get the same affinity, unless each node's sidecar judges by its own node."""
        question = (request.provisioner, segments)
        if policy.per_node or question not in self._locations:
            self._locations[question] = pv.locate(request, segments, index, policy, self._state.now)
        return self._locations[question]

    def _requirement(
        self, resolved: ResolvedClaim, storage_class: StorageClass, index: NodeIndex, node: str
    ) -> Requirement | None:
        try:
            return requirement_for(resolved, self.settings(index.driver).policy, index, node)
        except NodeTrouble as trouble:
            refused = self.refused_nodes(storage_class)
            if node or resolved.placement.allowed or not refused.nodes:
                raise
            # Without a selected node the refusal only counts nodes. What is wrong with one of them says more.
            example = refused.reasons[refused.nodes.first]
            raise Refusal(f"{trouble.cause} {example.cause}", example.remedy) from None

    def _volunteer(self, claim: Claim, storage_class: StorageClass, resolved: ResolvedClaim) -> str:
        """In per-node mode: the first node whose sidecar would take a claim that binds immediately."""
        driver = driver_of(storage_class)
        settings = self.settings(driver)
        if not settings.node_deployment_immediate_binding:
            raise Refusal(
                f"Class {storage_class.metadata.name} binds immediately, and the sidecars of {driver} leave such "
                "claims alone, since they run with --node-deployment-immediate-binding=false.",
                "Use a WaitForFirstConsumer class, or run what is meant to select a node for the claim.",
            )
        index = self.index(driver)
        for node in self._nodes.selected(without_fields(resolved.placement.source)):
            if index.keys_of(node) is not None and at_once(
                may_take_claim(
                    node, with_uid(claim), storage_class, self.options(driver), settings.policy, index, self._lookups
                )
            ):
                return node
        raise Refusal(
            f"The sidecar of {driver} runs on each node, and no node with the driver may take the claim.",
            "Run the driver on a node that the class allows, and that has the claim's data source if there is one.",
        )

    def _as_json(self, request: VolumeRequest, wanted: Requirement | None) -> Json:
        spelled = MessageToDict(pb.CreateVolumeRequest.FromString(wire.create_request(request, None, {})))
        for capability in spelled.get("volumeCapabilities", ()):
            capability.get("mount", {}).pop("mountFlags", None)  # They can hold a password.
        if wanted:
            if (places := self._spelled.get(wanted.requisite)) is None:
                places = self._spelled[wanted.requisite] = [{"segments": dict(place)} for place in wanted.requisite]
            preferred = places[wanted.start :] + places[: wanted.start]
            spelled["accessibilityRequirements"] = {"requisite": places, "preferred": preferred}
        return spelled


def _only(index: NodeIndex, node: str) -> NodeIndex:
    """What the sidecar on this node knows of the cluster."""
    own = NodeIndex(index.driver)
    own.set_node(node, index.nodes.get(node))
    own.set_registration(node, index.registrations.get(node))
    return own
