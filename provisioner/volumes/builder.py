"""From a claim and its class to a VolumeRequest, as far as that needs no other object. preparation.py completes it."""

from collections.abc import Mapping

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.quantity import MAX_BYTES, parse_bytes
from provisioner.kube.api.types import Claim, StorageClass
from provisioner.sharing import shared
from provisioner.topology import intree
from provisioner.topology.requirement import Placement
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.parameters import PREFIX, read_parameters, resolve_secret
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source, VolumeRequest

SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
MAX_PASSED_BYTES = 4096  # The CSI specification's limit for a map.
_Mode = pb.VolumeCapability.AccessMode
_ACCESS_MODES = {
    "ReadWriteOnce": _Mode.SINGLE_NODE_WRITER,
    "ReadWriteOncePod": _Mode.SINGLE_NODE_WRITER,
    "ReadOnlyMany": _Mode.MULTI_NODE_READER_ONLY,
    "ReadWriteMany": _Mode.MULTI_NODE_MULTI_WRITER,
}
# For a driver with the capability SINGLE_NODE_MULTI_WRITER.
_MULTI_WRITER_ACCESS_MODES = _ACCESS_MODES | {
    "ReadWriteOnce": _Mode.SINGLE_NODE_MULTI_WRITER,
    "ReadWriteOncePod": _Mode.SINGLE_NODE_SINGLE_WRITER,
}


def serves(driver: str, provisioner: str) -> bool:
    """Whether a class's provisioner is the driver, or the in-tree plugin that it replaced."""
    return provisioner == driver or ((plugin := intree.plugin_for(driver)) is not None and provisioner == plugin.name)


def as_csi(storage_class: StorageClass, driver: str) -> StorageClass:
    plugin = intree.plugin_for(driver)
    if plugin and storage_class.provisioner == plugin.name:
        return plugin.translate_class(storage_class)
    return storage_class


def placement(claim: Claim, storage_class: StorageClass) -> Placement:
    return Placement(
        claim.metadata.name, storage_class.metadata.name, storage_class.allowed_topologies, claim.selected_node
    )


def source_of(claim: Claim) -> Source | None:
    given = claim.spec.data_source or claim.spec.data_source_ref
    return Source(given.kind, given.namespace or claim.metadata.namespace, given.name) if given else None


def belongs_to_populator(claim: Claim) -> bool:
    source = source_of(claim)
    return source is not None and source.kind not in (SNAPSHOT, CLAIM)


def requested_bytes(claim: Claim) -> int:
    text = str(claim.spec.resources.requests.get("storage", "0"))
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise Refusal(f"The claim's size cannot be read: {error}.", "Write it as a quantity, such as 10Gi.") from None
    if not 0 <= size <= MAX_BYTES:
        raise Refusal(f"The claim asks for {text}, which is past the 8 EiB that CSI can express.", "Ask for less.")
    return size


def build_request(claim: Claim, storage_class: StorageClass, options: RequestOptions) -> VolumeRequest:
    """Takes the class `as_csi`. The source's handle and the mutable parameters are still to be filled in."""
    if claim.spec.selector and any(claim.spec.selector.values()):  # An empty selector asks for nothing.
        raise Refusal("A claim with a selector can bind only to a PV that exists.", "Create it again without one.")
    source = _checked_source(claim, storage_class, options)
    attributes_class = options.attributes_classes and claim.spec.volume_attributes_class_name
    _need(options, "CREATE_DELETE_VOLUME", "make volumes", "Create its PVs by hand")
    if attributes_class:
        _need(options, "MODIFY_VOLUME", "apply a VolumeAttributesClass", "Remove volumeAttributesClassName")
    if unknown := [mode for mode in claim.spec.access_modes if mode not in _ACCESS_MODES]:
        raise Refusal(f"The access mode {unknown[0]} is unknown.", f"Use one of {', '.join(_ACCESS_MODES)}.")
    reference = claim.reference
    name = options.naming.name(reference)
    given = read_parameters(storage_class)
    size = requested_bytes(claim)
    secrets = {use: resolve_secret(template, use, name, claim.metadata) for use, template in given.secrets.items()}
    block = claim.spec.volume_mode == "Block"
    csi_modes = _MULTI_WRITER_ACCESS_MODES if "SINGLE_NODE_MULTI_WRITER" in options.capabilities else _ACCESS_MODES
    return VolumeRequest(
        name=name,
        claim=reference,
        class_name=storage_class.metadata.name,
        class_uid=storage_class.metadata.uid,
        provisioner=storage_class.provisioner,
        reclaim_policy=storage_class.reclaim_policy,
        size=size,
        access_modes=claim.spec.access_modes,
        csi_access_modes=shared(tuple(csi_modes[mode] for mode in claim.spec.access_modes)),
        block=block,
        read_only=options.publish_read_only and claim.spec.access_modes == ("ReadOnlyMany",),
        fs_type="" if block else given.fs_type or options.default_fs_type,
        mount_options=storage_class.mount_options,
        parameters=shared(given.for_driver | _claim_parameters(claim, name, options)),
        attributes_class=attributes_class or "",
        mutable_parameters=shared({}),
        source=source,
        secrets=shared(secrets),
        node=claim.selected_node,
        topology=options.topology,
    )


def _need(options: RequestOptions, capability: str, to: str, remedy: str) -> None:
    if capability not in options.capabilities:
        raise Refusal(f"The driver {options.driver} cannot {to}: it lacks the capability {capability}.", f"{remedy}.")


def _checked_source(claim: Claim, storage_class: StorageClass, options: RequestOptions) -> Source | None:
    given = claim.spec.data_source or claim.spec.data_source_ref
    source = source_of(claim)
    if given is None or source is None:
        return None
    group = SNAPSHOT_GROUP if source.kind == SNAPSHOT else ""
    if (given.api_group or "") != group:
        raise Refusal(
            f"A data source of kind {source.kind} must have the apiGroup {group!r}.", "Create the claim again."
        )
    if given.namespace and not options.cross_namespace:
        raise Refusal(
            "The claim's dataSourceRef names a namespace.",
            "Run the sidecar with --feature-gates=CrossNamespaceVolumeDataSource=true, or leave the namespace out.",
        )
    plugin = intree.plugin_for(options.driver)
    if plugin and storage_class.provisioner == plugin.name and not plugin.copies:
        raise Refusal(
            f"Class {storage_class.metadata.name} names the in-tree plugin {plugin.name}, which can neither restore "
            "nor clone.",
            f"Use a class whose provisioner is {options.driver}.",
        )
    if source.kind == SNAPSHOT:
        _need(options, "CREATE_DELETE_SNAPSHOT", "restore snapshots", "Create the claim without a data source")
    else:
        _need(options, "CLONE_VOLUME", "clone volumes", "Restore a snapshot, or copy the data")
    return source


def _claim_parameters(claim: Claim, volume_name: str, options: RequestOptions) -> dict[str, str]:
    """All under the reserved prefix, where no class can have a parameter for the claim's owner to replace."""
    meta = claim.metadata
    passed = _chosen("annotations", meta.annotations, options.annotation_prefixes)
    passed |= _chosen("labels", meta.labels, options.label_prefixes)
    if (size := sum(len(key) + len(value.encode()) for key, value in passed.items())) > MAX_PASSED_BYTES:
        raise Refusal(
            f"The annotations and labels that are passed to the driver take {size:,} bytes; "
            f"the limit is {MAX_PASSED_BYTES:,}.",
            "Shorten them.",
        )
    if options.extra_metadata:
        names = {"pvc/name": meta.name, "pvc/namespace": meta.namespace, "pv/name": volume_name}
        passed |= {PREFIX + key: value for key, value in names.items()}
    return passed


def _chosen(section: str, given: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    return {f"{PREFIX}pvc/{section}/{key}": value for key, value in given.items() if key.startswith(prefixes)}
