"""Whether each claim can have the PV that is named for it. No I/O."""

from collections.abc import Mapping
from functools import cached_property, partial

from msgspec.structs import replace

from provisioner.diagnose.remedies import retain_first
from provisioner.diagnose.scheduler.rules import wanted_nodes
from provisioner.diagnose.scheduler.volumes.binding import differences, lacking_modes
from provisioner.errors import Refusal, UsageError
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Claim, Volume
from provisioner.repair.rebind.unbound import bind
from provisioner.repair.swap.outcomes import ClaimChange, Job, Outcome, PlannedMember, Status
from provisioner.repair.swap.placement import Placement, stopping
from provisioner.volumes.disks import VolumesByDisk, disk_behind
from provisioner.volumes.repairs import FORMER_NAME, rebind_command


class Planner:
    """`pairs` has a PV's name for each claim's. The Bound claims among them change together."""

    def __init__(self, placement: Placement, namespace: str, pairs: Mapping[str, str]) -> None:
        self._placement = placement
        self._state = placement.state
        self._namespace = namespace
        self._pairs = {claim: pv for claim, pv in pairs.items() if (namespace, claim) not in placement.dealt_with}

    def plan(self) -> list[Job]:
        jobs, bound = [], {}
        for name, given in self._pairs.items():
            claim = self._state.claims.get((self._namespace, name))
            if claim and (not given or self._has_already(claim, given)):
                jobs.append(self._unchanged(claim, given))
            elif not given:
                raise UsageError(f"Claim {name[:300]!r} is in no rebind. Name the PV that it is to get: pv/NAME.")
            elif claim and claim.status.phase != "Pending":
                bound[name] = claim
            else:
                jobs.append(self._for_unbound(name, claim, given))
        return [*jobs, self._for_bound(bound)] if bound else jobs

    def _has_already(self, claim: Claim, given: str) -> bool:
        volume = self._placement.volume_of(claim)
        if volume is None or claim.status.phase != "Bound":
            return False
        was_given = volume.metadata.annotations.get(FORMER_NAME) == given and given not in self._state.volumes
        return was_given or volume.metadata.name == given

    def _unchanged(self, claim: Claim, given: str) -> Job:
        change = ClaimChange(claim.metadata.name, claim.spec.volume_name)
        outcome = Outcome(Status.UNCHANGED, self._namespace, [change])
        try:
            self._placement.check_not_in_repair(claim.spec.volume_name)
            outcome.notes.append(f"It has the disk of PV {given} already." if given else "It is in no rebind.")
        except Refusal as refusal:
            outcome.fail(Status.REFUSED, refusal)
        return Job(outcome)

    def _for_unbound(self, name: str, claim: Claim | None, given: str) -> Job:
        outcome = Outcome(Status.PLANNED, self._namespace, [ClaimChange(name, given_volume=given)])
        try:
            if claim and claim.metadata.deletion_timestamp:
                raise Refusal(f"Claim {name} is being deleted.", "Run this again once it has gone.")
            if claim and claim.spec.volume_name not in ("", given):
                cause = f"Claim {name} names the PV {claim.spec.volume_name}, and that cannot be changed."
                raise Refusal(cause, "It is Pending and has no disk, so delete it, and run this again.")
            volume = self._free_volume(given, name, claim)
            if claim:
                self._check_waiting_pods_follow(claim, volume)
        except Refusal as refusal:
            outcome.fail(Status.REFUSED, refusal)
            return Job(outcome)
        outcome.notes += self._about(volume, name)
        if claim is None:
            outcome.notes.append(f"Claim {name} does not exist, and is created to fit the PV.")
        return Job(outcome, in_place_of_swap=partial(bind, self._namespace, name, volume))

    def _check_waiting_pods_follow(self, claim: Claim, volume: Volume) -> None:
        """Only the PV's own place is judged, since the pod's other claims may be waiting too."""
        cluster = self._placement.cluster
        for pod in self._placement.users([claim]):
            if wanted_nodes(cluster.nodes, pod).isdisjoint(cluster.reaching(volume)):
                cause = f"Pod {pod.metadata.name} could not run on any node that reaches PV {volume.metadata.name}."
                raise Refusal(cause, "Widen the pod's nodeSelector or node affinity, or add a node there.")

    def _for_bound(self, claims: Mapping[str, Claim]) -> Job:
        changes = [ClaimChange(name, claims[name].spec.volume_name, given_volume=self._pairs[name]) for name in claims]
        outcome = Outcome(Status.PLANNED, self._namespace, changes)
        pods = self._placement.users(claims.values())
        try:
            members = tuple(map(self._member_for, claims.values()))
            self._placement.check_can_stop(stopping(pods))
            self._check_pods_follow(pods, members)
        except Refusal as refusal:
            outcome.fail(Status.REFUSED, refusal)
            return Job(outcome)
        outcome.pods = sorted(pod.metadata.name for pod in stopping(pods))
        for name, member in zip(claims, members, strict=True):
            assert member.given
            outcome.notes += self._about(member.given, name)
        return Job(outcome, members)

    def _member_for(self, claim: Claim) -> PlannedMember:
        name = claim.metadata.name
        self._placement.check_not_in_repair(claim.spec.volume_name)
        if claim.status.phase == "Lost" and claim.spec.volume_name not in self._state.volumes:
            raise Refusal(
                f"Claim {name} is Lost: its PV {claim.spec.volume_name} does not exist.",
                "Without a PV, deleting the claim deletes no disk. Delete it, and run this again.",
            )
        volume = self._placement.replaceable_volume(claim)
        given = self._free_volume(self._pairs[name], name, claim)
        if any(other is volume for other in self._by_disk.of(disk_behind(given))):
            raise Refusal(f"PV {given.metadata.name} has the disk that claim {name} has already.", "Name another PV.")
        return PlannedMember(volume, given=given)

    def _free_volume(self, name: str, claim_name: str, claim: Claim | None) -> Volume:
        self._placement.check_not_in_repair(name)
        volume = self._state.volumes.get(name)
        if volume is None:
            raise UsageError(
                f"There is no PV {name[:300]!r}. `csi-provisioner volumes -A --unused` lists the free ones."
            )
        self._check_nobodys(volume, claim_name, claim)
        if any(each.spec.source.persistent_volume_name == name for each in self._state.attachments.values()):
            raise Refusal(f"PV {name} is still attached to a node.", "Run this again once it is detached.")
        if {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(volume.spec.access_modes):
            self._check_only_volume_of_its_disk(volume)
        # Kubernetes binds a PV that is reserved for a claim whatever its class.
        misfits = [*differences(claim, volume.class_name, volume), *lacking_modes(claim, volume)] if claim else []
        if misfits:
            clauses = ", and ".join(each.clause for each in misfits)
            raise Refusal(f"Claim {claim_name} cannot have PV {name}, {clauses}.", "Name a PV that fits the claim.")
        return volume

    def _check_nobodys(self, volume: Volume, claim_name: str, claim: Claim | None) -> None:
        name, owner = volume.metadata.name, volume.spec.claim_ref
        if volume.metadata.deletion_timestamp:
            raise Refusal(f"PV {name} is being deleted.", "Name another PV.")
        if owner is None:
            return
        is_for_claim = (owner.namespace, owner.name) == (self._namespace, claim_name)
        if is_for_claim and owner.uid in ("", claim.metadata.uid if claim else ""):
            return
        if volume.status.phase not in ("Released", "Failed"):
            raise Refusal(f"PV {name} belongs to claim {owner.namespace}/{owner.name}.", "Name a PV that is Released.")
        if volume.spec.reclaim_policy != "Retain":
            remedy = retain_first([volume], "If the disk still exists then, run this again.")
            raise Refusal(f"PV {name} is {volume.status.phase}, and a sidecar may be deleting its disk.", remedy)

    def _check_only_volume_of_its_disk(self, volume: Volume) -> None:
        for other in self._by_disk.of(disk_behind(volume)):
            is_idle = other.status.phase == "Released" and other.spec.reclaim_policy == "Retain"
            if other is not volume and not is_idle:
                cause = f"PV {other.metadata.name} has the same disk as {volume.metadata.name}, and may be in use."
                raise Refusal(cause, "Name another PV: two claims must not write to one disk.")

    def _check_pods_follow(self, pods: list[Pod], members: tuple[PlannedMember, ...]) -> None:
        volumes = {}
        for member in members:
            assert member.given
            old, given = member.volume, member.given
            metadata = replace(given.metadata, name=old.metadata.name)
            spec = replace(given.spec, claim_ref=old.spec.claim_ref)
            volumes[old.metadata.name] = replace(given, metadata=metadata, spec=spec, status=old.status)
        try:
            self._placement.try_out(pods, volumes, self._placement.cluster.nodes.all)
        except Refusal as refusal:
            raise Refusal(refusal.cause, self._with_the_other_claims(pods)) from None

    def _with_the_other_claims(self, pods: list[Pod]) -> str:
        """The claims of one pod have moved together, and must go back together."""
        others = {name for pod in pods for name in pod.claim_names} - set(self._pairs)
        former = {
            owner.name: volume.metadata.name
            for volume in sorted(self._state.volumes.values(), key=lambda each: each.metadata.created_at or 0)
            if (owner := volume.spec.claim_ref) and owner.namespace == self._namespace and owner.name in others
            if volume.status.phase == "Released"
        }
        if not former:
            return "Lift one of those rules, or add a node that meets them."
        first, *more = (self._pairs | former).items()
        command = rebind_command(self._namespace, *first, *more)
        return f"To give the pod's other claims their former disks too: `{command}`."

    def _about(self, given: Volume, claim_name: str) -> list[str]:
        owner = given.spec.claim_ref
        if owner and (owner.namespace, owner.name) != (self._namespace, claim_name):
            return [f"PV {given.metadata.name} has the data of claim {owner.namespace}/{owner.name}."]
        return []

    @cached_property
    def _by_disk(self) -> VolumesByDisk:
        return VolumesByDisk(self._state.volumes.values())
