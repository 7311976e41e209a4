"""A cluster for one history: the store, the disks, the sidecars and their kubelets, and what users do."""

import asyncio
import random
import time
from base64 import b64encode
from enum import Enum
from itertools import count
from typing import NamedTuple

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, DRIVER, DRIVER_ZONE
from tests.simulation import faults
from tests.simulation.backend import Backend
from tests.simulation.channel import Pod
from tests.simulation.controllers import CLAIMS, SNAPSHOTS, VOLUMES, Controllers, exists, volume_name
from tests.simulation.faults import Odds, Violation, trace
from tests.simulation.judge import PASSWORD, Judge
from tests.simulation.process import Process
from tests.simulation.store import Store

ZONES = ("a", "b")
NODES = tuple(f"{zone}-1" for zone in ZONES)
RETRY_SECONDS = 60
# Once the faults have stopped: a takeover, the longest back-off of the queue and of a watch, and several calls.
SETTLE_SECONDS = 400


class Mode(Enum):
    SINGLE = "one sidecar"
    ELECTED = "two replicas with leader election"
    PER_NODE = "a sidecar on each node"


class DriverKind(NamedTuple):
    name: str
    zone_key: str
    id_prefix: str = ""


MOCK = DriverKind(DRIVER, DRIVER_ZONE)
# The sidecar has a preset for its key, and knows that its ids ignore letter case.
AZURE = DriverKind(
    "disk.csi.azure.com",
    "topology.disk.csi.azure.com/zone",
    "/subscriptions/id/resourceGroups/shop/providers/Microsoft.Compute/disks/",
)


def _timestamp():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.odds = Odds()
        self.store = Store(_timestamp)
        self.judge = Judge(self)
        self.backends = []
        self.pods = []
        self.processes = {}
        self.events = []  # The body of each write.
        self.forbidden = set()  # The resources that RBAC withholds.
        self.unlistable = set()  # The resources whose every list fails.
        self.late_watches = set()  # The resources whose watches deliver nothing for now.
        self.before_write = {}  # By resource: what happens once, just before a sidecar next writes one.
        self.before_read = {}  # The same for a read.
        self.violation = asyncio.get_running_loop().create_future()
        self._kubelets = []
        self._serial = count()
        self._variant = seed
        self.controllers = Controllers(self.store, self.rng, NODES)
        self.use_driver(MOCK)

    def happens(self, chance):
        return chance > 0 and self.rng.random() < chance

    def vary(self, *options):
        """A choice that is a digit of the seed, so that the first seeds try each combination of such choices once."""
        self._variant, index = divmod(self._variant, len(options))
        return options[index]

    def fail(self, kind, detail):
        if not self.violation.done():
            self.violation.set_result(Violation(kind, detail))

    # Nodes

    def use_driver(self, driver):
        """Call it before anything else, since it makes the nodes and the class `good` anew."""
        self.driver = driver
        self.remove_nodes()
        self.add_nodes(objects.zonal_nodes(ZONES, key=driver.zone_key, driver=driver.name))
        self.set_class("good")

    def add_zones(self, number):
        """No pod is scheduled there, but requests and capacity objects name them."""
        zones = [f"extra-{index}" for index in range(number)]
        self.add_nodes(objects.zonal_nodes(zones, key=self.driver.zone_key, driver=self.driver.name))

    def add_nodes(self, nodes_and_csi_nodes):
        for obj in nodes_and_csi_nodes:
            self.store.create(f"{obj['kind'].lower()}s", obj)

    def remove_nodes(self):
        for plural in ("nodes", "csinodes"):
            for obj in self.store.all(plural):
                self.store.delete(plural, obj["metadata"]["name"])

    # Sidecars

    def deploy(self, mode, *arguments):
        trace.info("Deploying %s, with %s", mode.value, arguments)
        arguments = (f"--retry-interval-max={RETRY_SECONDS}s", *arguments)
        if mode is Mode.PER_NODE:
            self.backends = [Backend(self, zone) for zone in ZONES]
            arguments += ("--node-deployment", "--strict-topology", "--immediate-topology=false")
            self.pods = [Pod(f"node-{backend.zone}", backend, arguments) for backend in self.backends]
        elif mode is Mode.ELECTED:
            self.backends = [Backend(self)]
            self.pods = [Pod(name, self.backends[0], (*arguments, "--leader-election")) for name in ("left", "right")]
        else:
            self.backends = [Backend(self)]
            self.pods = [Pod("only", self.backends[0], arguments)]
        self.start()

    def start(self):
        self._kubelets = [asyncio.create_task(self._keep_running(pod)) for pod in self.pods]

    def add_pod(self, pod):
        self.pods.append(pod)
        self._kubelets.append(asyncio.create_task(self._keep_running(pod)))

    def kill_all(self):
        """Nothing runs until `start`."""
        for kubelet in self._kubelets:
            kubelet.cancel()
        for process in self.processes.values():
            process.kill()

    async def _keep_running(self, pod):
        while True:
            self.processes[pod.name] = Process(self, f"{pod.name}-{next(self._serial)}", pod)
            task = self.processes[pod.name].task
            await asyncio.wait([task])
            if not task.cancelled() and task.exception():
                trace.error("%s cannot start", pod.name, exc_info=task.exception())
            await asyncio.sleep(self.rng.uniform(1, 20))

    def break_pool(self, pool, how):
        for backend in self.backends:
            backend.broken_pools[pool] = how

    def mend_pools(self):
        for backend in self.backends:
            backend.broken_pools.clear()

    # Users

    async def pause(self):
        """Short as often as long, so that users act both in the middle of a step and between two."""
        await asyncio.sleep(self.rng.uniform(0, self.rng.choice((1.5, 30))))

    def set_class(self, name, *, policy="Delete", immediate=False, allowed=(), mount_options=None, **parameters):
        trace.info("Class %s gets the policy %s and the parameters %.80s", name, policy, parameters)
        if self.store.find("storageclasses", name):
            self.store.delete("storageclasses", name)
        new = objects.storage_class(name, self.driver.name, immediate=immediate, allowed=allowed)
        new |= {"reclaimPolicy": policy, "parameters": parameters}
        self.store.create("storageclasses", new | ({"mountOptions": mount_options} if mount_options else {}))

    def set_locked_class(self):
        """The class `locked` names two Secrets, and has a password among its mount options."""
        parameters = {"pool": "locked"}
        for use, name in (("provisioner", "storage-login"), ("node-stage", "mount-login")):
            self.set_secret(name)
            parameters |= {
                f"csi.storage.k8s.io/{use}-secret-name": name,
                f"csi.storage.k8s.io/{use}-secret-namespace": CSI,
            }
        self.set_class("locked", mount_options=[f"password={PASSWORD}"], **parameters)

    def set_secret(self, name):
        data = {"password": b64encode(f"{PASSWORD}-{name}".encode()).decode()}
        self.store.create("secrets", objects.named("Secret", name, CSI, data=data), CSI)

    def create_snapshot(self):
        """It is ready at once. Its content has the snapshot's name, and so has the driver's copy of the data."""
        name = f"snapshot-{next(self._serial)}"
        trace.info("A user creates %s", name)
        status = {"boundVolumeSnapshotContentName": name, "readyToUse": True, "restoreSize": "1Gi"}
        snapshot = self.store.create(SNAPSHOTS, objects.named("VolumeSnapshot", name, APPS, status=status), APPS)
        reference = {"name": name, "namespace": APPS, "uid": snapshot["metadata"]["uid"]}
        spec = {"driver": self.driver.name, "volumeSnapshotRef": reference}
        content = objects.named("VolumeSnapshotContent", name, spec=spec, status={"snapshotHandle": name})
        self.store.create("volumesnapshotcontents", content)
        return snapshot

    def delete_source(self, source):
        trace.info("A user deletes the source %s", source["metadata"]["name"])
        self.store.delete(f"{source['kind'].lower()}s", source["metadata"]["name"], APPS)

    def create_claim(self, class_name="good", name=None, node=None, *, source=None, size="1Gi"):
        """`source` is a claim or a snapshot to copy."""
        storage_class = self.store.get("storageclasses", class_name)
        if storage_class["volumeBindingMode"] != "Immediate":
            node = node or self.controllers.node_for(storage_class)
        new = objects.claim(
            name or f"claim-{next(self._serial)}", class_name, size=size, node=node, driver=self.driver.name
        )
        if source:
            group = {"apiGroup": "snapshot.storage.k8s.io"} if source["kind"] == "VolumeSnapshot" else {}
            new["spec"]["dataSource"] = {"kind": source["kind"], "name": source["metadata"]["name"], **group}
        claim = self.store.create(CLAIMS, new, APPS)
        if storage_class["reclaimPolicy"] == "Retain":
            self.judge.retained.add(volume_name(claim))
        trace.info(
            "A user creates %s of class %s on %s: %s", claim["metadata"]["name"], class_name, node, volume_name(claim)
        )
        return claim

    def delete_claim(self, claim):
        if exists(self.store, claim["metadata"]):
            trace.info("A user deletes the claim of %s", volume_name(claim))
            self.store.delete(CLAIMS, claim["metadata"]["name"], APPS)

    def attach(self, claim):
        """The VolumeAttachment has the name of the PV."""
        spec = {"nodeName": NODES[0], "source": {"persistentVolumeName": volume_name(claim)}}
        self.store.create("volumeattachments", objects.named("VolumeAttachment", volume_name(claim), spec=spec))

    def volume_of(self, claim):
        return self.store.find(VOLUMES, volume_name(claim))

    def is_bound(self, claim):
        found = exists(self.store, claim["metadata"])
        return bool(found and found["spec"].get("volumeName"))

    def disks_of(self, claim):
        return [backend.disks[volume_name(claim)] for backend in self.backends if volume_name(claim) in backend.disks]

    # Expectations

    async def within(self, seconds, condition, kind, detail):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise Violation(kind, f"{detail} within {seconds} s")
            await asyncio.sleep(1)

    async def expect_served(self, claim, seconds):
        detail = f"healthy claim {claim['metadata']['name']} did not get its PV"
        await self.within(seconds, lambda: self.volume_of(claim), faults.STARVATION, detail)

    async def bound_claim(self, class_name="good", **options):
        claim = self.create_claim(class_name, **options)
        await self.expect_bound(claim)
        return claim

    async def expect_bound(self, claim):
        detail = f"claim {claim['metadata']['name']} was not bound"
        await self.within(SETTLE_SECONDS, lambda: self.is_bound(claim), faults.STARVATION, detail)

    async def settle(self):
        """Ends the faults. The disks, PVs and claims must then come to agree, and stay so for a round of retries."""
        trace.info("The faults end")
        self.odds = Odds()
        deadline = time.monotonic() + SETTLE_SECONDS
        settled_since = None
        while settled_since is None or time.monotonic() < settled_since + RETRY_SECONDS:
            await asyncio.sleep(10)
            if violation := self.judge.unsettled():
                settled_since = None
                if time.monotonic() > deadline:
                    raise violation
            elif settled_since is None:
                settled_since = time.monotonic()
