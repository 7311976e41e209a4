"""One sidecar's process: the real `run`, behind a network and a channel to the driver that fail."""

import asyncio
import time
from contextlib import nullcontext
from functools import cache

from provisioner.cli.sidecar import flags
from provisioner.devcluster.objects import CSI
from provisioner.kube.clock import Clock
from provisioner.sidecar import process as sidecar
from provisioner.sidecar.candidate import Candidate
from provisioner.sidecar.run import run
from provisioner.sidecar.wiring import ApiServer
from tests.simulation.channel import Channel
from tests.simulation.faults import trace
from tests.simulation.network import Network
from tests.simulation.pausing import start_as
from tests.simulation.rest import CONFIG

# Four times the defaults. Renewals would otherwise be most of the work of a history.
LEASE_TIMES = (
    "--leader-election-lease-duration=60s",
    "--leader-election-renew-deadline=40s",
    "--leader-election-retry-period=20s",
)


@cache
def _settings(arguments):
    return flags.parse([*LEASE_TIMES, *arguments])


class Process:
    """Runs from its construction until it is killed, stopped, or loses its Lease."""

    def __init__(self, world, name, pod):
        self.name = name
        self.pod = pod
        self.cut_off = False
        self._world = world
        self._settings = _settings(pod.arguments)
        self._stopping = asyncio.Event()
        self._dead = False
        self.task = start_as(self, self._live())

    def kill(self):
        if not self._dead:
            trace.info("%s is killed", self.name)
            self._dead = True
            self.task.cancel()
            asyncio.get_running_loop().resume(self)

    async def pause_while(self, waiting):
        trace.info("%s is paused", self.name)
        self._world.judge.interrupted(self)
        asyncio.get_running_loop().pause(self)
        await waiting
        trace.info("%s goes on", self.name)
        asyncio.get_running_loop().resume(self)

    async def stop(self):
        """As on SIGTERM."""
        self._stopping.set()
        await asyncio.wait([self.task])

    def check_alive(self):
        """Cancellation runs `finally` blocks, which a killed process never would. They must have no effect."""
        if self._dead:
            raise asyncio.CancelledError

    def about_to_act(self):
        if self._settings.leader_election:
            self._world.judge.about_to_act(self)

    def maybe_crash(self):
        if self._world.happens(self._world.odds.crash):
            self.kill()
        self.check_alive()

    async def _live(self):
        process = sidecar.Process(
            hostname=self.name,
            node_name=f"{self.pod.backend.zone}-1" if self.pod.backend.zone else "",
            lease_namespace=CSI,
            journal_namespace=CSI,
            capacity_namespace=CSI,
            candidate=lambda _: nullcontext(Candidate(self.name, self.name)),
            stopping=self._stopping,
        )
        clock = Clock(time.monotonic, time.time)
        api = ApiServer(CONFIG, lambda *_: Network(self, self._world))
        try:
            return await run(self._settings, process, clock, api, Channel(self, self._world))
        finally:
            self._dead = True
            self._world.judge.interrupted(self)
