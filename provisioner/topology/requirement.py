"""From a claim's node and class to the topology that CreateVolume is asked for."""

from typing import NamedTuple

from msgspec import Struct

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import all_hold, format_selector
from provisioner.kube.api.types import NodeSelector
from provisioner.topology.allowed import (
    Allowed,
    AllowedSegments,
    allowed_segments,
    check_size,
    choices_of,
    describe_allowed,
    matches,
)
from provisioner.topology.index import NodeIndex
from provisioner.topology.nearness import segments_near
from provisioner.topology.policy import Policy
from provisioner.topology.presets import EBS, EBS_EXCLUSION
from provisioner.topology.segments import Keys, Segment, position_of, short_list, within

_MAX_REPLICA_ZONES = 3  # In how many zones a regional disk may lie.


class Requirement(Struct, frozen=True, gc=False):
    """The preferred segments are the requisite ones, rotated to begin at `start`. Claims share `requisite`."""

    requisite: tuple[Segment, ...]
    start: int = 0

    @property
    def preferred(self) -> tuple[Segment, ...]:
        return self.requisite[self.start :] + self.requisite[: self.start]


class Placement(NamedTuple):
    """What a claim and its class say about place. `node` is empty unless the scheduler selected one."""

    claim_name: str
    class_name: str
    allowed: Allowed = ()
    node: str = ""
    source: NodeSelector | None = None  # The nodes that reach the volume or snapshot to be copied, if that is known.


class NodeTrouble(Refusal):
    """A change of `node`, or of any node if that is empty, may end it.

    From the wall-clock time `give_back_at` on, waiting for that is pointless, and the scheduler should choose another
    node. None means that the claim stays with its node.
    """

    def __init__(self, cause: str, remedy: str, node: str = "", *, give_back_at: float | None = None) -> None:
        super().__init__(cause, remedy)
        self.node = node
        self.give_back_at = give_back_at


class NodeGone(NodeTrouble):
    """The selected node, or its CSINode, does not exist."""

    def __init__(self, cause: str, remedy: str, node: str) -> None:
        super().__init__(cause, remedy, node, give_back_at=0)


class DriverMissing(NodeTrouble):
    """The selected node's CSINode does not list the driver."""


def requirement(index: NodeIndex, policy: Policy, placement: Placement) -> Requirement | None:
    """None leaves the place to the driver. Raises Refusal."""
    if placement.allowed:
        check_size(placement.class_name, placement.allowed)
    if placement.node:
        return _for_node(index, policy, placement)
    if not placement.allowed and not policy.immediate:
        return None
    return _for_any_node(index, policy, placement)


def node_segment(index: NodeIndex, name: str) -> Segment:
    """A node's keys come from its CSINode, the values from its labels. Raises NodeTrouble."""
    driver = index.driver
    node = index.nodes.get(name)
    registered = index.registrations.get(name)
    if node is None:
        raise NodeGone(f"The selected node {name} does not exist.", "The scheduler must choose another.", name)
    if registered is None:
        raise NodeGone(
            f"Node {name} has no CSINode object, so no CSI driver has registered there.",
            f"Check that its kubelet runs, and that the node plugin of {driver} is scheduled on it.",
            name,
        )
    if registered.keys is None:
        raise DriverMissing(
            f"The CSINode of node {name} does not list the driver {driver}.",
            "Check that the driver's node plugin and its registrar run there, or keep the pod off that node.",
            name,
        )
    if not registered.keys:
        raise NodeTrouble(
            f"The driver {driver} registered no topology keys on node {name}, though its controller wants topology.",
            "Check the node plugin's topology settings and restart it, or give --feature-gates=Topology=false.",
            name,
        )
    if missing := [key for key in registered.keys if key not in node.labels]:
        raise NodeTrouble(
            f"Node {name} lacks the label {short_list(missing)}, "
            f"which the driver {driver} registered as a topology key.",
            "Restart the node plugin there so that the kubelet sets it again, and check what removed it.",
            name,
        )
    return tuple((key, node.labels[key]) for key in registered.keys)


def check_selector(index: NodeIndex, policy: Policy, name: str) -> None:
    """The PV would shut out a node that the node selector does not admit, so no volume is made for one."""
    if name in index.nodes and not all_hold(policy.node_selector, index.nodes[name].labels):
        raise NodeTrouble(
            f"Node {name} does not match --topology-node-selector, which is {format_selector(policy.node_selector)!r}.",
            "Give the pod the same node affinity, or change the selector if that node can use the driver's volumes.",
            name,
            give_back_at=0,
        )


def spread(claim_name: str) -> int:
    """A number that grows by one with a StatefulSet's ordinal, and is the same for all claims of one pod."""
    stem, dash, ordinal = claim_name.rpartition("-")
    numbered = bool(dash) and ordinal.isascii() and ordinal.isdecimal() and int(ordinal) < 2**32
    fnv1 = 0x811C9DC5
    for byte in (stem.rpartition("-")[2] if numbered else claim_name).encode():
        fnv1 = (fnv1 * 0x01000193) % 2**32 ^ byte
    return (fnv1 + (int(ordinal) if numbered else 0)) % 2**32


def _allowed(index: NodeIndex, policy: Policy, allowed: Allowed, selected: Keys = ()) -> AllowedSegments:
    return index.remember((policy, allowed, selected), lambda: allowed_segments(index, policy, allowed, selected))


def _for_node(index: NodeIndex, policy: Policy, placement: Placement) -> Requirement:
    check_selector(index, policy, placement.node)
    try:
        place = node_segment(index, placement.node)
    except DriverMissing as trouble:
        trouble.give_back_at = _end_of_grace(index, policy, placement.node)
        raise
    own = dict(place)
    if placement.allowed:
        _check_allowed(index, policy, placement, own)
    if policy.strict:
        return Requirement((place,))
    requisite = _allowed(index, policy, placement.allowed, tuple(own)).requisite
    if policy.translate or not placement.allowed:
        return Requirement(requisite, position_of(place, requisite))
    return Requirement(requisite, next(i for i, found in enumerate(requisite) if within(found, own)))


def _end_of_grace(index: NodeIndex, policy: Policy, name: str) -> float:
    """When to stop expecting the driver on a node. One that the driver's DaemonSet avoids gets no time."""
    node = index.nodes[name]
    if index.driver == EBS and not all_hold([EBS_EXCLUSION], node.labels):
        return 0
    return node.created + policy.node_grace


def _check_allowed(index: NodeIndex, policy: Policy, placement: Placement, own: dict[str, str]) -> None:
    terms = choices_of(placement.allowed)
    labels = index.nodes[placement.node].labels
    if policy.translate:
        allows = any(matches(choices, labels) for choices in terms)
    else:  # The terms go to the driver as they are written, so one must hold for the node's own segment.
        allows = any(all(own.get(key) in values for key, values in choices.items()) for choices in terms)
    if allows:
        return
    named = sorted({key for choices in terms for key in choices})
    if any(matches(choices, labels) for choices in terms):
        raise NodeTrouble(
            f"The allowedTopologies of class {placement.class_name} use "
            f"{short_list(k for k in named if k not in own)}, but "
            f"the driver's keys on node {placement.node} are {short_list(own)}.",
            "Topology translation is off, so name only the driver's keys in the class.",
            placement.node,
        )
    has = short_list(f"{key}={labels[key]}" if key in labels else f"no label {key}" for key in named)
    raise NodeTrouble(
        f"Node {placement.node} has {has}, but class {placement.class_name} allows only "
        f"{describe_allowed(placement.allowed) or 'an empty term'}.",
        "Add the node's place to the class's allowedTopologies, or keep the pod out of it.",
        placement.node,
    )


def _for_any_node(index: NodeIndex, policy: Policy, placement: Placement) -> Requirement:
    requisite, starts = _allowed(index, policy, placement.allowed)
    if not requisite:
        raise _nowhere(index, policy, placement)
    if placement.source and policy.translate:
        beside_source = _for_copy(index, policy, placement, placement.source)
        if beside_source:
            return beside_source
    return Requirement(requisite, position_of(starts[spread(placement.claim_name) % len(starts)], requisite))


def _for_copy(index: NodeIndex, policy: Policy, placement: Placement, source: NodeSelector) -> Requirement | None:
    """Prefers the segments of the source. None if those are all that are allowed, or none of them."""
    requisite, starts = _allowed(index, policy, placement.allowed)
    question = (policy, placement.allowed, source)

    def find_near() -> tuple[Segment, ...]:
        return segments_near(index, policy, starts, source) or segments_near(index, policy, requisite, source)

    near = index.remember(("near", question), find_near)
    if not near or near == starts:
        return None
    if len(near) == 1:
        return Requirement(requisite, position_of(near[0], requisite))
    first = spread(placement.claim_name) % len(near)
    if len(near) <= _MAX_REPLICA_ZONES:  # A copy of a regional disk must be offered all its zones before any other.
        near, first = Requirement(near, first).preferred, 0
    # A list for each start would be too many where the source reaches thousands of segments, so those share one.
    return Requirement(index.remember((question, near[0]), lambda: tuple(dict.fromkeys(near + requisite))), first)


def _nowhere(index: NodeIndex, policy: Policy, placement: Placement) -> NodeTrouble:
    groups = list(index.label_groups((), policy.node_selector))
    nodes = "nodes that --topology-node-selector admits" if policy.node_selector else "nodes"
    total = sum(len(group.names) for group in groups)
    with_driver = sum(len(group.names) for group in groups if group.has_driver)
    if placement.allowed:
        return NodeTrouble(
            f"Class {placement.class_name} allows only {describe_allowed(placement.allowed) or 'an empty term'}, and "
            f"none of the {with_driver} {nodes} with the driver {index.driver} matches that.",
            "Correct the class's allowedTopologies, or label a node.",
        )
    with_keys = sum(len(group.names) for group in groups if group.signature.registered)
    if not with_driver:
        remedy = f"Install the driver {index.driver}, or check that its node plugin and its registrar run."
        if policy.node_selector:
            remedy += " Check too that the selector admits the driver's nodes."
    elif not with_keys:
        remedy = (
            f"Check the node plugin's topology settings, give class {placement.class_name} allowedTopologies, "
            "or run the sidecar with --immediate-topology=false."
        )
    else:
        remedy = "Restart the driver's node plugin, so that the kubelet sets those labels again."
    return NodeTrouble(
        f"No node offers topology for {index.driver}: of {total} {nodes}, {with_driver} have the driver, "
        f"{with_keys} registered its topology keys, and 0 have labels for them.",
        remedy,
    )
