"""The RBAC that drivers' own manifests give the provisioner sidecar, optional reads included."""

from collections.abc import Collection

from provisioner.devcluster.objects import CSI, Object, named

_WATCH = ("get", "list", "watch")
# Resource: API group, verbs.
CLUSTER_WIDE = {
    "persistentvolumes": ("", (*_WATCH, "create", "patch", "delete")),
    "persistentvolumeclaims": ("", (*_WATCH, "update")),
    "nodes": ("", _WATCH),
    "events": ("", ("list", "watch", "create", "update", "patch")),
    "secrets": ("", ("get",)),
    "storageclasses": ("storage.k8s.io", _WATCH),
    "csinodes": ("storage.k8s.io", _WATCH),
    "volumeattachments": ("storage.k8s.io", _WATCH),
    "volumeattributesclasses": ("storage.k8s.io", ("get",)),
    "volumesnapshots": ("snapshot.storage.k8s.io", (*_WATCH, "update")),
    "volumesnapshotcontents": ("snapshot.storage.k8s.io", ("get", "list")),
    "referencegrants": ("gateway.networking.k8s.io", _WATCH),
}
OWN_NAMESPACE = {
    "leases": ("coordination.k8s.io", (*_WATCH, "create", "update", "delete")),
    "csistoragecapacities": ("storage.k8s.io", (*_WATCH, "create", "update", "patch", "delete")),
    "pods": ("", ("get",)),
    "replicasets": ("apps", ("get",)),
}


def stock(user: str, withheld: Collection[tuple[str, str]] = ()) -> list[Object]:
    """Roles and bindings, all named after the user, less the `(resource, verb)` pairs that are withheld."""
    made = []
    for kind, namespace, table in (("ClusterRole", None, CLUSTER_WIDE), ("Role", CSI, OWN_NAMESPACE)):
        rules = [
            {"apiGroups": [group], "resources": [resource], "verbs": granted}
            for resource, (group, verbs) in table.items()
            if (granted := [verb for verb in verbs if (resource, verb) not in withheld])
        ]
        binding: Object = {"roleRef": {"kind": kind, "name": user}, "subjects": [{"kind": "User", "name": user}]}
        made += [named(kind, user, namespace, rules=rules), named(f"{kind}Binding", user, namespace, **binding)]
    return made
