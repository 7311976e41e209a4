"""From a claim's node and class to the topology that CreateVolume is asked for."""

from typing import NamedTuple

from provisioner.errors import Refusal
from provisioner.topology.allowed import Allowed, allowed_segments, check_size, choices_of, describe_allowed, matches
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import Policy
from provisioner.topology.segments import Keys, Segment, in_order, some, within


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


class NodeTrouble(Refusal):
    """A change of `node`, or of any node if that is empty, may end it."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


class NodeGone(NodeTrouble):
    """The scheduler should choose again."""


def requirement(index: NodeIndex, policy: Policy, placement: Placement) -> Requirement | None:
    """None leaves the place to the driver. Raises Refusal."""
    if placement.allowed:
        check_size(placement.class_name, placement.allowed)
    if placement.node:
        return _for_node(index, policy, placement)
    if not placement.allowed and not policy.immediate:
        return None
    requisite = _for_any_node(index, policy, placement)
    return Requirement(requisite, spread(placement.claim_name) % len(requisite))


def node_segment(index: NodeIndex, name: str) -> Segment:
    """A node's keys come from its CSINode, the values from its labels. Raises NodeTrouble."""
    driver, node, registered = index.driver, index.nodes.get(name), index.registrations.get(name)
    if node is None:
        raise NodeGone(f"The selected node {name} does not exist. The scheduler must choose another.", name)
    if registered is None:
        raise NodeGone(
            f"Node {name} has no CSINode object, so no CSI driver has registered there. "
            f"Check that its kubelet runs, and that the node plugin of {driver} is scheduled on it.",
            name,
        )
    if registered.keys is None:
        raise NodeTrouble(
            f"The CSINode of node {name} does not list the driver {driver}. "
            "Check that the driver's node plugin and its registrar run there, or keep the pod off that node.",
            name,
        )
    if not registered.keys:
        raise NodeTrouble(
            f"The driver {driver} registered no topology keys on node {name}, though its controller wants topology. "
            "Check the node plugin's topology settings and restart it, or give --feature-gates=Topology=false.",
            name,
        )
    if missing := [key for key in registered.keys if key not in node.labels]:
        raise NodeTrouble(
            f"Node {name} lacks the label {some(missing)}, which the driver {driver} registered as a topology key. "
            "Restart the node plugin there so that the kubelet sets it again, and check what removed it.",
            name,
        )
    return tuple((key, node.labels[key]) for key in registered.keys)


def labelled_segments(index: NodeIndex, keys: Keys) -> tuple[Segment, ...]:
    """The segment of every node that has labels for these keys."""

    def collect() -> tuple[Segment, ...]:
        places = (tuple(zip(keys, group.values, strict=True)) for group in index.groups(keys))
        complete = (tuple((key, value) for key, value in place if value is not None) for place in places)
        return in_order(place for place in complete if len(place) == len(keys))

    return index.remember(keys, collect)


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
        return labelled_segments(index, keys) if keys else ()
    return index.remember((policy, allowed, keys), lambda: allowed_segments(index, policy, allowed, keys))


def _for_node(index: NodeIndex, policy: Policy, placement: Placement) -> Requirement:
    place = node_segment(index, placement.node)
    own = dict(place)
    if placement.allowed:
        _check_allowed(index, policy, placement, own)
    if policy.strict:
        return Requirement((place,))
    requisite = _requisite(index, policy, placement.allowed, tuple(own))
    if policy.translate or not placement.allowed:
        return Requirement(requisite, requisite.index(place))
    return Requirement(requisite, next(i for i, found in enumerate(requisite) if within(found, own)))


def _check_allowed(index: NodeIndex, policy: Policy, placement: Placement, own: dict[str, str]) -> None:
    terms, labels = choices_of(placement.allowed), index.nodes[placement.node].labels
    for choices in terms:
        # A term in the driver's own keys is passed on as written, so it must hold as written.
        literal = not policy.translate or choices.keys() == own.keys()
        if all(own.get(key) in values for key, values in choices.items()) if literal else matches(choices, labels):
            return
    named = sorted({key for choices in terms for key in choices})
    if not policy.translate and any(matches(choices, labels) for choices in terms):
        raise NodeTrouble(
            f"The allowedTopologies of class {placement.class_name} use {some(k for k in named if k not in own)}, but "
            f"the driver's keys on node {placement.node} are {some(own)}. Topology translation is off, so name only "
            "the driver's keys in the class.",
            placement.node,
        )
    has = some(f"{key}={labels[key]}" if key in labels else f"no label {key}" for key in named)
    raise NodeTrouble(
        f"Node {placement.node} has {has}, but class {placement.class_name} allows only "
        f"{describe_allowed(placement.allowed) or 'an empty term'}. "
        "Add the node's place to the class's allowedTopologies, or keep the pod out of it.",
        placement.node,
    )


def _for_any_node(index: NodeIndex, policy: Policy, placement: Placement) -> tuple[Segment, ...]:
    named = [set(choices) for choices in choices_of(placement.allowed)]
    # During an upgrade nodes register different keys. Those that the class names win, then the most common.
    for keys in sorted(index.key_sets(), key=lambda keys: set(keys) not in named) or [()]:
        if requisite := _requisite(index, policy, placement.allowed, keys):
            return requisite
    groups = index.groups(())
    with_driver = sum(len(names) for group, names in groups.items() if group.registered is not None)
    if placement.allowed:
        raise NodeTrouble(
            f"Class {placement.class_name} allows only {describe_allowed(placement.allowed) or 'an empty term'}, and "
            f"none of the {with_driver} nodes with the driver {index.driver} matches that. "
            "Correct the class's allowedTopologies, or label a node."
        )
    with_keys = sum(len(names) for group, names in groups.items() if group.registered)
    raise NodeTrouble(
        f"No node offers topology for {index.driver}: of {len(index.nodes)} nodes, {with_driver} have the driver, "
        f"{with_keys} registered its topology keys, and 0 have labels for them. Start the driver's node plugin, "
        f"give class {placement.class_name} allowedTopologies, or run the sidecar with --immediate-topology=false."
    )
