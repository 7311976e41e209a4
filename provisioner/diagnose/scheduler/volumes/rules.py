"""The rules that come from a pod's claims and volumes."""

from collections.abc import Iterator

from provisioner.diagnose import remedies
from provisioner.diagnose.scheduler.cluster import Cluster, required_of
from provisioner.diagnose.scheduler.forecast.sidecar_model import NO_PROVISIONER
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.rules import Rule, confining
from provisioner.diagnose.scheduler.volumes.binding import Offers, claims_of
from provisioner.diagnose.scheduler.volumes.capacity import Demand
from provisioner.diagnose.scheduler.volumes.obstacles import cannot_tell, obstacle
from provisioner.diagnose.scheduler.volumes.reach import labelled_places, missing_driver, unreachable, way_elsewhere
from provisioner.diagnose.state.cluster_state import key_of
from provisioner.diagnose.wording import describe_terms, listed
from provisioner.errors import Refusal
from provisioner.kube.api.pods import DEFAULT_SCHEDULER, Pod
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.types import SELECTED_NODE, Claim, StorageClass, Volume
from provisioner.topology.allowed import describe_allowed
from provisioner.volumes.builder import belongs_to_populator
from provisioner.volumes.drivers import driver_behind, driver_for, driver_of


def _is_ephemeral(name: str, pod: Pod) -> bool:
    return any(volume.ephemeral and pod.claim_name(volume) == name for volume in pod.spec.volumes)


def _is_foreign(claim: Claim, pod: Pod) -> bool:
    """Whether it only has the name of an ephemeral volume's claim. A manifest without UIDs or owners cannot tell."""
    if not _is_ephemeral(claim.metadata.name, pod):
        return False
    own = pod.metadata
    owners = claim.metadata.owner_references
    if any(owner.name == own.name and (not own.uid or owner.uid in ("", own.uid)) for owner in owners):
        return False
    return bool(owners or claim.metadata.uid)


class Storage:
    """Finds the rules of one pod's claims. All attributes but `rules` are by the claim's name."""

    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster = cluster
        self._pod = pod
        self._all = cluster.nodes.all
        self.claims = claims_of(cluster.state, pod)
        self.bound: dict[str, Volume] = {}
        self.waiting: dict[str, Claim] = {}  # Those of a WaitForFirstConsumer class that have no volume yet.
        self.offers: dict[str, Offers] = {}  # For those of them that have no selected node either.
        self.rules: list[Rule] = []
        # As in the scheduler, smaller claims choose their PVs first.
        for name, claim in sorted(self.claims.items(), key=lambda item: item[1].size if item[1] else 0):
            self._add(self._for_claim(name, claim))
        self._add(self._for_inline_volumes())

    def free_volume(self, name: str, node: str) -> Volume | None:
        """The existing PV that a claim would bind to on that node."""
        return self.offers[name].on(node) if name in self.offers else None

    def _add(self, rules: Iterator[Rule]) -> None:
        """Two claims of one class give the same rule twice."""
        for rule in rules:
            alike = (known for known in self.rules if (known.kind, known.excluded) == (rule.kind, rule.excluded))
            if rule.excluded and not any(known.words(rule.excluded) == rule.words(rule.excluded) for known in alike):
                self.rules.append(rule)

    def _blocked(self, name: str, clause: str, remedy: str, gist: str = "") -> Rule:
        return confining("claim", self._all, f"its claim {name} {clause}", remedy, f"its claim {gist or clause}")

    def _for_inline_volumes(self) -> Iterator[Rule]:
        volumes = self._pod.spec.volumes
        for driver in sorted(set(map(driver_for, volumes)) - {""}):
            yield self._needing(driver, self._all)
        for driver in sorted({volume.csi.driver for volume in volumes if volume.csi}):
            yield from self._needing_mode(driver, "Ephemeral", "Give the pod a claim in place of the inline volume.")
        for volume in volumes:
            if plugin := volume.removed_plugin:
                text = f"it has a volume of the in-tree plugin {plugin}, which Kubernetes has removed"
                remedy = (
                    "Install the storage system's CSI driver, and give the pod a claim. For that, create a PV with a "
                    f"csi source for the same disk, the policy Retain, and {remedies.RESERVED_FOR_CLAIM}."
                )
                yield confining("removedPlugin", self._all, text, remedy)

    def _for_claim(self, name: str, claim: Claim | None) -> Iterator[Rule]:
        state = self._cluster.state
        if claim is None:
            if cannot_tell(state, "PersistentVolumeClaim", self._pod):
                state.note_lack(
                    "PersistentVolumeClaim", "neither a pod's claims nor their PersistentVolumes are judged"
                )
            else:
                yield self._blocked(name, state.absent("PersistentVolumeClaim"), self._remedy_for_absent(name))
            return
        yield from self._for_use(name, claim)
        storage_class = state.classes.get(state.class_name_of(claim))
        if found := obstacle(self._cluster, claim):
            rule = self._blocked(name, *found)._replace(claim=name)
            lacks_volume = storage_class and storage_class.provisioner in NO_PROVISIONER and not claim.spec.volume_name
            yield rule._replace(kind="staticVolume") if lacks_volume else rule
        elif volume := state.volumes.get(claim.spec.volume_name):
            self.bound[name] = volume
            yield from self._for_bound(name, volume)
        elif claim.spec.volume_name:
            state.note_lack("PersistentVolume", "the places of bound claims are not judged")
        elif storage_class and storage_class.waits_for_pod:
            self.waiting[name] = claim
            yield from self._for_waiting(name, claim, storage_class)
        elif storage_class or not cannot_tell(state, "StorageClass", claim):
            remedy = "The pod is placed as soon as the claim is bound. A WaitForFirstConsumer class avoids the wait."
            rule = self._blocked(name, "binds immediately, and has no volume yet", remedy)
            yield rule._replace(claim=name, awaits_volume=True)

    def _remedy_for_absent(self, name: str) -> str:
        key = (self._pod.metadata.namespace, name)
        for volume in self._cluster.free_volumes.left_behind(key):
            return f"{remedies.hand_over(volume, key)} Then create the claim, which would otherwise start empty."
        return "Create the claim."

    def _for_use(self, name: str, claim: Claim) -> Iterator[Rule]:
        """What keeps this pod from a claim that may be sound otherwise."""
        state = self._cluster.state
        if claim.metadata.deletion_timestamp:
            yield self._blocked(name, "is being deleted", remedies.outlast_claim(state, claim))
        if _is_foreign(claim, self._pod):
            clause = "was not made for this pod, so its ephemeral volume cannot use it"
            remedy = "Rename the pod or its volume, or delete that claim if nothing needs it."
            yield self._blocked(name, clause, remedies.retain_before_claim_goes(state, claim, remedy))
        if "ReadWriteOncePod" in claim.spec.access_modes and not self._pod.spec.node_name:
            users = self._cluster.pod_index.users[key_of(claim)]
            if users:
                clause = f"is ReadWriteOncePod, and in use by {listed('pod', (user for _, user in users))}"
                remedy = "Delete the other pod, or give this one a claim of its own."
                remedy = remedies.retain_before_pods_go(state, users.values(), remedy)
                yield self._blocked(name, clause, remedy, "is ReadWriteOncePod, and in use by another pod")

    def _for_bound(self, name: str, volume: Volume) -> Iterator[Rule]:
        subject = "its volume" if len(self.claims) == 1 else f"the volume of claim {name}"
        reach = self._cluster.by_affinity(volume)
        if reach != self._all:
            yield self._affinity_rule(name, subject, volume, reach)
        # The scheduler's check of zone labels passes over ephemeral volumes.
        if not self._pod.spec.node_name and not _is_ephemeral(name, self._pod):
            excluded = self._all - self._cluster.by_labels(volume)
            # The sidecar's PVs say the same in their labels as in their affinity, which needs no second rule.
            if excluded & reach:
                remedy = f"Let the pod run there, or correct the labels of PV {volume.metadata.name} if they are wrong."
                labelled = f"is labelled with {labelled_places(volume)}"
                yield confining("volumeZone", excluded, f"{subject} {labelled}", remedy, f"its volume {labelled}")
        if driver := driver_behind(volume):
            yield self._needing(driver, self._all)._replace(claim=name)
            yield from self._needing_mode(driver, "Persistent", "Name the volume inline in the pod.")

    def _affinity_rule(self, name: str, subject: str, volume: Volume, reach: NodeSet) -> Rule:
        nodes = self._cluster.nodes
        required = required_of(volume)
        if not reach or required is None:
            needs, remedy = unreachable(self._cluster, volume)
            text = f"{subject} {needs}, which no node has"
            return confining("volumeAffinity", self._all, text, remedy, "no node can reach its volume")._replace(
                claim=name
            )
        remedy = f"Let the pod run where its volume is. {way_elsewhere(self._cluster, volume)}"
        storage_class = self._cluster.state.classes.get(volume.class_name)
        if storage_class and not storage_class.waits_for_pod:
            remedy += (
                f" Class {volume.class_name} binds immediately, before the pod has a node. With volumeBindingMode: "
                "WaitForFirstConsumer, a volume goes where its pod can run."
            )
        if nodes.whole_zones(reach):
            place = gist = f"is in {nodes.describe(reach)}"
        else:
            place = f"needs {describe_terms(required)} ({nodes.describe(reach)})"
            gist = "can be reached only from some nodes"
        return confining("volumeAffinity", self._all - reach, f"{subject} {place}", remedy, f"its volume {gist}")

    def _needing(self, driver: str, among: NodeSet) -> Rule:
        """Without any CSINode, nothing is known of where drivers run."""
        having = self._cluster.with_driver(driver) if self._cluster.state.csi_nodes else self._all
        missing = missing_driver(self._cluster, driver)
        known = self._cluster.state.drivers.get(driver)
        return Rule(
            "driver",
            among - having,
            lambda names: f"the driver {driver} is not registered on {names.listed()}",
            missing.remedy if missing else "Run the driver's node plugin there, or keep the pod off those nodes.",
            f"nodes lack the driver {driver}",
            cause=missing.cause if missing else "",
            scheduler_checks=known is not None and known.spec.prevent_pod_scheduling_if_missing,
        )

    def _needing_mode(self, driver: str, mode: str, remedy: str) -> Iterator[Rule]:
        """The kubelet mounts only what the CSIDriver allows, and without one only PVs."""
        state = self._cluster.state
        if found := state.drivers.get(driver):
            modes = found.spec.volume_lifecycle_modes or ("Persistent",)
            fault = "" if mode in modes else f"the CSIDriver {driver} lacks {mode} in its volumeLifecycleModes"
        else:
            is_absent = state.knows("CSIDriver") and (state.live or bool(self._pod.metadata.uid))
            fault = f"{driver} has no CSIDriver to allow the mode {mode}" if is_absent and mode != "Persistent" else ""
        if fault:
            remedy += f" Or, if the driver supports that, create its CSIDriver again with the mode {mode}."
            yield confining("lifecycleMode", self._all, fault, remedy)

    def _for_waiting(self, name: str, claim: Claim, storage_class: StorageClass) -> Iterator[Rule]:
        with_free_volume = self._cluster.nodes.none
        if claim.selected_node:
            yield self._selected_node_rule(name, claim.selected_node)
        elif self._pod.spec.node_name:
            yield self._bypassed_rule(name)
            return
        else:
            offers = self._cluster.free_volumes.offers(claim).after(self.offers.values())
            self.offers[name] = offers
            with_free_volume = offers.nodes
            for driver, names in sorted(offers.nodes_by_driver().items()):
                if driver:
                    yield self._needing(driver, names)
        for rule in self._for_new(name, claim, storage_class, with_free_volume):
            yield rule._replace(excluded=rule.excluded - with_free_volume)

    def _selected_node_rule(self, name: str, node: str) -> Rule:
        gone = "" if node in self._all else ", which does not exist"
        text = f"its claim {name} is being provisioned for node {node}{gone}"
        remedy = f"Remove the claim's annotation {SELECTED_NODE}, so that a node is chosen anew."
        gist = f"its claim is being provisioned for another node{gone}"
        return confining("selectedNode", self._all - {node}, text, remedy, gist)

    def _bypassed_rule(self, name: str) -> Rule:
        """The pod has a node, but nobody has told the claim."""
        scheduler = self._pod.spec.scheduler_name
        if scheduler == DEFAULT_SCHEDULER:
            clause = "waits for the scheduler to choose a node, but a pod with nodeName passes the scheduler by"
            return self._blocked(name, clause, "Use a nodeSelector on kubernetes.io/hostname in place of nodeName.")
        clause = f"has no selected node: the scheduler {scheduler} placed the pod without binding its volumes"
        remedy = (
            f"Enable the VolumeBinding plugin in {scheduler}, or use an Immediate class. "
            f"For this claim, set the annotation {SELECTED_NODE} to the pod's node."
        )
        return self._blocked(name, clause, remedy)

    def _for_new(self, name: str, claim: Claim, storage_class: StorageClass, with_free: NodeSet) -> Iterator[Rule]:
        cluster = self._cluster
        class_name = storage_class.metadata.name
        if storage_class.provisioner in NO_PROVISIONER:
            if not cannot_tell(cluster.state, "PersistentVolume", claim):
                yield self._static_volume_rule(name, claim, class_name, with_free)
            return
        allowed = cluster.allowed_by(storage_class)
        if storage_class.allowed_topologies:
            terms = describe_allowed(storage_class.allowed_topologies) or "an empty term"
            text = f"class {class_name} allows only {terms}{cluster.nodes.remark(allowed)}"
            remedy = f"Use another class, or create {class_name} again with wider allowedTopologies."
            yield confining("allowedTopologies", self._all - allowed, text, remedy)
        if claim.size and cluster.capacities.counts_for(storage_class):
            yield self._capacity_rule(class_name, claim.size)
        if driver_of(storage_class) and not belongs_to_populator(claim):
            yield from self._from_sidecar(name, claim, storage_class, allowed)

    def _static_volume_rule(self, name: str, claim: Claim, class_name: str, with_free: NodeSet) -> Rule:
        fitting = self._cluster.free_volumes.offers(claim)
        head, gist = f"class {class_name} makes no volumes, and", f"class {class_name} has too few free PVs"
        if with_free:

            def words(_: NodeSet) -> str:
                where = self._cluster.nodes.describe(with_free)
                return f"{head} a free PV that fits claim {name} is on {where} ({listed('PV', fitting.names)})"

            return Rule("staticVolume", self._all, words, remedies.CREATE_VOLUME, gist, confines=True)
        if fitting.best and not fitting.nodes:
            needs, _ = unreachable(self._cluster, fitting.best)
            text = f"{head} PV {fitting.best.metadata.name}, which fits claim {name}, {needs}, which no node has"
            remedy = remedies.create_again(fitting.best, "the right node affinity") + " Or give a node those labels."
            return confining("staticVolume", self._all, text, remedy, gist)
        text = f"{head} no free PV is left for claim {name}"
        return confining("staticVolume", self._all, text, remedies.CREATE_VOLUME, gist)

    def _capacity_rule(self, class_name: str, size: int) -> Rule:
        capacities, nodes = self._cluster.capacities, self._cluster.nodes
        if capacities.is_published(class_name):
            remedy = "Add storage there or ask for less, and check that the sidecar runs with --enable-capacity."
        else:
            remedy = (
                f"Class {class_name} has no CSIStorageCapacity at all. Run the sidecar with --enable-capacity, "
                "or set storageCapacity: false in the CSIDriver."
            )
        gist = f"no CSIStorageCapacity of class {class_name} has room"
        return Rule(
            "capacity",
            self._all - capacities.with_room(class_name, Demand(size)),
            lambda names: f"{gist} for {format_bytes(size)} for {nodes.describe(names)}",
            remedy,
            gist,
        )

    def _from_sidecar(self, name: str, claim: Claim, storage_class: StorageClass, allowed: NodeSet) -> Iterator[Rule]:
        """The scheduler does not know of these. It would choose such a node, and the claim would stay Pending."""
        sidecar = self._cluster.sidecar
        driver = driver_of(storage_class)
        try:
            sidecar.resolve(claim, storage_class)
        except Refusal as refusal:
            cause = refusal.cause.rstrip(".")
            text = f"the sidecar refuses claim {name}: {cause}"
            rule = confining("request", self._all, text, refusal.remedy, f"the sidecar refuses its claim: {cause}")
            yield rule._replace(claim=name)
            return
        if not self._cluster.state.knows("CSINode"):
            return
        yield self._needing(driver, self._all)
        refused = sidecar.refused_nodes(storage_class)
        if excluded := refused.nodes & allowed:
            example = refused.reasons[excluded.first]
            gist = f"the sidecar can make no volume of class {storage_class.metadata.name}"
            yield Rule(
                "driverTopology",
                excluded,
                lambda names: f"{gist} for {names.listed()}",
                f"{example.cause} {example.remedy}",
                f"{gist} for the nodes",
                scheduler_checks=False,
            )
