"""Puts a control plane back as it was at its start, which is far quicker than starting another."""

from provisioner.devcluster.client import RequestFailed, identity
from provisioner.devcluster.waiting import eventually

# The API server keeps these up itself.
SERVERS_OWN = {"APIService", "FlowSchema", "PriorityLevelConfiguration", "IPAddress", "ServiceCIDR"}
# First what could refuse a deletion or undo one; last what holds other objects, or comes of deleting them.
FIRST = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration", "Deployment", "StatefulSet", "Pod"]
LAST = ["CustomResourceDefinition", "Event", "Namespace"]


class Wiper:
    def __init__(self, api):
        self._api = api
        api.discover()
        self._keep = {identity(obj) for kind in self._kinds() for obj in api.list(kind)}

    def wipe(self):
        kinds = self._kinds()

        def sweep():
            # A running controller may answer a deletion with a new object or finalizer, so look again.
            nonlocal kinds
            kinds = [kind for kind in kinds if self._remove_all(kind)]
            return not kinds

        eventually(sweep, what="the last test's objects to go")

    def _kinds(self):
        usable = {kind for kind, resource in self._api.kinds().items() if {"list", "delete"} <= set(resource.verbs)}
        return FIRST + sorted(usable - SERVERS_OWN - {*FIRST, *LAST}) + LAST

    def _remove_all(self, kind):
        """Whether there was anything to remove."""
        try:
            found = self._api.list(kind)
        except RequestFailed as error:
            if error.not_found:  # A custom kind whose definition has just gone.
                return False
            raise
        extra = [obj for obj in found if identity(obj) not in self._keep and not _servers_own(obj)]
        for obj in extra:
            self._remove(*identity(obj))
        return bool(extra)

    def _remove(self, kind, name, namespace):
        self._api.delete(kind, name, namespace, force=kind != "CustomResourceDefinition")
        if kind == "Namespace" and (left := self._api.get(kind, name)):
            # No namespace controller runs to do this.
            self._api.request("PUT", f"{self._api.path(kind, name)}/finalize", {**left, "spec": {"finalizers": []}})


def _servers_own(obj):
    return obj["kind"] in ("Lease", "ConfigMap") and obj["metadata"]["namespace"] == "kube-system"
