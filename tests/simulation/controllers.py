"""The parts of Kubernetes that act on claims and PVs: the PV controller and the scheduler. Each is a little late."""

import asyncio

from provisioner.devcluster.objects import SELECTED_NODE

CLAIMS = "persistentvolumeclaims"
VOLUMES = "persistentvolumes"


class Controllers:
    def __init__(self, store, rng, nodes):
        self._store = store
        self._rng = rng
        self._nodes = nodes
        store.watchers[VOLUMES].append(self._volume_changed)
        store.watchers[CLAIMS].append(self._claim_changed)

    def _soon(self, action, *args):
        asyncio.get_running_loop().call_later(self._rng.uniform(0.01, 2), action, *args)

    def _volume_changed(self, change):
        if change.old is None:
            self._soon(self._sync_volume, change.new["metadata"]["name"])

    def _claim_changed(self, change):
        if change.new is None:
            self._soon(self._sync_volume, volume_name(change.old))
        elif change.old and selected_node(change.old) and not selected_node(change.new):
            self._soon(self._schedule, change.new)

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

    def _schedule(self, claim):
        storage_class = self._store.get("storageclasses", claim["spec"]["storageClassName"])
        if exists(self._store, claim["metadata"]) and storage_class["volumeBindingMode"] != "Immediate":
            self._patch(claim, {"metadata": {"annotations": {SELECTED_NODE: self._rng.choice(self._nodes)}}})

    def _patch(self, claim, patch):
        self._store.patch(CLAIMS, claim["metadata"]["name"], patch, claim["metadata"]["namespace"])


def volume_name(claim):
    return f"pvc-{claim['metadata']['uid']}"


def selected_node(claim):
    return claim["metadata"].get("annotations", {}).get(SELECTED_NODE)


def exists(store, reference):
    """The claim with this name, namespace and UID, or None."""
    found = store.find(CLAIMS, reference["name"], reference["namespace"])
    return found if found and found["metadata"]["uid"] == reference["uid"] else None


def claim_of(store, volume):
    return exists(store, volume["spec"]["claimRef"])
