"""The fields that the API server does not let change. A test holds this table to a real one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from provisioner.diagnose.plan.documents import at, mappings_at
from provisioner.diagnose.reports import Json
from provisioner.diagnose.state.cluster_state import Manifest
from provisioner.diagnose.state.trees import STRING_MAPS
from provisioner.kube.api.quantity import format_bytes, size_of
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE


class Field(NamedTuple):
    path: str
    default: Any = None
    set_once: bool = False  # Whether it may be given a value for as long as it has none.


VOLUME_SOURCES = (
    *("awsElasticBlockStore", "azureDisk", "azureFile", "cephfs", "cinder", "csi", "fc", "flexVolume", "flocker"),
    *("gcePersistentDisk", "glusterfs", "hostPath", "iscsi", "local", "nfs", "photonPersistentDisk", "portworxVolume"),
    *("quobyte", "rbd", "scaleIO", "storageos", "vsphereVolume"),
)
IMMUTABLE = {
    "StatefulSet": (
        *map(Field, ("spec.selector", "spec.serviceName", "spec.volumeClaimTemplates")),
        Field("spec.podManagementPolicy", "OrderedReady"),
    ),
    "Deployment": (Field("spec.selector"),),
    "DaemonSet": (Field("spec.selector"),),
    "PersistentVolumeClaim": (
        *map(Field, ("spec.accessModes", "spec.selector", "spec.dataSource", "spec.dataSourceRef")),
        Field("spec.resources.limits"),
        Field("spec.volumeMode", "Filesystem"),
        Field("spec.storageClassName", set_once=True),
        Field("spec.volumeName", set_once=True),
    ),
    "PersistentVolume": (
        *(Field(f"spec.{source}") for source in VOLUME_SOURCES),
        Field("spec.volumeMode", "Filesystem"),
        Field("spec.nodeAffinity", set_once=True),
    ),
    "StorageClass": (
        *map(Field, ("provisioner", "parameters")),
        Field("reclaimPolicy", "Delete"),
        Field("volumeBindingMode", "Immediate"),
    ),
    "VolumeAttributesClass": (Field("driverName"), Field("parameters")),
    "CSIDriver": (Field("spec.attachRequired", True), Field("spec.volumeLifecycleModes", ["Persistent"])),
    "VolumeSnapshot": (Field("spec.source"),),
    "VolumeSnapshotContent": (Field("spec.source"),),
}
# The cluster fills in much of these. A field that their manifest leaves out stays, unless kubectl applied it before.
_FILLED_IN = ("PersistentVolumeClaim", "PersistentVolume")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_SET_BY_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "managedFields")
_MAY_BE_ADDED = "spec.csi.controllerExpandSecretRef"
_MAY_BE_RENAMED = {(BETA_ZONE, ZONE), (BETA_REGION, REGION)}
_MAY_HOLD_PASSWORDS = (".volumeAttributes", ".options")


class Change(NamedTuple):
    """Of one value, such as `parameters.type`. None stands for a value that is not set."""

    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        is_plain = not any(isinstance(value, dict) for value in (self.old, self.new))
        if is_plain and not any(name in self.path for name in _MAY_HOLD_PASSWORDS):
            return f"{self.path} from {_shown(self.old)} to {_shown(self.new)}"
        return self.path


def patch_for(manifest: Manifest) -> Json:
    """The merge patch that does what applying the manifest would. Without a stored object, that is its whole body."""
    wanted = _without_nulls(manifest.document)
    wanted.pop("status", None)
    wanted["metadata"] = {name: value for name, value in wanted["metadata"].items() if name not in _SET_BY_SERVER}
    if manifest.stored is not None:
        wanted = _with_removals(wanted, _given_before(manifest.kind, manifest.stored))
    for name in ("strategy", "updateStrategy"):
        if manifest.existing and at(wanted, f"spec.{name}.type") in ("Recreate", "OnDelete"):
            wanted["spec"][name].setdefault("rollingUpdate", None)
    return dict(wanted)


def updated(manifest: Manifest) -> Json:
    """The object as it would be stored."""
    return dict(_merged(manifest.stored, patch_for(manifest)))


def changes(kind: str, old: Json, new: Json) -> list[Change]:
    """Those that the API server refuses."""
    found: list[Change] = []
    for field in IMMUTABLE.get(kind, ()):
        before, after = _value_of(field, old), _value_of(field, new)
        if before is not None or not field.set_once:
            found += _differences(field.path, before, after)
    return [change for change in found if not _is_allowed(change)]


def _is_allowed(change: Change) -> bool:
    if change.path.startswith("spec.nodeAffinity") and change.path.endswith(".key"):
        return (change.old, change.new) in _MAY_BE_RENAMED
    return change.path == _MAY_BE_ADDED and change.old is None


def _given_before(kind: str, stored: Json) -> Json:
    """What an earlier manifest is known, or has to be assumed, to have said."""
    given: Json = {}
    with suppress(msgspec.DecodeError):
        given = msgspec.json.decode((at(stored, "metadata.annotations") or {}).get(_LAST_APPLIED, ""), type=Json)
    for field in () if kind in _FILLED_IN else IMMUTABLE.get(kind, ()):
        tree = at(stored, field.path)
        for step in reversed(field.path.split(".")):
            tree = {step: tree}
        given = _merged(given, tree)
    return {name: value for name, value in given.items() if name not in ("apiVersion", "kind", "metadata", "status")}


def _with_removals(wanted: Any, given_before: Any) -> Any:
    if not (isinstance(wanted, dict) and isinstance(given_before, dict)):
        return wanted
    kept = {name: _with_removals(value, given_before.get(name)) for name, value in wanted.items()}
    return dict.fromkeys(given_before) | kept


def _merged(tree: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    tree = tree if isinstance(tree, dict) else {}
    merged = tree | {name: _merged(tree.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in merged.items() if value is not None}


def _without_nulls(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _without_nulls(value) for name, value in tree.items() if value is not None}
    return [_without_nulls(item) for item in tree] if isinstance(tree, list) else tree


def _value_of(field: Field, document: Json) -> Any:
    value = at(document, field.path)
    if field.path == "spec.volumeClaimTemplates":
        value = [_template(template) for template in mappings_at(document, field.path)]
    return _canonical(field.default if value in (None, "") and field.default else value, field.path.rpartition(".")[2])


def _template(template: Json) -> Json:
    return {"metadata": template.get("metadata"), "spec": _merged({"volumeMode": "Filesystem"}, template.get("spec"))}


def _canonical(value: Any, name: str) -> Any:
    """The same for all spellings of one meaning, and None for an empty value that is as good as none."""
    if isinstance(value, dict):
        if name in STRING_MAPS:
            return {key: "" if text is None else text for key, text in value.items()} or None
        fields = {key: _canonical(inner, key) for key, inner in value.items()}
        return {key: inner for key, inner in fields.items() if inner is not None} or None
    if isinstance(value, list):
        return [_canonical(item, "") for item in value] or None
    if name == "storage" and value is not None:
        return format_bytes(size_of(value))
    return value if name in ("storageClassName", "attachRequired") else value or None


def _differences(path: str, old: Any, new: Any) -> Iterator[Change]:
    if old == new:
        return
    is_string_map = path.rpartition(".")[2] in STRING_MAPS and all(isinstance(one or {}, dict) for one in (old, new))
    if is_string_map or (isinstance(old, dict) and isinstance(new, dict)):
        old, new = old or {}, new or {}
        for name in old | new:
            yield from _differences(f"{path}.{name}", old.get(name), new.get(name))
    elif _are_mappings(old) and _are_mappings(new) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}[{number}]", before, after)
    else:
        yield Change(path, old, new)


def _are_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    if _are_mappings(value):
        return f"a list of {len(value)}"
    return (value if value and isinstance(value, str) else msgspec.json.encode(value).decode())[:100]
