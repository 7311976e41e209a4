"""One Lease lets one command at a time replace PVs in a cluster, so whoever holds it may finish any record.

A command that finds the Lease held watches it. If it is renewed, the command refuses. If not, its holder has died.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from provisioner.errors import Refusal
from provisioner.kube.api.resources import LEASES, NAMESPACES
from provisioner.kube.client import Client, Json
from provisioner.kube.config import Config
from provisioner.kube.election import micro_time
from provisioner.kube.errors import ApiError, Conflict, NoAnswer, NotFound
from provisioner.repair.replace.records import NAMESPACE
from provisioner.repair.replace.waiting import Patience

LEASE = "repair"
_DURATION = 15
_WRITES_FOR = 10  # Seconds after a renewal was sent. The rest of the duration is for writes to arrive.
_RENEW_EVERY = 2
_PROCESS_TABLE = "csi-provisioner/process-table"
_CONNECTIONS = 16


class Busy(Refusal):
    def __init__(self, holder: str) -> None:
        super().__init__(f"Another command is changing PVs: {holder}.", "Run this again when it has ended.")


@asynccontextmanager
async def exclusive_client(config: Config, command: str) -> AsyncIterator[Client]:
    """A client that writes only while this process holds the Lease. Raises Busy."""
    async with Client(config, timeout=_WRITES_FOR, fence=None) as own:
        lock = _Lock(own, command)
        await Patience().persist(lock.acquire)
        renewing = asyncio.create_task(lock.keep_renewing())
        try:
            async with Client(config, connections=_CONNECTIONS, fence=lock.guard) as client:
                yield client
        finally:
            renewing.cancel()
            with suppress(ApiError):  # Then it expires.
                await lock.release()


def _process_table() -> str:
    """Equal for two processes only if each can see the other's process id. Empty outside Linux."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _holder_has_exited(lease: Json) -> bool:
    """On the machine of a command that was killed, the next need not wait for the Lease to expire."""
    table, _, pid = lease["metadata"].get("annotations", {}).get(_PROCESS_TABLE, "").rpartition(" ")
    return bool(table) and table == _process_table() and not Path("/proc", pid).exists()


class _Lock:
    def __init__(self, client: Client, command: str) -> None:
        self._client = client
        self._identity = f"{command} on {socket.gethostname()}, process {os.getpid()}, since {micro_time(time.time())}"
        self._renewed = 0.0  # By the wall clock, which also counts the time that a laptop sleeps.
        self._taken_by = ""

    def guard(self) -> None:
        if self._taken_by:
            raise Busy(self._taken_by)
        if abs(time.time() - self._renewed) > _WRITES_FOR:
            raise NoAnswer("update", LEASES, 0, "the Lease has not been renewed in time", NAMESPACE)

    async def acquire(self) -> None:
        lease = await self._client.get(LEASES, Json, LEASE, NAMESPACE)
        if lease is None:
            await self._create()
            return
        holder = lease["spec"].get("holderIdentity")
        if holder and holder != self._identity and not _holder_has_exited(lease):
            lease = await self._once_abandoned(lease)
        sent = time.time()
        await self._client.update(LEASES, Json, self._as_ours(lease))
        self._renewed = sent

    async def keep_renewing(self) -> None:
        def renew(lease: Json) -> bool:
            if (holder := lease["spec"].get("holderIdentity")) != self._identity:
                self._taken_by = holder or "it took over while this one could not reach the API server"
                return False
            lease["spec"]["renewTime"] = micro_time(time.time())
            return True

        while not self._taken_by:
            await asyncio.sleep(_RENEW_EVERY)
            sent = time.time()
            with suppress(ApiError):  # `guard` stops the writes until a renewal succeeds.
                if await self._client.edit(LEASES, LEASE, NAMESPACE, renew):
                    self._renewed = sent

    async def release(self) -> None:
        def let_go(lease: Json) -> bool:
            return bool(lease["spec"].pop("holderIdentity", "") == self._identity)

        await self._client.edit(LEASES, LEASE, NAMESPACE, let_go)

    async def _once_abandoned(self, lease: Json) -> Json:
        """Other machines' clocks prove nothing, so the Lease must be seen to stay as it is."""

        async def changed() -> Json | None:
            now = await self._client.get(LEASES, Json, LEASE, NAMESPACE)
            return now if now and now["spec"] != lease["spec"] else None

        latest = await Patience().until(changed, _DURATION)
        if latest and (holder := latest["spec"].get("holderIdentity")):
            raise Busy(holder)
        return latest or lease

    async def _create(self) -> None:
        lease = self._as_ours({"metadata": {"name": LEASE}})
        sent = time.time()
        try:
            await self._client.create(LEASES, Json, lease, NAMESPACE)
        except NotFound:
            with suppress(Conflict):
                await self._client.create(NAMESPACES, Json, {"metadata": {"name": NAMESPACE}})
            await self._client.create(LEASES, Json, lease, NAMESPACE)
        self._renewed = sent

    def _as_ours(self, lease: Json) -> Json:
        annotations = lease["metadata"].get("annotations", {}) | {_PROCESS_TABLE: f"{_process_table()} {os.getpid()}"}
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION,
            "renewTime": micro_time(time.time()),
        }
        return lease | {"metadata": lease["metadata"] | {"annotations": annotations}, "spec": spec}
