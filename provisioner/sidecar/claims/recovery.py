"""All that concerns a claim's older journal entries: those of an earlier try, and those of an earlier run.

`settle` takes three steps:

1. Whatever is in doubt about the claim and its PV is asked of the API server.
2. If the claim waits, an entry whose outcome is unknown is repeated as it is, so that a retry cannot move to another
   zone. An entry from a Lease is first confirmed against the claim and its class. Other entries leave the claim free
   for a new request, and the first PV ends them all, since they name the same volume.
3. If the claim does not wait, the call is repeated to learn the disk's id. The disk is then deleted if there is
   evidence that nobody has used it, and otherwise gets a Released PV with the policy Retain.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from provisioner import metrics
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Claim, Reference, StorageClass, Volume
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue
from provisioner.sidecar.claims.advice import Failure
from provisioner.sidecar.claims.calls import DriverCalls
from provisioner.sidecar.claims.confirmation import CleanUp, clean_up_of, confirmed_request, lies_within
from provisioner.sidecar.claims.disposal import Disposal
from provisioner.sidecar.claims.failures import Displaced, Failures, Overtaken
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.claims.reclaim import Verdict
from provisioner.sidecar.claims.volume_writer import VolumeWriter
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.journal import Entry
from provisioner.sidecar.secrets import read_secret
from provisioner.volumes.claims import needs_volume
from provisioner.volumes.disks import disk_behind, disk_named, handle_if_readable
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.preparation import requirement_for, resolve_claim
from provisioner.volumes.volume_request import VolumeRequest

log = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self,
        context: Context,
        pending: PendingClaims,
        failures: Failures,
        calls: DriverCalls,
        writer: VolumeWriter,
        disposal: Disposal,
    ) -> None:
        self._context = context
        self._journal = context.journal
        self._informers = context.informers
        self._pending = pending
        self._failures = failures
        self._calls = calls
        self._writer = writer
        self._disposal = disposal
        self._lookups = LiveLookups(context.client)
        self._clock = asyncio.get_running_loop().time

    async def settle(self, uid: str) -> Requeue | None:
        """None if no entry stands in the way of the normal path. Raises ApiError."""
        volumes_version = self._informers.volumes.version
        for entry in self._journal.of_claim(uid):
            await self._verify(entry)
        if not self._journal.of_claim(uid):
            return None
        claim = await self._pending.claim_to_serve(uid)
        if claim is None:
            self._failures.forget(uid)
            return await self._try_each(self._journal.of_claim(uid), self._clean_up)
        self._journal.note_claim_unbound(uid, volumes_version)
        for entry in self._journal.of_claim(uid):
            await self._compare_with_class(entry, claim)
        pinning = [entry for entry in self._journal.of_claim(uid) if entry.state.pins_claim or entry.being_deleted]
        return await self._try_each(pinning, self._repeat)

    async def after_failure(self, uid: str, failure: Failure, entry: Entry | None) -> Requeue:
        """For a try on the normal path. An older request gets a turn if the new one cannot be built, or is too late."""
        requeue = await self._handle(uid, failure, entry)
        older = [each for each in self._journal.of_claim(uid) if each is not entry]
        if entry and isinstance(failure, CallFailed) and failure.code == "ALREADY_EXISTS":
            await self._try_each([each for each in older if each.request.name == entry.request.name], self._repeat)
        elif entry is None and isinstance(failure, Refusal):
            await self._try_each([each for each in older if each.confirmed], self._repeat)
        return requeue

    async def _try_each(self, entries: Sequence[Entry], step: Callable[[Entry], Awaitable[None]]) -> Requeue | None:
        """The newest comes first. None if all of these entries have ended."""
        requeue = None
        for entry in reversed(entries):
            if entry.state is State.ENDED:
                continue
            try:
                await step(entry)
            except (Refusal, CallFailed, ApiError) as failure:
                requeue = await self._handle(entry.request.claim.uid, failure, entry)
            self._journal.expire_if_due(entry)
        if requeue is None and any(entry.state is not State.ENDED for entry in entries):
            return Requeue()
        return requeue

    async def _handle(self, uid: str, failure: Failure, entry: Entry | None) -> Requeue:
        if isinstance(failure, Overtaken):
            return Requeue(after=0)
        is_lasting = isinstance(failure, Refusal) or (isinstance(failure, ApiError) and not failure.transient)
        if entry and is_lasting:
            self._journal.report(entry, Outcome.REFUSED)
        return await self._failures.handle(uid, failure, entry)

    # Step 1: what has become of the claim and the PV

    async def _verify(self, entry: Entry) -> None:
        if not self._is_in_doubt(entry):
            return
        request, began = entry.request, self._clock()
        if entry.state is State.WITHDRAWN:
            self._pending.doubt(request.claim.uid)  # Another sidecar may have served the claim, and ended the entry.
        claim = await self._pending.claim_if_waiting(request.claim.uid) or await self._pending.read(request.claim)
        volume = await self._context.client.get(VOLUMES, Volume, request.name)
        outcome = self._outcome_of(entry, claim, volume)
        if outcome is not Outcome.PV_EXISTS:
            self._journal.report(entry, outcome)
            return
        self._journal.report_to_siblings(entry, outcome)
        self._pending.doubt(request.claim.uid)
        self._count(entry, "already_written", "already has its PV")
        if entry.handle and not entry.record.keep:  # This run wrote the PV, and lost the reply.
            self._writer.note_served(entry, began)

    def _is_in_doubt(self, entry: Entry) -> bool:
        if entry.state is State.ENDED:
            return False
        return (
            entry.state in (State.UNVERIFIED, State.DISPLACED, State.WITHDRAWN)
            or entry.request.name in self._informers.volumes.items
            or not (entry.is_judged or self._pending.waits_by_trusted_cache(entry.request.claim.uid))
        )

    def _outcome_of(self, entry: Entry, claim: Claim | None, volume: Volume | None) -> Outcome:
        own_node = self._informers.own_node
        if volume:
            # In per-node mode the claim may have moved on, and got a disk of the same name from another node.
            foreign = entry.state is State.DISPLACED or not self._informers.reaches(volume)
            return Outcome.FOREIGN_PV if foreign else Outcome.PV_EXISTS
        if claim and claim.spec.volume_name == entry.request.name:
            # The claim has had its PV, which somebody has taken away or is making again. Its disk is in use.
            return Outcome.FOREIGN_PV if entry.state is State.DISPLACED or own_node else Outcome.PV_EXISTS
        if claim and own_node and needs_volume(claim) and claim.selected_node not in ("", own_node.name):
            return Outcome.FOREIGN_PV  # That node is about to write the PV.
        return Outcome.NO_PV

    # Step 2: the claim waits

    async def _compare_with_class(self, entry: Entry, claim: Claim) -> None:
        """An entry lets go of its claim if the class is not the one that it was made from."""
        storage_class = self._informers.classes.items.get(claim.class_name)
        if storage_class and not entry.confirmed and (request := await self._rebuild(entry, claim, storage_class)):
            self._journal.confirm(entry, request)
        if not entry.confirmed or (storage_class and storage_class.metadata.uid != entry.request.class_uid):
            self._journal.report(entry, Outcome.STALLED)

    async def _rebuild(self, entry: Entry, claim: Claim, storage_class: StorageClass) -> VolumeRequest | None:
        """The entry's request from the live claim and class, if they give that request."""
        context = self._context
        try:
            resolved = await resolve_claim(claim, storage_class, context.options, self._lookups)
            if resolved.placement.allowed and not self._informers.own_node:
                allowed = requirement_for(resolved, context.policy, self._informers.index, node="")
                if not lies_within(entry.requirement, allowed):
                    return None
        except Refusal:
            return None  # The normal path meets the same Refusal, and reports it.
        return confirmed_request(entry.request, resolved.request)

    async def _repeat(self, entry: Entry) -> None:
        if entry.state is State.DISPLACED:
            raise Displaced(entry.request.name)
        if entry.being_deleted or not entry.confirmed:
            await self._make_way(entry)
            return
        began = self._clock()
        secrets = await read_secret(self._context.client, entry.request.secrets.get(PROVISIONER))
        disk = await self._calls.create_volume(entry, secrets)
        await self._writer.check(entry, disk, secrets)
        await self._writer.write(entry, disk, began)
        self._count(entry, "written", f"({entry.handle}) has its PV now")

    async def _make_way(self, entry: Entry) -> None:
        """The claim must not get this entry's disk, which has the name that a new request needs."""
        request = self._clean_up_of(entry).request
        if (await self._disposal.judge(entry, request.reclaim_policy)).deletes:
            await self._find_and_delete(entry, request)

    # Step 3: the claim does not wait

    async def _clean_up(self, entry: Entry) -> None:
        if not entry.is_judged and await self._pending.waits_by_api_server(entry.request.claim):
            return  # The cache is late, or the claim is about to be bound.
        request, may_write_volume = self._clean_up_of(entry)
        if entry.state is State.DISPLACED:
            verdict = await self._judge_displaced(entry, request)
        else:
            verdict = await self._disposal.judge(entry, request.reclaim_policy)
        if verdict is None:
            return
        if verdict.deletes:
            await self._find_and_delete(entry, request)
        elif may_write_volume:
            await self._find_and_keep(entry, request, verdict)
        else:
            because = f"no class confirms its request, and the disk is to be kept: {verdict.because}"
            self._journal.report(entry, Outcome.GIVEN_UP, because)

    def _clean_up_of(self, entry: Entry) -> CleanUp:
        if entry.confirmed:
            return CleanUp(entry.request, may_write_volume=True)
        return clean_up_of(entry.request, self._informers.classes.items, self._context.options.driver)

    async def _judge_displaced(self, entry: Entry, request: VolumeRequest) -> Verdict | None:
        """None while the PV in the way may be of a disk with the same id. Deleting ours could then hit that one."""
        other = await self._context.client.get(VOLUMES, Volume, request.name)
        if other is None:
            return None
        is_the_claims = other.spec.claim_ref is not None and other.spec.claim_ref.uid == request.claim.uid
        verdict = await self._disposal.judge(entry, request.reclaim_policy, claim_has_other_disk=is_the_claims)
        driver = self._context.options.driver
        # Where the id is the name, ours is known without a call, which might make a disk that was not there.
        if not entry.handle and handle_if_readable(other, driver) != request.name:
            await self._calls.create_volume(entry, await self._secrets_of(request), request)
        other_disk = disk_behind(other)
        if entry.handle and not (other_disk and other_disk.may_be(disk_named(entry.handle, driver))):
            return verdict
        if other.spec.reclaim_policy != "Delete":
            self._journal.note_disk_kept(entry)  # Should it be the same disk, its owner's wish must outlast that PV.
        return None

    async def _find_and_delete(self, entry: Entry, request: VolumeRequest) -> None:
        secrets = await self._secrets_of(request)
        if not entry.handle:
            await self._calls.create_volume(entry, secrets, request)
        if user := await self._disposal.delete(entry, secrets):
            self._count(entry, "already_written", f"is in use by the PV {user}")
        else:
            self._count(entry, "cleaned_up", "was of no use to any claim, and is deleted")

    async def _find_and_keep(self, entry: Entry, request: VolumeRequest, verdict: Verdict) -> None:
        disk = await self._calls.create_volume(entry, await self._secrets_of(request), request)
        if users := self._informers.volume_index.volumes_of_disk(entry.handle):
            self._journal.report_to_siblings(entry, Outcome.DISK_DISPOSED)
            self._count(entry, "already_written", f"is in use by the PV {users[0]}")
            return
        volume = await self._writer.write_released(entry, request, disk)
        is_unexpected = request.reclaim_policy == "Delete"
        self._count(entry, "retained" if is_unexpected else "written", f"({entry.handle}) has its PV now")
        if is_unexpected:
            self._warn_retained(entry, volume, verdict)

    async def _secrets_of(self, request: VolumeRequest) -> dict[str, str]:
        return await read_secret(self._context.client, request.secrets.get(PROVISIONER))

    def _warn_retained(self, entry: Entry, volume: Reference, verdict: Verdict) -> None:
        message = (
            f"Volume {volume.name} ({entry.handle}) has no claim, and is kept with the policy Retain, because "
            f"{verdict.because}. Look at its data. Setting the PV's policy to Delete destroys it."
        )
        for about in (volume, entry.request.claim):
            self._context.events.warning(about, "VolumeRetained", message)

    def _count(self, entry: Entry, outcome: str, result: str) -> None:
        if entry.recovered:
            metrics.RECOVERIES.labels(outcome).inc()
            message = f"Volume {entry.request.name}, which an earlier run of the sidecar asked for, {result}."
            log.info("%s", message)
            self._context.events.normal(entry.request.claim, "VolumeRecovered", message)
