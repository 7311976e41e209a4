"""A cluster for one history: the store, the disks, the sidecars and their kubelets, and what users do."""

import asyncio
import time
from enum import Enum
from itertools import count

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER
from tests.simulation import faults
from tests.simulation.backend import Backend
from tests.simulation.controllers import CLAIMS, VOLUMES, Controllers, exists, volume_name
from tests.simulation.faults import Odds, Violation, trace
from tests.simulation.judge import Judge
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


def _timestamp():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


class World:
    def __init__(self, rng):
        self.rng = rng
        self.odds = Odds()
        self.store = Store(_timestamp)
        self.judge = Judge(self)
        self.backends = []
        self.processes = {}
        self.events = []  # The body of each write.
        self.forbidden = set()  # The resources that RBAC withholds.
        self.violation = asyncio.get_running_loop().create_future()
        self._kubelets = []
        self._pods = []
        self._serial = count()
        Controllers(self.store, rng, NODES)
        self._add_nodes(ZONES)
        self.set_class("good")

    def happens(self, chance):
        return chance > 0 and self.rng.random() < chance

    def fail(self, kind, detail):
        if not self.violation.done():
            self.violation.set_result(Violation(kind, detail))

    def add_zones(self, number):
        """No pod is scheduled there, but requests and capacity objects name them."""
        self._add_nodes([f"extra-{index}" for index in range(number)])

    def _add_nodes(self, zones):
        for obj in objects.zonal_nodes(zones):
            self.store.create(f"{obj['kind'].lower()}s", obj)

    # Sidecars

    def deploy(self, mode, *arguments):
        trace.info("Deploying %s, with %s", mode.value, arguments)
        arguments = (f"--retry-interval-max={RETRY_SECONDS}s", *arguments)
        if mode is Mode.PER_NODE:
            self.backends = [Backend(self, zone) for zone in ZONES]
            arguments += ("--node-deployment", "--strict-topology", "--immediate-topology=false")
            self._pods = [(f"node-{backend.zone}", backend, arguments) for backend in self.backends]
        elif mode is Mode.ELECTED:
            self.backends = [Backend(self)]
            self._pods = [(name, self.backends[0], (*arguments, "--leader-election")) for name in ("left", "right")]
        else:
            self.backends = [Backend(self)]
            self._pods = [("only", self.backends[0], arguments)]
        self.start()

    def start(self):
        self._kubelets = [asyncio.create_task(self._keep_running(*pod)) for pod in self._pods]

    def kill_all(self):
        """Nothing runs until `start`."""
        for kubelet in self._kubelets:
            kubelet.cancel()
        for process in self.processes.values():
            process.kill()

    async def _keep_running(self, pod, backend, arguments):
        while True:
            self.processes[pod] = Process(self, f"{pod}-{next(self._serial)}", backend, arguments)
            task = self.processes[pod].task
            await asyncio.wait([task])
            if not task.cancelled() and task.exception():
                trace.error("%s cannot start", pod, exc_info=task.exception())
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

    def set_class(self, name, *, policy="Delete", immediate=False, **parameters):
        trace.info("Class %s gets the policy %s and the parameters %.80s", name, policy, parameters)
        if self.store.find("storageclasses", name):
            self.store.delete("storageclasses", name)
        new = objects.storage_class(name, immediate=immediate, reclaimPolicy=policy, parameters=parameters)
        self.store.create("storageclasses", new)

    def create_claim(self, class_name="good", name=None, node=None):
        storage_class = self.store.get("storageclasses", class_name)
        if storage_class["volumeBindingMode"] != "Immediate":
            node = node or self.rng.choice(NODES)
        new = objects.claim(name or f"claim-{next(self._serial)}", class_name, node=node, driver=DRIVER)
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
