"""Manifests, and whether the API server takes them. One test gives them to plan's table, and one to a real server."""

import json
from typing import NamedTuple

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, ZONE, named
from tests.unit.diagnose.scenes import BETA_ZONE, REQUIRED, deployment, in_place, volume

CLASSES = [objects.storage_class("fixed"), objects.storage_class("growing", allowVolumeExpansion=True)]
SNAPSHOT = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}
SIZE = "spec/resources/requests/storage"
TEMPLATE = "spec/volumeClaimTemplates/0"
MOUNT = "spec/containers/0/volumeMounts/0"


class Case(NamedTuple):
    existing: dict | None
    manifest: dict
    refused: bool


def edited(obj, edits):
    """`edits` has values by paths such as spec/volumes/0/name. None removes a field."""
    obj = json.loads(json.dumps(obj))
    for path, value in edits.items():
        *steps, last = (int(step) if step.isdecimal() else step for step in path.split("/"))
        inner = obj
        for step in steps:
            inner = inner[step] if isinstance(step, int) else inner.setdefault(step, {})
        if value is None:
            inner.pop(last, None)
        else:
            inner[last] = value
    return obj


def bound_claim(class_name, size="10Gi", has="10Gi"):
    status = {"phase": "Bound", "capacity": {"storage": has}}
    return objects.claim("x", class_name, size=size, volumeName="disk") | {"status": status}


CLAIM = objects.claim("x", "growing", size="10Gi")
BOUND = bound_claim("growing")
APPLIED = edited(
    BOUND, {"metadata/annotations": {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(BOUND)}}
)
PV = volume("x", in_place(ZONE, "a"))
NFS = volume("x", driver=None, nfs={"server": "old", "path": "/export"})
CLASS = objects.storage_class("x", parameters={"tier": "silver", "iops": "100"}, reclaimPolicy="Retain")
SET = edited(objects.stateful_set("x", "growing", 1), {"spec/serviceName": "x"})
WEB = deployment("x", 1, ["data"])
POD = objects.pod("x", ["data"])
CSI_DRIVER = named("CSIDriver", "x", spec={"attachRequired": False})
OTHER_LABELS = {"spec/selector/matchLabels/app": "y", "spec/template/metadata/labels/app": "y"}

REFUSED_UPDATES = [
    (SET, {f"{TEMPLATE}/{SIZE}": "2Gi"}),
    (SET, {f"{TEMPLATE}/metadata/labels": {"chart": "2"}}),
    (SET, {f"{TEMPLATE}/spec/storageClassName": None}),
    (SET, {"spec/volumeClaimTemplates": None}),
    (SET, {"spec/serviceName": "y"}),
    (SET, {"spec/podManagementPolicy": None}),
    (SET, OTHER_LABELS),
    (WEB, OTHER_LABELS),
    (BOUND, {"spec/storageClassName": "fixed"}),
    (BOUND, {"spec/accessModes": ["ReadWriteMany"]}),
    (BOUND, {"spec/volumeMode": "Block"}),
    (BOUND, {"spec/volumeName": ""}),
    (BOUND, {"spec/dataSource": SNAPSHOT}),
    (BOUND, {"spec/selector": {"matchLabels": {"a": "b"}}}),
    (BOUND, {"metadata/annotations": {"volume.beta.kubernetes.io/storage-class": "fixed"}}),
    (BOUND, {SIZE: "4Gi"}),
    (APPLIED, {"spec/volumeName": None, "metadata/annotations": None}),
    (bound_claim("fixed"), {SIZE: "20Gi"}),
    (bound_claim(""), {SIZE: "20Gi"}),
    (CLAIM, {SIZE: "20Gi"}),
    (PV, {"spec/csi/volumeHandle": "other"}),
    (PV, {"spec/csi/volumeAttributes": {"a": "b"}}),
    (PV, {"spec/nodeAffinity/required": in_place(ZONE, "b")}),
    (PV, {"spec/volumeMode": "Block"}),
    (NFS, {"spec/nfs/server": "new"}),
    (NFS, {"spec/nfs": None, "spec/csi": {"driver": DRIVER, "volumeHandle": "h"}}),
    (CLASS, {"parameters/tier": "gold"}),
    (CLASS, {"parameters/iops": None}),
    (CLASS, {"provisioner": "other.example.com"}),
    (CLASS, {"reclaimPolicy": None}),
    (CLASS, {"volumeBindingMode": "Immediate"}),
    (CSI_DRIVER, {"spec/attachRequired": None}),
    (CSI_DRIVER, {"spec/volumeLifecycleModes": ["Persistent", "Ephemeral"]}),
    (POD, {"spec/volumes/0/persistentVolumeClaim/claimName": "other"}),
    (POD, {"spec/nodeSelector": {"a": "b"}}),
    (POD, {f"spec/affinity/nodeAffinity/{REQUIRED}": in_place(ZONE, "a")}),
]
ACCEPTED_UPDATES = [
    *((obj, {}) for obj in (SET, WEB, BOUND, PV, NFS, CLASS, CSI_DRIVER, POD)),
    (SET, {"spec/replicas": 3, "spec/template/spec/containers/0/image": "newer"}),
    (SET, {f"{TEMPLATE}/{SIZE}": "1024Mi", f"{TEMPLATE}/spec/volumeMode": "Filesystem"}),
    (SET, {f"{TEMPLATE}/metadata/annotations": {}, f"{TEMPLATE}/kind": "PersistentVolumeClaim"}),
    (WEB, {"spec/strategy": {"type": "Recreate"}}),
    (WEB, {"spec/template/spec/volumes": [{"name": "v0", "emptyDir": {}}]}),
    (BOUND, {SIZE: "20Gi"}),
    (BOUND, {"spec/volumeName": None, "spec/storageClassName": None}),
    (bound_claim("growing", "50Gi"), {SIZE: "20Gi"}),
    (CLAIM, {"spec/volumeName": "disk"}),
    (edited(CLAIM, {"spec/storageClassName": None}), {"spec/storageClassName": "fixed"}),
    (PV, {"spec/nodeAffinity": None, "spec/capacity/storage": "2Gi", "spec/mountOptions": ["ro"]}),
    (PV, {"spec/csi/controllerExpandSecretRef": {"name": "a", "namespace": "b"}}),
    (volume("x", in_place(BETA_ZONE, "a")), {"spec/nodeAffinity/required": in_place(ZONE, "a")}),
    (NFS, {"spec/nodeAffinity/required": in_place(ZONE, "a"), "spec/nfs/readOnly": False}),
    (CLASS, {"allowVolumeExpansion": True, "mountOptions": ["ro"]}),
    (CSI_DRIVER, {"spec/storageCapacity": True, "spec/volumeLifecycleModes": ["Persistent"]}),
]
REFUSED_CREATIONS = [
    (CLAIM, {"spec/accessModes": None}),
    (CLAIM, {"spec/accessModes": ["RWO"]}),
    (CLAIM, {"spec/accessModes": ["ReadWriteOnce", "ReadWriteOncePod"]}),
    (CLAIM, {SIZE: "0"}),
    (CLAIM, {SIZE: None}),
    (CLAIM, {"spec/volumeMode": "block"}),
    (CLAIM, {"spec/storageClassName": "Fast_SSD"}),
    (CLAIM, {"spec/dataSourceRef": {"kind": "VolumeSnapshot", "name": "nightly"}}),
    (CLAIM, {"spec/dataSource": SNAPSHOT, "spec/dataSourceRef": SNAPSHOT | {"name": "other"}}),
    (CLAIM, {"metadata/labels": {"chart": "a+b"}}),
    (PV, {"spec/capacity": None}),
    (PV, {"spec/csi": None}),
    (PV, {"spec/csi/volumeHandle": None}),
    (PV, {"spec/persistentVolumeReclaimPolicy": "retain"}),
    (PV, {"spec/nodeAffinity": {"required": {}}}),
    (NFS, {"spec/nfs/path": "export"}),
    (NFS, {"spec/nfs": None, "spec/local": {"path": "/mnt"}}),
    (CLASS, {"provisioner": None}),
    (CLASS, {"reclaimPolicy": "Recycle"}),
    (CLASS, {"parameters/encrypted": True}),
    (CLASS, {"allowedTopologies": [{"matchLabelExpressions": [{"key": ZONE, "values": []}]}]}),
    (CLASS, {"apiVersion": "storage.k8s.io/v1beta1"}),
    (CSI_DRIVER, {"spec/fsGroupPolicy": "file"}),
    (CSI_DRIVER, {"spec/volumeLifecycleModes": ["Inline"]}),
    (WEB, {"spec/selector/matchLabels/app": "y"}),
    (WEB, {"spec/selector": None}),
    (WEB, {"spec/strategy": {"type": "Recreate", "rollingUpdate": {"maxSurge": 1}}}),
    (POD, {f"{MOUNT}/mountPath": None}),
    (WEB, {f"spec/template/{MOUNT}/name": "typo"}),
    (POD, {f"{MOUNT}/subPath": "/abs"}),
    (POD, {"spec/volumes/0/emptyDir": {}}),
    (POD, {"spec/volumes/0/persistentVolumeClaim": {}}),
    (POD, {"spec/volumes/0/name": "My_Data", f"{MOUNT}/name": "My_Data"}),
    (POD, {"spec/containers/0/volumeDevices": [{"name": "v0", "devicePath": "/dev/x"}]}),
    (POD, {"spec/volumes": [{"name": "v0", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]}),
    (objects.pod("x", ["a", "b"]), {"spec/containers/0/volumeMounts/1/mountPath": "/data/0"}),
]
ACCEPTED_CREATIONS = [
    *((obj, {}) for obj in (SET, WEB, CLAIM, PV, NFS, CLASS, CSI_DRIVER, POD)),
    (CLAIM, {"spec/dataSource": SNAPSHOT, "spec/accessModes": ["ReadWriteOncePod"]}),
    (CLAIM, {"spec/dataSource": {"kind": "PersistentVolumeClaim", "name": "origin"}}),
]


def _cases():
    groups = {
        "refused-update": REFUSED_UPDATES,
        "accepted-update": ACCEPTED_UPDATES,
        "refused-creation": REFUSED_CREATIONS,
        "accepted-creation": ACCEPTED_CREATIONS,
    }
    for group, rows in groups.items():
        for number, (obj, edits) in enumerate(rows):
            name = f"{group}-{number}"
            obj = edited(obj, {"metadata/name": name})
            manifest = edited(obj, edits | {"status": None})
            yield name, Case(obj if group.endswith("update") else None, manifest, group.startswith("refused"))


CASES = dict(_cases())
REFUSED = {name: case.refused for name, case in CASES.items()}


def refusals(report):
    return {one["name"]: not one["ok"] for one in report["objects"] if one["name"] in CASES}
