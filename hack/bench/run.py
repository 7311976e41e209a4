"""One measurement of one sidecar: a swept cluster, a fresh driver, and a watch that times each claim's PV."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from typing import NamedTuple

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from hack.bench import BenchError, population
from hack.bench.cluster import CLAIMS, USER, VOLUMES, Cluster, Stored, Volume
from hack.bench.load import at_full_speed
from hack.bench.process import Process
from provisioner.devcluster import objects
from provisioner.devcluster.objects import CSI, DRIVER
from provisioner.devcluster.pod import PodCredentials
from provisioner.devcluster.processes import accepts, environment_without, free_port, python_command

NO_RATE_LIMIT = ("--kube-api-qps=10000", "--kube-api-burst=10000")
POOL, TOO_LARGE = "1Pi", "2Pi"
_PATIENCE = 90
_CALLS = "csi_sidecar_operations_seconds_count"
_STRIDE = 7919  # A prime, so that consecutive claims go to nodes all over the cluster.


class Arrival(NamedTuple):
    moment: float
    volume: str


class _Change(msgspec.Struct):
    type: str
    object: Volume


class Run:
    sidecar: Process
    port: int

    def __init__(
        self,
        cluster: Cluster,
        command: Sequence[str],
        driver_name: str,
        driver_flags: Sequence[str],
        cleanup: ExitStack,
    ) -> None:
        self.cluster, self.api, self.plane = cluster, cluster.api, cluster.plane
        self.arrivals: dict[str, Arrival] = {}  # By claim, in order of time.
        self._command, self._driver_name = command, driver_name
        self._socket = self.plane.folder / "csi.sock"
        self._numbers = count()
        self._awaited: defaultdict[tuple[str, str], asyncio.Event] = defaultdict(asyncio.Event)
        self._waits = 0
        self._alive: Process | None = None
        self._watch: asyncio.Task[None] | None = None
        self._last_progress = time.monotonic()
        self._cleanup = cleanup
        self.start_driver(*driver_flags)

    def start_driver(self, *driver_flags: str) -> None:
        flags = [f"--name={self._driver_name}", f"--endpoint=unix://{self._socket}", f"--capacity={POOL}"]
        flags += ["--capabilities=CREATE_DELETE_VOLUME,PUBLISH_UNPUBLISH_VOLUME", *driver_flags]
        program = python_command("csi_provisioner_drivers.mock.main:main")
        self.driver = self.plane.workspace.child("driver", [*program, *flags], ready=lambda: accepts(self._socket))
        self._cleanup.callback(self.driver.kill)
        self.driver.start()

    def start_sidecar(self, *flags: str, wrapper: Sequence[str] = ()) -> None:
        """With a pod's credentials. `wrapper` goes before the sidecar's command, and must exec it."""
        self.stop_sidecar()
        self.port = free_port()
        pod = PodCredentials(self.plane, self.plane.tokens[USER], CSI)
        addresses = [f"--csi-address={self._socket}", f"--http-endpoint=127.0.0.1:{self.port}"]
        command = pod.wrap([*wrapper, *self._command, *addresses, *flags])
        env = environment_without("KUBECONFIG") | pod.environment | {"POD_NAMESPACE": CSI, "NAMESPACE": CSI}
        self.sidecar = self._alive = Process(self.plane.workspace.child("sidecar", command, env).start())

    def stop_sidecar(self) -> None:
        if self._alive:
            self._alive.kill()
            self._alive = None

    async def warm_up(self, *flags: str) -> float:
        """Starts the sidecar and lets it come to rest. Returns the seconds until a waiting claim had its PV."""
        claim = await self.claim()
        began = time.monotonic()
        self.start_sidecar(*flags)
        first = await self.volume_of(claim)
        await self.rest()
        return first.moment - began

    async def rest(self, seconds: float = 1) -> None:
        if not await self.sidecar.comes_to_rest(seconds):
            raise BenchError(f"The sidecar is still busy a minute after its last PV:\n{self.sidecar.child.log_tail(8)}")

    async def claim(self, failing: bool = False) -> str:
        """Creates a claim as the scheduler and the PV controller hand it over. A failing one fits no pool."""
        number = next(self._numbers)
        name, node = f"claim-{number}", population.node_name(number * _STRIDE % self.cluster.size.nodes)
        if failing:
            body = objects.claim(name, population.IMMEDIATE, size=TOO_LARGE, driver=self._driver_name)
        else:
            class_name = population.ZONAL if self._driver_name == DRIVER else population.LOCAL
            body = objects.claim(name, class_name, node=node, driver=self._driver_name)
        await self.api.send("POST", CLAIMS, body)
        return name

    async def claims(self, number: int, failing: bool = False) -> list[str]:
        names: list[str] = []

        async def add(_: int) -> None:
            names.append(await self.claim(failing))

        await at_full_speed(add, range(number))
        return names

    async def calls_made(self) -> int:
        """The CreateVolume calls that have ended, by the sidecar's own metrics."""
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.port}/metrics", raise_for_status=True) as reply:
            families = text_string_to_metric_families(await reply.text())
        counts = (sample for family in families for sample in family.samples if sample.name == _CALLS)
        return round(sum(sample.value for sample in counts if sample.labels["method_name"].endswith("/CreateVolume")))

    async def latency(self) -> float:
        """Milliseconds from sending one claim to seeing its PV."""
        began = time.monotonic()
        return ((await self.volume_of(await self.claim())).moment - began) * 1000

    async def volume_of(self, claim: str) -> Arrival:
        await self._seen("ADDED", claim)
        return self.arrivals[claim]

    async def last_volume_of(self, claims: Iterable[str]) -> float:
        return max([(await self.volume_of(claim)).moment for claim in claims])

    async def first_volume(self) -> None:
        await self._seen("ADDED", "")

    async def volume_gone(self, claim: str) -> None:
        await self._seen("DELETED", claim)

    async def _seen(self, change: str, claim: str) -> None:
        if not self._waits:
            self._last_progress = time.monotonic()
        self._waits += 1
        try:
            await self._awaited[change, claim].wait()
        finally:
            self._waits -= 1

    async def follow(self, tasks: asyncio.TaskGroup) -> None:
        version = (await self.api.read(f"{VOLUMES}?limit=1", Stored)).metadata.resource_version
        self._watch = tasks.create_task(self._follow(version))

    def stop_following(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _follow(self, version: str) -> None:
        decode = msgspec.json.Decoder(_Change).decode
        while True:  # The server ends a watch that lags, or that is old.
            async for line in self.api.lines(f"{VOLUMES}?watch=1&resourceVersion={version}"):
                try:
                    change = decode(line)
                except msgspec.ValidationError:
                    raise BenchError(f"The watch of PVs failed: {line[:400]!r}") from None
                volume, claim = change.object.metadata, change.object.spec.claim_ref.name
                version, self._last_progress = volume.resource_version, time.monotonic()
                if change.type == "ADDED":
                    self.arrivals[claim] = Arrival(self._last_progress, volume.name)
                for key in (claim, ""):
                    self._awaited[change.type, key].set()

    def check(self) -> None:
        for child in (self.driver, *([self._alive.child] if self._alive else [])):
            if not child.running:
                raise BenchError(f"The {child.name} ended with status {child.wait()}:\n{child.log_tail(8)}")
        if self._waits and time.monotonic() - self._last_progress > _PATIENCE:
            raise BenchError(f"No PV has changed for {_PATIENCE} s:\n{self.sidecar.child.log_tail(8)}")


@asynccontextmanager
async def new_run(
    cluster: Cluster, command: Sequence[str], driver_name: str, driver_flags: Sequence[str]
) -> AsyncIterator[Run]:
    """The body is cancelled with a BenchError, in an exception group, if the sidecar ends or stalls."""

    async def supervise() -> None:
        while True:
            await asyncio.sleep(0.5)
            run.check()

    await cluster.sweep()
    with ExitStack() as cleanup:
        run = Run(cluster, command, driver_name, driver_flags, cleanup)
        cleanup.callback(run.stop_sidecar)
        async with asyncio.TaskGroup() as tasks:
            await run.follow(tasks)
            supervisor = tasks.create_task(supervise())
            yield run
            run.check()
            supervisor.cancel()
            run.stop_following()
