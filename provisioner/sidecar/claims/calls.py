"""Sends a journal entry's calls to the driver, and tells the journal how they ended."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext

from google.protobuf import text_format

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.fairness import FairSemaphore
from provisioner.sidecar.claims.failures import ClaimReason, Failures, Overtaken
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.journal import Entry
from provisioner.volumes.volume_request import VolumeRequest
from provisioner.volumes.wire import create_request, request_for_log, requirement_bytes

log = logging.getLogger(__name__)
_SLOW_CALL_SECONDS = 1
_BYTES_IN_FLIGHT = 32 << 20  # For the requests whose sizes round up to the same power of two.
# Many drivers answer so when a step after the disk's creation fails, such as tagging it or waiting for it.
_INTERNAL_ERRORS = ("INTERNAL", "UNKNOWN", "DATA_LOSS")


def outcome_of(failure: CallFailed) -> Outcome:
    if not failure.sent:
        return Outcome.NOT_SENT
    if not failure.final:
        return Outcome.UNKNOWN
    return Outcome.INTERNAL_ERROR if failure.code in _INTERNAL_ERRORS else Outcome.REFUSED


class DriverCalls:
    def __init__(self, context: Context, pending: PendingClaims, failures: Failures) -> None:
        self._context = context
        self._journal = context.journal
        self._pending = pending
        self._failures = failures
        self._slots = FairSemaphore(context.retry_policy.calls)
        self._slots_by_size: dict[int, FairSemaphore] = {}

    async def create_volume(
        self, entry: Entry, secrets: Mapping[str, str], request: VolumeRequest | None = None
    ) -> pb.Volume:
        """`request` takes the place of the entry's own. Raises CallFailed, Refusal or ApiError."""
        request = request or entry.request
        async with self._slot_for_size_of(entry), self._slots.slot():
            await self._wait_until_ready(entry)
            self._journal.call_begins(entry)
            try:
                disk = await self._send(entry, request, secrets)
            except CallFailed as failure:
                self._journal.call_failed(entry, outcome_of(failure))
                raise
            except BaseException:
                self._journal.report(entry, Outcome.UNKNOWN)
                raise
        self._journal.disk_made(entry, disk.volume_id)
        if not disk.volume_id:
            cause = f"The driver's reply for {request.name} has no volume id."
            raise Refusal(cause, "Report that to the driver's makers.")
        return disk

    async def delete_volume(self, entry: Entry, secrets: Mapping[str, str]) -> None:
        """Only for disposal.py, which has the evidence. Raises CallFailed."""
        request = pb.DeleteVolumeRequest(volume_id=entry.handle, secrets=secrets)
        await self._context.driver.call("DeleteVolume", request, pb.DeleteVolumeResponse, secrets.values())

    def _slot_for_size_of(self, entry: Entry) -> AbstractAsyncContextManager[None]:
        """gRPC holds a request until it is answered, and one that names 5,000 segments has a megabyte."""
        rounded_up: int = 2 ** requirement_bytes(entry.requirement).bit_length()
        calls_that_fit = max(1, _BYTES_IN_FLIGHT // rounded_up)
        if calls_that_fit >= self._context.retry_policy.calls:
            return nullcontext()
        if rounded_up not in self._slots_by_size:
            self._slots_by_size[rounded_up] = FairSemaphore(calls_that_fit)
        return self._slots_by_size[rounded_up].slot()

    async def _wait_until_ready(self, entry: Entry) -> None:
        """A call may have waited long for the journal, a slot or the driver. Nobody may need its disk by now."""
        try:
            await self._context.driver.wait_if_away("CreateVolume")
            if entry.state is State.NEW:
                claim = await self._pending.claim_if_waiting(entry.request.claim.uid)
                if claim is None or claim.selected_node != entry.request.node:
                    raise Overtaken
            if entry.state is State.ENDED:
                raise Overtaken
        except BaseException:
            self._journal.report(entry, Outcome.NOT_SENT)
            raise

    async def _send(self, entry: Entry, request: VolumeRequest, secrets: Mapping[str, str]) -> pb.Volume:
        """The Provisioning event would add nothing to a quick success, so only a slow or failed first call gets one."""
        context = self._context
        last_call_failed = self._failures.waiting.reason(request.claim.uid) is ClaimReason.DRIVER_ERROR
        needs_event = entry.state is State.NEW and not last_call_failed

        def send_event_once() -> None:
            nonlocal needs_event
            if needs_event:
                needs_event = False
                message = f"Asking {context.options.driver} for volume {request.name}"
                context.events.normal(request.claim, "Provisioning", message)

        _log_request(request, entry)
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL_SECONDS, send_event_once)
        try:
            reply = await context.driver.call(
                "CreateVolume",
                create_request(request, entry.requirement, secrets),
                pb.CreateVolumeResponse,
                [*secrets.values(), *_options_with_values(request)],
                migrated=request.provisioner != context.options.driver,
            )
        except CallFailed:
            send_event_once()
            raise
        finally:
            timer.cancel()
        return reply.volume


def _options_with_values(request: VolumeRequest) -> list[str]:
    """The mount options that can hold a password. A class may join several with commas, and a driver split them."""
    return [each for option in request.mount_options for each in (option, *option.split(",")) if "=" in each]


def _log_request(request: VolumeRequest, entry: Entry) -> None:
    if log.isEnabledFor(logging.DEBUG):
        text = text_format.MessageToString(request_for_log(request, entry.requirement), as_one_line=True)
        log.debug("CreateVolume for claim %s/%s: %s", request.claim.namespace, request.claim.name, text)
