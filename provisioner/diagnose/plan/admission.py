"""Whether the API server would take the manifests. Where it gave no answer, our table stands in."""

import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from provisioner.diagnose.plan.documents import at, containers_of, mappings_at, pod_spec_path
from provisioner.diagnose.plan.immutable import IMMUTABLE, updated
from provisioner.diagnose.plan.reports import Objection, ObjectPlan
from provisioner.diagnose.plan.updates import objections_to_update
from provisioner.diagnose.plan.validation import SNAPSHOT_GROUP, faults_in, faults_in_pods_of, is_dropped
from provisioner.diagnose.plan.workloads import claims_from, replica_claims
from provisioner.diagnose.reports import Json
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest, key_of
from provisioner.diagnose.state.kinds import JOBS
from provisioner.diagnose.wording import counted, listed, sentence
from provisioner.kube.api.types import Claim

COMPARED = frozenset(IMMUTABLE)
_IN_TABLE = COMPARED | {"Pod", *JOBS}
# Files hold these to describe a cluster, and nobody applies them. Secrets are left alone, so that none gets into a log.
_NOT_APPLIED = {"Node", "CSINode", "CSIStorageCapacity", "Event", "Lease", "VolumeAttachment", "Secret"}
_MISSING_NAMESPACE = re.compile(r'namespaces "([^"]*)" not found')
_CORRECT_IT = "Correct the manifest."


def to_be_applied(state: ClusterState) -> list[Manifest]:
    """The manifests, and one new claim of each of their StatefulSets' templates."""
    manifests = [_as_sent(one) for one in state.manifests if one.kind not in _NOT_APPLIED]
    return [each for manifest in manifests for each in (manifest, *_claims_to_come(state, manifest))]


def judge(state: ClusterState, manifests: list[Manifest]) -> list[ObjectPlan]:
    """Leaves out the manifests of which neither the server nor the table can say anything."""
    _note_silence(state, manifests)
    reports = (_report(state, manifest) for manifest in manifests)
    return [report for report in reports if report]


def drop_sources(state: ClusterState) -> None:
    """Does to the new claims what the API server would, so that their volumes are foreseen as they will be."""
    for key, claim in state.claims.items():
        source = claim.spec.data_source
        if source and not claim.metadata.uid and is_dropped(msgspec.to_builtins(claim.spec)):
            state.claims[key] = replace(claim, spec=replace(claim.spec, data_source=None))


def _as_sent(manifest: Manifest) -> Manifest:
    if manifest.is_hook:
        return manifest._replace(existing=None, stored=None)
    if manifest.existing and manifest.kind == "PersistentVolumeClaim" and is_dropped(manifest.document.get("spec")):
        spec = manifest.document["spec"] | {"dataSource": None}
        return manifest._replace(document=manifest.document | {"spec": spec})
    return manifest


def _claims_to_come(state: ClusterState, manifest: Manifest) -> Iterator[Manifest]:
    if manifest.kind != "StatefulSet" or not manifest.obj:
        return
    documents = mappings_at(manifest.document, "spec.volumeClaimTemplates")
    for template, document in zip(manifest.obj.spec.volume_claim_templates, documents, strict=False):
        claims = replica_claims(manifest.obj, template)
        if claim := next((one for one in claims if key_of(one) not in state.claims), None):
            metadata = (document.get("metadata") or {}) | {"name": claim.metadata.name, "namespace": manifest.namespace}
            body = {"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": document.get("spec")}
            yield Manifest("PersistentVolumeClaim", claim, body, made_by=f"StatefulSet {manifest.name}")


def _report(state: ClusterState, manifest: Manifest) -> ObjectPlan | None:
    verdict = _verdict(state, manifest)
    in_table = manifest.obj is not None and manifest.kind in _IN_TABLE
    if not (verdict or in_table):
        return None
    objections = list(_by_table(state, manifest)) if in_table and verdict != "accepted" else []
    said = manifest.answer.message if manifest.answer and verdict == "refused" else ""
    if said and not objections:
        message = sentence(f"the API server refuses it: {said}")
        objections.append(Objection(rule="apiServer", message=message, remedy=_CORRECT_IT))
    if in_table:
        objections += _accepted_in_vain(state, manifest)
    return ObjectPlan(
        kind=manifest.kind,
        namespace=manifest.namespace,
        name=manifest.name,
        made_by=manifest.made_by,
        ok=not objections,
        judged_by="server" if verdict else "table",
        server_message=said,
        problems=objections,
    )


def _verdict(state: ClusterState, manifest: Manifest) -> str:
    """A dry run stores nothing, so a refusal does not count if what it misses would be applied with the manifest."""
    if manifest.answer is None or manifest.answer.verdict in ("forbidden", "failed"):
        return ""
    said = manifest.answer.message
    if missing := _MISSING_NAMESPACE.search(said):
        if not any((one.kind, one.name) == ("Namespace", missing[1]) for one in state.manifests):
            state.note_gap(f"Namespace {missing[1]} does not exist, and the files do not create it.")
        return ""
    if manifest.answer.verdict == "refused" and any(_is_missed(other, manifest, said) for other in state.manifests):
        return ""
    return manifest.answer.verdict


def _is_missed(other: Manifest, manifest: Manifest, said: str) -> bool:
    if other.kind == "CustomResourceDefinition":
        return bool(at(other.document, "spec.names.kind") == manifest.kind)
    if other.kind == "StorageClass" and "must support resize" in said:
        return bool(manifest.existing and other.name == manifest.existing.class_name)
    # Of a PriorityClass, the server says "no PriorityClass with name NAME was found".
    return other.kind != manifest.kind and (f'"{other.name}" not found' in said or f" {other.name} was found" in said)


def _note_silence(state: ClusterState, manifests: list[Manifest]) -> None:
    unjudged = [one for one in manifests if one.answer and not _verdict(state, one)]
    unjudged.sort(key=lambda one: not (one.answer and one.answer.verdict == "failed"))
    if unjudged and unjudged[0].answer:
        note = state.note_gap if unjudged[0].answer.verdict == "failed" else state.note
        note(
            f"The API server did not judge {counted(len(unjudged), 'object')} of the "
            f"{listed('kind', (one.kind for one in unjudged))}, so only the rules that we know are checked. "
            f"Of the first it said: {unjudged[0].answer.message}"
        )


def _by_table(state: ClusterState, manifest: Manifest) -> Iterator[Objection]:
    document = updated(manifest)
    if manifest.existing:
        if manifest.stored is None and manifest.kind in COMPARED:
            state.note_gap(f"{manifest.kind} {manifest.name} exists, but what its manifest changes is not checked.")
        if refused := list(objections_to_update(state, manifest, document)):
            yield from refused
            return
    elif _seems_to_exist(state, manifest):
        state.note_lack(manifest.kind, f"what the manifest of {manifest.name} changes is not checked")
    if not manifest.existing and state.is_terminating(manifest.namespace):
        message = f"The API server would refuse it: namespace {manifest.namespace} is Terminating."
        yield Objection(
            rule="invalid", message=message, remedy="Wait until the namespace has gone, and create it again."
        )
    for fault in faults_in(manifest, document):
        yield Objection(rule="invalid", message=f"The API server would refuse it: {fault}.", remedy=_CORRECT_IT)


def _seems_to_exist(state: ClusterState, manifest: Manifest) -> bool:
    """Whether stored objects point to one of this name, of a kind that we could not see."""
    if manifest.kind in state.unread:
        return not manifest.made_by
    if state.live or any(one.metadata.uid for one in state.tables[manifest.kind].values()):
        return False
    if manifest.kind == "StatefulSet":
        pod = state.pods.get((manifest.namespace, f"{manifest.name}-{manifest.obj.spec.ordinals.start}"))
        return bool(pod and pod.metadata.uid)
    if manifest.kind == "PersistentVolumeClaim":
        stored = (pod for pod in state.pods.values() if pod.metadata.uid and pod.started)
        return any(pod.metadata.namespace == manifest.namespace and manifest.name in pod.claim_names for pod in stored)
    return False


def _accepted_in_vain(state: ClusterState, manifest: Manifest) -> Iterator[Objection]:
    """What the API server takes, although it cannot do what its author meant."""
    if manifest.kind == "PersistentVolumeClaim":
        yield from _dropped_source(manifest.document.get("spec"))
    if manifest.kind == "StatefulSet":
        for fault in faults_in_pods_of(manifest):
            message = f"The API server would refuse its pods: {fault}."
            yield Objection(rule="invalid", message=message, remedy=_CORRECT_IT)
    if path := pod_spec_path(manifest.kind):
        spec = at(manifest.document, path)
        for volume in mappings_at(spec, "volumes"):
            yield from _dropped_source(at(volume, "ephemeral.volumeClaimTemplate.spec"))
        yield from _wrong_modes(spec, _claims_by_volume(state, manifest))


def _dropped_source(claim_spec: Json | None) -> Iterator[Objection]:
    if not is_dropped(claim_spec):
        return
    kind = at(claim_spec, "dataSource.kind")
    remedies = {
        "VolumeSnapshot": f"Add apiGroup: {SNAPSHOT_GROUP} to the dataSource.",
        "PersistentVolumeClaim": "Remove the dataSource's apiGroup.",
    }
    yield Objection(
        rule="dataSource",
        message=f"The API server drops a dataSource of kind {kind} with this apiGroup, so the volume is empty.",
        remedy=remedies.get(kind, "Name a VolumeSnapshot or a PersistentVolumeClaim, or use dataSourceRef."),
    )


def _claims_by_volume(state: ClusterState, manifest: Manifest) -> dict[str, Claim]:
    obj = manifest.obj
    found = {}
    for volume in (obj.spec if manifest.kind == "Pod" else obj.spec.template.spec).volumes:
        source = volume.persistent_volume_claim
        if volume.ephemeral:
            found[volume.name] = volume.ephemeral.volume_claim_template
        elif source and (claim := state.claims.get((manifest.namespace, source.claim_name))):
            found[volume.name] = claim
    for template in obj.spec.volume_claim_templates if manifest.kind == "StatefulSet" else ():
        found[template.metadata.name] = next(iter(claims_from(state, obj, template)), template)
    return found


def _wrong_modes(pod_spec: Json | None, claims: dict[str, Claim]) -> Iterator[Objection]:
    """The kubelet starts no pod that mounts a Block volume, or that takes a Filesystem volume as a device."""
    for field, wrong_mode, right_field in (
        ("volumeMounts", "Block", "volumeDevices"),
        ("volumeDevices", "Filesystem", "volumeMounts"),
    ):
        used = {str(use.get("name")) for one in containers_of(pod_spec) for use in mappings_at(one, field)}
        for name in sorted(used & claims.keys()):
            if claims[name].spec.volume_mode == wrong_mode:
                yield Objection(
                    rule="volumeMode",
                    message=f"Its pods cannot start: the claim of volume {name} has volumeMode {wrong_mode}, but a "
                    f"container has it in {field}.",
                    remedy=f"Move it to {right_field}, or use a claim of the other mode.",
                )
