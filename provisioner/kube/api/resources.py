"""Where each kind of object lives in the API."""

from typing import NamedTuple
from urllib.parse import quote


def _path_segment(text: str) -> str:
    """Users' text as exactly one step of a path."""
    return quote(text, safe="") if text.strip(".") else text.replace(".", "%2E")


class Resource(NamedTuple):
    api_version: str
    kind: str
    plural: str

    @property
    def qualified(self) -> str:
        """The name that RBAC rules and `kubectl auth can-i` use."""
        group = self.api_version.rpartition("/")[0]
        return f"{self.plural}.{group}" if group else self.plural

    def path(self, name: str = "", namespace: str = "") -> str:
        root = "/api/v1" if self.api_version == "v1" else f"/apis/{self.api_version}"
        scope = f"/namespaces/{_path_segment(namespace)}" if namespace else ""
        return f"{root}{scope}/{self.plural}/{_path_segment(name)}" if name else f"{root}{scope}/{self.plural}"


ATTACHMENTS = Resource("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments")
ATTRIBUTE_CLASSES = Resource("storage.k8s.io/v1", "VolumeAttributesClass", "volumeattributesclasses")
CAPACITIES = Resource("storage.k8s.io/v1", "CSIStorageCapacity", "csistoragecapacities")
CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
CLASSES = Resource("storage.k8s.io/v1", "StorageClass", "storageclasses")
CSI_DRIVERS = Resource("storage.k8s.io/v1", "CSIDriver", "csidrivers")
CSI_NODES = Resource("storage.k8s.io/v1", "CSINode", "csinodes")
EVENTS = Resource("v1", "Event", "events")
GRANTS = Resource("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
NAMESPACES = Resource("v1", "Namespace", "namespaces")
NODES = Resource("v1", "Node", "nodes")
PODS = Resource("v1", "Pod", "pods")
SECRETS = Resource("v1", "Secret", "secrets")
SNAPSHOT_CLASSES = Resource("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "volumesnapshotclasses")
SNAPSHOT_CONTENTS = Resource("snapshot.storage.k8s.io/v1", "VolumeSnapshotContent", "volumesnapshotcontents")
SNAPSHOTS = Resource("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots")
VOLUMES = Resource("v1", "PersistentVolume", "persistentvolumes")
