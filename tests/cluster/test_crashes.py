"""Kills the sidecar between each two outside effects of a volume's life, and lets the driver's disks judge.

Several claims wait at different points for the same kill. CRASH_SEED chooses which, and in what order.
"""

import itertools
import os
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

import pytest
from csi_provisioner_drivers.mock import Status
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from tests.harness import eventually, journal

SEED = int(os.environ.get("CRASH_SEED", "1"))
CLASSES = {"Delete": "fast", "Retain": "kept"}
CREATING = [(effect, policy) for effect in ("CreateVolume", "PV write") for policy in CLASSES]
CREATING += [("finalizer", "Retain")]
DELETING = [("DeleteVolume", "Delete"), ("PV delete", "Delete"), ("finalizer", "Delete")]
# One write of the journal holds up all claims, so each of these needs a kill of its own.
JOURNALING = [("journal write", "Delete"), ("entry removal", "Delete")]


@dataclass(eq=False)
class Case:
    """`meddle`: while the sidecar is down the claim is deleted, or if that is what began it all, created again."""

    effect: str
    policy: str
    after: bool
    meddle: bool
    claim: dict | None = None
    wanted: bool = True
    stop: object = None

    @property
    def name(self):
        words = self.policy, "after" if self.after else "before", self.effect, "meddled" if self.meddle else "alone"
        return "-".join(words).lower().replace(" ", "-")

    @property
    def deleting(self):
        return (self.effect, self.policy) in DELETING

    @property
    def volume(self):
        return f"pvc-{self.claim['metadata']['uid']}"


def cases_at(points):
    return [Case(*point, *rest) for point in points for rest in itertools.product((False, True), repeat=2)]


class DriverStop:
    """One call that is never answered, and unless `after` never done."""

    def __init__(self, after):
        self.after, self._reached, self._dropped = after, threading.Event(), threading.Event()

    def __call__(self, proceed):
        if self.after:
            proceed()
        self._reached.set()
        self._dropped.wait(120)
        raise Status(StatusCode.UNAVAILABLE, "The caller is dead.")

    def wait(self):
        assert self._reached.wait(30)

    def drop(self):
        self._dropped.set()


class World:
    def __init__(self, api, driver, proxy, start_sidecar, journaled):
        self.api, self.driver, self.proxy, self.journaled = api, driver, proxy, journaled
        self.cases, self.broken = [], []
        self._made, self._driver_stops = defaultdict(set), {}
        classes = [objects.storage_class(name, reclaimPolicy=policy) for policy, name in CLASSES.items()]
        api.create_all([*objects.zonal_nodes("ab"), *classes])
        driver.hook = self._on_call
        self.sidecar = start_sidecar(driver, "--timeout=2m", "--kube-api-qps=-1", kubeconfig=proxy.kubeconfig)

    def crash(self, together, last=()):
        """Brings each case to its point, kills the sidecar, meddles, and returns when it works again."""
        for group in (together, last):
            for case in group:
                self._submit(case)
            for case in (case for case in group if case.deleting):
                self._wait_until_bound(case)
                self._delete(case)
            for case in group:
                case.stop.wait()
        self.sidecar.kill()
        for case in (*together, *last):
            case.stop.drop()
            if case.meddle and case.deleting:
                self.api.wait_gone(*identity(case.claim))
                self._submit(Case(case.effect, case.policy, case.after, True), stopped=False)
            elif case.meddle:
                self._delete(case)
                self.api.wait_gone(*identity(case.claim))
        self.sidecar.start()
        witness = Case(f"restart {len(self.cases)}", "Delete", True, False)
        self._submit(witness, stopped=False)
        self._wait_until_bound(witness)
        self._witness = witness

    def faults(self):
        """What is not as promised. Once this is empty, nothing is left that could change it."""
        found = [*self.broken, *(f"{key} is not removed" for key in journal.entries(self.api))]
        disks = {disk.name: disk.id for disk in self.driver.disks()}
        volumes = {pv["metadata"]["name"]: pv for pv in self.api.list("PersistentVolume")}
        for case in self.cases:
            disk, pv, made = disks.pop(case.volume, None), volumes.get(case.volume), self._made[case.volume]
            stays = case.wanted or (case.policy == "Retain" and made)
            checks = {
                "has a disk without a PV": disk and not pv,
                "has a PV without its disk": pv and pv["spec"]["csi"]["volumeHandle"] != disk,
                "has had two disks": len(made) > 1,
                "lacks its disk": stays and not disk,
                "is not bound": case.wanted and pv and pv["status"]["phase"] != "Bound",
                "is not deleted": not stays and pv,
            }
            found += [f"{case.name} {fault}" for fault, holds in checks.items() if holds]
        return [*found, *(f"{name} is of no claim" for name in disks)]

    def settles(self, expected=()):
        def check():
            # An old etcd lets the sidecar read the history of PVs to its end only while some PV is being written.
            self.api.patch("PersistentVolume", self._witness.volume, {"metadata": {"labels": {"at": str(time.time())}}})
            assert sorted(self.faults()) == sorted(expected), f"CRASH_SEED={SEED}: {self.faults()}"
            return True

        eventually(check)

    def _submit(self, case, stopped=True):
        case.claim = self.api.create(objects.claim(case.name, CLASSES[case.policy]))
        self.cases.append(case)
        case.stop = self._stop_for(case) if stopped else None
        selected = {"metadata": {"annotations": {objects.SELECTED_NODE: "b-1"}}}
        self.api.patch("PersistentVolumeClaim", case.name, selected)

    def _wait_until_bound(self, case):
        self.api.wait("PersistentVolumeClaim", case.name, lambda claim: claim["status"]["phase"] == "Bound", timeout=60)

    def _delete(self, case):
        case.wanted = False
        self.api.delete(*identity(case.claim))

    def _stop_for(self, case):
        if case.effect in ("CreateVolume", "DeleteVolume"):
            return self._driver_stops.setdefault((case.effect, case.volume), DriverStop(case.after))

        def names_it(call):
            return case.volume in call.name + call.body

        def removes_it(call):
            return not names_it(call) and any(map(names_it, self.proxy.seen("create update", "leases")))

        verb, resource, when = {
            "journal write": ("create update", "leases", names_it),
            "entry removal": ("update", "leases", removes_it),
            "PV write": ("create", "persistentvolumes", names_it),
            "PV delete": ("delete", "persistentvolumes", names_it),
            "finalizer": ("patch", "persistentvolumes", lambda call: names_it(call) and "finalizers" in call.body),
        }[case.effect]
        return self.proxy.hold(verb, resource, when=when, after=case.after)

    def _on_call(self, method, request, proceed):
        if method not in ("CreateVolume", "DeleteVolume"):
            return proceed()
        creating = method == "CreateVolume"
        name = request.name if creating else next(n for n, ids in dict(self._made).items() if request.volume_id in ids)
        [case] = [case for case in self.cases if case.volume == name]
        # A disk is deleted either through its PV, once its entry is gone, or by its entry, without ever having a PV.
        needs_entry = creating or not self.api.get("PersistentVolume", name)
        if self.journaled and bool(journal.entries(self.api, case.claim)) != needs_entry:
            self.broken.append(f"{case.name} got {method} before the journal was written")
        if not creating and (case.wanted or case.policy == "Retain"):
            self.broken.append(f"{case.name} got DeleteVolume")

        def work():
            reply = proceed()
            if creating:
                self._made[name].add(reply.volume.volume_id)
            return reply

        stop = self._driver_stops.pop((method, name), None)
        return stop(work) if stop else work()


@pytest.mark.as_long_as(tests=30)
@pytest.mark.usefixtures("controller_manager")
def test_no_crash_leaks_a_disk_or_deletes_one_that_is_wanted(api, driver, proxy, start_sidecar):
    world, chance = World(api, driver, proxy, start_sidecar, journaled=True), random.Random(SEED)
    shared, alone = cases_at(CREATING + DELETING), cases_at(JOURNALING)
    chance.shuffle(shared)
    chance.shuffle(alone)
    for turn, last in enumerate(alone):
        world.crash(shared[turn :: len(alone)], [last])
        world.settles()
    assert sum(case.stop is not None for case in world.cases) == 40


@pytest.mark.usefixtures("controller_manager")
def test_the_same_crashes_leak_disks_without_the_journal(api, driver, proxy, permissions, start_sidecar):
    permissions.withhold("leases")
    world = World(api, driver, proxy, start_sidecar, journaled=False)
    world.crash(cases_at([("CreateVolume", "Delete"), ("PV write", "Delete")]))
    world.settles(
        [
            "delete-after-createvolume-meddled has a disk without a PV",
            "delete-before-pv-write-meddled has a disk without a PV",
        ]
    )
