"""The snapshot and ReferenceGrant kinds, with the real names and no schema."""

from provisioner.devcluster.client import RequestFailed
from provisioner.devcluster.objects import named
from provisioner.devcluster.waiting import eventually

# Kind: group, version, scope, whether status is a subresource.
KINDS = {
    "VolumeSnapshot": ("snapshot.storage.k8s.io", "v1", "Namespaced", True),
    "VolumeSnapshotContent": ("snapshot.storage.k8s.io", "v1", "Cluster", True),
    "VolumeSnapshotClass": ("snapshot.storage.k8s.io", "v1", "Cluster", True),
    "ReferenceGrant": ("gateway.networking.k8s.io", "v1beta1", "Namespaced", False),
}
SOURCES = ("VolumeSnapshot", "VolumeSnapshotContent", "ReferenceGrant")


class Crds:
    def __init__(self, api):
        self._api = api

    def install(self, *kinds):
        """These kinds, or the three that the sidecar reads. They can be used when this returns."""
        for kind in kinds or SOURCES:
            self._api.apply(_definition(kind))
        for kind in kinds or SOURCES:
            eventually(lambda kind=kind: self._served(kind), what=f"{kind} to be served")
            self._backdate(_definition(kind)["metadata"]["name"])

    def remove(self, *kinds):
        for kind in kinds or SOURCES:
            name = _definition(kind)["metadata"]["name"]
            self._api.delete("CustomResourceDefinition", name)
            self._api.wait_gone("CustomResourceDefinition", name)
            eventually(lambda kind=kind: kind not in self._api.discover(), what=f"{kind} to be no longer served")

    def _backdate(self, name):
        """The API server delays each create by 2 s while the kind is under 5 s old, for the sake of its replicas."""
        conditions = self._api.get("CustomResourceDefinition", name)["status"]["conditions"]
        older = [{**condition, "lastTransitionTime": "2020-01-01T00:00:00Z"} for condition in conditions]
        self._api.patch("CustomResourceDefinition", name, {"status": {"conditions": older}}, subresource="status")

    def _served(self, kind):
        try:
            self._api.list(kind)
        except RequestFailed as error:
            raise AssertionError(error) from None
        return True


def _definition(kind):
    group, version, scope, has_status = KINDS[kind]
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    shape = {
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "subresources": {"status": {}} if has_status else {},
    }
    return named(
        "CustomResourceDefinition",
        f"{plural}.{group}",
        # Groups under k8s.io are refused without this annotation.
        metadata={"annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}},
        spec={
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, **shape}],
        },
    )
