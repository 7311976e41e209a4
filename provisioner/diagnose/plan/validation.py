"""What the API server requires of the fields that concern storage. A test holds these rules to a real one."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from provisioner.diagnose.plan.documents import at, containers_of, mappings_at, pod_spec_path
from provisioner.diagnose.plan.immutable import VOLUME_SOURCES
from provisioner.diagnose.reports import Json
from provisioner.diagnose.state.cluster_state import Manifest
from provisioner.diagnose.state.kinds import KINDS, WORKLOADS
from provisioner.diagnose.state.trees import STRING_MAPS
from provisioner.kube.api.names import is_dns_label, is_dns_subdomain, is_label_key, is_label_value
from provisioner.kube.api.quantity import size_of
from provisioner.kube.api.selectors import matches

Faults = Iterator[str]  # Each is a clause that names the field and says what belongs there.

SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
_ACCESS_MODES = ("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod")
_NAME_RULE = "lower-case letters, digits and -"
# Clusters still serve these in a beta version, or by a CustomResourceDefinition with versions of its own.
_OF_SEVERAL_VERSIONS = ("VolumeAttributesClass", "VolumeSnapshot", "VolumeSnapshotContent")


def faults_in(manifest: Manifest, document: Json) -> list[str]:
    """`document` is the object as it would be stored."""
    found = [*_in_identity(manifest), *_unquoted(document, "")]
    if check := _BY_KIND.get(manifest.kind):
        found += check(document)
    if manifest.kind != "StatefulSet":
        found += _in_pods(manifest, document)
    if manifest.kind in WORKLOADS:
        selector, labels = manifest.obj.spec.selector, manifest.obj.spec.template.metadata.labels
        if not matches(selector, labels):
            found.append("spec.selector must match spec.template.metadata.labels")
    return list(dict.fromkeys(found))


def faults_in_pods_of(stateful_set: Manifest) -> list[str]:
    """The API server takes the StatefulSet, and refuses the pods that its controller then makes."""
    return list(_in_pods(stateful_set, stateful_set.document))


def is_dropped(claim_spec: Any) -> bool:
    """Whether the API server drops the dataSource without a word, as it does all but a claim and a snapshot."""
    source = at(claim_spec, "dataSource")
    if not source or at(claim_spec, "dataSourceRef"):
        return False
    named = (at(source, "apiGroup") or "", at(source, "kind"))
    return named not in (("", "PersistentVolumeClaim"), (SNAPSHOT_GROUP, "VolumeSnapshot"))


def _in_identity(manifest: Manifest) -> Faults:
    resource, _, namespaced = KINDS[manifest.kind]
    version = manifest.document.get("apiVersion") or resource.api_version
    if version != resource.api_version and manifest.kind not in _OF_SEVERAL_VERSIONS:
        yield f"apiVersion must be {resource.api_version}"
    is_name = is_dns_label if manifest.kind == "StatefulSet" else is_dns_subdomain
    if manifest.name and manifest.kind != "CSIDriver" and not is_name(manifest.name):
        yield f"metadata.name is too long, or has more than {_NAME_RULE}"
    if namespaced and not is_dns_label(manifest.namespace):
        yield f"metadata.namespace is too long, or has more than {_NAME_RULE}"
    for key, value in manifest.obj.metadata.labels.items():
        if not (is_label_key(key) and is_label_value(value)):
            yield f"the label {key[:100]} needs a key and a value of at most 63 letters, digits, -, _ and ."


def _unquoted(tree: Any, path: str) -> Faults:
    if isinstance(tree, list):
        for number, item in enumerate(tree):
            yield from _unquoted(item, f"{path}[{number}]")
    elif isinstance(tree, dict):
        for name, value in tree.items():
            if path.rpartition(".")[2] not in STRING_MAPS:
                yield from _unquoted(value, f"{path}.{name}" if path else name)
            elif isinstance(value, int | float):
                yield f"{path}.{name} must be text, so put its value in quotes"


def _one_of(tree: Any, path: str, *choices: str, prefix: str = "") -> Faults:
    if at(tree, path) not in (None, *choices):
        yield f"{prefix}{path} must be {' or '.join(choices)}"


def _required(tree: Any, *paths: str, prefix: str = "") -> Faults:
    return (f"{prefix}{path} is required" for path in paths if not at(tree, path))


def _in_claim_or_volume(spec: Any, size_path: str, prefix: str) -> Faults:
    modes = at(spec, "accessModes") or []
    if not modes or any(mode not in _ACCESS_MODES for mode in modes):
        yield f"{prefix}accessModes needs one or more of {', '.join(_ACCESS_MODES)}"
    elif "ReadWriteOncePod" in modes and len(set(modes)) > 1:
        yield f"{prefix}accessModes may have ReadWriteOncePod only alone"
    if size_of(at(spec, size_path)) <= 0:
        yield f"{prefix}{size_path} must be a size greater than zero"
    yield from _one_of(spec, "volumeMode", "Filesystem", "Block", prefix=prefix)
    for name in ("storageClassName", "volumeAttributesClassName"):
        if (value := at(spec, name)) and not (isinstance(value, str) and is_dns_subdomain(value)):
            yield f"{prefix}{name} must be a name of {_NAME_RULE}"


def _in_claim(spec: Any, prefix: str = "spec.") -> Faults:
    yield from _in_claim_or_volume(spec, "resources.requests.storage", prefix)
    sources = {name: at(spec, name) for name in ("dataSource", "dataSourceRef") if at(spec, name)}
    if is_dropped(spec):
        return
    for name, source in sources.items():
        yield from _required(source, "kind", "name", prefix=f"{prefix}{name}.")
        if source.get("kind") != "PersistentVolumeClaim" and not source.get("apiGroup"):
            yield f"{prefix}{name}.apiGroup is required, and for a VolumeSnapshot it is {SNAPSHOT_GROUP}"
    if len({(one.get("apiGroup") or "", one.get("kind"), one.get("name")) for one in sources.values()}) > 1:
        yield f"{prefix}dataSource and dataSourceRef must name the same object"


def _in_volume(volume: Json) -> Faults:
    spec = volume.get("spec")
    yield from _in_claim_or_volume(spec, "capacity.storage", "spec.")
    yield from _one_of(volume, "spec.persistentVolumeReclaimPolicy", "Retain", "Delete", "Recycle")
    sources = [source for source in VOLUME_SOURCES if at(spec, source) is not None]
    if len(sources) != 1:
        yield f"spec needs exactly one source, such as csi or nfs, and has {' and '.join(sources) or 'none'}"
    needs = {
        "csi": ("spec.csi.driver", "spec.csi.volumeHandle"),
        "nfs": ("spec.nfs.server", "spec.nfs.path"),
        "local": ("spec.local.path", "spec.nodeAffinity"),
        "hostPath": ("spec.hostPath.path",),
    }
    yield from _required(volume, *(path for source in sources for path in needs.get(source, ())))
    if (path := at(spec, "nfs.path")) and not str(path).startswith("/"):
        yield "spec.nfs.path must be an absolute path"
    if at(spec, "nodeAffinity") is not None:
        yield from _required(volume, "spec.nodeAffinity.required.nodeSelectorTerms")


def _in_class(storage_class: Json) -> Faults:
    yield from _required(storage_class, "provisioner")
    yield from _one_of(storage_class, "reclaimPolicy", "Delete", "Retain")
    for term in mappings_at(storage_class, "allowedTopologies"):
        expressions = mappings_at(term, "matchLabelExpressions")
        if any(not one.get("values") for one in expressions) or _repeated(expressions, "key"):
            yield "a term of allowedTopologies must name each key once, with at least one value"


def _in_driver(driver: Json) -> Faults:
    yield from _one_of(driver, "spec.fsGroupPolicy", "None", "File", "ReadWriteOnceWithFSType")
    if any(mode not in ("Persistent", "Ephemeral") for mode in at(driver, "spec.volumeLifecycleModes") or ()):
        yield "spec.volumeLifecycleModes may have only Persistent and Ephemeral"


def _in_snapshot(snapshot: Json) -> Faults:
    sources = ("persistentVolumeClaimName", "volumeSnapshotContentName")
    if sum(at(snapshot, f"spec.source.{name}") is not None for name in sources) != 1:
        yield f"spec.source needs exactly one of {' and '.join(sources)}"


def _in_deployment(deployment: Json) -> Faults:
    if at(deployment, "spec.strategy.type") == "Recreate" and at(deployment, "spec.strategy.rollingUpdate") is not None:
        yield "spec.strategy.rollingUpdate may not be given with the type Recreate"


def _in_pods(manifest: Manifest, document: Json) -> Faults:
    path = pod_spec_path(manifest.kind)
    spec = at(document, path) if path else None
    volumes = mappings_at(spec, "volumes")
    for name in _repeated(volumes, "name"):
        yield f"two volumes have the name {name}"
    for volume in volumes:
        yield from _in_pod_volume(volume)
    templates = [str(at(one, "metadata.name")) for one in mappings_at(document, "spec.volumeClaimTemplates")]
    names = [*templates, *(str(volume.get("name")) for volume in volumes)]
    for name in names:
        if not is_dns_label(name):
            yield f"the volume's name {name[:100]} is too long, or has more than {_NAME_RULE}"
    claims = [*templates, *(one.get("name") for one in volumes if one.keys() & {"persistentVolumeClaim", "ephemeral"})]
    for container in containers_of(spec):
        yield from _in_container(container, names, claims)


def _in_pod_volume(volume: Json) -> Faults:
    prefix = f"in volume {volume.get('name')}, "
    if len(sources := [name for name, value in volume.items() if name != "name" and value is not None]) > 1:
        yield f"{prefix}only one of {' and '.join(sources)} may be given"
    if "persistentVolumeClaim" in sources:
        yield from _required(volume, "persistentVolumeClaim.claimName", prefix=prefix)
    if "ephemeral" in sources:
        path = "ephemeral.volumeClaimTemplate.spec"
        yield from _in_claim(at(volume, path), f"{prefix}{path}.")


def _in_container(container: Json, volumes: list[str], claims: list[Any]) -> Faults:
    prefix = f"in container {container.get('name')}, "
    mounts = mappings_at(container, "volumeMounts")
    for mount in mounts:
        yield from _required(mount, "mountPath", prefix=f"{prefix}each volumeMount's ")
        if mount.get("name") not in volumes:
            yield f"{prefix}volumeMounts names {mount.get('name')}, which is not among the volumes"
        if (inner := str(mount.get("subPath") or "")).startswith("/") or ".." in inner.split("/"):
            yield f"{prefix}a subPath must be a relative path without .."
    for path in _repeated(mounts, "mountPath"):
        yield f"{prefix}two volumeMounts have the mountPath {path}"
    for device in mappings_at(container, "volumeDevices"):
        if device.get("name") not in claims:
            yield f"{prefix}volumeDevices names {device.get('name')}, which is not a claim's volume"
        elif any(mount.get("name") == device.get("name") for mount in mounts):
            yield f"{prefix}{device.get('name')} may be in only one of volumeMounts and volumeDevices"


def _repeated(items: list[Json], field: str) -> list[str]:
    return [value for value, count in Counter(str(item.get(field)) for item in items).items() if count > 1]


_BY_KIND: dict[str, Callable[[Json], Faults]] = {
    "PersistentVolumeClaim": lambda claim: _in_claim(claim.get("spec")),
    "PersistentVolume": _in_volume,
    "StorageClass": _in_class,
    "CSIDriver": _in_driver,
    "VolumeSnapshot": _in_snapshot,
    "Deployment": _in_deployment,
    "VolumeAttributesClass": lambda attributes: _required(attributes, "driverName", "parameters"),
}
