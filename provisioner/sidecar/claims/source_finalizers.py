"""The finalizer that keeps a snapshot or a claim while it is being copied."""

import asyncio
import logging
from weakref import WeakValueDictionary

from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS, SNAPSHOTS
from provisioner.kube.api.types import Claim, Object
from provisioner.kube.client import Json
from provisioner.kube.errors import ApiError, Forbidden
from provisioner.kube.informer import key_of
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.context import Context
from provisioner.volumes.builder import source_of
from provisioner.volumes.records import VolumeRecord
from provisioner.volumes.sources import FINALIZERS, data_of_snapshot
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source

log = logging.getLogger(__name__)
_RESOURCES = {CLAIM: CLAIMS, SNAPSHOT: SNAPSHOTS}


class SourceFinalizerController:
    """A source is needed by every claim that waits for a copy of it, and by every copy that may still be running.

    A parked entry may stay for days: it does not keep a source, or its namespace, from going. Every sidecar in the
    cluster uses the same finalizers, but only the one that makes a copy knows whether it still runs. So only the
    sidecar of the source's own driver and node takes the finalizer off.
    """

    def __init__(self, context: Context, workers: int, sweep_seconds: float) -> None:
        self._context = context
        self._sweep_seconds = sweep_seconds
        self._lookups = LiveLookups(context.client)
        self._waiting: dict[Source, set[str]] = {}
        self._protected_claims: dict[str, Source] = {}  # By UID.
        self._locks: WeakValueDictionary[Source, asyncio.Lock] = WeakValueDictionary()
        self.queue = WorkQueue(
            "cloning", self._release, workers, context.retry_policy.first_delay, context.retry_policy.longest_delay
        )
        context.informers.claims.listeners.append(self._claim_changed)
        context.informers.volumes.listeners.append(self._volume_changed)
        context.journal.source_listeners.append(self.check)

    def check(self, source: Source | None) -> None:
        if source and source.kind in FINALIZERS:
            self.queue.add(source)

    async def protect(self, source: Source) -> None:
        """Raises Refusal if the source has gone since it was read: a copy of it could not be found again."""
        was_protected = False

        def add(whole: Json) -> bool:
            nonlocal was_protected
            meta = whole["metadata"]
            if FINALIZERS[source.kind] in meta.get("finalizers", ()):
                was_protected = True
                return False
            if meta.get("deletionTimestamp"):
                raise Refusal(f"The {source} is being deleted.", "Copy another.")
            meta.setdefault("finalizers", []).append(FINALIZERS[source.kind])
            return True

        try:
            async with self._locks.setdefault(source, asyncio.Lock()):
                added = await self._context.client.edit(_RESOURCES[source.kind], source.name, source.namespace, add)
        except Forbidden as error:
            # Older charts grant no update on snapshots.
            if source.kind != SNAPSHOT:
                raise
            log.warning("Restoring %s without protecting it from deletion. %s", source, error)
            return
        if not added and not was_protected:
            raise Refusal(f"The {source} has just been deleted.", "Copy another.")

    async def sweep_forever(self) -> None:
        """Snapshots are not watched, so those that a crash left protected are found by a list."""
        while "CREATE_DELETE_SNAPSHOT" in self._context.options.capabilities:
            try:
                async for snapshots, _ in self._context.client.pages(SNAPSHOTS, Object):
                    for meta in (snapshot.metadata for snapshot in snapshots):
                        if FINALIZERS[SNAPSHOT] in meta.finalizers:
                            self.queue.add_unless_waiting(Source(SNAPSHOT, meta.namespace, meta.name))
            except ApiError as error:
                log.log(logging.WARNING if error.transient else logging.DEBUG, "%s", error)
            if not self._sweep_seconds:
                return
            await asyncio.sleep(self._sweep_seconds)

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        before = _needed_by(old)
        after = _needed_by(new)
        if new and after:
            self._waiting.setdefault(after, set()).add(new.metadata.uid)
        if old and before and before != after:
            self._waiting[before].remove(old.metadata.uid)
            if not self._waiting[before]:
                del self._waiting[before]
            # Another driver's sidecar releases its own snapshots, and our role may not let us read them.
            if before.kind == CLAIM or old.handed_to(self._context.options.driver):
                self.check(before)
        if old:
            self._protected_claims.pop(old.metadata.uid, None)
        if new and FINALIZERS[CLAIM] in new.metadata.finalizers:
            source = self._protected_claims[new.metadata.uid] = Source(CLAIM, new.metadata.namespace, new.metadata.name)
            self.queue.add_unless_waiting(source)

    def _volume_changed(self, _: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        if new and not old:
            self.check(_needed_by(self._context.informers.pending.get(new.claim_uid)))
            # Until a late watch has shown a source's own PV, the source passes for another driver's.
            self.check(self._protected_claims.get(new.claim_uid))

    async def _release(self, source: Source) -> Requeue | None:
        def remove(whole: Json) -> bool:
            finalizers = whole["metadata"].get("finalizers", [])
            whole["metadata"]["finalizers"] = [name for name in finalizers if name != FINALIZERS[source.kind]]
            return FINALIZERS[source.kind] in finalizers

        async with self._locks.setdefault(source, asyncio.Lock()):
            try:
                if not self._is_needed(source) and await self._is_ours(source):
                    await self._context.client.edit(_RESOURCES[source.kind], source.name, source.namespace, remove)
            except Forbidden as error:
                if source.kind != SNAPSHOT:
                    raise
                log.debug("%s", error)
        return None

    def _is_needed(self, source: Source) -> bool:
        if any(uid not in self._context.informers.volumes_by_claim for uid in self._waiting.get(source, ())):
            return True
        entries = self._context.journal.entries
        return any(entry.state.needs_source and entry.request.source == source for entry in entries)

    async def _is_ours(self, source: Source) -> bool:
        """A source that has lost its volume belongs to no sidecar, so any may release it."""
        informers = self._context.informers
        if source.kind == CLAIM:
            # A claim that is not in the cache has no finalizer yet. The watch brings it here again when it has.
            claim = informers.claims.items.get(key_of(source.name, source.namespace))
            return bool(claim and (claim.status.phase != "Bound" or claim.spec.volume_name in informers.volumes.items))
        snapshot = await self._lookups.snapshot(source.namespace, source.name)
        if snapshot is None or FINALIZERS[SNAPSHOT] not in snapshot.metadata.finalizers:
            return False
        content = await self._lookups.snapshot_content(snapshot.content_name)
        if content is None:
            return True
        own_node = informers.own_node
        on_our_node = own_node is None or data_of_snapshot("", content).node in ("", own_node.name)
        return content.spec.driver == self._context.options.driver and on_our_node


def _needed_by(claim: Claim | None) -> Source | None:
    return source_of(claim) if claim and not claim.spec.volume_name and not claim.metadata.deletion_timestamp else None
