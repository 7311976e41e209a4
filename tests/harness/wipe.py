"""Puts a control plane back as it was at its start, which is far quicker than starting another.

It works in etcd, where one request finds the objects of all kinds, and no finalizer or webhook can hold one back. The
API server follows through its watches.
"""

from base64 import b64decode, b64encode

import urllib3

from provisioner.devcluster.waiting import eventually

# The API server keeps these up itself.
SERVERS_OWN = (
    *("apiregistration.k8s.io/", "flowschemas/", "prioritylevelconfigurations/", "servicecidrs/", "ranges/"),
    *("masterleases/", "peerserverleases/", "leases/kube-system/", "configmaps/kube-system/"),
)
# A running controller would make the pods and claims of these again.
WORKLOADS = ("deployments/", "statefulsets/")
ROOT, BEHIND_ROOT = "/registry/", "/registry0"
MOST_IN_A_TRANSACTION = 128


class Wiper:
    def __init__(self, etcd_url):
        self._url = etcd_url
        self._connections = urllib3.PoolManager(timeout=30)
        self._keep = self._keys()

    def leftovers(self):
        return [key for key in self._keys() - self._keep if not key.startswith(SERVERS_OWN)]

    def wipe(self):
        # A running controller may answer a deletion with a new object, so look again.
        eventually(lambda: not self._remove_leftovers(), what="the last test's objects to go")

    def _remove_leftovers(self):
        keys = sorted(self.leftovers(), key=lambda key: not key.startswith(WORKLOADS))
        deletions = [{"request_delete_range": {"key": _encoded(ROOT + key)}} for key in keys]
        for start in range(0, len(deletions), MOST_IN_A_TRANSACTION):
            self._ask("txn", success=deletions[start : start + MOST_IN_A_TRANSACTION])
        return keys

    def _keys(self):
        found = self._ask("range", key=_encoded(ROOT), range_end=_encoded(BEHIND_ROOT), keys_only=True)
        return {b64decode(entry["key"]).decode().removeprefix(ROOT) for entry in found["kvs"]}

    def _ask(self, method, **request):
        reply = self._connections.request("POST", f"{self._url}/v3/kv/{method}", json=request)
        assert reply.status == 200, reply.data
        return reply.json()


def _encoded(key):
    return b64encode(key.encode()).decode()
