"""The invariants. The judge sees stored objects, calls and disks, and nothing of the sidecar's own state.

No wrong deletion    DeleteVolume is never sent for a disk that was kept, is attached, or has an unreleased PV.
No second disk       A disk is never made again for a volume that has had its disk and its PV.
No needless Retain   A disk of a Delete class is kept only where recovery cannot rule out that it was used.
No leak              In the end every disk has a PV or was kept, apart from the cases in docs/guarantees.md.
One leader           With leader election, only the holder of the Lease changes a disk, a PV or a claim.
The right place      A disk lies where its class and node allow, and its PV admits the nodes that its keys would.
The right PV         A PV has its class's parameters, policy, mount options and Secrets.
No exposed secret    The driver gets no Secret that no class names, and no password is in a Lease or an event.
Everything ends      Within 400 s of the last fault, every claim has its PV, and released PVs, entries and
                     sources' finalizers are gone.
Nothing starves      During a plot's trouble, a healthy claim gets its PV within a bound.
No surprise          The sidecar logs no unexpected exception.
"""

from base64 import b64decode
from collections import Counter, defaultdict
from itertools import chain

from provisioner.devcluster.objects import APPS, ZONE
from tests.simulation import faults, promises
from tests.simulation.controllers import CLAIMS, SNAPSHOTS, VOLUMES, claim_of, policy_of, selected_node, volume_name
from tests.simulation.faults import Violation
from tests.simulation.places import volume_admits

# Every password in a Secret or in a class's mount options begins so.
PASSWORD = "swordfish"
_SOURCE_FINALIZERS = "provisioner.storage.kubernetes.io/"
_KEPT_BESIDE = "-kept-"  # In the name of a PV whose usual name is taken by that of another node's disk.
_WRITTEN_BY_SIDECAR = "storage.kubernetes.io/csiProvisionerIdentity"


class Judge:
    def __init__(self, world):
        self.retained = set()  # Names of volumes whose owner or class wants the disk kept,
        self.may_leak = set()  # whose entry could not be stored,
        self.may_retain = set()  # and of which recovery cannot rule out that the disk was used.
        self.named_secrets = set()  # Of (name, namespace), from each class that there has been.
        self.leader = None  # The process that last wrote the leader's Lease.
        self._world = world
        self._store = world.store
        self._classes = defaultdict(list)  # By name: each class that has had it.
        self._claims = {}  # By the volume's name, also once they are gone.
        self._selected_nodes = defaultdict(list)  # By the volume's name: the labels of each.
        self._past_volumes = defaultdict(set)  # By (backend, the disk's name): each PV that has named the disk.
        self._told = defaultdict(set)  # By process: the volumes that the driver has returned to it.
        self._sent = Counter()  # By the volume's name: how often a sidecar has tried to write its PV.
        self._store.watchers["storageclasses"].append(self._class_changed)
        self._store.watchers[CLAIMS].append(self._claim_changed)
        self._store.watchers[VOLUMES].append(self._volume_changed)
        self._store.watchers["leases"].append(self._look_for_passwords)
        self._store.watchers["events"].append(self._look_for_passwords)

    # What the judge remembers

    def volume_returned(self, process, name):
        self._told[process].add(name)

    def volume_sent(self, name):
        """The entry is marked by now, and the request may arrive though its sender hears otherwise."""
        self._sent[name] += 1

    def interrupted(self, process):
        """It may have stored that it was about to write these PVs. Nobody can tell later whether it did write them."""
        self.may_retain |= self._told[process]

    def _class_changed(self, change):
        if change.new:
            self._classes[change.new["metadata"]["name"]].append(change.new)
            self.named_secrets |= {promises.secret_named_by(change.new, "provisioner")} - {None}
        else:  # A stored policy counts only where the live class agrees.
            name = change.old["metadata"]["name"]
            self.may_retain |= {key for key, claim in self._claims.items() if claim["spec"]["storageClassName"] == name}

    def _claim_changed(self, change):
        if claim := change.new:
            self._claims[volume_name(claim)] = claim
            if node := self._store.find("nodes", selected_node(claim)):
                self._selected_nodes[volume_name(claim)].append(node["metadata"]["labels"])

    def _classes_of(self, name):
        return self._classes[self._claims[name]["spec"]["storageClassName"]] if name in self._claims else []

    # What must hold at every moment

    def about_to_act(self, process):
        """For each call that changes a disk, and each write of a PV or a claim, in a cluster with leader election."""
        if process is not self.leader:
            self._world.fail(faults.TWO_LEADERS, f"{process.name} acts, and does not hold the Lease")

    def secrets_sent(self, secrets):
        if secrets and secrets not in self._secrets_of_classes():
            self._world.fail(faults.EXPOSED_SECRET, f"the driver was sent {secrets}, which no class names")

    def about_to_delete(self, backend, disk):
        if self._was_kept(backend, disk) or self._class_retains(disk.name):
            self._world.fail(faults.WRONG_DELETION, f"{disk} was to be retained")
        for volume in self._volumes_of(backend, disk):
            name = volume["metadata"]["name"]
            if claim_of(self._store, volume) or volume["status"]["phase"] != "Released":
                self._world.fail(faults.WRONG_DELETION, f"{disk} has the PV {name}, which is not released")
            elif self._store.find("volumeattachments", name):
                self._world.fail(faults.WRONG_DELETION, f"{disk} is attached")

    def made(self, backend, disk):
        if self._past_volumes[backend, disk.name]:
            self._world.fail(faults.SECOND_DISK, f"{disk} is made for a volume that has had a disk and a PV")
        classes, nodes = self._classes_of(disk.name), self._selected_nodes[disk.name]
        if classes and (wrong := promises.misplacement(disk, classes, nodes, self._world.driver.zone_key)):
            self._world.fail(faults.WRONG_PLACE, wrong)

    def _volume_changed(self, change):
        if change.old is not None:
            return
        volume = change.new
        name = volume["metadata"]["name"]
        backend, disk = self._disk_of(volume)
        if disk is None:
            # A write can arrive after its sender has given up and deleted the disk. Without a claim, the PV just goes.
            if claim_of(self._store, volume) or policy_of(volume) != "Delete":
                self._world.fail(faults.WRONG_VOLUME, f"PV {name} names a disk that is not where it says")
            return
        self._past_volumes[backend, disk.name].add(name)
        if _WRITTEN_BY_SIDECAR in volume["spec"]["csi"].get("volumeAttributes", ()):
            self._check_new_volume(volume, disk)

    def _check_new_volume(self, volume, disk):
        world = self._world
        name = volume["metadata"]["name"].partition(_KEPT_BESIDE)[0]
        differences = [
            promises.difference_from_class(volume, self._claims[name], each) for each in self._classes_of(name)
        ]
        if all(differences):
            world.fail(faults.WRONG_VOLUME, differences[-1] if differences else f"no claim has asked for PV {name}")
        if policy_of(volume) == "Retain":
            in_doubt = (name in self.may_retain or self._sent[name] > 1) and not claim_of(self._store, volume)
            if name not in self.retained and not in_doubt:
                world.fail(faults.NEEDLESS_RETAIN, f"PV {name} of a Delete class has the policy Retain")
            self.retained.add(volume["metadata"]["name"])
        nodes = [node["metadata"]["labels"] for node in self._store.all("nodes")]
        if wrong := promises.wrong_affinity(volume, disk, nodes, world.driver.zone_key):
            world.fail(faults.WRONG_PLACE, wrong)

    def _look_for_passwords(self, change):
        if change.new:
            texts = [*change.new["metadata"].get("annotations", {}).values(), change.new.get("message", "")]
            if any(PASSWORD in text for text in texts):
                self._world.fail(faults.EXPOSED_SECRET, f"a password stands in {change.new['metadata']['name']}")

    def _secrets_of_classes(self):
        for named in self.named_secrets:
            if secret := self._store.find("secrets", *named):
                yield {key: b64decode(value).decode() for key, value in secret["data"].items()}

    # What must hold in the end

    def unsettled(self):
        """The first thing that is not yet as it must be in the end, as a Violation, or None."""
        return next(
            chain(self._held_sources(), self._claims_without_volume(), self._lost_disks(), self._leftovers()), None
        )

    def stored_entries(self):
        """The volume names of the journal's entries."""
        keys = [key for page in self._store.all("leases") for key in page["metadata"].get("annotations", ())]
        return [f"pvc-{key.split('.')[1]}" for key in keys if key.startswith("csi-provisioner/entry.")]

    def _held_sources(self):
        for source in (*self._store.all(CLAIMS), *self._store.all(SNAPSHOTS)):
            if any(name.startswith(_SOURCE_FINALIZERS) for name in source["metadata"].get("finalizers", ())):
                yield Violation(faults.HELD_SOURCE, f"{source['metadata']['name']} still has the sidecar's finalizer")

    def _claims_without_volume(self):
        for claim in self._store.all(CLAIMS):
            if not claim["spec"].get("volumeName") and not self._source_is_gone(volume_name(claim)):
                yield Violation(faults.STARVATION, f"claim {claim['metadata']['name']} has no PV {volume_name(claim)}")

    def _lost_disks(self):
        for backend in self._world.backends:
            for disk in backend.disks.values():
                excused = self._was_kept(backend, disk) or disk.name in self.may_leak or self._must_wait(disk.name)
                if not self._volumes_of(backend, disk) and not excused:
                    yield Violation(faults.LEAK, f"{disk} has no PV")

    def _leftovers(self):
        for volume in self._store.all(VOLUMES):
            name = volume["metadata"]["name"]
            backend, disk = self._disk_of(volume)
            if policy_of(volume) == "Retain" and volume["metadata"].get("finalizers"):
                yield Violation(faults.UNFINISHED, f"PV {name} has the policy Retain, and still has the finalizer")
            elif not claim_of(self._store, volume) and not (disk and self._was_kept(backend, disk)):
                yield Violation(faults.UNFINISHED, f"PV {name} has no claim, and is not deleted")
            elif disk is None:
                yield Violation(faults.WRONG_DELETION, f"PV {name} has no disk")
        for name in self.stored_entries():
            if not self._must_wait(name) and not self._source_is_gone(name):
                yield Violation(faults.UNFINISHED, f"the journal still has an entry for {name}")

    def _must_wait(self, name):
        """In per-node mode, another node's disk has the volume's name, and may have the same id as this one."""
        if len(self._world.backends) == 1 or name not in self.stored_entries():
            return False
        claim = self._store.find(CLAIMS, self._claims[name]["metadata"]["name"], APPS)
        if self._store.find(VOLUMES, name):
            return self._world.backends[0].id_is_name
        return bool(claim and claim["spec"].get("volumeName") == name)

    def _source_is_gone(self, name):
        source = name in self._claims and self._claims[name]["spec"].get("dataSource")
        return source and not self._store.find(f"{source['kind'].lower()}s", source["name"], APPS)

    # Disks and their PVs

    def _class_retains(self, name):
        return {each["reclaimPolicy"] for each in self._classes_of(name)} == {"Retain"}

    def _was_kept(self, backend, disk):
        return not self.retained.isdisjoint(self._past_volumes[backend, disk.name])

    def _volumes_of(self, backend, disk):
        return [volume for volume in self._store.all(VOLUMES) if self._disk_of(volume) == (backend, disk)]

    def _disk_of(self, volume):
        """Two nodes' disks can have one id, and then the PV's affinity tells which is meant."""
        for backend in self._world.backends:
            disk = backend.disk_with_id(volume["spec"]["csi"]["volumeHandle"])
            own_node = {self._world.driver.zone_key: backend.zone, ZONE: backend.zone}
            if disk and (backend.zone is None or volume_admits(volume, own_node)):
                return backend, disk
        return None, None
