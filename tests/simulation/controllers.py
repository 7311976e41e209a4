"""The parts of Kubernetes that act on claims, PVs, snapshots and events. Each is a little late."""

from provisioner.devcluster.objects import SELECTED_NODE
from tests.simulation.pausing import later_elsewhere
from tests.simulation.places import class_allows

CLAIMS = "persistentvolumeclaims"
VOLUMES = "persistentvolumes"
SNAPSHOTS = "volumesnapshots"
EVENT_SECONDS = 3600


class Controllers:
    """`nodes` are the names of those that take pods."""

    def __init__(self, store, rng, nodes):
        self.nodes = list(nodes)
        self._store = store
        self._rng = rng
        store.watchers[VOLUMES].append(self._volume_changed)
        store.watchers[CLAIMS].append(self._claim_changed)
        store.watchers[SNAPSHOTS].append(self._snapshot_changed)
        store.watchers["events"].append(self._event_changed)

    def node_for(self, storage_class):
        """The scheduler's choice."""
        labels = {name: self._store.get("nodes", name)["metadata"]["labels"] for name in self.nodes}
        return self._rng.choice([name for name in self.nodes if class_allows(storage_class, labels[name])])

    def _soon(self, action, *args):
        later_elsewhere(self._rng.uniform(0.01, 2), action, *args)

    def _volume_changed(self, change):
        if change.old is None:
            self._soon(self._sync_volume, change.new["metadata"]["name"])

    def _claim_changed(self, change):
        if change.new is None:
            self._soon(self._sync_volume, change.old["spec"].get("volumeName") or volume_name(change.old))
        elif change.old and selected_node(change.old) and not selected_node(change.new):
            self._soon(self._schedule, change.new)

    def _snapshot_changed(self, change):
        if change.new is None:
            content = change.old["status"]["boundVolumeSnapshotContentName"]
            self._soon(self._store.delete, "volumesnapshotcontents", content)

    def _event_changed(self, change):
        if change.old is None:
            later_elsewhere(EVENT_SECONDS, self._expire, change.new["metadata"])

    def _expire(self, event):
        if self._store.find("events", event["name"], event["namespace"]):
            self._store.delete("events", event["name"], event["namespace"])

    def _sync_volume(self, name):
        volume = self._store.find(VOLUMES, name)
        if volume is None:
            return
        claim = claim_of(self._store, volume)
        phase = "Bound" if claim else "Released"
        if volume["status"]["phase"] != phase:
            self._store.set_phase(VOLUMES, name, phase)
        if claim:
            self._patch(claim, {"spec": {"volumeName": name}})
            self._store.set_phase(CLAIMS, claim["metadata"]["name"], "Bound", claim["metadata"]["namespace"])

    def _schedule(self, claim):
        storage_class = self._store.find("storageclasses", claim["spec"]["storageClassName"])
        if (
            storage_class
            and storage_class["volumeBindingMode"] != "Immediate"
            and exists(self._store, claim["metadata"])
        ):
            self._patch(claim, {"metadata": {"annotations": {SELECTED_NODE: self.node_for(storage_class)}}})

    def _patch(self, claim, patch):
        self._store.patch(CLAIMS, claim["metadata"]["name"], patch, claim["metadata"]["namespace"])


def volume_name(claim):
    return f"pvc-{claim['metadata']['uid']}"


def selected_node(claim):
    return claim["metadata"].get("annotations", {}).get(SELECTED_NODE)


def policy_of(volume):
    return volume["spec"]["persistentVolumeReclaimPolicy"]


def exists(store, reference):
    """The claim with this name, namespace and UID, or None."""
    found = store.find(CLAIMS, reference["name"], reference["namespace"])
    return found if found and found["metadata"]["uid"] == reference["uid"] else None


def claim_of(store, volume):
    return exists(store, volume["spec"]["claimRef"])
