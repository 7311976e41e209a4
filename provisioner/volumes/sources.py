"""What a snapshot or a claim must be before it is copied. Each check returns the driver's id of the source."""

from collections.abc import Iterable

from msgspec import field

from provisioner.errors import Refusal
from provisioner.kube.api.quantity import format_bytes, parse_bytes
from provisioner.kube.api.types import Claim, Object, Reference, Slim, Volume
from provisioner.volumes.builder import SNAPSHOT_GROUP, requested_bytes
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source, VolumeRequest

FINALIZERS = {
    CLAIM: "provisioner.storage.kubernetes.io/cloning-protection",
    SNAPSHOT: "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection",
}
_MODE_CHANGE = "snapshot.storage.kubernetes.io/allow-volume-mode-change"


class SnapshotStatus(Slim, frozen=True):
    bound_volume_snapshot_content_name: str | None = None
    ready_to_use: bool | None = None
    restore_size: str | int | None = None
    snapshot_handle: str | None = None


class Snapshot(Object, frozen=True):
    status: SnapshotStatus | None = None

    @property
    def content_name(self) -> str:
        return (self.status and self.status.bound_volume_snapshot_content_name) or ""


class ContentSpec(Slim, frozen=True):
    driver: str = ""
    source_volume_mode: str | None = None
    volume_snapshot_ref: Reference = Reference()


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


def check_grant(source: Source, namespace: str, grants: Iterable[Grant]) -> None:
    """`grants` are those of the source's namespace."""
    wanted = SNAPSHOT_GROUP if source.kind == SNAPSHOT else "", source.kind
    for spec in (grant.spec for grant in grants):
        if any((user.group, user.kind, user.namespace) == ("", CLAIM, namespace) for user in spec.users) and any(
            (target.group, target.kind) == wanted and target.name in (None, "", source.name) for target in spec.to
        ):
            return
    raise Refusal(
        f"No ReferenceGrant in namespace {source.namespace} lets claims in namespace {namespace} use {source}. "
        "Ask its owner for one."
    )


def check_snapshot(
    order: VolumeRequest, snapshot: Snapshot | None, content: Content | None, options: RequestOptions
) -> str:
    source = order.source
    if snapshot is None:
        raise Refusal(f"The {source} does not exist, or the snapshot CRDs are not installed. Create it.")
    meta, status = snapshot.metadata, snapshot.status or SnapshotStatus()
    if meta.deletion_timestamp and FINALIZERS[SNAPSHOT] not in meta.finalizers:
        raise Refusal(f"The {source} is being deleted. Restore another.")
    if content is None:
        raise Refusal(f"The {source} is not bound to a VolumeSnapshotContent yet. Check the snapshot controller.")
    owner = content.spec.volume_snapshot_ref
    if (owner.uid, owner.namespace, owner.name) != (meta.uid, meta.namespace, meta.name):
        raise Refusal(f"The content {content.metadata.name} of {source} is bound to another snapshot. Restore another.")
    if content.spec.driver != options.driver:
        raise Refusal(f"The {source} is of the driver {content.spec.driver}. Use a class of that driver.")
    if not (status.ready_to_use and content.status and content.status.snapshot_handle):
        raise Refusal(f"The {source} is not ready to use yet. Its own events say why.")
    try:
        _check_size(order, parse_bytes(str(status.restore_size or 0)))
    except ValueError as error:
        raise Refusal(f"The restoreSize of {source} cannot be read: {error}.") from None
    mode = content.spec.source_volume_mode
    permitted = content.metadata.annotations.get(_MODE_CHANGE) in ("1", "t", "T", "true", "True", "TRUE")
    if options.prevent_mode_conversion and mode not in (None, _mode(order)) and not permitted:
        raise Refusal(
            f"The {source} is of a {mode} volume, but the claim asks for {_mode(order)}. Ask for {mode}, or annotate "
            f"the VolumeSnapshotContent {content.metadata.name} with {_MODE_CHANGE}=true."
        )
    return content.status.snapshot_handle


def check_clone(order: VolumeRequest, claim: Claim | None, volume: Volume | None, options: RequestOptions) -> str:
    source = order.source
    if claim is None:
        raise Refusal(f"The {source}, which is to be cloned, does not exist. Create it.")
    if claim.metadata.deletion_timestamp:
        raise Refusal(f"The {source}, which is to be cloned, is being deleted. Clone another.")
    owner = volume and volume.spec.claim_ref
    if not (
        volume and owner and owner.uid == claim.metadata.uid and claim.status.phase == volume.status.phase == "Bound"
    ):
        raise Refusal(f"The {source}, which is to be cloned, is not Bound yet. Its own events say why.")
    if claim.spec.storage_class_name is None:
        raise Refusal(f"The {source}, which is to be cloned, has no storageClassName. Clone a claim that has one.")
    if volume.spec.csi is None or volume.spec.csi.driver != options.driver:
        raise Refusal(f"The volume of {source} is not a CSI volume of {options.driver}. Use a class of its driver.")
    if volume.spec.volume_mode != _mode(order):
        raise Refusal(f"The {source} has the volumeMode {volume.spec.volume_mode}. A clone must ask for the same.")
    _check_size(order, requested_bytes(claim))
    return volume.spec.csi.volume_handle


def _mode(order: VolumeRequest) -> str:
    return "Block" if order.block else "Filesystem"


def _check_size(order: VolumeRequest, needed: int) -> None:
    if order.size < needed:
        asked, has = format_bytes(order.size), format_bytes(needed)
        raise Refusal(f"The claim asks for {asked}, but {order.source} has {has}. Ask for at least that.")
