"""What a snapshot or a claim must be before it is copied. Each check returns the driver's id of the source."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import field

from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes, parse_bytes
from provisioner.kube.api.types import Claim, NodeSelector, Object, Reference, SelectorTerm, Slim, TopologyTerm, Volume
from provisioner.volumes.builder import SNAPSHOT_GROUP, requested_bytes
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source, VolumeRequest

FINALIZERS = {
    CLAIM: "provisioner.storage.kubernetes.io/cloning-protection",
    SNAPSHOT: "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection",
}
_MODE_CHANGE = "snapshot.storage.kubernetes.io/allow-volume-mode-change"
_MANAGED_BY = "snapshot.storage.kubernetes.io/managed-by"  # With per-node snapshotters: the node that has the data.


class SnapshotError(Slim, frozen=True):
    message: str = ""


class SnapshotStatus(Slim, frozen=True):
    error: SnapshotError | None = None
    bound_volume_snapshot_content_name: str | None = None
    ready_to_use: bool | None = None
    restore_size: str | int | None = None
    snapshot_handle: str | None = None


class SnapshotSource(Slim, frozen=True):
    persistent_volume_claim_name: str = ""


class SnapshotSpec(Slim, frozen=True):
    source: SnapshotSource = SnapshotSource()
    volume_snapshot_class_name: str | None = None


class VolumeSnapshot(Object, frozen=True):
    spec: SnapshotSpec = SnapshotSpec()
    status: SnapshotStatus | None = None

    @property
    def content_name(self) -> str:
        return (self.status and self.status.bound_volume_snapshot_content_name) or ""


class ContentSpec(Slim, frozen=True):
    driver: str = ""
    source_volume_mode: str | None = None
    volume_snapshot_ref: Reference = Reference()
    node_affinity: tuple[TopologyTerm, ...] | None = None  # Where the snapshot can be restored (KEP-5943).


class Content(Object, frozen=True):
    spec: ContentSpec = ContentSpec()
    status: SnapshotStatus | None = None


class Party(Slim, frozen=True):
    group: str = ""
    kind: str = ""
    namespace: str = ""
    name: str | None = None


class GrantSpec(Slim, frozen=True):
    users: tuple[Party, ...] = field(default=(), name="from")
    to: tuple[Party, ...] = ()


class Grant(Object, frozen=True):
    spec: GrantSpec = GrantSpec()


class SourceData(NamedTuple):
    """The driver's id of what is to be copied, and where that is, as far as it is known."""

    handle: str
    place: NodeSelector | None = None
    node: str = ""


def data_of_snapshot(handle: str, content: Content | None) -> SourceData:
    if content is None:
        return SourceData(handle)
    terms = tuple(SelectorTerm(term.match_label_expressions) for term in content.spec.node_affinity or ())
    return SourceData(handle, NodeSelector(terms) if terms else None, content.metadata.labels.get(_MANAGED_BY, ""))


def data_of_volume(handle: str, volume: Volume | None) -> SourceData:
    affinity = volume.spec.node_affinity if volume else None
    return SourceData(handle, affinity.required if affinity else None)


def check_grant(source: Source, namespace: str, grants: Iterable[Grant] | None) -> None:
    """`grants` are those of the source's namespace, or None if their CRD is not installed."""
    if grants is None:
        raise Refusal(f"Using {source} needs a ReferenceGrant, but that CRD is missing.", "Install it.")
    if not any(_grants(grant.spec, source, namespace) for grant in grants):
        raise Refusal(
            f"No ReferenceGrant in namespace {source.namespace} lets claims in namespace {namespace} use {source}.",
            "Ask its owner for one.",
        )


def _grants(grant: GrantSpec, source: Source, namespace: str) -> bool:
    group = SNAPSHOT_GROUP if source.kind == SNAPSHOT else ""
    from_claims = any(user.group == "" and user.kind == CLAIM and user.namespace == namespace for user in grant.users)
    return from_claims and any(
        target.group == group and target.kind == source.kind and target.name in (None, "", source.name)
        for target in grant.to
    )


def check_snapshot(
    request: VolumeRequest, snapshot: VolumeSnapshot | None, content: Content | None, options: RequestOptions
) -> str:
    source = request.source
    if snapshot is None:
        raise Refusal(f"The {source} does not exist, or the snapshot CRDs are not installed.", "Create it.")
    meta = snapshot.metadata
    if meta.deletion_timestamp and FINALIZERS[SNAPSHOT] not in meta.finalizers:
        raise Refusal(f"The {source} is being deleted.", "Restore another.")
    if content is None:
        raise Refusal(f"The {source} is not bound to a VolumeSnapshotContent yet.", "Check the snapshot controller.")
    owner = content.spec.volume_snapshot_ref
    if (owner.uid, owner.namespace, owner.name) != (meta.uid, meta.namespace, meta.name):
        raise Refusal(
            f"The content {content.metadata.name} of {source} is bound to another snapshot.", "Restore another."
        )
    if content.spec.driver != options.driver:
        raise Refusal(f"The {source} is of the driver {content.spec.driver}.", "Use a class of that driver.")
    status = snapshot.status or SnapshotStatus()
    if not (status.ready_to_use and content.status and content.status.snapshot_handle):
        raise Refusal(f"The {source} is not ready to use yet.", "Its own events say why.")
    try:
        restore_size = parse_bytes(str(status.restore_size or 0))
    except ValueError as error:
        raise Refusal(
            f"The restoreSize of {source} cannot be read: {error}.",
            "Correct the snapshot's status, or restore another.",
        ) from None
    _check_size(request, restore_size)
    if options.prevent_mode_conversion:
        _check_mode_is_kept(request, content)
    return content.status.snapshot_handle


def _check_mode_is_kept(request: VolumeRequest, content: Content) -> None:
    mode = content.spec.source_volume_mode
    permitted = content.metadata.annotations.get(_MODE_CHANGE) in ("1", "t", "T", "true", "True", "TRUE")
    if mode not in (None, _mode(request)) and not permitted:
        raise Refusal(
            f"The {request.source} is of a {mode} volume, but the claim asks for {_mode(request)}.",
            f"Ask for {mode}, or annotate the VolumeSnapshotContent {content.metadata.name} with {_MODE_CHANGE}=true.",
        )


def check_clone(request: VolumeRequest, claim: Claim | None, volume: Volume | None, options: RequestOptions) -> str:
    source = request.source
    if claim is None:
        raise Refusal(f"The {source}, which is to be cloned, does not exist.", "Create it.")
    # A source that waits for its clones must serve them, or each would wait for the other for ever.
    if claim.metadata.deletion_timestamp and FINALIZERS[CLAIM] not in claim.metadata.finalizers:
        raise Refusal(f"The {source}, which is to be cloned, is being deleted.", "Clone another.")
    if volume is None or not _bound_to_each_other(claim, volume):
        raise Refusal(f"The {source}, which is to be cloned, is not Bound yet.", "Its own events say why.")
    if claim.spec.storage_class_name is None:
        raise Refusal(f"The {source}, which is to be cloned, has no storageClassName.", "Clone a claim that has one.")
    if volume.spec.csi is None or volume.spec.csi.driver != options.driver:
        raise Refusal(f"The volume of {source} is not a CSI volume of {options.driver}.", "Use a class of its driver.")
    if volume.spec.volume_mode != _mode(request):
        raise Refusal(f"The {source} has the volumeMode {volume.spec.volume_mode}.", "A clone must ask for the same.")
    _check_size(request, requested_bytes(claim))
    return volume.spec.csi.volume_handle


def _bound_to_each_other(claim: Claim, volume: Volume) -> bool:
    owner = volume.spec.claim_ref
    return (
        owner is not None and owner.uid == claim.metadata.uid and claim.status.phase == volume.status.phase == "Bound"
    )


def _mode(request: VolumeRequest) -> str:
    return "Block" if request.block else "Filesystem"


def _check_size(request: VolumeRequest, needed: int) -> None:
    if request.size < needed:
        raise Refusal(
            f"The claim asks for {format_bytes(request.size)}, but {request.source} has {format_bytes(needed)}.",
            "Ask for at least that.",
        )
