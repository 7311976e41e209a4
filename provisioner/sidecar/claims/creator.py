"""From a journal entry to its PV. A first try, a retry and a recovery all take this one path."""

import asyncio
import logging
import time
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from provisioner import metrics
from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Object, Reference, Volume
from provisioner.kube.client import Json
from provisioner.kube.errors import ApiError
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.claims.handles import LiveHandles
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entries import Entry
from provisioner.sidecar.secrets import read_secret
from provisioner.topology import affinity
from provisioner.volumes import pv
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.records import handle_if_readable
from provisioner.volumes.volume_request import VolumeRequest
from provisioner.volumes.wire import create_request

log = logging.getLogger(__name__)


class VolumeCreator:
    def __init__(self, context: Context) -> None:
        self._context, self._journal = context, context.journal
        self._calls = asyncio.Semaphore(context.retry_policy.calls)
        self._handles = LiveHandles(context.client, context.options.driver)

    async def fulfil(self, entry: Entry, secrets: Mapping[str, str] | None = None) -> bool:
        """Returns with the entry struck, and whether it has a PV.

        Raises CallFailed, Refusal or ApiError, and leaves the entry open, parked, or struck if there can be no disk.
        """
        try:
            if entry.outcome_unknown and await self._has_volume(entry):
                self._journal.remove(entry)
                self._recovered(entry, "already_written", "already has its PV")
                return True
            if entry.withdrawn:
                self._journal.abandon(entry, "its entry was removed by hand")
                return False
            if secrets is None:
                secrets = await read_secret(self._context.client, entry.order.secrets.get(PROVISIONER))
            volume = await self._create(entry, secrets)
            if volume is None:
                return False
            await self._check(entry, volume, secrets)
            await self._write(entry, volume)
        except (Refusal, CallFailed, ApiError) as failure:
            if is_permanent(failure):
                self._journal.park(entry)
            raise
        return True

    async def _has_volume(self, entry: Entry) -> bool:
        order, informers = entry.order, self._context.informers
        if not (entry.may_have_pv or entry.withdrawn or order.name in informers.volumes.items):
            return False
        found = await self._context.client.get(VOLUMES, Volume, order.name)
        if found is None:
            entry.may_have_pv = entry.displaced = False
            return False
        # In per-node mode the claim may have moved on, and got a disk of the same name from another node.
        if (entry.displaced or not informers.reaches(found)) and not entry.withdrawn:
            raise self._displaced(entry)
        return True

    async def _create(self, entry: Entry, secrets: Mapping[str, str]) -> pb.Volume | None:
        order, context = entry.order, self._context
        async with self._calls:
            claim = context.informers.pending.get(order.claim.uid)
            if not entry.outcome_unknown and (claim is None or claim.selected_node != order.node):
                self._journal.remove(entry)
                return None
            doubted, entry.outcome_unknown = entry.outcome_unknown, True
            request = create_request(order, entry.requirement, secrets)
            in_tree = order.provisioner != context.options.driver
            try:
                reply = await context.driver.call(
                    "CreateVolume", request, pb.CreateVolumeResponse, secrets.values(), in_tree
                )
            except CallFailed as failure:
                # After an unknown outcome a final error proves nothing: the earlier call may have made the disk.
                if not doubted and (failure.final or not failure.sent):
                    self._journal.remove(entry)
                raise
        return reply.volume

    async def _check(self, entry: Entry, volume: pb.Volume, secrets: Mapping[str, str]) -> None:
        order, context, handle = entry.order, self._context, volume.volume_id
        if not handle:
            raise Refusal(f"The driver's reply for {order.name} has no volume id. Report that to the driver's makers.")
        defect = pv.defect(order, volume)
        user = next((name for name in context.informers.volumes_by_handle.get(handle, ()) if name != order.name), None)
        if defect and not user:
            user = await self._handles.user_of(handle)
        if user:
            self._journal.remove(entry)
            self._recovered(entry, "already_written", f"is in use by the PV {user}")
            raise Refusal(
                f"The driver answered with volume {handle}, which the PV {user} already uses. It is left alone. "
                "Check that the driver makes a new volume for each name."
            )
        if defect and self._may_be_kept(entry):
            self._journal.abandon(entry, f"the driver's volume {handle} may be in use, though {defect}")
            raise Refusal(f"The driver's volume {handle} gets no PV, because {defect}. It is left alone.")
        if defect:
            request = pb.DeleteVolumeRequest(volume_id=handle, secrets=secrets)
            try:
                await context.driver.call("DeleteVolume", request, pb.DeleteVolumeResponse, secrets.values())
            except CallFailed as failure:
                raise Refusal(f"The driver's volume {handle} is of no use: {defect}. Its {failure}") from None
            self._journal.remove(entry)
            self._recovered(entry, "cleaned_up", "was faulty, and is deleted")
            raise Refusal(f"The driver's volume {handle} was deleted again, because {defect}. Check the driver's log.")

    async def _write(self, entry: Entry, volume: pb.Volume) -> None:
        order, context = entry.order, self._context
        segments = pv.reported_segments(order, volume)
        context.space_changed(order.class_name, segments)
        place = pv.locate(order, segments, context.informers.index, context.policy, time.time())
        orphan = order.claim.uid not in context.informers.pending
        retained = self._may_be_kept(entry) and order.reclaim_policy == "Delete"
        if retained:
            order = replace(order, reclaim_policy="Retain")
        body = pv.build_volume(order, volume, place, context.options.driver, context.identity)
        entry.may_have_pv = True
        try:
            written = await context.client.create(VOLUMES, Object, body)
        except ApiError as error:
            if error.status != 409:
                raise
            written = await self._twin(entry, body, error)
        self._journal.remove(entry)
        log.log(EACH_VOLUME, "Provisioned %s (%s) for claim %s", order.name, volume.volume_id, order.claim.name)
        if retained:
            self._warn_retained(order, written.metadata.uid, volume.volume_id)
        self._recovered(entry, "retained" if retained else "written", f"({volume.volume_id}) has its PV now")
        if not orphan:
            context.events.normal(order.claim, "ProvisioningSucceeded", f"Successfully provisioned volume {order.name}")
            self._warn_of_place(order, place)

    def _may_be_kept(self, entry: Entry) -> bool:
        """Another sidecar may have served this claim meanwhile, and its owner may have chosen to keep the disk."""
        return entry.untrusted and entry.order.claim.uid not in self._context.informers.pending

    async def _twin(self, entry: Entry, ours: Json, conflict: ApiError) -> Object:
        """A PV that is already there counts as ours only if it is for the same disk, and is staying."""
        found = await self._context.client.get(VOLUMES, Volume, entry.order.name)
        if found is None:
            raise conflict
        # An in-tree source spells the disk's id in its own way, so the PVs are compared, not the reply with one.
        driver = self._context.options.driver
        handle = handle_if_readable(msgspec.json.decode(msgspec.json.encode(ours), type=Volume), driver)
        if found.metadata.deletion_timestamp or not handle or handle_if_readable(found, driver) != handle:
            raise self._displaced(entry, f" ({handle})")
        return found

    def _displaced(self, entry: Entry, handle: str = "") -> Refusal:
        self._journal.displace(entry)
        return Refusal(
            f"A PV named {entry.order.name} exists, but is for another disk or is being deleted. The volume of that "
            f"name{handle} stays in the journal, and gets its PV once that one is gone."
        )

    def _recovered(self, entry: Entry, outcome: str, result: str) -> None:
        if entry.recovered:
            metrics.RECOVERIES.labels(outcome).inc()
            message = f"Volume {entry.order.name}, which an earlier run of the sidecar asked for, {result}."
            log.info("%s", message)
            self._context.events.normal(entry.order.claim, "VolumeRecovered", message)

    def _warn_retained(self, order: VolumeRequest, uid: str, handle: str) -> None:
        message = (
            f"Volume {order.name} ({handle}) was recovered with the policy Retain: its claim is gone, and another "
            "sidecar may have run since it was asked for. If nobody needs it, set the PV's policy to Delete."
        )
        for about in (Reference("v1", VOLUMES.kind, "", order.name, uid), order.claim):
            self._context.events.warning(about, "VolumeRetained", message)

    def _warn_of_place(self, order: VolumeRequest, place: pv.VolumeLocation) -> None:
        events, index, where = self._context.events, self._context.informers.index, place.translation.affinity
        if objections := place.translation.objections:
            events.warning(
                order.claim,
                "TopologyNotTranslated",
                f"The PV keeps the driver's key, and works. {' '.join(objections[:3])} Make the labels agree for "
                "later volumes, or give --topology-key-map or --topology-value-map.",
            )
        selected = index.nodes.get(order.node)
        if not where or (selected and affinity.admits(where, selected.labels)):
            return
        described = f"The driver put volume {order.name} in {affinity.describe_affinity(where)}"
        if not affinity.admits_any_node(where, index):
            way_out = "Add a node there, or if storage zones are not compute zones, give --topology-value-map."
            events.warning(order.claim, "VolumeUnreachable", f"{described}, which no node can reach. {way_out}")
        elif selected:
            way_out = "The pod must run on a node there."
            message = f"{described}, which the selected node {order.node} cannot reach. {way_out}"
            events.warning(order.claim, "VolumeUnreachable", message)


def is_permanent(failure: Exception) -> bool:
    """Whether the failure is an answer, and not merely the lack of one."""
    if isinstance(failure, CallFailed):
        return failure.final
    return not (isinstance(failure, ApiError) and failure.transient)
