"""What our topology requirement would do to a claim that the Go sidecar served: refuse it, or get another answer.

A PV shows the driver's answer to the Go sidecar's request. Where our request is another, and the answer looks like a
part of that request handed back, the driver is taken to hand back the same part of ours.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.topology.affinity import describe_affinity, from_segments
from provisioner.topology.index import LabelGroup, NodeIndex
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.requirement import NodeTrouble, Placement, Requirement, node_segment, requirement
from provisioner.topology.segments import Segment
from provisioner.volumes.comparison import AFFINITY, NODES_SELECTED, REFUSED, Difference

_OTHER_ANSWER = (
    "The PV repeats the class's allowedTopologies. This sidecar asks for the segments of the matching nodes, and a "
    "driver that answers with those gives the PV other nodes, or ties it to today's. "
    "--topology-translation=off asks as the Go sidecar does."
)


class PlacementJudge:
    def __init__(self, index: NodeIndex, policy: Policy) -> None:
        self.index = index
        self.policy = policy
        self._without_selector = replace(policy, node_selector=())
        self._like_go = replace(self._without_selector, translate=False)

    def differences(self, placement: Placement, reply: Sequence[Segment]) -> list[Difference]:
        """`reply` is where the driver put the volume."""
        if not self.index.nodes:
            return []
        if placement.node and self.index.keys_of(placement.node) is None:
            placement = placement._replace(node=self._node_in(reply))  # With no node there, as an Immediate claim.
        theirs = self._ask(self._like_go, placement)
        ours = self._ask(self.policy, placement)
        if isinstance(theirs, NodeTrouble):  # The nodes have changed, and neither sidecar would serve the claim now.
            return []
        if isinstance(ours, Refusal):
            by_flag = not isinstance(self._ask(self._without_selector, placement), Refusal)
            return [Difference(REFUSED, "provisioned", f"refused: {ours}", NODES_SELECTED if by_flag else "")]
        if not (placement.allowed and isinstance(theirs, Requirement) and ours):
            return []
        expected = self._expected_reply(reply, theirs, ours)
        if not self._admits_other_nodes(reply, expected):
            return []
        before, after = (describe_affinity(from_segments(segments)) for segments in (reply, expected))
        return [Difference(AFFINITY, before, after, advice=_OTHER_ANSWER)]

    def _ask(self, policy: Policy, placement: Placement) -> Requirement | Refusal | None:
        try:
            return requirement(self.index, policy, placement)
        except Refusal as refusal:
            return refusal

    def _node_in(self, segments: Sequence[Segment]) -> str:
        """A node of the driver in one of these segments, or "" if there is none."""
        return min((min(group.names) for place in segments for group in self._groups_in(place)), default="")

    def _groups_in(self, place: Segment) -> list[LabelGroup]:
        """The nodes in this segment that have the driver, and that the operator's node selector admits."""
        keys = tuple(key for key, _ in place)

        def by_segment() -> dict[Segment, list[LabelGroup]]:
            found = defaultdict(list)
            for group in self.index.label_groups(keys, self.policy.node_selector):
                if group.has_driver:
                    found[tuple(pair for pair in group.labels.items() if pair[0] in keys)].append(group)
            return found

        return self.index.remember(("by segment", keys, self.policy.node_selector), by_segment).get(place, [])

    def _expected_reply(self, reply: Sequence[Segment], theirs: Requirement, ours: Requirement) -> Sequence[Segment]:
        """The answer to our request. Where one segment was all that was asked for, it assumes the worse."""
        # The drivers with a preset answer with the disk's zone or region, whatever else the request holds.
        if ours == theirs or self.index.driver in PRESETS or not set(reply) <= set(theirs.requisite):
            return reply
        if len(reply) > 1 and len(set(reply)) == len(theirs.requisite):
            return ours.requisite
        return [self._first_choice_in(place, ours) for place in reply]

    def _first_choice_in(self, place: Segment, ours: Requirement) -> Segment:
        """The full segment that we would prefer where the Go sidecar preferred this one."""
        try:
            return node_segment(self.index, self._node_in([place]))
        except NodeTrouble:
            return place if place in ours.requisite else ours.requisite[ours.start]

    def _admits_other_nodes(self, reply: Sequence[Segment], expected: Sequence[Segment]) -> bool:
        """Today, or once the nodes have been replaced."""
        if set(reply) == set(expected):
            return False
        if any(not self._groups_in(place) for place in set(reply).difference(expected)):
            return True  # A place without nodes, for which we would not ask.
        said_before = {pair for place in reply for pair in place}
        lasting = [place for place in expected if not any(map(self._may_name_a_node, set(place) - said_before))]
        return not self._nodes_in(lasting) == self._nodes_in(reply) == self._nodes_in(expected)

    def _nodes_in(self, segments: Sequence[Segment]) -> set[str]:
        return {name for place in segments for group in self._groups_in(place) for name in group.names}

    def _may_name_a_node(self, pair: tuple[str, str]) -> bool:
        """A value that only one node has may be its name or its id, which its replacement will not have."""
        return len(self._nodes_in([(pair,)])) == 1
