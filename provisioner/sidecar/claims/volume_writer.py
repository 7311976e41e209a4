"""Checks the disk that the driver has returned, and writes its PV. Every coroutine raises Refusal or ApiError."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Object, Reference, Volume
from provisioner.kube.client import Json
from provisioner.kube.errors import Conflict
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.claims.disposal import Disposal
from provisioner.sidecar.claims.failures import Displaced, Failures, Overtaken
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.journal import Entry
from provisioner.volumes import pv
from provisioner.volumes.disks import handle_if_readable
from provisioner.volumes.volume_request import VolumeRequest

log = logging.getLogger(__name__)


class VolumeWriter:
    def __init__(self, context: Context, pending: PendingClaims, failures: Failures, disposal: Disposal) -> None:
        self._context = context
        self._journal = context.journal
        self._informers = context.informers
        self._pending = pending
        self._failures = failures
        self._disposal = disposal
        self._clock = asyncio.get_running_loop().time

    async def check(self, entry: Entry, disk: pb.Volume, secrets: Mapping[str, str]) -> None:
        """Raises Refusal if the claim must not get this disk."""
        if user := self._other_volume_in_use(entry):
            self._journal.report(entry, Outcome.DISK_DISPOSED)
            raise Refusal(
                f"The driver answered with volume {entry.handle}, which the PV {user} already uses. It is left alone.",
                "Check that the driver makes a new volume for each name.",
            )
        if defect := pv.defect(entry.request, disk):
            raise await self._disposal.reject_faulty_disk(entry, defect, secrets)

    async def write(self, entry: Entry, disk: pb.Volume, began: float) -> None:
        """For a claim that waits. `began` is when this try did, on the loop's clock."""
        request, context = entry.request, self._context
        location = self._locate(request, disk)
        await self._check_still_wanted(entry)
        await self._journal.mark(entry)
        await self._check_still_wanted(entry)
        await self._create(entry, pv.build_volume(request, disk, location, context.options.driver, context.identity))
        self.note_served(entry, began)
        context.events.normal(request.claim, "ProvisioningSucceeded", f"Successfully provisioned volume {request.name}")
        if location.translation.objections:
            metrics.UNTRANSLATED.inc()
        for reason, message in pv.place_warnings(request, location, self._informers.index, context.policy):
            context.events.warning(request.claim, reason, message)

    async def write_released(self, entry: Entry, request: VolumeRequest, disk: pb.Volume) -> Reference:
        """For a disk that is kept though no claim waits for it. Its PV has the policy Retain, and becomes Released."""
        request, context = replace(request, reclaim_policy="Retain"), self._context
        if entry.state is State.DISPLACED:
            suffix = hashlib.sha256(entry.handle.encode()).hexdigest()[:8]
            request = replace(request, name=f"{request.name}-kept-{suffix}")
        if await self._pending.read(request.claim):
            # Kubernetes would bind the PV to this claim, or make it Available for the next one of its name.
            made_up_uid = str(uuid.uuid5(uuid.NAMESPACE_OID, entry.handle))
            request = replace(request, claim=replace(request.claim, uid=made_up_uid))
        body = pv.build_volume(request, disk, self._locate(request, disk), context.options.driver, context.identity)
        await self._journal.mark(entry)
        written = await self._create(entry, body)
        return Reference("v1", VOLUMES.kind, "", request.name, written.metadata.uid)

    def note_served(self, entry: Entry, began: float) -> None:
        request, claim = entry.request, entry.request.claim
        self._failures.forget(claim.uid)
        self._pending.doubt(claim.uid)  # The cache will show it waiting for a moment longer.
        labels = request.class_name, request.source.kind if request.source else ""
        metrics.PROVISIONED.labels(*labels).inc()
        metrics.PROVISION_SECONDS.labels(*labels).observe(self._clock() - began)
        log.log(
            EACH_VOLUME, "Provisioned %s (%s) for claim %s/%s", request.name, entry.handle, claim.namespace, claim.name
        )

    def _other_volume_in_use(self, entry: Entry) -> str | None:
        """A Released PV with Retain does not count: some drivers give a re-created claim its former disk.

        Handles are compared as they are, since all claims of an Azure File class that names a share get that share.
        """
        for name in self._informers.volume_index.volumes_of_disk(entry.handle):
            other = self._informers.volumes.items[name]
            if name != entry.request.name and other.handle == entry.handle and not other.released_with_retain:
                return name
        return None

    def _locate(self, request: VolumeRequest, disk: pb.Volume) -> pv.VolumeLocation:
        segments = pv.reported_segments(request, disk)
        self._context.space_changed(request.class_name, segments)
        return pv.locate(request, segments, self._informers.index, self._context.policy, time.time())

    async def _check_still_wanted(self, entry: Entry) -> None:
        """Otherwise recovery decides what becomes of the disk."""
        if entry.state is not State.UNVERIFIED or not await self._pending.claim_if_waiting(entry.request.claim.uid):
            raise Overtaken

    async def _create(self, entry: Entry, body: Json) -> Object:
        try:
            with self._journal.writing_volume(entry):
                written = await self._context.client.create(VOLUMES, Object, body)
        except Conflict as conflict:
            written = await self._existing_volume(entry, body, conflict)
        self._journal.report_to_siblings(entry, Outcome.PV_EXISTS)
        return written

    async def _existing_volume(self, entry: Entry, body: Json, conflict: Conflict) -> Object:
        """A PV that is already there counts as ours only if it is for the same disk, and is staying."""
        ours = msgspec.json.decode(msgspec.json.encode(body), type=Volume)
        found = await self._context.client.get(VOLUMES, Volume, ours.metadata.name)
        if found is None:
            self._journal.note_disk_kept(entry)  # There was a PV a moment ago, and it may have been this disk's.
            raise conflict
        if not self._same_disk(ours, found):
            self._journal.report(entry, Outcome.FOREIGN_PV)
            raise Displaced(entry.request.name)
        if found.metadata.deletion_timestamp:
            self._journal.report_to_siblings(entry, Outcome.PV_EXISTS)
            raise Displaced(entry.request.name)
        return found

    def _same_disk(self, ours: Volume, found: Volume) -> bool:
        # An in-tree source spells the disk's id in its own way, so two PVs are compared, and not the reply with one.
        driver = self._context.options.driver
        handle = handle_if_readable(ours, driver)
        # Per-node drivers often use the name as the id, so two nodes' disks can have the same.
        same_place = self._informers.reaches(found) or found.spec.node_affinity == ours.spec.node_affinity
        return bool(handle) and handle_if_readable(found, driver) == handle and same_place
