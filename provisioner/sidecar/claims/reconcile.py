"""Gives each of our claims its volume, and sees each journal entry to its end. Claims are keyed by UID."""

import time

from provisioner import metrics
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import SELECTED_NODE, Claim, Object, StorageClass
from provisioner.kube.client import Json
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.claims.advice import advice, with_pointer
from provisioner.sidecar.claims.creator import VolumeCreator, is_permanent
from provisioner.sidecar.claims.lookups import check_name_is_free, plan
from provisioner.sidecar.claims.node_election import NodeElection
from provisioner.sidecar.claims.protection import Protection
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entries import Entry, JournalFull
from provisioner.sidecar.secrets import read_secret
from provisioner.topology.requirement import NodeGone, NodeTrouble
from provisioner.volumes.builder import belongs_to_populator, serves, source_of
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.records import VolumeRecord

# A node's objects may reach us a moment after the claim that names it.
NODE_PATIENCE_SECONDS = 5
# More claims than calls are worked on, so that journal writes can be shared even at --worker-threads=1.
_LEAST_WORKERS = 64
Failure = Refusal | CallFailed | ApiError


class Provisioning:
    def __init__(self, context: Context, protection: Protection, node_election: NodeElection | None) -> None:
        self._context, self._protection, self._node_election = context, protection, node_election
        self._informers, self._journal, retry_policy = context.informers, context.journal, context.retry_policy
        self._creator = VolumeCreator(context)
        self.queue = WorkQueue(
            "claims",
            self._reconcile,
            max(retry_policy.calls, _LEAST_WORKERS),
            retry_policy.first_delay,
            retry_policy.longest_delay,
        )
        self._served: set[str] = set()  # Had a PV, though the cache still shows them waiting.
        self._waiting_for_node: dict[str, set[str]] = {}  # By the node's name, or "" for any.
        self._node_missed: dict[str, float] = {}
        self._informers.claims.listeners.append(self._claim_changed)
        self._informers.classes.listeners.append(self._class_changed)
        self._informers.volumes.listeners.append(self._volume_changed)
        self._informers.node_listeners.append(self._node_changed)
        self._journal.found = self.queue.add

    async def _reconcile(self, uid: str) -> Requeue | None:
        again = None
        for entry in self._journal.of_claim(uid):
            began = time.monotonic()
            try:
                self._finished(entry, await self._creator.fulfil(entry), began)
            except (Refusal, CallFailed, ApiError) as failure:
                again = await self._failed(uid, failure, entry)
                # While an outcome is unknown only the recorded request is sent: a retry cannot move to another zone.
                if not (entry.parked and is_permanent(failure)):
                    return again
        claim = self._informers.pending.get(uid)
        if claim is None or uid in self._informers.volumes_by_claim:
            return again
        try:
            if uid in self._served and not await self._lost_its_volume(claim):
                return again
            return await self._provision(claim) or again
        except (Refusal, ApiError) as failure:
            return await self._failed(uid, failure, None)

    async def _provision(self, claim: Claim) -> Requeue | None:
        context, uid, began = self._context, claim.metadata.uid, time.monotonic()
        storage_class = await self._own_class(claim)
        if storage_class is None or (storage_class.waits_for_pod and not claim.selected_node):
            return None
        if self._informers.own_node and not claim.selected_node:
            return await self._node_election.bid(claim, storage_class) if self._node_election else None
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
            self._finished(entry, await self._creator.fulfil(entry, secrets), began)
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
            if order.claim.uid in self._informers.pending:
                self._served.add(order.claim.uid)
            labels = order.class_name, order.source.kind if order.source else ""
            metrics.PROVISIONED.labels(*labels).inc()
            metrics.PROVISION_SECONDS.labels(*labels).observe(time.monotonic() - began)

    async def _own_class(self, claim: Claim) -> StorageClass | None:
        found = await self._informers.class_named(claim.class_name)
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

    async def _failed(self, uid: str, failure: Failure, entry: Entry | None) -> Requeue:
        """The one place that turns a failure into a message and a time to try again."""
        context, claim = self._context, self._informers.pending.get(uid)
        about = claim.reference if claim else entry.order.claim if entry else None
        if about is None:
            return Requeue()
        kept = entry if entry and entry.key in self._journal.entries else None
        context.events.warning(
            about, "ProvisioningFailed", with_pointer(advice(failure, kept), about if claim else None)
        )
        if claim is None:
            return Requeue()
        source = source_of(claim)
        metrics.PROVISION_FAILED.labels(claim.class_name, source.kind if source else "").inc()
        if isinstance(failure, NodeTrouble):
            self._waiting_for_node.setdefault(failure.node, set()).add(uid)
        if isinstance(failure, NodeGone):
            waited = time.monotonic() - self._node_missed.setdefault(uid, time.monotonic())
            if waited < NODE_PATIENCE_SECONDS - 0.1:
                return Requeue(NODE_PATIENCE_SECONDS - waited)
            await self._reschedule(claim, failure.node)
        elif isinstance(failure, CallFailed) and entry:
            if failure.code == "INVALID_ARGUMENT":
                return Requeue(context.retry_policy.longest_delay)
            if failure.code == "RESOURCE_EXHAUSTED" and entry.order.node and entry.order.topology:
                requirement = entry.requirement
                context.space_changed(
                    claim.class_name, [requirement.requisite[requirement.start]] if requirement else []
                )
                await self._reschedule(claim, entry.order.node)
        return Requeue(context.retry_policy.first_delay) if isinstance(failure, JournalFull) else Requeue()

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
            if uid not in self._informers.pending:
                self._served.discard(uid)
            if not new or uid not in self._informers.pending or new.selected_node != old.selected_node:
                self._stop_waiting(uid, old.selected_node)
        if new and new.metadata.uid in self._informers.pending:
            self.queue.add(new.metadata.uid)

    def _stop_waiting(self, uid: str, node: str) -> None:
        self._node_missed.pop(uid, None)
        if self._node_election:
            self._node_election.forget(uid)
        if waiting := self._waiting_for_node.get(node):
            waiting.discard(uid)
            if not waiting:
                del self._waiting_for_node[node]

    def _class_changed(self, name: str, _: StorageClass | None, new: StorageClass | None) -> None:
        for uid, claim in self._informers.pending.items() if new else ():
            if claim.class_name == name:
                self.queue.add(uid)

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        if old and old.claim_uid in self._informers.pending and old.claim_uid not in self._informers.volumes_by_claim:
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
