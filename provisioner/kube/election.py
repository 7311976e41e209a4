"""Leader election on a Lease, in the way of client-go, so that its candidates and ours exclude each other."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from provisioner.kube.api.resources import LEASES
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError

log = logging.getLogger(__name__)
# "FIRST-LAST": the unbroken run of terms (values of leaseTransitions) in which this program was the leader.
TERMS = "csi-provisioner/terms"


class LeadershipLost(asyncio.CancelledError):
    """Ends the task that was about to act. No retry loop swallows it."""


@dataclass(frozen=True)
class ElectionConfig:
    namespace: str
    name: str
    identity: str
    duration: float = 15
    renew_deadline: float = 10
    retry_period: float = 5
    labels: Mapping[str, str] = field(default_factory=dict)


def micro_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Election:
    def __init__(self, client: Client, terms: ElectionConfig) -> None:
        self._client, self._terms = client, terms
        self.term = 0
        self.unbroken_since = 0
        self._lease: Json | None = None
        self._seen_at = 0.0
        self._renewed: float | None = None  # When the last write that succeeded was sent.
        self._lost = asyncio.Event()

    @property
    def _deadline(self) -> float:
        if self._renewed is None or self._lost.is_set():
            return float("-inf")
        return self._renewed + self._terms.renew_deadline

    @property
    def healthy(self) -> bool:
        """False only for a leader that has stopped renewing."""
        return self._renewed is None or time.monotonic() < self._renewed + self._terms.duration

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._deadline

    def guard(self) -> None:
        """The loss is final: a renewal that is answered late must not leave a leader whose tasks have ended."""
        if not self.leading:
            self._lost.set()
            raise LeadershipLost

    async def confirm(self) -> None:
        """Asks the API server, for a process that may have been paused together with its clock."""
        lease = await self._client.get(LEASES, Json, self._terms.name, self._terms.namespace)
        if lease is not None and lease["spec"].get("holderIdentity") != self._terms.identity:
            self._lost.set()
        self.guard()

    async def acquire(self) -> None:
        log.info("Waiting to lead, on Lease %s/%s", self._terms.namespace, self._terms.name)
        while not await self._try(self._terms.renew_deadline):
            await asyncio.sleep(self._terms.retry_period * random.uniform(0.5, 1))
        log.info("Became the leader, as %s", self._terms.identity)

    async def hold(self) -> None:
        """Renews, and returns when the Lease is lost: `duration - renew_deadline` before anyone may take it."""
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._renew())
            await self._lost.wait()
            renewing.cancel()

    async def release(self) -> None:
        def let_go(lease: Json) -> bool:
            ours: bool = lease["spec"].get("holderIdentity") == self._terms.identity
            lease["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": micro_time()}
            return ours

        self._renewed = None
        await self._client.edit(LEASES, self._terms.name, self._terms.namespace, let_go)

    async def _renew(self) -> None:
        period, renewed = self._terms.retry_period, True
        while True:
            left = self._deadline - time.monotonic()
            # The period counts from when the last renewal was sent, as the deadline does.
            pause = left - (self._terms.renew_deadline - period) if renewed else min(period, 0.25, left)
            await asyncio.sleep(max(0.0, pause))
            left = self._deadline - time.monotonic()
            if left <= 0:
                return self._lost.set()
            # A try gets part of the time only, so that one dead connection does not cost the Lease.
            renewed = await self._try(min(left, max(left / 2, 1)))

    async def _try(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                if self._lease and self._lease["spec"].get("holderIdentity") == self._terms.identity:
                    try:
                        return await self._write(self._lease)
                    except ApiError as error:
                        if error.status not in (404, 409):
                            raise
                return await self._contend()
        except TimeoutError:
            log.warning("No answer in time for Lease %s", self._terms.name)
        except ApiError as error:
            log.log(logging.DEBUG if error.status == 409 else logging.WARNING, "%s", error)
        return False

    async def _contend(self) -> bool:
        lease = await self._client.get(LEASES, Json, self._terms.name, self._terms.namespace)
        if lease is None:
            self._lease = None
            return await self._write({"metadata": {"name": self._terms.name}, "spec": {}})
        spec = lease.setdefault("spec", {})
        # Other machines' clocks prove nothing: a Lease ages from when we saw it change.
        if self._lease is None or self._lease["spec"] != spec:
            self._seen_at = time.monotonic()
        self._lease = lease
        if spec.get("holderIdentity") != self._terms.identity:
            if self._renewed is not None:
                self._lost.set()
                return False
            if spec.get("holderIdentity") and time.monotonic() < self._seen_at + spec.get("leaseDurationSeconds", 0):
                return False
        return await self._write(lease)

    async def _write(self, old: Json) -> bool:
        terms, now, sent = self._terms, micro_time(), time.monotonic()
        meta, spec = dict(old["metadata"]), dict(old["spec"])
        exists = "resourceVersion" in meta
        term = spec.get("leaseTransitions", 0)
        first, _, last = meta.get("annotations", {}).get(TERMS, "").partition("-")
        unbroken = last == str(term) and first.isdecimal()
        if spec.get("holderIdentity") != terms.identity:
            term += exists
            spec |= {"holderIdentity": terms.identity, "acquireTime": now, "leaseTransitions": term}
        since = int(first) if unbroken else term
        spec |= {"renewTime": now, "leaseDurationSeconds": math.ceil(terms.duration)}
        meta["labels"] = {**meta.get("labels", {}), **terms.labels}
        meta["annotations"] = {**meta.get("annotations", {}), TERMS: f"{since}-{term}"}
        lease = {**old, "metadata": meta, "spec": spec}
        if exists:
            self._lease = await self._client.update(LEASES, Json, lease)
        else:
            self._lease = await self._client.create(LEASES, Json, lease, terms.namespace)
        self.term, self.unbroken_since, self._renewed = term, since, sent
        return True
