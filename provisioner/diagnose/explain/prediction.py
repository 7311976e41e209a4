"""Where a claim stands by the cluster's objects alone, and what the sidecar asks for it."""

from functools import lru_cache
from typing import NamedTuple

from provisioner.diagnose import remedies
from provisioner.diagnose.explain.placement import danger_warning
from provisioner.diagnose.explain.repairs import repair_problem
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.explain.snapshots import snapshot_problem
from provisioner.diagnose.reports import Json, Problem
from provisioner.diagnose.scheduler.cluster import Cluster, required_of
from provisioner.diagnose.scheduler.forecast.sidecar_model import NO_PROVISIONER
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.volumes.capacity import Demand
from provisioner.diagnose.scheduler.volumes.copies import source_rules
from provisioner.diagnose.scheduler.volumes.obstacles import cannot_tell, obstacle, overridden_class
from provisioner.diagnose.scheduler.volumes.reach import missing_driver, unreachable
from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes
from provisioner.kube.api.selectors import node_selector_json
from provisioner.kube.api.types import Claim, NodeSelector, StorageClass, Volume
from provisioner.topology.requirement import NodeTrouble
from provisioner.volumes.builder import belongs_to_populator, source_of
from provisioner.volumes.drivers import driver_behind, driver_of
from provisioner.volumes.volume_request import SNAPSHOT


class Prediction(NamedTuple):
    report: ClaimReport
    volume: Volume | None = None  # The claim's PV, present or to come.


def predict_claim(cluster: Cluster, claim: Claim, node: str = "", free_volume: Volume | None = None) -> Prediction:
    """`node` is where the claim's pod goes, and `free_volume` the existing PV that the claim would get there."""
    state = cluster.state
    meta = claim.metadata
    report = ClaimReport(namespace=meta.namespace, name=meta.name, storage_class=state.class_name_of(claim))
    storage_class = state.classes.get(report.storage_class)
    report.driver = driver_of(storage_class) if storage_class else ""
    if overridden := overridden_class(claim):
        report.warnings.append(f"Claim {meta.name} is of class {report.storage_class}, because {overridden}.")
    if problem := repair_problem(claim, state.volumes.get(claim.spec.volume_name)):
        report.volume = claim.spec.volume_name
        return Prediction(report.stuck(problem))
    if found := obstacle(cluster, claim):
        return Prediction(report.stuck(Problem(f"It {found.clause}.", found.remedy, f"The claim {found.gist}.")))
    if claim.spec.volume_name:
        return _with_named_volume(cluster, claim, report)
    waits_for_pod = storage_class is not None and storage_class.waits_for_pod
    report.node = node if waits_for_pod else ""
    volume = free_volume if waits_for_pod else cluster.free_volumes.offers(claim).best
    if volume:
        report.volume = volume.metadata.name
        if (source := source_of(claim)) and volume.spec.claim_ref is None:
            report.warnings.append(f"Claim {meta.name} gets the free PV {report.volume}, and so no copy of {source}.")
        return _with_volume(cluster, report.in_state("Binding", f"It binds to PV {report.volume}."), volume)
    if storage_class is None:
        state.note_lack("StorageClass", "claims without a volume are not judged")
        return Prediction(report.in_state("Unknown", "It has no volume yet, and its class is not known."))
    if waits_for_pod and not node:
        return Prediction(_without_node(cluster, claim, storage_class, report))
    return _with_new_volume(cluster, claim, storage_class, report)


def affinity_json(volume: Volume) -> Json | None:
    """spec.nodeAffinity as the API server prints it."""
    required = required_of(volume)
    return _as_affinity_json(required) if required else None


@lru_cache(maxsize=256)
def _as_affinity_json(required: NodeSelector) -> Json:
    return {"required": node_selector_json(required)}


def out_of_reach(cluster: Cluster, volume: Volume) -> Problem | None:
    if not cluster.nodes.all or cluster.reaching(volume):
        return None
    needs, remedy = unreachable(cluster, volume)
    return Problem(
        f"No node can reach PV {volume.metadata.name}, which {needs}.",
        remedy,
        f"No node can reach the PV, which {needs}.",
    )


def without_driver(cluster: Cluster, volume: Volume) -> Problem | None:
    """For a PV that only nodes without its driver can reach."""
    driver = driver_behind(volume)
    if not driver or not cluster.state.knows("CSINode"):
        return None
    if problem := missing_driver(cluster, driver):
        return problem._replace(summary=f"{problem.summary} So no pod can mount PV {volume.metadata.name}.")
    reaching = cluster.reaching(volume)
    if not reaching or not reaching.isdisjoint(cluster.with_driver(driver)):
        return None
    return Problem(
        f"The driver {driver} is not registered on {reaching.listed()}, so no pod can mount PV {volume.metadata.name}.",
        "Install the driver, or check that its node plugin runs there.",
        f"The driver {driver} is not registered on any node that can reach the PV.",
    )


def source_warnings(cluster: Cluster, claim: Claim, users: NodeSet) -> list[str]:
    """For a copy that is made for these nodes, if none of them can reach its source."""
    return [danger_warning(rule, users) for rule in source_rules(cluster, claim) if users and not users - rule.excluded]


def _with_named_volume(cluster: Cluster, claim: Claim, report: ClaimReport) -> Prediction:
    name = report.volume = claim.spec.volume_name
    volume = cluster.state.volumes.get(name)
    if volume is None:
        report.in_state("Bound", f"It is bound to PV {name}, which {cluster.state.absent('PersistentVolume')}.")
        report.confirmed = False
        return Prediction(report)
    if claim.status.phase not in ("", "Pending", "Lost") or (not claim.status.phase and volume.spec.claim_ref):
        report.in_state("Bound", f"It is bound to PV {name}.")
    else:
        report.in_state("Binding", f"It binds to PV {name}.")
    if volume.metadata.deletion_timestamp:
        report.warnings.append(
            f"PV {name} is being deleted. It stays for as long as claim {report.name} does, but is not attached to "
            f"another node, and its reclaim policy is {volume.spec.reclaim_policy}."
        )
    return _with_volume(cluster, report, volume)


def _without_node(cluster: Cluster, claim: Claim, storage_class: StorageClass, report: ClaimReport) -> ClaimReport:
    """What is wrong with a copy's source is wrong on every node."""
    if source_of(claim) and report.driver and not belongs_to_populator(claim):
        try:
            cluster.sidecar.resolve(claim, storage_class)
        except Refusal as refusal:
            return report.stuck(_refused(cluster, claim, report.driver, refusal))
    return report.in_state("WaitingForPod", "It waits for a pod that uses it to be placed.")


def _with_new_volume(cluster: Cluster, claim: Claim, storage_class: StorageClass, report: ClaimReport) -> Prediction:
    state = cluster.state
    if storage_class.provisioner in NO_PROVISIONER:
        return Prediction(_without_provisioner(cluster, claim, report))
    if not report.driver:
        state.note_gap(f"Whether {storage_class.provisioner} runs, and would make the volume, is not checked.")
        if source := source_of(claim):
            report.warnings.append(
                f"Claim {report.name} is to be a copy of {source}, but class {report.storage_class} is of no CSI "
                "driver, so its volume may be empty. Name a class of the source's driver."
            )
        summary = f"Its volume comes from {storage_class.provisioner}, which is not a CSI driver."
        return Prediction(report.in_state("Provisioning", summary))
    if belongs_to_populator(claim):
        state.note_gap("Whether a populator serves the claim's data source is not checked.")
        return Prediction(report.in_state("Provisioning", "Its volume comes from the populator of its data source."))
    keys_known = not {"Node", "CSINode"} & state.unread and (state.knows("CSINode") or bool(claim.selected_node))
    try:
        forecast = cluster.sidecar.forecast(claim, storage_class, report.node, with_topology=keys_known)
    except Refusal as refusal:
        return Prediction(report.stuck(_refused(cluster, claim, report.driver, refusal)))
    report.request = forecast.request
    report.warnings += forecast.objections
    if not keys_known:
        report.warnings.append("The driver's topology keys are not known, so the request is shown without topology.")
    if not report.node:
        report.warnings += source_warnings(cluster, claim, cluster.reaching(forecast.volume))
        report.warnings += _capacity_warnings(cluster, claim, storage_class)
    report.in_state("Provisioning", f"Nothing keeps the sidecar from asking {report.driver} for its volume.")
    return _with_volume(cluster, report, forecast.volume)


def _refused(cluster: Cluster, claim: Claim, driver: str, refusal: Refusal) -> Problem:
    """The sidecar's refusal, with the fault of another object if that is behind it."""
    source = source_of(claim)
    snapshots = cluster.state.tables[SNAPSHOT]
    snapshot = snapshots.get((source.namespace, source.name)) if source and source.kind == SNAPSHOT else None
    behind = snapshot_problem(cluster, snapshot) if snapshot else None
    if behind is None and isinstance(refusal, NodeTrouble):
        behind = missing_driver(cluster, driver)
    if behind:
        return behind._replace(summary=f"{refusal.cause} {behind.summary}")
    return Problem(refusal.cause, refusal.remedy, refusal.cause)


def _capacity_warnings(cluster: Cluster, claim: Claim, storage_class: StorageClass) -> list[str]:
    """Nothing holds a claim that binds immediately against the published capacity, so only the driver would refuse."""
    name, capacities = storage_class.metadata.name, cluster.capacities
    if not capacities.is_published(name) or capacities.with_room(name, Demand(claim.size)):
        return []
    return [f"No CSIStorageCapacity of class {name} has room for {format_bytes(claim.size)}."]


def _without_provisioner(cluster: Cluster, claim: Claim, report: ClaimReport) -> ClaimReport:
    subject = f"Class {report.storage_class} makes no volumes"
    if cannot_tell(cluster.state, "PersistentVolume", claim):
        return report.in_state("Unknown", f"{subject}, and the PVs are not known.")
    summary = f"{subject}, and no free PV fits the claim on its node."
    return report.stuck(Problem(summary, remedies.CREATE_VOLUME, summary))


def _with_volume(cluster: Cluster, report: ClaimReport, volume: Volume) -> Prediction:
    report.driver = driver_behind(volume)
    report.node_affinity = affinity_json(volume)
    if report.state != "Provisioning":
        if problem := out_of_reach(cluster, volume) or without_driver(cluster, volume):
            report.stuck(problem)
    elif out_of_reach(cluster, volume):
        report.warnings.append(f"The volume {unreachable(cluster, volume)[0]}, which no node has yet.")
    return Prediction(report, volume)
