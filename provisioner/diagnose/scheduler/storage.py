"""The rules that come from a pod's claims and volumes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from provisioner.diagnose.scheduler.cluster import Cluster, is_reserved_for, place_labels, required_of
from provisioner.diagnose.scheduler.forecast import NO_PROVISIONER, driver_behind, driver_of
from provisioner.diagnose.scheduler.nodes import NONE, Names
from provisioner.diagnose.scheduler.rules import Rule, confining
from provisioner.diagnose.snapshot.snapshot import Snapshot, key_of
from provisioner.diagnose.wording import describe_terms, domains, listed
from provisioner.errors import Refusal
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import Claim, StorageClass, Volume
from provisioner.topology.allowed import describe_allowed
from provisioner.topology.segments import some
from provisioner.volumes.builder import belongs_to_populator

NOT_BOUND = "binds immediately, and has no volume yet"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_IMMUTABLE = "A volume cannot move: let the pod run where it is, or restore a snapshot of it elsewhere."


class Obstacle(NamedTuple):
    """`cause` follows the words `claim NAME`."""

    cause: str
    way_out: str


def claims_of(snapshot: Snapshot, pod: Pod) -> dict[str, Claim | None]:
    """An ephemeral volume's claim is made from its template if it does not exist yet."""
    found: dict[str, Claim | None] = {}
    for volume in pod.spec.volumes:
        if name := pod.claim_name(volume):
            found[name] = snapshot.claims.get((pod.metadata.namespace, name))
            if found[name] is None and volume.ephemeral:
                found[name] = from_template(volume.ephemeral.volume_claim_template, name, pod.metadata.namespace)
    return found


def from_template(template: Claim, name: str, namespace: str) -> Claim:
    return Claim(replace(template.metadata, name=name, namespace=namespace), template.spec)


def _is_ephemeral(name: str, pod: Pod) -> bool:
    return any(volume.ephemeral and pod.claim_name(volume) == name for volume in pod.spec.volumes)


def _is_foreign(claim: Claim, pod: Pod) -> bool:
    """Whether it only has the name of an ephemeral volume's claim. A manifest without UIDs or owners cannot tell."""
    if not _is_ephemeral(claim.metadata.name, pod):
        return False
    own, owners = pod.metadata, claim.metadata.owner_references
    if any(owner.name == own.name and (not own.uid or owner.uid in ("", own.uid)) for owner in owners):
        return False
    return bool(owners or claim.metadata.uid)


def mismatch(snapshot: Snapshot, claim: Claim, volume: Volume) -> str:
    """Why Kubernetes will not bind the claim to the PV that it names. It does not check a PV reserved for the claim."""
    if volume.spec.claim_ref or claim.status.phase == "Bound" or _BIND_COMPLETED in claim.metadata.annotations:
        return ""
    # A new claim that names no class gets the default one, even if it names a PV.
    as_stored = claim if claim.metadata.uid else replace(claim, spec=replace(claim.spec, volume_name=""))
    if (wanted := snapshot.class_name_of(as_stored)) != volume.class_name:
        return f'whose class is "{volume.class_name}" and not "{wanted}"'
    if volume.size < claim.size:
        return f"which has {format_bytes(volume.size)} and not {format_bytes(claim.size)}"
    if volume.spec.volume_mode != claim.spec.volume_mode:
        return f"whose volumeMode is {volume.spec.volume_mode} and not {claim.spec.volume_mode}"
    lacking = set(claim.spec.access_modes) - set(volume.spec.access_modes)
    return f"which lacks the access mode {some(sorted(lacking))}" if lacking else ""


def obstacle(cluster: Cluster, claim: Claim) -> Obstacle | None:
    """What keeps a claim from having a volume, on whatever node."""
    snapshot = cluster.snapshot
    if name := claim.spec.volume_name:
        volume = snapshot.volumes.get(name)
        if volume is None:
            lost = claim.status.phase == "Lost"
            if not lost and not snapshot.knows("PersistentVolume") and (snapshot.live or claim.status.phase == "Bound"):
                return None
            cause = f"{'has lost' if lost else 'names'} the PV {name}, which {snapshot.absent('PersistentVolume')}"
            return Obstacle(cause, "Create that PV again, or create the claim again without volumeName.")
        if (owner := volume.spec.claim_ref) and not is_reserved_for(volume, claim):
            earlier = " (an earlier one of that name)" if (owner.namespace, owner.name) == key_of(claim) else ""
            cause = f"names the PV {name}, which belongs to claim {owner.namespace}/{owner.name}{earlier}"
            return Obstacle(
                cause, "Name another PV, or remove the claimRef of this one if its data may be handed over."
            )
        if claim.status.phase == "Pending" and (difference := mismatch(snapshot, claim, volume)):
            return Obstacle(f"names the PV {name}, {difference}", "Change the PV, or create the claim again to fit it.")
        return None
    name = snapshot.class_name_of(claim)
    if name in snapshot.classes or "StorageClass" in snapshot.unread or cluster.candidates(claim):
        return None
    choice = f"another class ({some(sorted(snapshot.classes))})" if snapshot.classes else "a class"
    if name:
        cause = f"needs the StorageClass {name}, which {snapshot.absent('StorageClass')}"
        return Obstacle(cause, f"Create that class, or create the claim again with {choice}.")
    if claim.spec.storage_class_name is None:
        cause = "names no StorageClass, no class is the default, and no free PV fits it"
        return Obstacle(cause, f"Mark a class as the default, or create the claim again with {choice}.")
    return Obstacle('has storageClassName: "", and no free PV fits it', f"Create a PV for it, or name {choice}.")


class Storage:
    """The rules of one pod's claims. `static` has, for each claim and node, the PV that the claim would bind to."""

    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster, self._pod, self._all = cluster, pod, cluster.nodes.all
        self.claims = claims_of(cluster.snapshot, pod)
        self.static: dict[str, dict[str, Volume]] = defaultdict(dict)
        self._taken: dict[str, set[str]] = defaultdict(set)  # By PV: the nodes on which another claim has it.
        self.rules: list[Rule] = []
        # As in the scheduler, smaller claims choose their PVs first.
        for name, claim in sorted(self.claims.items(), key=lambda item: item[1].size if item[1] else 0):
            self.rules += self._for_claim(name, claim)
        for driver in sorted({volume.csi.driver for volume in pod.spec.volumes if volume.csi}):
            self.rules += self._needing(driver)

    def _blocked(self, name: str, cause: str, way_out: str) -> Rule:
        return confining("claim", self._all, f"its claim {name} {cause}", way_out)

    def _for_claim(self, name: str, claim: Claim | None) -> Iterator[Rule]:
        snapshot = self._cluster.snapshot
        if claim is None:
            if "PersistentVolumeClaim" not in snapshot.unread:
                yield self._blocked(name, snapshot.absent("PersistentVolumeClaim"), "Create the claim.")
            return
        if claim.metadata.deletion_timestamp:
            yield self._blocked(name, "is being deleted", "Create the claim again once it has gone.")
        if _is_foreign(claim, self._pod):
            cause = "was not made for this pod, so its ephemeral volume cannot use it"
            yield self._blocked(name, cause, "Rename the pod or its volume, or delete that claim if nothing needs it.")
        if "ReadWriteOncePod" in claim.spec.access_modes and not self._pod.spec.node_name:
            users = self._cluster.pod_index.users[key_of(claim)].keys() - {key_of(self._pod)}
            if users:
                cause = f"is ReadWriteOncePod, and in use by {listed('pod', (user for _, user in users))}"
                yield self._blocked(name, cause, "Delete the other pod, or give this one a claim of its own.")
        storage_class = snapshot.classes.get(snapshot.class_name_of(claim))
        if found := obstacle(self._cluster, claim):
            yield self._blocked(name, *found)
        elif claim.spec.volume_name:
            if volume := snapshot.volumes.get(claim.spec.volume_name):
                yield from self._for_bound(name, volume)
            elif not snapshot.live:
                snapshot.note("The files hold no PersistentVolume, so the places of bound claims are not judged.")
        elif storage_class and storage_class.waits_for_pod:
            yield from self._for_waiting(name, claim, storage_class)
        elif storage_class or "StorageClass" not in snapshot.unread:
            way_out = f"See `csi-provisioner explain pvc/{name}`. Class mode WaitForFirstConsumer avoids the wait."
            yield self._blocked(name, NOT_BOUND, way_out)

    def _for_bound(self, name: str, volume: Volume) -> Iterator[Rule]:
        nodes = self._cluster.nodes
        subject = "its volume" if len(self.claims) == 1 else f"the volume of claim {name}"
        if required := required_of(volume):
            reach = self._cluster.by_affinity(volume)
            where = nodes.describe(reach)
            if not reach:
                text = f"{subject} needs {describe_terms(required)}, which no node has"
            elif where.startswith("zone"):
                text = f"{subject} is in {where}"
            else:
                text = f"{subject} needs {describe_terms(required)} ({where})"
            way_out = _IMMUTABLE if reach else "Bring back a node with those labels, or restore a snapshot elsewhere."
            yield confining("volumeAffinity", self._all - reach, text, way_out)
        # The scheduler's check of zone labels passes over ephemeral volumes.
        if (labels := place_labels(volume)) and not self._pod.spec.node_name and not _is_ephemeral(name, self._pod):
            excluded = self._all - self._cluster.by_labels(volume)
            # The sidecar's PVs say the same in their labels as in their affinity.
            if not required or not excluded.isdisjoint(reach):
                places = " and ".join(dict.fromkeys(domains(key, values) for key, values in labels.items()))
                way_out = (
                    f"Let the pod run there, or correct the labels of PV {volume.metadata.name} if they are wrong."
                )
                yield confining("volumeZone", excluded, f"{subject} is labelled with {places}", way_out)
        if driver := driver_behind(volume):
            yield from self._needing(driver)

    def _needing(self, driver: str) -> Iterator[Rule]:
        if self._cluster.snapshot.csi_nodes:
            yield self._without(driver, self._all - self._cluster.with_driver(driver))

    def _without(self, driver: str, excluded: Names) -> Rule:
        return Rule(
            "driver",
            excluded,
            lambda names: f"the driver {driver} is not registered on {listed('node', names)}",
            "Run the driver's node plugin there, and check that the node's CSINode lists it.",
        )

    def _for_waiting(self, name: str, claim: Claim, storage_class: StorageClass) -> Iterator[Rule]:
        if selected := claim.selected_node:
            gone = "" if selected in self._all else ", which does not exist"
            text = f"its claim {name} is being provisioned for node {selected}{gone}"
            way_out = "Remove the claim's annotation volume.kubernetes.io/selected-node, so that a node is chosen anew."
            yield confining("selectedNode", self._all - {selected}, text, way_out)
        elif self._pod.spec.node_name:
            cause = "waits for the scheduler to choose a node, but a pod with nodeName passes the scheduler by"
            yield self._blocked(name, cause, "Use a nodeSelector on kubernetes.io/hostname in place of nodeName.")
            return
        else:
            self._match(name, claim)
        chosen = self.static[name]
        drivers: dict[str, set[str]] = defaultdict(set)
        for node, volume in chosen.items():
            drivers[driver_behind(volume)].add(node)
        for driver in sorted(filter(None, drivers)):
            yield from (rule._replace(excluded=rule.excluded & drivers[driver]) for rule in self._needing(driver))
        for rule in self._for_new(name, claim, storage_class):
            yield rule._replace(excluded=rule.excluded - chosen.keys()) if chosen else rule

    def _match(self, name: str, claim: Claim) -> None:
        left = set(self._all)
        for volume in self._cluster.candidates(claim):
            if not left:
                break
            won = (left & self._cluster.by_affinity(volume, as_stored=True)) - self._taken[volume.metadata.name]
            self.static[name].update(dict.fromkeys(won, volume))
            self._taken[volume.metadata.name] |= won
            left -= won

    def _for_new(self, name: str, claim: Claim, storage_class: StorageClass) -> Iterator[Rule]:
        cluster, class_name = self._cluster, storage_class.metadata.name
        if storage_class.provisioner in NO_PROVISIONER:
            if "PersistentVolume" not in cluster.snapshot.unread:
                where = cluster.nodes.describe(self.static[name].keys())
                text = f"class {class_name} makes no volumes, and a free PV that fits claim {name} is on {where}"
                yield confining("staticVolume", self._all, text, "Create a PV of that class, size and access mode.")
            return
        allowed = cluster.allowed_by(storage_class)
        if storage_class.allowed_topologies:
            terms = describe_allowed(storage_class.allowed_topologies) or "an empty term"
            text = f"class {class_name} allows only {terms}{cluster.nodes.remark(allowed)}"
            way_out = f"Use another class, or create {class_name} again with wider allowedTopologies."
            yield confining("allowedTopologies", self._all - allowed, text, way_out)
        if (pools := cluster.pools(storage_class, claim.size)) is not None:
            wanted = f"no CSIStorageCapacity of class {class_name} has room for {format_bytes(claim.size)}"
            yield Rule(
                "capacity",
                self._all - NONE.union(*pools.values()),
                lambda names: f"{wanted} for {cluster.nodes.describe(names)}",
                "Add storage there or ask for less, and check that the sidecar runs with --enable-capacity.",
            )
        if driver_of(storage_class) and not belongs_to_populator(claim):
            yield from self._from_sidecar(name, claim, storage_class, allowed)

    def _from_sidecar(self, name: str, claim: Claim, storage_class: StorageClass, allowed: Names) -> Iterator[Rule]:
        """The scheduler does not know of these. It would choose such a node, and the claim would stay Pending."""
        cluster, driver = self._cluster, driver_of(storage_class)
        try:
            cluster.sidecar.order(claim, storage_class)
        except Refusal as refusal:
            cause, _, way_out = str(refusal).partition(". ")
            text = f"the sidecar refuses claim {name}: {cause.rstrip('.')}"
            yield confining("request", self._all, text, way_out or "Correct the claim or its class.")
            return
        if not cluster.snapshot.knows("CSINode"):
            return
        having, troubles = cluster.with_driver(driver), cluster.sidecar.troubles(storage_class)
        yield self._without(driver, self._all - having)
        if refused := {node for node in troubles if node in having and node in allowed}:
            yield Rule(
                "driverTopology",
                refused,
                lambda names: (
                    f"the sidecar can make no volume of class {storage_class.metadata.name} for {listed('node', names)}"
                ),
                troubles[min(refused)],
            )
