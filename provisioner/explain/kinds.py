"""The kinds of object that a snapshot holds."""

from typing import NamedTuple

from provisioner.explain import manifests, model
from provisioner.kube import resources, types
from provisioner.kube.resources import Resource
from provisioner.volumes import sources

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
RBAC = ("Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding")


class Kind(NamedTuple):
    resource: Resource
    shape: type
    namespaced: bool


_RBAC = "rbac.authorization.k8s.io/v1"
KINDS = {
    kind.resource.kind: kind
    for kind in (
        Kind(resources.NODES, model.Node, False),
        Kind(resources.CSI_NODES, types.CSINode, False),
        Kind(resources.NAMESPACES, types.Object, False),
        Kind(resources.PODS, model.Pod, True),
        Kind(resources.CLAIMS, model.Claim, True),
        Kind(resources.VOLUMES, model.Volume, False),
        Kind(resources.CLASSES, model.StorageClass, False),
        Kind(resources.ATTRIBUTE_CLASSES, model.AttributesClass, False),
        Kind(resources.CSI_DRIVERS, model.CSIDriver, False),
        Kind(resources.CAPACITIES, model.Capacity, True),
        Kind(resources.SNAPSHOTS, sources.Snapshot, True),
        Kind(resources.SNAPSHOT_CONTENTS, sources.Content, False),
        Kind(resources.EVENTS, model.Event, True),
        Kind(resources.LEASES, types.Object, True),
        Kind(Resource("apps/v1", "Deployment", "deployments"), manifests.Workload, True),
        Kind(Resource("apps/v1", "StatefulSet", "statefulsets"), manifests.Workload, True),
        Kind(Resource("apps/v1", "DaemonSet", "daemonsets"), manifests.Workload, True),
        Kind(Resource(_RBAC, "Role", "roles"), manifests.Role, True),
        Kind(Resource(_RBAC, "ClusterRole", "clusterroles"), manifests.Role, False),
        Kind(Resource(_RBAC, "RoleBinding", "rolebindings"), manifests.Binding, True),
        Kind(Resource(_RBAC, "ClusterRoleBinding", "clusterrolebindings"), manifests.Binding, False),
    )
}
