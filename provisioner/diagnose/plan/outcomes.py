"""Manifests that the API server takes, and that a controller then cannot carry out."""

from msgspec.structs import replace

from provisioner.diagnose.explain.changes import change_problem
from provisioner.diagnose.plan.reports import Objection, ObjectPlan
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest
from provisioner.diagnose.state.manifests import Workload
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim, StorageClass
from provisioner.volumes import builder
from provisioner.volumes.drivers import driver_of
from provisioner.volumes.parameters import read_parameters
from provisioner.volumes.sources import VolumeSnapshot


def add_outcomes(cluster: Cluster, manifests: list[Manifest], reports: list[ObjectPlan]) -> None:
    """Adds an objection to the report of each such manifest."""
    by_name = {(one.kind, one.namespace, one.name): one for one in manifests if one.obj}
    for report in reports:
        manifest = by_name.get((report.kind, report.namespace, report.name))
        if report.ok and manifest and (objection := _objection(cluster, manifest)):
            report.ok = False
            report.problems.append(objection)


def _objection(cluster: Cluster, manifest: Manifest) -> Objection | None:
    match manifest.obj:
        case Claim() if manifest.existing:
            return _to_change(cluster, manifest.existing, manifest.obj)
        case StorageClass():
            return _to_class(manifest.obj)
        case VolumeSnapshot() if not manifest.existing:
            source = manifest.obj.spec.source.persistent_volume_claim_name
            return _to_missing_claim(cluster.state, manifest.namespace, [source] if source else [])
        case Workload() if manifest.kind == "DaemonSet":  # The pods of other workloads are placed, which shows this.
            sources = filter(None, (one.persistent_volume_claim for one in manifest.obj.spec.template.spec.volumes))
            return _to_missing_claim(cluster.state, manifest.namespace, [source.claim_name for source in sources])
    return None


def _to_change(cluster: Cluster, old: Claim, new: Claim) -> Objection | None:
    """Judges the claim as it would be. If it is stuck already, the manifest may well be the way out."""
    volume = cluster.state.volumes.get(old.spec.volume_name)
    if volume is None or change_problem(cluster, old, volume):
        return None
    attributes = new.spec.volume_attributes_class_name or old.spec.volume_attributes_class_name
    spec = replace(old.spec, resources=new.spec.resources, volume_attributes_class_name=attributes)
    problem = change_problem(cluster, replace(old, spec=spec), volume)
    if problem is None:
        return None
    return Objection(rule="outcome", message=f"Its change would hang. {problem.summary}", remedy=problem.remedy)


def _to_class(storage_class: StorageClass) -> Objection | None:
    try:
        if driver := driver_of(storage_class):
            read_parameters(builder.as_csi(storage_class, driver))
    except Refusal as refusal:
        return Objection(rule="outcome", message=f"Its claims would be refused. {refusal.cause}", remedy=refusal.remedy)
    return None


def _to_missing_claim(state: ClusterState, namespace: str, names: list[str]) -> Objection | None:
    missing = [name for name in names if (namespace, name) not in state.claims]
    if not missing or not state.knows("PersistentVolumeClaim", namespace):
        return None
    message = f"It would never be ready: its claim {missing[0]} {state.absent('PersistentVolumeClaim')}."
    return Objection(
        rule="outcome", message=message, remedy=f"Name a claim of namespace {namespace}, or create that one."
    )
