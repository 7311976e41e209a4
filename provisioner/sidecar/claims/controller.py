"""Gives each of our claims its volume. The queue's keys are claims' UIDs.

`_provision` is a claim's normal path. A claim that has a journal entry from an earlier try, or from an earlier run,
goes to recovery.py first.
"""

import asyncio
from collections.abc import Hashable

from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim, StorageClass
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.claims.advice import with_pointer
from provisioner.sidecar.claims.calls import DriverCalls
from provisioner.sidecar.claims.disposal import Disposal
from provisioner.sidecar.claims.failures import ClaimReason, Failures
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.claims.node_election import NodeElection
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.claims.recovery import Recovery
from provisioner.sidecar.claims.source_finalizers import SourceFinalizerController
from provisioner.sidecar.claims.volume_writer import VolumeWriter
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.journal import Entry
from provisioner.sidecar.secrets import read_secret
from provisioner.topology.segments import ZONE
from provisioner.volumes.claims import NotNow, why_not_now
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.preparation import PreparedCall, prepare_call
from provisioner.volumes.records import VolumeRecord
from provisioner.volumes.volume_request import VolumeRequest

# More claims than calls are worked on, so that journal writes can be shared even at --worker-threads=1.
_LEAST_WORKERS = 64
# More segments than this are hosts or racks. A share for each would make every turn slow to pick.
_MOST_ZONES = 64


class ClaimController:
    def __init__(
        self, context: Context, source_finalizers: SourceFinalizerController, node_election: NodeElection | None
    ) -> None:
        retries = context.retry_policy
        workers = max(retries.calls, _LEAST_WORKERS)
        self.queue = WorkQueue(
            "claims", self._reconcile, workers, retries.first_delay, retries.longest_delay, self._group_of
        )
        self._context = context
        self._source_finalizers = source_finalizers
        self._node_election = node_election
        self._informers = context.informers
        self._journal = context.journal
        self._clock = asyncio.get_running_loop().time
        self._lookups = LiveLookups(context.client)
        self._pending = PendingClaims(context)
        self._failures = Failures(context, self.queue.add)
        self._calls = DriverCalls(context, self._pending, self._failures)
        disposal = Disposal(context, self._pending, self._calls)
        self._writer = VolumeWriter(context, self._pending, self._failures, disposal)
        self._recovery = Recovery(context, self._pending, self._failures, self._calls, self._writer, disposal)
        self._informers.claims.listeners.append(self._claim_changed)
        self._informers.classes.listeners.append(self._class_changed)
        self._informers.volumes.listeners.append(self._volume_changed)
        self._journal.claim_listeners.append(self.queue.add)

    async def _reconcile(self, uid: str) -> Requeue | None:
        try:
            if self._journal.of_claim(uid) and (not_yet := await self._recovery.settle(uid)):
                return not_yet
            claim = await self._pending.claim_to_serve(uid)
            if claim is None:
                self._failures.forget(uid)
                return None
            storage_class = await self._informers.class_named(claim.class_name)
            per_node = self._informers.own_node is not None
            not_now = why_not_now(claim, storage_class, self._context.options.driver, per_node=per_node)
            if not_now or storage_class is None:
                return await self._postpone(claim, storage_class, not_now)
            return await self._provision(claim, storage_class)
        except (Refusal, CallFailed, ApiError) as failure:
            return await self._failures.handle(uid, failure)

    async def _provision(self, claim: Claim, storage_class: StorageClass) -> Requeue | None:
        """Builds the request, stores it, calls the driver, checks the reply, and writes the PV."""
        context, began = self._context, self._clock()
        entry = None
        try:
            call = await prepare_call(
                claim, storage_class, context.options, context.policy, self._informers.index, self._lookups
            )
            secrets = await read_secret(context.client, call.request.secrets.get(PROVISIONER))
            entry = await self._store(call)
            disk = await self._calls.create_volume(entry, secrets)
            await self._writer.check(entry, disk, secrets)
            await self._writer.write(entry, disk, began)
        except (Refusal, CallFailed, ApiError) as failure:
            return await self._recovery.after_failure(claim.metadata.uid, failure, entry)
        return None

    async def _store(self, call: PreparedCall) -> Entry:
        request = call.request
        self._check_name_is_free(request)
        if request.source:
            await self._source_finalizers.protect(request.source)
        if self.queue.failures(request.claim.uid):
            arrival = Arrival.RETRY
        else:
            arrival = Arrival.BACKLOG if self.queue.backlog else Arrival.FIRST_TRY
        return await self._journal.store_call(request, call.requirement, self._informers.volumes.version, arrival)

    def _check_name_is_free(self, request: VolumeRequest) -> None:
        """The driver answers a name that it knows with the disk that it has: another claim's, if UIDs are cut short."""
        owners = {entry.request.claim.uid for entry in self._journal.of_volume(request.name)}
        if volume := self._informers.volumes.items.get(request.name):
            owners.add(volume.claim_uid)
        if owners - {request.claim.uid}:
            raise Refusal(
                f"The volume name {request.name} is taken by a PV or claim other than this one.",
                "Create the claim again, and if this recurs, raise the sidecar's --volume-name-uuid-length.",
            )

    async def _postpone(self, claim: Claim, storage_class: StorageClass | None, why: NotNow | None) -> Requeue | None:
        """For a claim that is not ours to serve just now. A change of the claim or the class brings it back."""
        events, uid = self._context.events, claim.metadata.uid
        if storage_class is None:
            # Kubernetes itself reports this as ProvisioningFailed.
            message = f"The class {claim.class_name!r} does not exist. Create it, or a claim of another class."
            events.warning(claim.reference, "ClassNotFound", with_pointer(message, claim.reference))
            self._failures.set_reason(uid, ClaimReason.CLASS_MISSING)
            return None
        if why is NotNow.WAITS_FOR_POPULATOR:
            events.normal(claim.reference, "Provisioning", "Waiting for the populator of its data source")
        election = self._node_election if why is NotNow.WAITS_FOR_NODE_ELECTION else None
        if election and (next_bid := await election.bid(claim, storage_class)):
            self._failures.set_reason(uid, ClaimReason.NODE_ELECTION)
            return next_bid
        # A claim that we gave back keeps its reason and its age: its pod still waits for the same cause.
        if why is not NotNow.WAITS_FOR_POD or self._failures.waiting.reason(uid) is ClaimReason.IN_PROGRESS:
            self._failures.waiting.discard(uid)
        return None

    def _group_of(self, uid: str) -> Hashable:
        """Claims share workers and call slots by class and zone, which is how back ends fail."""
        claim = self._informers.pending.get(uid)
        if claim is None:
            return ""
        return self._informers.class_label(claim.class_name), self._zone_of(claim.selected_node)

    def _zone_of(self, node_name: str) -> Hashable:
        """Without the standard label, the driver's own segment stands for the zone."""
        index = self._informers.index
        node = index.nodes.get(node_name)
        if node is None:
            return ""
        if ZONE in node.labels:
            return node.labels[ZONE]
        keys = index.keys_of(node_name) or ()
        return tuple(map(node.labels.get, keys)) if len(index.groups(keys)) <= _MOST_ZONES else ""

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        if old:
            self._claim_left(old, new)
        if new and new.metadata.uid in self._informers.pending:
            uid = new.metadata.uid
            if self._failures.waiting.reason(uid) is None:
                self._failures.set_reason(uid, ClaimReason.IN_PROGRESS)
            self.queue.add(uid)

    def _claim_left(self, old: Claim, new: Claim | None) -> None:
        """Forgets what held only while the claim waited, or only for its former node."""
        uid = old.metadata.uid
        waits = uid in self._informers.pending
        if waits and new and new.selected_node == old.selected_node:
            return
        if self._node_election:
            self._node_election.forget(uid)
        if waits:
            self._failures.node_replaced(uid)
            return
        self._pending.forget(uid)
        self._failures.forget(uid)
        if self._journal.of_claim(uid):
            self.queue.add(uid)

    def _class_changed(self, name: str, _: StorageClass | None, new: StorageClass | None) -> None:
        if new is None:
            return
        for uid, claim in self._informers.pending.items():
            if claim.class_name == name:
                self.queue.add(uid)

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        informers = self._informers
        if old and old.claim_uid in informers.pending and old.claim_uid not in informers.volumes_by_claim:
            self._pending.doubt(old.claim_uid)
            self.queue.add(old.claim_uid)
        if old and new:
            return
        for entry in self._journal.of_volume(name):
            uid = entry.request.claim.uid
            # A first try sees its own PV arrive, and needs no second look.
            if entry.recovered or self.queue.failures(uid) or not entry.handle:
                self.queue.add(uid)
