"""Gives each of our claims its volume, and sees each journal entry to its end. The queue's keys are claims' UIDs.

One reconcile has three steps, and sends CreateVolume for at most one new request:

1. Whatever is in doubt about the claim's entries is settled with the API server.
2. If an entry pins the claim, or the claim no longer waits, only stored requests are repeated. So a retry after an
   unknown outcome cannot move to another zone.
3. Otherwise the request is built from the claim and its class as they are. All of a claim's requests name the same
   volume, so the first PV ends all of its entries. An older request is repeated only if the present one cannot be
   sent, or if the driver says that the older one's disk is in its way.
"""

import asyncio
from collections.abc import Hashable, Mapping, Sequence

from provisioner import metrics
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import Claim, Object, StorageClass
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.claims.advice import with_pointer
from provisioner.sidecar.claims.creator import Displaced, VolumeCreator
from provisioner.sidecar.claims.failures import ClaimReason, Failures
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.claims.node_election import NodeElection
from provisioner.sidecar.claims.source_finalizers import SourceFinalizerController
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.journal import Entry
from provisioner.sidecar.secrets import read_secret
from provisioner.topology.segments import ZONE
from provisioner.volumes.builder import belongs_to_populator, serves
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.preparation import PreparedCall, prepare_call
from provisioner.volumes.records import VolumeRecord
from provisioner.volumes.volume_request import VolumeRequest

# More claims than calls are worked on, so that journal writes can be shared even at --worker-threads=1.
_LEAST_WORKERS = 64
# The requisite segments change whenever nodes come and go. A failing claim follows that only so many times.
_MOST_ENTRIES_FOR_ONE_REQUEST = 3
# More segments than this are hosts or racks. A share for each would make every turn slow to pick.
_MOST_ZONES = 64


class ClaimController:
    def __init__(
        self, context: Context, protection: SourceFinalizerController, node_election: NodeElection | None
    ) -> None:
        self._context = context
        self._protection = protection
        self._node_election = node_election
        self._informers = context.informers
        self._journal = context.journal
        self._clock = asyncio.get_running_loop().time
        self._lookups = LiveLookups(context.client)
        self._creator = VolumeCreator(context)
        retries = context.retry_policy
        workers = max(retries.calls, _LEAST_WORKERS)
        self.queue = WorkQueue(
            "claims", self._reconcile, workers, retries.first_delay, retries.longest_delay, self._group_of
        )
        self._failures = Failures(context, self.queue.add)
        self._served: set[str] = set()  # They have had a PV, though the cache still shows them waiting.
        self._informers.claims.listeners.append(self._claim_changed)
        self._informers.classes.listeners.append(self._class_changed)
        self._informers.volumes.listeners.append(self._volume_changed)
        self._journal.claim_listeners.append(self.queue.add)

    async def _reconcile(self, uid: str) -> Requeue | None:
        try:
            await self._verify_entries(uid)
            claim = await self._claim_without_volume(uid)
        except ApiError as error:
            return await self._failures.handle(uid, error)
        entries = self._journal.of_claim(uid)
        if claim is None:
            self._failures.forget(uid)
            return await self._repeat(entries)
        self._journal.claim_waits(uid)
        self._park_entries_of_replaced_class(claim)
        if pinning := [entry for entry in entries if entry.state.pins_claim]:
            return await self._repeat(pinning)
        return await self._provision(claim)

    async def _verify_entries(self, uid: str) -> None:
        for entry in self._journal.of_claim(uid):
            began = self._clock()
            if not await self._creator.verify(entry):
                continue
            self._mark_served(uid)
            if entry.handle:  # This run wrote the PV, and lost the reply.
                self._count_success(entry.request, began)

    async def _claim_without_volume(self, uid: str) -> Claim | None:
        claim = self._informers.pending.get(uid)
        if claim is None or uid in self._informers.volumes_by_claim:
            return None
        if uid in self._served and not await self._lost_its_volume(claim):
            return None
        return claim

    async def _lost_its_volume(self, claim: Claim) -> bool:
        """A late sync must not make a deleted volume again, so the caches are not believed here."""
        client, meta = self._context.client, claim.metadata
        if await client.get(VOLUMES, Object, self._context.options.naming.name(claim.reference)):
            return False
        live = await client.get(CLAIMS, Claim, meta.name, meta.namespace)
        if live is None or live.metadata.uid != meta.uid or live.spec.volume_name or live.metadata.deletion_timestamp:
            return False
        self._served.discard(meta.uid)
        return True

    def _park_entries_of_replaced_class(self, claim: Claim) -> None:
        storage_class = self._informers.classes.items.get(claim.class_name)
        for entry in self._journal.of_claim(claim.metadata.uid):
            if storage_class and storage_class.metadata.uid != entry.request.class_uid:
                self._journal.report(entry, Outcome.STALLED)

    async def _repeat(self, entries: Sequence[Entry]) -> Requeue | None:
        """Sends the stored requests, the newest first. Returns None if all of these entries have ended."""
        requeue = None
        for entry in reversed(entries):
            uid = entry.request.claim.uid
            if entry.state is State.ENDED:
                continue
            try:
                await self._create(entry, self._clock())
            except (Refusal, CallFailed, ApiError) as failure:
                requeue = await self._failures.handle(uid, failure, entry)
            self._journal.expire_if_due(entry)
        if all(entry.state is State.ENDED for entry in entries) and not self._awaits_volume(entries):
            return None
        return requeue or Requeue()

    def _awaits_volume(self, entries: Sequence[Entry]) -> bool:
        """Whether these entries' claim still needs a volume."""
        uids = {entry.request.claim.uid for entry in entries}
        return any(uid in self._informers.pending and uid not in self._served for uid in uids)

    async def _provision(self, claim: Claim) -> Requeue | None:
        uid, began = claim.metadata.uid, self._clock()
        entry = None
        try:
            storage_class = await self._class_to_serve(claim)
            if storage_class is None:
                return await self._repeat_meanwhile(claim)
            if self._informers.own_node and not claim.selected_node:
                return await self._bid(claim, storage_class)
            context = self._context
            call = await prepare_call(
                claim, storage_class, context.options, context.policy, self._informers.index, self._lookups
            )
            secrets = await read_secret(context.client, call.request.secrets.get(PROVISIONER))
            entry = self._entry_for(call) or await self._new_entry(call)
            await self._create(entry, began, secrets)
        except (Refusal, CallFailed, ApiError) as failure:
            requeue = await self._failures.handle(uid, failure, entry)
            could_not_be_sent = isinstance(failure, Refusal) and entry is None
            if could_not_be_sent or (isinstance(failure, CallFailed) and failure.code == "ALREADY_EXISTS"):
                await self._repeat([older for older in self._journal.of_claim(uid) if older is not entry])
            return None if uid in self._served else requeue
        return None

    async def _class_to_serve(self, claim: Claim) -> StorageClass | None:
        """None if the claim is not for us to serve just now."""
        events, uid = self._context.events, claim.metadata.uid
        found = await self._informers.class_named(claim.class_name)
        if found is None:
            # Kubernetes itself reports this as ProvisioningFailed. The class's arrival brings the claim back.
            message = f"The class {claim.class_name!r} does not exist. Create it, or a claim of another class."
            events.warning(claim.reference, "ClassNotFound", with_pointer(message, claim.reference))
            self._failures.set_reason(uid, ClaimReason.CLASS_MISSING)
            return None
        if not serves(self._context.options.driver, found.provisioner):
            self._failures.waiting.discard(uid)
            return None
        if found.waits_for_pod and not claim.selected_node:
            # A claim that we gave back keeps its reason and its age: its pod still waits for the same cause.
            if self._failures.waiting.reason(uid) is ClaimReason.IN_PROGRESS:
                self._failures.waiting.discard(uid)
            return None
        needs_election = self._informers.own_node and not claim.selected_node
        if belongs_to_populator(claim) and not needs_election:
            events.normal(claim.reference, "Provisioning", "Waiting for the populator of its data source")
            self._failures.waiting.discard(uid)
            return None
        return found

    async def _bid(self, claim: Claim, storage_class: StorageClass) -> Requeue | None:
        uid = claim.metadata.uid
        requeue = await self._node_election.bid(claim, storage_class) if self._node_election else None
        if requeue:
            self._failures.set_reason(uid, ClaimReason.NODE_ELECTION)
            return requeue
        self._failures.waiting.discard(uid)
        return None

    async def _repeat_meanwhile(self, claim: Claim) -> Requeue | None:
        """For a claim that gets no new request just now. One that any node may take next is left to that node."""
        if self._informers.own_node and not claim.selected_node:
            return None
        return await self._repeat(self._journal.of_claim(claim.metadata.uid))

    def _entry_for(self, call: PreparedCall) -> Entry | None:
        entries = [entry for entry in self._journal.of_claim(call.request.claim.uid) if entry.request == call.request]
        exact = next((entry for entry in entries if entry.requirement == call.requirement), None)
        return exact or (entries[-1] if len(entries) >= _MOST_ENTRIES_FOR_ONE_REQUEST else None)

    async def _new_entry(self, call: PreparedCall) -> Entry:
        request = call.request
        if request.source:
            await self._protection.protect(request.source)
        self._check_name_is_free(request)
        if self.queue.failures(request.claim.uid):
            arrival = Arrival.RETRY
        else:
            arrival = Arrival.BACKLOG if self.queue.backlog else Arrival.FIRST_TRY
        return await self._journal.add(request, call.requirement, arrival)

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

    async def _create(self, entry: Entry, began: float, secrets: Mapping[str, str] | None = None) -> None:
        uid = entry.request.claim.uid
        if entry.state is State.DISPLACED:
            # A call could only make a disk that can have no PV. If the claim has moved on, that is no failure.
            if uid in self._informers.pending:
                raise Displaced(entry.request.name)
        elif await self._creator.create(entry, secrets):
            self._mark_served(uid)
            self._count_success(entry.request, began)

    def _mark_served(self, uid: str) -> None:
        self._failures.forget(uid)
        if uid in self._informers.pending:
            self._served.add(uid)

    def _count_success(self, request: VolumeRequest, began: float) -> None:
        labels = request.class_name, request.source.kind if request.source else ""
        metrics.PROVISIONED.labels(*labels).inc()
        metrics.PROVISION_SECONDS.labels(*labels).observe(self._clock() - began)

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
        self._served.discard(uid)
        self._failures.forget(uid)
        if self._journal.of_claim(uid):
            self._journal.claim_waits(uid)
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
            self._served.add(old.claim_uid)
            self.queue.add(old.claim_uid)
        if old and new:
            return
        for entry in self._journal.of_volume(name):
            uid = entry.request.claim.uid
            # A first try sees its own PV arrive, and needs no second look.
            if entry.recovered or self.queue.failures(uid) or not entry.handle:
                self.queue.add(uid)
