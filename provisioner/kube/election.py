"""Leader election on a Lease, in the way of client-go, so that its candidates and ours exclude each other.

Other candidates take the Lease once they have seen it unchanged for its duration. They cannot have seen a write before
we sent it, so we lead only until a margin before that duration has passed since we sent our last successful write.
`guard` checks this on our own monotonic clock, and the loss is final.

A term is one value of leaseTransitions. Each of our processes starts a term of its own, even under the same name. The
annotations tell a later leader whether any other program has led since a given term, which the journal must know.
Where the cluster refuses or strips them, we lead without them, and no later leader can rule out another program.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct, field
from tenacity import AsyncRetrying, retry_if_not_result, wait_fixed, wait_random

from provisioner.kube.api.resources import LEASES
from provisioner.kube.client import Client, Json
from provisioner.kube.clock import Clock
from provisioner.kube.errors import ApiError, Conflict, NotFound

log = logging.getLogger(__name__)
# "FIRST-LAST": the unbroken run of terms in which this program was the leader.
TERMS = "csi-provisioner/terms"
# "TERM/RENEWTIME" of our last write. A Go sidecar in a pod of the same name starts no new term, and only this shows it.
LAST_WRITE = "csi-provisioner/last-write"
INSTANCE = "csi-provisioner/instance"
_OWN_ANNOTATIONS = (TERMS, LAST_WRITE, INSTANCE)
_PAUSE_AFTER_FAILURE = 0.25


class LeadershipLost(asyncio.CancelledError):
    """Ends the task that was about to act. No retry loop swallows it."""


class ElectionConfig(Struct, frozen=True):
    """`identity` is the holder's name. No two live processes may have both the same `identity` and `instance`."""

    namespace: str
    name: str
    identity: str
    duration: float = 15
    renew_deadline: float = 10
    retry_period: float = 5
    labels: Mapping[str, str] = field(default_factory=dict)
    instance: str = ""

    @property
    def validity(self) -> float:
        """How long one write lets us lead. The margin is for stopping, and for clocks that run at different rates."""
        margin = (self.duration - self.renew_deadline) / 5
        return self.duration - margin

    @property
    def renew_period(self) -> float:
        """A renewal starts early enough to have the whole renew deadline."""
        return min(self.retry_period, self.validity - self.renew_deadline)


def micro_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _annotations(lease: Json) -> dict[str, str]:
    return lease["metadata"].get("annotations") or {}


def _without_own_annotations(lease: Json) -> Json:
    others = {key: text for key, text in _annotations(lease).items() if key not in _OWN_ANNOTATIONS}
    return lease | {"metadata": lease["metadata"] | {"annotations": others}}


def _last_write_of(spec: Json) -> str:
    return f"{spec.get('leaseTransitions', 0)}/{spec.get('renewTime')}"


def _written_by_another_in_our_term(lease: Json) -> bool:
    spec = lease["spec"]
    mark = _annotations(lease).get(LAST_WRITE, "")
    return mark.startswith(f"{spec.get('leaseTransitions', 0)}/") and mark != _last_write_of(spec)


class Election:
    """`acquire`, and then keep `hold` running."""

    def __init__(self, client: Client, config: ElectionConfig, clock: Clock) -> None:
        self.config = config
        self.term = 0
        self.unbroken_since = 0
        self.lease_created = 0.0  # Unix time. A Lease that is deleted and made again counts its terms from 0.
        self.lease_uid = ""
        self._client = client
        self._clock = clock
        self._lease: Json | None = None
        self._observed_at = 0.0
        self._acquire_time = ""
        self._renewed: float | None = None  # When the last write that succeeded was sent.
        self._deadline = -math.inf
        self._lost = asyncio.Event()

    @property
    def healthy(self) -> bool:
        """False only for a leader that has stopped renewing."""
        return self._renewed is None or self._clock.monotonic() < self._renewed + self.config.duration

    @property
    def leading(self) -> bool:
        return not self._lost.is_set() and self._clock.monotonic() < self._deadline

    def guard(self) -> None:
        """The loss is final: a renewal that is answered late must not leave a leader whose tasks have ended."""
        if not self.leading:
            self._lost.set()
            raise LeadershipLost

    async def confirm(self) -> None:
        """Asks the API server, for a process that may have been paused together with its clock."""
        lease = await self._read()
        if lease is not None and not self._is_ours(lease):
            self._lost.set()
        self.guard()

    async def try_as_dry_run(self) -> None:
        """Sends the write that would take the Lease, as a dry run. Raises ApiError."""
        lease, _ = self._next_version_of(await self._read() or self._blank_lease())
        with suppress(Conflict):
            await self._store(lease, dry_run=True)

    async def acquire(self, eligible: Callable[[], bool] = lambda: True) -> None:
        """Bids whenever `eligible` allows it, until it has won."""
        config = self.config
        log.info("Waiting to lead, on Lease %s/%s", config.namespace, config.name)
        pause = wait_random(config.retry_period / 2, config.retry_period)
        await AsyncRetrying(retry=retry_if_not_result(bool), wait=pause)(self._try_to_acquire, eligible)
        log.info("Became the leader, as %s", config.identity)

    async def hold(self) -> None:
        """Renews, and returns when the Lease is lost."""
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._keep_renewing())
            await self._lost.wait()
            renewing.cancel()

    async def release(self) -> None:
        def clear_holder(lease: Json) -> bool:
            if not self._is_ours(lease):
                return False
            now = micro_time(self._clock.unix())
            lease["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": now}
            if LAST_WRITE in _annotations(lease):
                lease["metadata"]["annotations"][LAST_WRITE] = _last_write_of(lease["spec"])
            return True

        self._renewed = None
        self._deadline = -math.inf
        await self._client.edit(LEASES, self.config.name, self.config.namespace, clear_holder)

    def _is_ours(self, lease: Json) -> bool:
        """Whether this process holds it, or the one that this process has replaced."""
        if lease["spec"].get("holderIdentity") != self.config.identity:
            return False
        if INSTANCE not in _annotations(lease):
            return bool(lease["spec"].get("acquireTime") == self._acquire_time)
        return _annotations(lease)[INSTANCE] == self.config.instance and not _written_by_another_in_our_term(lease)

    async def _keep_renewing(self) -> None:
        while self._renewed is not None:
            await asyncio.sleep(max(0.0, self._renewed + self.config.renew_period - self._clock.monotonic()))
            left = self._deadline - self._clock.monotonic()
            if left <= 0 or not await self._renew_within(left):
                break
        self._lost.set()

    async def _renew_within(self, seconds: float) -> bool:
        """A slow request is never given up, as it may yet succeed. In case its connection is dead, another joins it."""

        async def renew_after(delay: float) -> None:
            await asyncio.sleep(delay)
            pause = wait_fixed(min(self.config.retry_period, _PAUSE_AFTER_FAILURE))
            await AsyncRetrying(retry=retry_if_not_result(bool), wait=pause)(self._acquire_or_renew)

        async with asyncio.TaskGroup() as group:
            tries = [group.create_task(renew_after(delay)) for delay in (0, seconds / 2)]
            done, pending = await asyncio.wait(tries, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
        if not done:
            log.warning("Lease %s could not be renewed in %.1f s", self.config.name, seconds)
        return bool(done)

    async def _try_to_acquire(self, eligible: Callable[[], bool]) -> bool:
        if not eligible():
            return False
        try:
            async with asyncio.timeout(self.config.renew_deadline):
                return await self._acquire_or_renew()
        except TimeoutError:
            log.warning("No answer in time for Lease %s", self.config.name)
            return False

    async def _acquire_or_renew(self) -> bool:
        """Acquires or renews the Lease, if it may."""
        try:
            if self._lease and self._renewed is not None and self._is_ours(self._lease):
                try:
                    return await self._write(self._lease)
                except (Conflict, NotFound):
                    log.debug("Lease %s has changed since we wrote it", self.config.name)
            return await self._read_and_write()
        except ApiError as error:
            log.log(logging.DEBUG if isinstance(error, Conflict) else logging.WARNING, "%s", error)
            return False

    async def _read(self) -> Json | None:
        lease = await self._client.get(LEASES, Json, self.config.name, self.config.namespace)
        return lease and {"spec": {}} | lease

    def _blank_lease(self) -> Json:
        return {"metadata": {"name": self.config.name}, "spec": {}}

    async def _read_and_write(self) -> bool:
        lease = await self._read()
        if lease is None:
            self._lease = None
            return await self._write(self._blank_lease())
        spec = lease["spec"]
        # Other machines' clocks prove nothing: a Lease ages from when we saw it change.
        if self._lease is None or self._lease["spec"] != spec:
            self._observed_at = self._clock.monotonic()
        self._lease = lease
        if self._is_ours(lease):
            return await self._write(lease)
        if self._renewed is not None:
            self._lost.set()
            return False
        expires = self._observed_at + spec.get("leaseDurationSeconds", 0)
        held = spec.get("holderIdentity") and self._clock.monotonic() < expires
        return not held and await self._write(lease)

    async def _write(self, old: Json) -> bool:
        config = self.config
        lease, since = self._next_version_of(old)
        sent = self._clock.monotonic()
        stored = await self._store(lease)
        self._lease = stored
        self._acquire_time = lease["spec"].get("acquireTime", "")
        self.term = lease["spec"]["leaseTransitions"]
        self.unbroken_since = since
        self.lease_created = datetime.fromisoformat(stored["metadata"]["creationTimestamp"]).timestamp()
        self.lease_uid = stored["metadata"]["uid"]
        self._renewed = sent
        next_renewal = max(self._clock.monotonic(), sent + config.renew_period)
        self._deadline = min(next_renewal + config.renew_deadline, sent + config.validity)
        return True

    async def _store(self, lease: Json, *, dry_run: bool = False) -> Json:
        """A policy may refuse our annotations, and accept the Lease as client-go writes it."""

        async def send(body: Json) -> Json:
            if "resourceVersion" in body["metadata"]:
                return await self._client.update(LEASES, Json, body, dry_run=dry_run)
            return await self._client.create(LEASES, Json, body, self.config.namespace, dry_run=dry_run)

        try:
            return await send(lease)
        except ApiError as error:
            if error.transient or isinstance(error, NotFound):
                raise
        return await send(_without_own_annotations(lease))

    def _next_version_of(self, old: Json) -> tuple[Json, int]:
        """The Lease as we write it next, and the first term of our unbroken run."""
        config = self.config
        now = micro_time(self._clock.unix())
        exists = "resourceVersion" in old["metadata"]
        spec = old["spec"] | {"renewTime": now, "leaseDurationSeconds": math.ceil(config.duration)}
        term = spec.get("leaseTransitions", 0)
        if self._renewed is None or not exists:
            term = term + 1 if exists else 0
            spec |= {"holderIdentity": config.identity, "acquireTime": now}
        spec["leaseTransitions"] = term
        since = self._start_of_unbroken_run(old)
        since = term if since is None else since
        annotations = _annotations(old) | {
            TERMS: f"{since}-{term}",
            LAST_WRITE: _last_write_of(spec),
            INSTANCE: config.instance,
        }
        labels = {**old["metadata"].get("labels", {}), **config.labels}
        metadata = old["metadata"] | {"labels": labels, "annotations": annotations}
        return old | {"metadata": metadata, "spec": spec}, since

    def _start_of_unbroken_run(self, lease: Json) -> int | None:
        """None if another program was the last to lead."""
        annotations = _annotations(lease)
        first, _, last = annotations.get(TERMS, "").partition("-")
        if last != str(lease["spec"].get("leaseTransitions", 0)) or not first.isdecimal():
            return None
        if _written_by_another_in_our_term(lease):
            return None
        return int(first)
