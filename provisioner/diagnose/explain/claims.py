"""Where a claim stands, and what the sidecar asks for it."""

import msgspec

from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.reports import Json
from provisioner.diagnose.scheduler.cluster import Cluster, place_labels, required_of
from provisioner.diagnose.scheduler.forecast import NO_PROVISIONER, driver_behind, driver_of
from provisioner.diagnose.scheduler.storage import mismatch, obstacle
from provisioner.diagnose.scheduler.verdict import Verdict, because
from provisioner.diagnose.snapshot.snapshot import key_of
from provisioner.diagnose.wording import describe_terms, domains, listed
from provisioner.errors import Refusal
from provisioner.kube.api.pods import ClaimSource, Pod, PodSpec, PodVolume, Toleration
from provisioner.kube.api.types import BriefMeta, Claim, Event, StorageClass, Volume
from provisioner.volumes.builder import belongs_to_populator


def explain_claim(cluster: Cluster, claim: Claim) -> ClaimReport:
    """A claim that waits for a pod is as stuck as all of its pods are."""
    report, _ = predict_claim(cluster, claim, claim.selected_node)
    meta = claim.metadata
    users = [
        pod
        for (namespace, _), pod in cluster.snapshot.pods.items()
        if namespace == meta.namespace and not pod.finished and meta.name in map(pod.claim_name, pod.spec.volumes)
    ]
    if meta.deletion_timestamp and users:
        summary = f"It is being deleted, but is still in use by {listed('pod', (pod.metadata.name for pod in users))}."
        return report.stands("Stuck", summary, "Delete its pods, and the claim will go.")
    if report.state == "Provisioning" and report.request and claim.status.phase == "Pending":
        report.warnings.append(f"If it stays Pending, check that the sidecar of {report.driver} runs, and see its log.")
    if report.state != "WaitingForPod" or "Node" in cluster.snapshot.unread or not (users or cluster.snapshot.nodes):
        return report
    stuck = []
    for pod in users or [_any_pod(claim)]:
        verdict = Verdict(cluster, pod)
        if node := verdict.best_node():
            report, _ = predict_claim(cluster, claim, node, verdict.storage.static[meta.name].get(node))
            if not report.ok:
                return report
            waits = f"the scheduler to place pod {pod.metadata.name}" if users else "a pod that uses it: none does yet"
            return report.stands("WaitingForPod", f"It waits for {waits}. What follows holds if that goes to {node}.")
        stuck.append((pod.metadata.name, verdict))
    name, causes = stuck[0][0], stuck[0][1].causes()
    who = f"It waits for pod {name}, which no node can take" if users else "No node could take a pod that uses it"
    return report.stands("Stuck", f"{who}: {because(causes)}.", " ".join(dict.fromkeys(c.way_out for c in causes)))


def _any_pod(claim: Claim) -> Pod:
    volume = PodVolume(persistent_volume_claim=ClaimSource(claim.metadata.name))
    spec = PodSpec(tolerations=(Toleration(operator="Exists"),), volumes=(volume,))
    return Pod(BriefMeta(namespace=claim.metadata.namespace), spec)


def predict_claim(
    cluster: Cluster, claim: Claim, node: str = "", static: Volume | None = None
) -> tuple[ClaimReport, Volume | None]:
    """The claim's state and its PV, present or to come. `node` is where its pod goes, and `static` its PV there."""
    snapshot = cluster.snapshot
    report = ClaimReport(
        namespace=claim.metadata.namespace, name=claim.metadata.name, storage_class=snapshot.class_name_of(claim)
    )
    storage_class = snapshot.classes.get(report.storage_class)
    report.driver = driver_of(storage_class) if storage_class else ""
    if found := obstacle(cluster, claim):
        return report.stands("Stuck", f"It {found.cause}.", found.way_out), None
    if name := claim.spec.volume_name:
        report.volume = name
        if (volume := snapshot.volumes.get(name)) is None:
            return report.stands(
                "Bound", f"It is bound to PV {name}, which {snapshot.absent('PersistentVolume')}."
            ), None
        if difference := mismatch(snapshot, claim, volume):  # Of a manifest, which may leave out what it pleases.
            report.warnings.append(f"As written, claim {report.name} would not bind to PV {name}, {difference}.")
        return _with_volume(cluster, report.stands("Bound", f"It is bound to PV {name}."), volume), volume
    waits = storage_class is not None and storage_class.waits_for_pod
    if volume := static if waits else next(iter(cluster.candidates(claim)), None):
        report.volume, report.node = volume.metadata.name, node if waits else ""
        return _with_volume(cluster, report.stands("Binding", f"It binds to PV {report.volume}."), volume), volume
    if storage_class is None:
        return report.stands("Unknown", "It has no volume yet, and its class cannot be read."), None
    if waits and not node:
        return report.stands("WaitingForPod", "It waits for a pod that uses it to be placed."), None
    report.node = node if waits else ""
    volume = _provisioned(cluster, claim, storage_class, report)
    if report.ok and (event := _last_warning(cluster, claim)) and (not waits or claim.selected_node):
        way_out = "Nothing in the cluster's objects accounts for that: see the logs of the sidecar and the driver."
        said = " ".join(event.message.split()).rstrip(".")
        report.stands("Stuck", f"Its last warning is {event.reason}: {said}.", way_out)
    return report, volume


def _provisioned(cluster: Cluster, claim: Claim, storage_class: StorageClass, report: ClaimReport) -> Volume | None:
    snapshot = cluster.snapshot
    if storage_class.provisioner in NO_PROVISIONER:
        summary = f"Class {report.storage_class} makes no volumes, and no free PV fits the claim."
        if "PersistentVolume" in snapshot.unread:
            report.stands("Unknown", f"Class {report.storage_class} makes no volumes, and PVs cannot be read.")
        else:
            report.stands("Stuck", summary, "Create a PV of that class, size and access mode.")
        return None
    if not report.driver or belongs_to_populator(claim):
        maker = (
            "the populator of its data source" if report.driver else f"{storage_class.provisioner}, not a CSI driver"
        )
        report.stands("Provisioning", f"Its volume comes from {maker}.")
        return None
    known = not {"Node", "CSINode"} & snapshot.unread and (snapshot.knows("CSINode") or bool(claim.selected_node))
    try:
        forecast = cluster.sidecar.forecast(claim, storage_class, report.node, with_topology=known)
    except Refusal as refusal:
        cause, stop, way_out = str(refusal).partition(". ")
        report.stands("Stuck", cause + stop.strip(), way_out)
        return None
    report.request, report.warnings = forecast.request, list(forecast.objections)
    if not (claim.spec.access_modes and claim.size):
        report.warnings.append("The API server refuses a claim without accessModes or resources.requests.storage.")
    if not known:
        report.warnings.append("The driver's topology keys are not known, so the request is shown without topology.")
    report.stands("Provisioning", f"Nothing keeps the sidecar from asking {report.driver} for its volume.")
    _with_volume(cluster, report, forecast.volume)
    return forecast.volume


def _with_volume(cluster: Cluster, report: ClaimReport, volume: Volume) -> ClaimReport:
    report.driver = driver_behind(volume)
    required = required_of(volume)
    report.node_affinity = _spelled(volume)
    if cluster.nodes.all and not cluster.reaching(volume):
        if required and not cluster.by_affinity(volume):
            needs = f"needs {describe_terms(required)}"
        else:
            needs = f"is labelled with {' and '.join(domains(*label) for label in place_labels(volume).items())}"
        if report.state == "Provisioning":
            report.warnings.append(f"The volume {needs}, which no node has yet.")
        else:
            way_out = "Bring back a node with those labels, or restore a snapshot elsewhere."
            report.stands("Stuck", f"No node can reach its PV {volume.metadata.name}, which {needs}.", way_out)
    return report


def _spelled(volume: Volume) -> Json | None:
    """spec.nodeAffinity as the API server prints it."""
    if (required := required_of(volume)) is None:
        return None
    terms = msgspec.json.decode(msgspec.json.encode(required.node_selector_terms))
    return {"required": {"nodeSelectorTerms": [{part: given for part, given in t.items() if given} for t in terms]}}


def _last_warning(cluster: Cluster, claim: Claim) -> Event | None:
    warnings = (
        event
        for event in cluster.snapshot.events.values()
        if event.type == "Warning"
        and (about := event.involved_object).kind == "PersistentVolumeClaim"
        and (about.namespace, about.name) == key_of(claim)
        and about.uid in ("", claim.metadata.uid)
    )
    return max(warnings, key=lambda event: event.last_seen, default=None)
