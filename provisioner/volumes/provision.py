"""Gives each of our claims its volume, and sees each journal entry to its end. Claims are keyed by UID."""

import time

from provisioner import metrics
from provisioner.csi.outcome import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.client import ApiError, Json
from provisioner.kube.queue import Again, Queue
from provisioner.kube.resources import CLAIMS, VOLUMES
from provisioner.kube.types import SELECTED_NODE, Claim, Object, StorageClass
from provisioner.topology.requirement import NodeGone, NodeTrouble
from provisioner.volumes.advice import advice, with_pointer
from provisioner.volumes.bidding import Bidding
from provisioner.volumes.context import Context
from provisioner.volumes.fulfilment import Fulfilment, needs_a_person
from provisioner.volumes.journal.entries import Entry, JournalFull
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.planning import check_name_is_free, plan
from provisioner.volumes.protection import Protection
from provisioner.volumes.records import VolumeRecord
from provisioner.volumes.request import belongs_to_populator, serves, source_of
from provisioner.volumes.secrets import read_secret

# A node's objects may reach us a moment after the claim that names it.
NODE_PATIENCE_SECONDS = 5
# More claims than calls are worked on, so that journal writes can be shared even at --worker-threads=1.
_LEAST_WORKERS = 64
Failure = Refusal | CallFailed | ApiError


class Provisioning:
    def __init__(self, context: Context, protection: Protection, bidding: Bidding | None) -> None:
        self._context, self._protection, self._bidding = context, protection, bidding
        self._inventory, self._journal, pace = context.inventory, context.journal, context.pace
        self._fulfilment = Fulfilment(context)
        self.queue = Queue(
            "claims", self._reconcile, max(pace.calls, _LEAST_WORKERS), pace.first_delay, pace.longest_delay
        )
        self._served: set[str] = set()  # Had a PV, though the cache still shows them waiting.
        self._waiting_for_node: dict[str, set[str]] = {}  # By the node's name, or "" for any.
        self._node_missed: dict[str, float] = {}
        self._inventory.claims.listeners.append(self._claim_changed)
        self._inventory.classes.listeners.append(self._class_changed)
        self._inventory.volumes.listeners.append(self._volume_changed)
        self._inventory.node_listeners.append(self._node_changed)
        self._journal.found = self.queue.add

    async def _reconcile(self, uid: str) -> Again | None:
        again = None
        for entry in self._journal.of_claim(uid):
            began = time.monotonic()
            try:
                self._finished(entry, await self._fulfilment.fulfil(entry), began)
            except (Refusal, CallFailed, ApiError) as failure:
                again = await self._failed(uid, failure, entry)
                # While an outcome is unknown only the recorded request is sent: a retry cannot move to another zone.
                if not (entry.parked and needs_a_person(failure)):
                    return again
        claim = self._inventory.pending.get(uid)
        if claim is None or uid in self._inventory.volumes_by_claim:
            return again
        try:
            if uid in self._served and not await self._lost_its_volume(claim):
                return again
            return await self._provision(claim) or again
        except (Refusal, ApiError) as failure:
            return await self._failed(uid, failure, None)

    async def _provision(self, claim: Claim) -> Again | None:
        context, uid, began = self._context, claim.metadata.uid, time.monotonic()
        storage_class = await self._own_class(claim)
        if storage_class is None or (storage_class.waits_for_pod and not claim.selected_node):
            return None
        if self._inventory.own_node and not claim.selected_node:
            return await self._bidding.bid(claim, storage_class) if self._bidding else None
        if belongs_to_populator(claim):
            context.events.normal(claim.reference, "Provisioning", "Waiting for the populator of its data source")
            return None
        order, requirement = await plan(context, claim, storage_class)
        if any(parked.order == order for parked in self._journal.of_claim(uid)):
            return None
        secrets = await read_secret(context.client, order.secrets.get(PROVISIONER))
        if order.source:
            await self._protection.protect(order.source)
        check_name_is_free(context, order)
        context.events.normal(
            claim.reference, "Provisioning", f"Asking {context.options.driver} for volume {order.name}"
        )
        entry = await self._journal.add(order, requirement, self.queue.failures(uid) > 0, self.queue.backlog)
        try:
            self._finished(entry, await self._fulfilment.fulfil(entry, secrets), began)
        except (Refusal, CallFailed, ApiError) as failure:
            return await self._failed(uid, failure, entry)
        return None

    def _finished(self, entry: Entry, has_volume: bool, began: float) -> None:
        order = entry.order
        if has_volume:
            # The claim's other entries are of the same name, and find this PV.
            for other in self._journal.of_claim(order.claim.uid):
                other.may_have_pv = True
                self.queue.add(order.claim.uid)
            if order.claim.uid in self._inventory.pending:
                self._served.add(order.claim.uid)
            labels = order.class_name, order.source.kind if order.source else ""
            metrics.PROVISIONED.labels(*labels).inc()
            metrics.PROVISION_SECONDS.labels(*labels).observe(time.monotonic() - began)

    async def _own_class(self, claim: Claim) -> StorageClass | None:
        found = await self._inventory.class_named(claim.class_name)
        if found is None:
            # Kubernetes itself reports this as ProvisioningFailed. The class's arrival brings the claim back.
            message = f"The class {claim.class_name!r} does not exist. Create it, or a claim of another class."
            self._context.events.warning(claim.reference, "ClassNotFound", with_pointer(message, claim.reference))
        return found if found and serves(self._context.options.driver, found.provisioner) else None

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

    async def _failed(self, uid: str, failure: Failure, entry: Entry | None) -> Again:
        """The one place that turns a failure into a message and a time to try again."""
        context, claim = self._context, self._inventory.pending.get(uid)
        about = claim.reference if claim else entry.order.claim if entry else None
        if about is None:
            return Again()
        kept = entry if entry and entry.key in self._journal.entries else None
        context.events.warning(
            about, "ProvisioningFailed", with_pointer(advice(failure, kept), about if claim else None)
        )
        if claim is None:
            return Again()
        source = source_of(claim)
        metrics.PROVISION_FAILED.labels(claim.class_name, source.kind if source else "").inc()
        if isinstance(failure, NodeTrouble):
            self._waiting_for_node.setdefault(failure.node, set()).add(uid)
        if isinstance(failure, NodeGone):
            waited = time.monotonic() - self._node_missed.setdefault(uid, time.monotonic())
            if waited < NODE_PATIENCE_SECONDS - 0.1:
                return Again(NODE_PATIENCE_SECONDS - waited)
            await self._reschedule(claim, failure.node)
        elif isinstance(failure, CallFailed) and entry:
            if failure.code == "INVALID_ARGUMENT":
                return Again(context.pace.longest_delay)
            if failure.code == "RESOURCE_EXHAUSTED" and entry.order.node and entry.order.topology:
                requirement = entry.requirement
                context.space_changed(
                    claim.class_name, [requirement.requisite[requirement.start]] if requirement else []
                )
                await self._reschedule(claim, entry.order.node)
        return Again(context.pace.first_delay) if isinstance(failure, JournalFull) else Again()

    async def _reschedule(self, claim: Claim, node: str) -> None:
        def give_back(whole: Json) -> bool:
            meta = whole["metadata"]
            same = meta["uid"] == claim.metadata.uid and not whole["spec"].get("volumeName")
            return bool(same and meta.get("annotations", {}).pop(SELECTED_NODE, None) == node)

        if claim.selected_node == node:
            await self._context.client.edit(CLAIMS, claim.metadata.name, claim.metadata.namespace, give_back)

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        if old:
            uid = old.metadata.uid
            if uid not in self._inventory.pending:
                self._served.discard(uid)
            if not new or uid not in self._inventory.pending or new.selected_node != old.selected_node:
                self._stop_waiting(uid, old.selected_node)
        if new and new.metadata.uid in self._inventory.pending:
            self.queue.add(new.metadata.uid)

    def _stop_waiting(self, uid: str, node: str) -> None:
        self._node_missed.pop(uid, None)
        if self._bidding:
            self._bidding.forget(uid)
        if waiting := self._waiting_for_node.get(node):
            waiting.discard(uid)
            if not waiting:
                del self._waiting_for_node[node]

    def _class_changed(self, name: str, _: StorageClass | None, new: StorageClass | None) -> None:
        for uid, claim in self._inventory.pending.items() if new else ():
            if claim.class_name == name:
                self.queue.add(uid)

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        if old and old.claim_uid in self._inventory.pending and old.claim_uid not in self._inventory.volumes_by_claim:
            self._served.add(old.claim_uid)
            self.queue.add(old.claim_uid)
        if not (old and new):
            for entry in self._journal.of_volume(name):
                # A first try sees its own PV arrive, and needs no second look.
                if entry.recovered or self.queue.failures(entry.order.claim.uid):
                    self.queue.add(entry.order.claim.uid)

    def _node_changed(self, name: str, reshaped: bool) -> None:
        for waited_for in (name, "") if reshaped else (name,):
            for uid in self._waiting_for_node.pop(waited_for, ()):
                self.queue.add(uid)
