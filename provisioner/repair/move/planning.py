"""Which claims move together, and to which zone. No I/O."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.volumes.capacity import Demand
from provisioner.diagnose.state.cluster_state import Key, key_of
from provisioner.errors import Refusal
from provisioner.kube.api.pods import ClaimSource, Pod, PodSpec, PodVolume, Toleration
from provisioner.kube.api.types import BriefMeta, Claim, Volume
from provisioner.repair.move import eligibility
from provisioner.repair.move.eligibility import SnapshotClass
from provisioner.repair.move.zones import Zones
from provisioner.repair.replace.records import Target
from provisioner.repair.selection import ClaimSelection, ordinal_of
from provisioner.repair.swap.outcomes import ClaimChange, Job, Outcome, PlannedMember, Status
from provisioner.repair.swap.placement import Placement, stopping
from provisioner.topology.segments import short_list

_SHARED = {"ReadWriteMany", "ReadOnlyMany"}


class Wish(NamedTuple):
    """Each text is empty if its flag was not given."""

    claims: ClaimSelection
    from_zone: str = ""
    to_zone: str = ""
    class_name: str = ""
    snapshot_class: str = ""
    max_unavailable: int = 1


class _Option(NamedTuple):
    """A zone in which the group's pods would run, and what it takes."""

    zone: str
    node: str
    members: dict[Key, PlannedMember]
    pods: list[Pod]
    volumes: dict[str, Volume]  # As they would be.
    nodes: NodeSet


class Planner:
    def __init__(self, placement: Placement, snapshot_classes: Sequence[SnapshotClass], wish: Wish) -> None:
        self._placement = placement
        self._cluster = placement.cluster
        self._state = placement.state
        self._snapshot_classes = snapshot_classes
        self._wish = wish
        self._zones = Zones(placement.cluster)
        self._arrivals: Counter[str] = Counter()

    def plan(self) -> list[Job]:
        jobs, seen = [], set(self._placement.dealt_with)
        for claim in sorted(filter(self._is_wanted, self._state.claims.values()), key=_replicas_in_order):
            if key_of(claim) not in seen:
                group = [each for each in self._group_of(claim) if key_of(each) not in seen]
                seen.update(map(key_of, group))
                jobs.append(self._job_for(group))
        return jobs + self._reaching_beyond_the_zone(seen)

    def _reaching_beyond_the_zone(self, seen: set[Key]) -> list[Job]:
        """Whoever empties a zone may remove it next, so neither a misspelt zone nor a regional volume goes unsaid."""
        zone = self._wish.from_zone
        if not zone:
            return []
        in_zone = {name for name, volume in self._state.volumes.items() if zone in self._zones.of(volume)}
        if not (in_zone or seen or zone in self._zones.nodes):
            raise Refusal(f"No node and no PV is in zone {zone[:300]!r}.", "Check --from-zone.")
        note = f"Its volume is in zone {zone} and in another, where its pod can go on using it."
        return [
            Job(Outcome(Status.UNCHANGED, key[0], [self._as_it_is(claim)], notes=[note]))
            for key, claim in sorted(self._state.claims.items())
            if claim.spec.volume_name in in_zone and key not in seen and self._wish.claims.has(*key)
            if self._placement.volume_of(claim)
        ]

    def _is_wanted(self, claim: Claim) -> bool:
        """A claim without a volume has nothing to move, which is worth saying only if it was named."""
        wish = self._wish
        if not wish.claims.has(*key_of(claim)):
            return False
        if not wish.from_zone:
            return bool(claim.spec.volume_name) or claim.metadata.name in wish.claims.names
        volume = self._placement.volume_of(claim)
        return volume is not None and self._zones.of(volume) == [wish.from_zone]

    def _group_of(self, first: Claim) -> list[Claim]:
        """The claims that pods tie together. One that many nodes can share ties nothing."""
        group, to_follow = {key_of(first): first}, [first]
        while to_follow:
            for pod in self._placement.users([to_follow.pop()]):
                for volume in pod.spec.volumes:
                    key = (pod.metadata.namespace, pod.claim_name(volume))
                    claim = None if volume.ephemeral or key in group else self._state.claims.get(key)
                    if claim and claim.spec.volume_name and _SHARED.isdisjoint(claim.spec.access_modes):
                        group[key] = claim
                        to_follow.append(claim)
        return sorted(group.values(), key=key_of)

    def _job_for(self, group: list[Claim]) -> Job:
        outcome = Outcome(Status.UNCHANGED, group[0].metadata.namespace, list(map(self._as_it_is, group)))
        try:
            volumes = {key_of(claim): self._placement.replaceable_volume(claim) for claim in group}
            option = self._best_option(group, volumes)
            if not option.members:
                outcome.notes.append("It is already where it should be.")
                return Job(outcome)
            self._check_downtime(stopping(option.pods))
        except Refusal as refusal:
            outcome.fail(Status.REFUSED, refusal)
            return Job(outcome)
        outcome.status = Status.PLANNED
        outcome.pods = sorted(pod.metadata.name for pod in stopping(option.pods))
        outcome.claims = [change for change in outcome.claims if (outcome.namespace, change.name) in option.members]
        for change in outcome.claims:
            change.to_zone, change.to_class = option.zone, option.members[outcome.namespace, change.name].class_name
        self._placement.settle(option.pods, option.volumes, option.nodes)
        self._arrivals[option.zone] += 1
        from_zones = sorted({zone for change in outcome.claims for zone in change.from_zones})
        target = Target(option.zone, option.node, self._cluster.nodes.labels[option.node], from_zones)
        return Job(outcome, tuple(option.members.values()), target)

    def _as_it_is(self, claim: Claim) -> ClaimChange:
        change = ClaimChange(claim.metadata.name, claim.spec.volume_name)
        if volume := self._placement.volume_of(claim):
            change.from_zones, change.from_class = self._zones.of(volume), volume.class_name
        return change

    def _check_downtime(self, pods: list[Pod]) -> None:
        self._placement.check_can_stop(pods)
        if len(pods) > self._wish.max_unavailable:
            names = short_list(sorted(pod.metadata.name for pod in pods))
            raise Refusal(f"The pods {names} must all be down at once.", f"Give --max-unavailable={len(pods)}.")

    def _best_option(self, group: list[Claim], volumes: dict[Key, Volume]) -> _Option:
        """The zone that takes the fewest moves, then has the fewest other replicas, then the fewest arrivals so far."""
        replicas = self._other_replicas(group)

        def rank(zone: str) -> tuple[int, int, int, str]:
            moves = sum(not self._zones.reaches(volume, zone) for volume in volumes.values())
            return moves, replicas[zone], self._arrivals[zone], zone

        refusals = {}
        for zone in sorted(self._candidate_zones(), key=rank):
            try:
                return self._option_in(zone, group, volumes)
            except _NoPlace as refusal:
                refusals[zone] = refusal.cause
        causes = (f"{f'Zone {zone}: ' if zone else ''}{cause}" for zone, cause in list(refusals.items())[:3])
        raise Refusal(" ".join(causes), "Lift one of those rules, or add a node that meets them.")

    def _candidate_zones(self) -> list[str]:
        wish, known = self._wish, sorted(self._zones.nodes)
        if wish.to_zone and wish.to_zone not in known:
            others = f"The zones are {short_list(known, most=10)}." if any(known) else "No node has a zone label."
            raise Refusal(f"No node is in zone {wish.to_zone[:300]!r}.", others)
        zones = [wish.to_zone] if wish.to_zone else [zone for zone in known if not zone or zone != wish.from_zone]
        if not zones:
            raise Refusal(f"No node is outside zone {wish.from_zone}.", "Add one in another zone.")
        return zones

    def _other_replicas(self, group: list[Claim]) -> Counter[str]:
        """How many replicas of the group's StatefulSet have their volumes in each zone."""
        workload = next(filter(None, map(self._placement.stateful_set_of, group)), None)
        if workload is None:
            return Counter()
        own = {ordinal_of(workload, claim.metadata.name) for claim in group}
        places: set[tuple[int, str]] = set()
        first = workload.spec.ordinals.start
        for ordinal in set(range(first, first + workload.spec.replicas)) - own:
            for template in workload.spec.volume_claim_templates:
                name = f"{template.metadata.name}-{workload.metadata.name}-{ordinal}"
                claim = self._state.claims.get((workload.metadata.namespace, name))
                if volume := claim and self._placement.volume_of(claim):
                    places.update((ordinal, zone) for zone in self._zones.of(volume))
        return Counter(zone for _, zone in places)

    def _option_in(self, zone: str, group: list[Claim], volumes: dict[Key, Volume]) -> _Option:
        wish, nodes = self._wish, self._zones.nodes[zone]
        members, moving = {}, []
        for claim in group:
            volume = volumes[key_of(claim)]
            wanted_class = wish.class_name if wish.claims.has(*key_of(claim)) else ""
            if not self._zones.reaches(volume, zone) or wanted_class not in ("", volume.class_name):
                members[key_of(claim)] = member = self._member_for(claim, volume, wanted_class)
                nodes &= self._nodes_for(member, zone)
                moving.append(claim)
        if not members and (wish.to_zone or wish.class_name):
            return _Option(zone, "", {}, [], {}, nodes)
        pods = self._placement.users(moving or group) or [self._any_pod(group)]
        moved = {each.volume.metadata.name: self._zones.as_if_in(each.volume, zone) for each in members.values()}
        try:
            return _Option(zone, self._placement.try_out(pods, moved, nodes), members, pods, moved, nodes)
        except Refusal as refusal:
            raise _NoPlace(refusal.cause, "") from None

    def _member_for(self, claim: Claim, volume: Volume, wanted_class: str) -> PlannedMember:
        driver = eligibility.driver_to_copy(claim, volume)
        storage_class = eligibility.class_for_copy(self._state, volume, driver, wanted_class)
        snapshot_class = eligibility.snapshot_class_for(self._snapshot_classes, driver, self._wish.snapshot_class)
        return PlannedMember(volume, storage_class.metadata.name, snapshot_class)

    def _nodes_for(self, member: PlannedMember, zone: str) -> NodeSet:
        """Those for which the class can make the new disk."""
        storage_class = self._state.classes[member.class_name]
        nodes = self._zones.nodes[zone] & self._cluster.allowed_by(storage_class)
        if not nodes:
            raise _NoPlace(f"The allowedTopologies of class {member.class_name} admit no node there.", "")
        if self._cluster.capacities.counts_for(storage_class):
            nodes &= self._cluster.capacities.with_room(member.class_name, Demand(member.volume.size))
            if not nodes:
                raise _NoPlace(f"No CSIStorageCapacity of class {member.class_name} has room there.", "")
        return nodes

    def _any_pod(self, group: list[Claim]) -> Pod:
        """Stands for whatever will use claims that no workload names. It minds only the taints of Kubernetes itself."""
        keys = {taint.key for taint in self._cluster.nodes.tainted if not taint.key.startswith("node.kubernetes.io/")}
        volumes = tuple(PodVolume(each.metadata.name, ClaimSource(each.metadata.name)) for each in group)
        spec = PodSpec(volumes=volumes, tolerations=tuple(Toleration(key, "Exists") for key in keys))
        return Pod(BriefMeta(f"for claim {group[0].metadata.name}", group[0].metadata.namespace), spec)


class _NoPlace(Refusal):
    """Holds for one zone only."""


def _replicas_in_order(claim: Claim) -> tuple[str, str, int]:
    """A StatefulSet creates a pod only once those before it are ready, so the lowest ordinal goes first."""
    stem = re.sub(r"\d+$", "", claim.metadata.name)
    return claim.metadata.namespace, stem, int(claim.metadata.name.removeprefix(stem) or 0)
