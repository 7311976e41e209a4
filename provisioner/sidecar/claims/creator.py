"""Takes a journal entry to its PV. A first try, a retry and a recovery all go this one way.

`verify` finds out what became of the PV and the claim, where that is in doubt. `create` sends the stored request and
writes the PV. Both only report what they learn to the journal, which decides the entry's state.

A disk that is of no use is deleted only if nothing can be using it: no PV names it, no claim is bound to its name, and
no other sidecar can have served its claim. Every other disk gets a PV, and Kubernetes decides from there.
"""

import asyncio
import logging
import time
from collections.abc import Mapping

import msgspec
from google.protobuf import text_format
from msgspec.structs import replace

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import Claim, Object, Reference, Volume
from provisioner.kube.client import Json
from provisioner.kube.errors import ApiError, Conflict
from provisioner.kube.fairness import FairSemaphore
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.journal import Entry
from provisioner.sidecar.secrets import read_secret
from provisioner.volumes import pv
from provisioner.volumes.disks import handle_if_readable
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.volume_request import VolumeRequest
from provisioner.volumes.wire import create_request, request_for_log

log = logging.getLogger(__name__)
_SLOW_CALL_SECONDS = 1
# Many drivers answer so when a step after the disk's creation fails, such as tagging it or waiting for it.
_INTERNAL_ERRORS = ("INTERNAL", "UNKNOWN", "DATA_LOSS")


class Displaced(Refusal):
    def __init__(self, volume_name: str) -> None:
        super().__init__(
            f"A PV named {volume_name} exists, but is for another disk or is being deleted.",
            "The volume gets its PV once that one is gone.",
        )


def outcome_of(failure: CallFailed) -> Outcome:
    if not failure.sent:
        return Outcome.NOT_SENT
    if not failure.final:
        return Outcome.UNKNOWN
    return Outcome.INTERNAL_ERROR if failure.code in _INTERNAL_ERRORS else Outcome.REFUSED


class VolumeCreator:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._journal = context.journal
        self._informers = context.informers
        self._call_slots = FairSemaphore(context.retry_policy.calls)

    async def verify(self, entry: Entry) -> bool:
        """Returns whether the entry turned out to have its PV, and so has ended. Raises ApiError."""
        if not self._is_in_doubt(entry):
            return False
        request = entry.request
        claim = self._informers.pending.get(request.claim.uid)
        if claim is None or not entry.trusted:
            claim = await self._live_claim(request)
        volume = await self._context.client.get(VOLUMES, Volume, request.name)
        outcome = self._judge(entry, claim, volume)
        if outcome is Outcome.PV_EXISTS:
            self._journal.report_to_all(entry, outcome)
            self._recovered(entry, "already_written", "already has its PV")
            return True
        self._journal.report(entry, outcome)
        if volume:
            self._note_foreign_volume(entry, volume)
        elif claim is None:
            self._journal.claim_went_without_volume(entry)
        elif not claim.spec.volume_name:
            # A claim that has never been bound has given nobody a disk to put data on.
            self._journal.set_trusted(entry, trusted=True)
        return False

    async def create(self, entry: Entry, secrets: Mapping[str, str] | None = None) -> bool:
        """Returns whether the PV is written. Raises CallFailed, Refusal or ApiError."""
        try:
            if secrets is None:
                secrets = await read_secret(self._context.client, entry.request.secrets.get(PROVISIONER))
            volume = await self._call(entry, secrets)
            if volume is None:
                return False
            await self._check(entry, volume, secrets)
            await self._write(entry, volume)
        except (Refusal, ApiError) as failure:
            if isinstance(failure, Refusal) or not failure.transient:
                self._journal.report(entry, Outcome.REFUSED)
            raise
        return True

    def _is_in_doubt(self, entry: Entry) -> bool:
        if entry.state is State.ENDED:
            return False
        left_unseen = entry.request.claim.uid not in self._informers.pending and not entry.claim_gone
        return (
            entry.state in (State.UNVERIFIED, State.DISPLACED, State.WITHDRAWN)
            or entry.request.name in self._informers.volumes.items
            or left_unseen
        )

    async def _live_claim(self, request: VolumeRequest) -> Claim | None:
        claim = await self._context.client.get(CLAIMS, Claim, request.claim.name, request.claim.namespace)
        return claim if claim and claim.metadata.uid == request.claim.uid else None

    def _judge(self, entry: Entry, claim: Claim | None, volume: Volume | None) -> Outcome:
        if volume:
            # In per-node mode the claim may have moved on, and got a disk of the same name from another node.
            foreign = entry.state is State.DISPLACED or not self._informers.reaches(volume)
            return Outcome.FOREIGN_PV if foreign else Outcome.PV_EXISTS
        if claim and claim.spec.volume_name == entry.request.name:
            # The claim has had its PV, which somebody has taken away or is making again. Its disk is in use.
            foreign = entry.state is State.DISPLACED or self._informers.own_node is not None
            return Outcome.FOREIGN_PV if foreign else Outcome.PV_EXISTS
        return Outcome.FOREIGN_PV if claim and self._waits_for_another_node(claim) else Outcome.NO_PV

    def _waits_for_another_node(self, claim: Claim) -> bool:
        """That node is about to make the claim's PV. A call of ours could only race it, and leave one disk over."""
        own_node = self._informers.own_node
        if own_node is None or claim.spec.volume_name or claim.metadata.deletion_timestamp:
            return False
        return claim.selected_node not in ("", own_node.name)

    def _note_foreign_volume(self, entry: Entry, volume: Volume) -> None:
        """Should it be the same disk after all, its owner's wish to keep it must outlast that PV."""
        if volume.spec.reclaim_policy != "Delete":
            self._journal.set_trusted(entry, trusted=False)

    async def _call(self, entry: Entry, secrets: Mapping[str, str]) -> pb.Volume | None:
        """None if the entry has ended while it waited for its turn."""
        async with self._call_slots.slot():
            if self._is_unwanted(entry):
                self._journal.report(entry, Outcome.UNWANTED)
            if entry.state is State.ENDED:
                return None
            self._journal.call_begins(entry)
            try:
                volume = await self._send(entry, secrets)
            except CallFailed as failure:
                self._journal.call_failed(entry, outcome_of(failure))
                raise
            except BaseException:
                self._journal.report(entry, Outcome.UNKNOWN)
                raise
        self._journal.disk_made(entry, volume.volume_id)
        return volume

    def _is_unwanted(self, entry: Entry) -> bool:
        request = entry.request
        claim = self._informers.pending.get(request.claim.uid)
        if entry.state is State.NEW:
            return claim is None or claim.selected_node != request.node
        # A repeat would most likely make a new disk, which this policy would then keep for ever.
        return claim is None and request.reclaim_policy != "Delete"

    async def _send(self, entry: Entry, secrets: Mapping[str, str]) -> pb.Volume:
        """The Provisioning event would add nothing to a quick success, so only a slow or failed first call gets one."""
        request, context = entry.request, self._context
        announced = entry.state is not State.NEW

        def announce() -> None:
            nonlocal announced
            if not announced:
                announced = True
                message = f"Asking {context.options.driver} for volume {request.name}"
                context.events.normal(request.claim, "Provisioning", message)

        _log_request(entry)
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL_SECONDS, announce)
        try:
            reply = await context.driver.call(
                "CreateVolume",
                create_request(request, entry.requirement, secrets),
                pb.CreateVolumeResponse,
                secrets.values(),
                migrated=request.provisioner != context.options.driver,
            )
        except CallFailed:
            announce()
            raise
        finally:
            timer.cancel()
        return reply.volume

    async def _check(self, entry: Entry, volume: pb.Volume, secrets: Mapping[str, str]) -> None:
        """Raises Refusal if the volume must not get a PV."""
        name, handle = entry.request.name, volume.volume_id
        if not handle:
            raise Refusal(f"The driver's reply for {name} has no volume id.", "Report that to the driver's makers.")
        defect = pv.defect(entry.request, volume)
        others = (other for other in self._informers.volumes_of_disk(handle) if other != name)
        # The claims of an Azure File class that names a share all get that share, each under a handle of its own.
        user = next((other for other in others if self._informers.volumes.items[other].handle == handle), None)
        if defect and not user:
            user = next(iter(await self._informers.volumes_of_disk_now(handle)), None)
        if user:
            self._journal.report(entry, Outcome.DISK_DISPOSED)
            self._recovered(entry, "already_written", f"is in use by the PV {user}")
            raise Refusal(
                f"The driver answered with volume {handle}, which the PV {user} already uses. It is left alone.",
                "Check that the driver makes a new volume for each name.",
            )
        if defect:
            await self._dispose_of(entry, handle, defect, secrets)

    async def _dispose_of(self, entry: Entry, handle: str, defect: str, secrets: Mapping[str, str]) -> None:
        """Always raises: Refusal says what became of the faulty volume."""
        claim = await self._live_claim(entry.request)
        if not entry.trusted or (claim and claim.spec.volume_name == entry.request.name):
            self._journal.report(
                entry, Outcome.GIVEN_UP, f"the driver's volume {handle} may be in use, though {defect}"
            )
            raise Refusal(
                f"The driver's volume {handle} gets no PV, because {defect}. It is left alone.",
                "Delete it in the storage system if nobody needs it.",
            )
        request = pb.DeleteVolumeRequest(volume_id=handle, secrets=secrets)
        try:
            await self._context.driver.call("DeleteVolume", request, pb.DeleteVolumeResponse, secrets.values())
        except CallFailed as failure:
            cause = f"The driver's volume {handle} is of no use: {defect}. Its {str(failure).rstrip('.')}."
            raise Refusal(cause, "Check the driver's log.") from None
        self._journal.report(entry, Outcome.DISK_DISPOSED)
        self._recovered(entry, "cleaned_up", "was faulty, and is deleted")
        raise Refusal(f"The driver's volume {handle} was deleted again, because {defect}.", "Check the driver's log.")

    async def _write(self, entry: Entry, volume: pb.Volume) -> None:
        request, context = entry.request, self._context
        segments = pv.reported_segments(request, volume)
        context.space_changed(request.class_name, segments)
        location = pv.locate(request, segments, self._informers.index, context.policy, time.time())
        claim_waits = request.claim.uid in self._informers.pending
        retained = not entry.trusted and request.reclaim_policy == "Delete"
        if retained:
            request = replace(request, reclaim_policy="Retain")
        body = pv.build_volume(request, volume, location, context.options.driver, context.identity)
        try:
            written = await context.client.create(VOLUMES, Object, body)
        except Conflict as conflict:
            written = await self._existing_volume(entry, body, conflict)
        self._journal.report_to_all(entry, Outcome.PV_EXISTS)
        claim = request.claim
        log.log(
            EACH_VOLUME, "Provisioned %s (%s) for claim %s/%s", request.name, entry.handle, claim.namespace, claim.name
        )
        if retained:
            self._warn_retained(request, written.metadata.uid, volume.volume_id)
        self._recovered(entry, "retained" if retained else "written", f"({volume.volume_id}) has its PV now")
        if location.translation.objections:
            metrics.UNTRANSLATED.inc()
        if claim_waits:
            context.events.normal(claim, "ProvisioningSucceeded", f"Successfully provisioned volume {request.name}")
            for reason, message in pv.place_warnings(request, location, self._informers.index, context.policy):
                context.events.warning(claim, reason, message)

    async def _existing_volume(self, entry: Entry, body: Json, conflict: Conflict) -> Object:
        """A PV that is already there counts as ours only if it is for the same disk, and is staying."""
        found = await self._context.client.get(VOLUMES, Volume, entry.request.name)
        if found is None:
            raise conflict
        ours = msgspec.json.decode(msgspec.json.encode(body), type=Volume)
        if found.metadata.deletion_timestamp or not self._same_disk(ours, found):
            self._journal.report(entry, Outcome.FOREIGN_PV)
            self._note_foreign_volume(entry, found)
            raise Displaced(entry.request.name)
        return found

    def _same_disk(self, ours: Volume, found: Volume) -> bool:
        # An in-tree source spells the disk's id in its own way, so two PVs are compared, and not the reply with one.
        driver = self._context.options.driver
        handle = handle_if_readable(ours, driver)
        # Per-node drivers often use the name as the id, so two nodes' disks can have the same.
        same_place = self._informers.reaches(found) or found.spec.node_affinity == ours.spec.node_affinity
        return bool(handle) and handle_if_readable(found, driver) == handle and same_place

    def _recovered(self, entry: Entry, outcome: str, result: str) -> None:
        if entry.recovered:
            metrics.RECOVERIES.labels(outcome).inc()
            message = f"Volume {entry.request.name}, which an earlier run of the sidecar asked for, {result}."
            log.info("%s", message)
            self._context.events.normal(entry.request.claim, "VolumeRecovered", message)

    def _warn_retained(self, request: VolumeRequest, uid: str, handle: str) -> None:
        message = (
            f"Volume {request.name} ({handle}) was recovered with the policy Retain: its claim is gone, and another "
            "sidecar may have run since it was asked for. If nobody needs it, set the PV's policy to Delete."
        )
        for about in (Reference("v1", VOLUMES.kind, "", request.name, uid), request.claim):
            self._context.events.warning(about, "VolumeRetained", message)


def _log_request(entry: Entry) -> None:
    if log.isEnabledFor(logging.DEBUG):
        request = request_for_log(entry.request, entry.requirement)
        claim = entry.request.claim
        text = text_format.MessageToString(request, as_one_line=True)
        log.debug("CreateVolume for claim %s/%s: %s", claim.namespace, claim.name, text)
