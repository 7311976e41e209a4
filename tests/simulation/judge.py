"""The invariants. The judge sees the store and the disks, and nothing of the sidecar's own state."""

from itertools import chain

from provisioner.devcluster.objects import affinity
from tests.simulation import faults
from tests.simulation.controllers import CLAIMS, VOLUMES, claim_of, volume_name
from tests.simulation.faults import Violation


class Judge:
    def __init__(self, world):
        self.retained = set()  # Names of volumes whose owner or class wants the disk kept.
        self.may_leak = set()  # Names of volumes whose disk the sidecar does not promise to follow.
        self._world = world
        self._store = world.store
        self._had_volume = set()  # Of (backend, name).
        world.store.watchers[VOLUMES].append(self._volume_changed)

    # What must hold at every moment

    def about_to_delete(self, backend, disk):
        volume = self._volume_of(backend, disk)
        if disk.name in self.retained and (backend, disk.name) in self._had_volume:
            self._world.fail(faults.WRONG_DELETION, f"{disk} was to be retained")
        elif volume and (claim_of(self._store, volume) or volume["status"]["phase"] != "Released"):
            self._world.fail(faults.WRONG_DELETION, f"{disk} has a PV that is not released")
        elif volume and self._store.find("volumeattachments", disk.name):
            self._world.fail(faults.WRONG_DELETION, f"{disk} is attached")

    def made(self, backend, disk):
        if (backend, disk.name) in self._had_volume:
            self._world.fail(faults.SECOND_DISK, f"{disk} is made for a volume that has had a disk and a PV")

    def internal_error_after_making(self, name):
        """To find this disk once its claim is gone, the sidecar would have to risk making one that is kept for ever."""
        if name in self.retained:
            self.may_leak.add(name)

    def _volume_changed(self, change):
        if change.old is not None:
            return
        volume = change.new
        name = volume["metadata"]["name"]
        backend = self._backend_of(volume)
        self._had_volume.add((backend, name))
        if volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain" and name not in self.retained:
            self._world.fail(faults.NEEDLESS_RETAIN, f"PV {name} of a Delete class has the policy Retain")

    # What must hold in the end

    def unsettled(self):
        """The first thing that is not yet as it must be in the end, as a Violation, or None."""
        return next(chain(self._claims_without_volume(), self._lost_disks(), self._leftovers()), None)

    def stored_entries(self):
        """The volume names of the journal's entries."""
        keys = [key for page in self._store.all("leases") for key in page["metadata"].get("annotations", ())]
        return [f"pvc-{key.split('.')[1]}" for key in keys if key.startswith("csi-provisioner/entry.")]

    def _claims_without_volume(self):
        for claim in self._store.all(CLAIMS):
            if not self._world.volume_of(claim):
                yield Violation(faults.STARVATION, f"claim {claim['metadata']['name']} has no PV {volume_name(claim)}")

    def _lost_disks(self):
        for backend in self._world.backends:
            for disk in backend.disks.values():
                kept = disk.name in self.retained and (backend, disk.name) in self._had_volume
                excused = kept or disk.name in self.may_leak or self._is_displaced(disk.name)
                if not self._volume_of(backend, disk) and not excused:
                    yield Violation(faults.LEAK, f"{disk} has no PV")

    def _leftovers(self):
        for volume in self._store.all(VOLUMES):
            name = volume["metadata"]["name"]
            if not claim_of(self._store, volume) and name not in self.retained:
                yield Violation(faults.UNFINISHED, f"PV {name} has no claim, and is not deleted")
            elif self._backend_of(volume) is None:
                yield Violation(faults.WRONG_DELETION, f"PV {name} has no disk")
        for name in self.stored_entries():
            if not self._is_displaced(name):
                yield Violation(faults.UNFINISHED, f"the journal still has an entry for {name}")

    def _is_displaced(self, name):
        """In per-node mode, a node's entry waits for as long as another node's PV has its name."""
        return len(self._world.backends) > 1 and self._store.find(VOLUMES, name) and name in self.stored_entries()

    def _volume_of(self, backend, disk):
        volume = self._store.find(VOLUMES, disk.name)
        return volume if volume and self._backend_of(volume) is backend else None

    def _backend_of(self, volume):
        """The one that has the PV's disk, where the PV says that it is."""
        [[[zone]]] = [term.values() for term in affinity(volume)]
        for backend in self._world.backends:
            disk = backend.disks.get(volume["metadata"]["name"])
            if disk and disk.id == volume["spec"]["csi"]["volumeHandle"] and disk.zone == zone:
                return backend
        return None
