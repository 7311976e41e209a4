"""The kinds of object that a cluster's state holds."""

import re
import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from provisioner.diagnose.state import manifests
from provisioner.kube.api import pods, resources, storage, types
from provisioner.kube.api.resources import Resource
from provisioner.volumes import sources

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
JOBS = ("Job", "CronJob")
RBAC = ("Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding")


class Kind(NamedTuple):
    resource: Resource
    shape: type
    namespaced: bool


class Wanted(NamedTuple):
    """`local` keeps to the state's namespace. With a `name`, that one object is read if the list is refused."""

    kind: str
    local: bool = False
    query: Mapping[str, str] | None = None
    name: str = ""


_RBAC = "rbac.authorization.k8s.io/v1"
KINDS = {
    kind.resource.kind: kind
    for kind in (
        Kind(resources.NODES, types.NodeWithStatus, namespaced=False),
        Kind(resources.CSI_NODES, types.CSINode, namespaced=False),
        Kind(resources.NAMESPACES, types.Object, namespaced=False),
        Kind(resources.PODS, pods.Pod, namespaced=True),
        Kind(resources.CLAIMS, types.Claim, namespaced=True),
        Kind(resources.VOLUMES, types.Volume, namespaced=False),
        Kind(resources.CLASSES, types.StorageClass, namespaced=False),
        Kind(resources.ATTRIBUTE_CLASSES, storage.AttributesClass, namespaced=False),
        Kind(resources.CSI_DRIVERS, storage.CSIDriver, namespaced=False),
        Kind(resources.CAPACITIES, storage.Capacity, namespaced=True),
        Kind(resources.SNAPSHOTS, sources.VolumeSnapshot, namespaced=True),
        Kind(resources.SNAPSHOT_CONTENTS, sources.Content, namespaced=False),
        Kind(resources.EVENTS, manifests.SavedEvent, namespaced=True),
        Kind(resources.LEASES, types.Lease, namespaced=True),
        Kind(resources.ATTACHMENTS, types.Attachment, namespaced=False),
        Kind(resources.GRANTS, sources.Grant, namespaced=True),
        Kind(Resource("apps/v1", "Deployment", "deployments"), manifests.Workload, namespaced=True),
        Kind(Resource("apps/v1", "StatefulSet", "statefulsets"), manifests.Workload, namespaced=True),
        Kind(Resource("apps/v1", "DaemonSet", "daemonsets"), manifests.Workload, namespaced=True),
        Kind(Resource("batch/v1", "Job", "jobs"), manifests.Workload, namespaced=True),
        Kind(Resource("batch/v1", "CronJob", "cronjobs"), manifests.CronJob, namespaced=True),
        Kind(Resource("v1", "ResourceQuota", "resourcequotas"), manifests.Quota, namespaced=True),
        Kind(Resource("v1", "LimitRange", "limitranges"), manifests.LimitRange, namespaced=True),
        Kind(Resource(_RBAC, "Role", "roles"), manifests.Role, namespaced=True),
        Kind(Resource(_RBAC, "ClusterRole", "clusterroles"), manifests.Role, namespaced=False),
        Kind(Resource(_RBAC, "RoleBinding", "rolebindings"), manifests.Binding, namespaced=True),
        Kind(Resource(_RBAC, "ClusterRoleBinding", "clusterrolebindings"), manifests.Binding, namespaced=False),
    )
}
_BUILT_IN_GROUPS = {
    "extensions",
    "events.k8s.io",
    *(kind.resource.api_version.rpartition("/")[0] for kind in KINDS.values()),
}
_SPELLINGS = {name.lower(): name for name in (*KINDS, "List")}
_ALIKE = 0.88  # VolumeSnapshotClass, a real kind that we do not use, scores 0.85 against VolumeSnapshot.
_PLURALS = {kind.resource.plural: name for name, kind in KINDS.items()}


def _is_built_in(version: str) -> bool:
    return version.rpartition("/")[0].strip().lower() in _BUILT_IN_GROUPS


@lru_cache(maxsize=256)
def is_ours(version: str, kind: str) -> bool:
    """Custom resources may have our kinds' names: Longhorn has a Node. An old or mixed-up built-in group is ours."""
    return kind in KINDS and _is_built_in(version)


@lru_cache(maxsize=256)
def meant_by(version: str, kind: str) -> str:
    """The kind of ours that this one misspells, or "". To skip it as unknown would let a broken plan pass."""
    if kind in KINDS or not kind or kind.endswith("List") or not _is_built_in(version):
        return ""
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", kind[:100])).lower()
    close = get_close_matches(letters, _SPELLINGS, 1, _ALIKE)
    return _SPELLINGS[close[0]] if close else _PLURALS.get(letters, "")
