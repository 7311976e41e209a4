"""From a claim's node and class to the topology that CreateVolume is asked for."""

from typing import NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import all_hold, format_selector
from provisioner.kube.api.types import Expression, NodeSelector
from provisioner.topology.allowed import (
    Allowed,
    allowed_segments,
    check_size,
    choices_of,
    describe_allowed,
    matches,
    passed_as_written,
)
from provisioner.topology.index import NodeIndex
from provisioner.topology.nearness import segments_near
from provisioner.topology.policy import Policy
from provisioner.topology.proof import usable_exclusions
from provisioner.topology.segments import Keys, Segment, in_order, short_list, within


class Requirement(NamedTuple):
    """The preferred segments are the requisite ones, rotated to begin at `start`."""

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
    requisite = _for_any_node(index, policy, placement)
    turn = spread(placement.claim_name)
    if placement.source and policy.translate:
        near = segments_near(index, policy, requisite, placement.source)
        if 0 < len(near) < len(requisite):
            return _preferring(requisite, near, turn)
    return Requirement(requisite, turn % len(requisite))


def _preferring(requisite: tuple[Segment, ...], near: list[Segment], turn: int) -> Requirement:
    """All segments of the source come before any other, so that a copy of a regional disk gets the same zones."""
    if len(near) == 1:
        return Requirement(requisite, requisite.index(near[0]))
    first = Requirement(tuple(near), turn % len(near)).preferred
    return Requirement(tuple(dict.fromkeys(first + requisite)))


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


def labelled_segments(index: NodeIndex, keys: Keys, selector: tuple[Expression, ...] = ()) -> tuple[Segment, ...]:
    """The segment of every node that has labels for these keys, and that the selector admits."""

    def collect() -> tuple[Segment, ...]:
        complete = (group.labels for group in index.label_groups(keys, selector) if group.labels.keys() >= set(keys))
        return in_order(tuple((key, labels[key]) for key in keys) for labels in complete)

    return index.remember((keys, selector), collect)


def spread(claim_name: str) -> int:
    """A number that grows by one with a StatefulSet's ordinal, and is the same for all claims of one pod."""
    stem, dash, ordinal = claim_name.rpartition("-")
    numbered = bool(dash) and ordinal.isascii() and ordinal.isdecimal() and int(ordinal) < 2**32
    fnv1 = 0x811C9DC5
    for byte in (stem.rpartition("-")[2] if numbered else claim_name).encode():
        fnv1 = (fnv1 * 0x01000193) % 2**32 ^ byte
    return (fnv1 + (int(ordinal) if numbered else 0)) % 2**32


def _requisite(index: NodeIndex, policy: Policy, allowed: Allowed, keys: Keys) -> tuple[Segment, ...]:
    if not allowed:
        return labelled_segments(index, keys, policy.node_selector) if keys else ()
    return index.remember((policy, allowed, keys), lambda: allowed_segments(index, policy, allowed, keys))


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
    requisite = _requisite(index, policy, placement.allowed, tuple(own))
    if policy.writes_labels or not placement.allowed:
        return Requirement(requisite, requisite.index(place))
    return Requirement(requisite, next(i for i, found in enumerate(requisite) if within(found, own)))


def _end_of_grace(index: NodeIndex, policy: Policy, name: str) -> float:
    """When to stop expecting the driver on a node. One that the driver's DaemonSet avoids gets no time."""
    node = index.nodes[name]
    return node.created + policy.node_grace if all_hold(usable_exclusions(index), node.labels) else 0


def _check_allowed(index: NodeIndex, policy: Policy, placement: Placement, own: dict[str, str]) -> None:
    terms = choices_of(placement.allowed)
    labels = index.nodes[placement.node].labels
    for choices in terms:
        # A term that is passed on as written must hold as written.
        if passed_as_written(choices, tuple(own), policy):
            allows = all(own.get(key) in values for key, values in choices.items())
        else:
            allows = matches(choices, labels)
        if allows:
            return
    named = sorted({key for choices in terms for key in choices})
    if not policy.translate and any(matches(choices, labels) for choices in terms):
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


def _for_any_node(index: NodeIndex, policy: Policy, placement: Placement) -> tuple[Segment, ...]:
    named = [set(choices) for choices in choices_of(placement.allowed)]
    # During an upgrade nodes register different keys. Those that the class names win, then the most common.
    for keys in sorted(index.key_sets(), key=lambda keys: set(keys) not in named) or [()]:
        if requisite := _requisite(index, policy, placement.allowed, keys):
            return requisite
    raise _nowhere(index, policy, placement)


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
