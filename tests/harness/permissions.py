"""The stock permissions of the user `sidecar`, with some withheld."""

from provisioner.devcluster import permissions
from provisioner.devcluster.objects import CSI
from provisioner.devcluster.waiting import eventually

USER = "sidecar"
TABLE = permissions.CLUSTER_WIDE | permissions.OWN_NAMESPACE


class Permissions:
    """Each change returns once the API server acts on it. As in any cluster, it does not end a watch that is open."""

    def __init__(self, api):
        self._api = api
        self._withheld = set()
        self._store(())

    def withhold(self, resource, *verbs):
        """Take away these verbs, or all verbs, on a resource such as "leases"."""
        pairs = {(resource, verb) for verb in verbs or TABLE[resource][1]}
        self._withheld |= pairs
        self._store(pairs)

    def restore(self):
        pairs, self._withheld = self._withheld, set()
        if pairs:
            self._store(pairs)

    def _store(self, changed):
        for obj in permissions.stock(USER, self._withheld):
            self._api.apply(obj)
        for pair in changed:
            eventually(
                lambda pair=pair: self._allowed(*pair) != (pair in self._withheld), what=f"RBAC to follow {pair}"
            )

    def _allowed(self, resource, verb):
        asked = {"group": TABLE[resource][0], "resource": resource, "verb": verb, "namespace": CSI}
        review = {"kind": "SubjectAccessReview", "metadata": {}, "spec": {"user": USER, "resourceAttributes": asked}}
        return self._api.create(review)["status"]["allowed"]
