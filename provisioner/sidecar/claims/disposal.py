"""Deletes a disk that has no PV and is of no use. It gathers the evidence, and reclaim.py decides."""

import logging
import time
from collections.abc import Mapping

from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.logs import EACH_VOLUME
from provisioner.sidecar.claims import reclaim, traces
from provisioner.sidecar.claims.calls import DriverCalls
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.claims.reclaim import DiskEvidence, Verdict
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.entry import Outcome
from provisioner.sidecar.journal.journal import Entry

log = logging.getLogger(__name__)
_HISTORY_TRIES_BEFORE_KEEPING = 5


class Disposal:
    """Every coroutine raises ApiError."""

    def __init__(self, context: Context, pending: PendingClaims, calls: DriverCalls) -> None:
        self._context = context
        self._journal = context.journal
        self._informers = context.informers
        self._pending = pending
        self._calls = calls

    async def judge(self, entry: Entry, reclaim_policy: str, *, claim_has_other_disk: bool = False) -> Verdict:
        """`reclaim_policy` is the one that the class vouches for. A verdict that will stay true is stored."""
        claim = entry.request.claim
        waits = claim.uid in self._informers.pending and await self._pending.waits_by_api_server(claim)
        siblings = self._journal.siblings_of(entry) or [entry]
        evidence = DiskEvidence(
            reclaim_policy=reclaim_policy,
            claim_never_bound=waits,
            kept_before=any(sibling.record.keep for sibling in siblings),
            seen_unused=entry.record.claim_gone,
            being_deleted=entry.being_deleted,
            made_in_this_term=self._journal.election is not None and not any(each.recovered for each in siblings),
            marked=any(sibling.may_have_had_volume for sibling in siblings),
            claim_has_other_disk=claim_has_other_disk,
            only_we_led=self._only_we_led(siblings[0]),
            seconds_since_claim_waited=time.time() - entry.unbound_at,
        )
        verdict = reclaim.decide_without_traces(evidence) or reclaim.decide(await self._with_traces(evidence, entry))
        if not evidence.claim_never_bound:
            note = self._journal.note_disk_unused if verdict.deletes else self._journal.note_disk_kept
            note(entry)
        return verdict

    async def delete(self, entry: Entry, secrets: Mapping[str, str]) -> str | None:
        """After a verdict of Delete. Returns the name of a PV that refers to the disk after all, and so has saved it.

        Either way the entry ends. Raises CallFailed too.
        """
        await self._context.driver.wait_if_away("DeleteVolume")
        user = next(iter(await self._informers.evidence.volumes_of_disk(entry.handle)), None)
        if user is None:
            self._journal.deletion_begins(entry)
            await self._calls.delete_volume(entry, secrets)
            self._context.space_changed(entry.request.class_name, [])
            log.log(EACH_VOLUME, "Deleted %s (%s), which had no PV", entry.request.name, entry.handle)
        self._journal.report_to_siblings(entry, Outcome.DISK_DISPOSED)
        return user

    async def reject_faulty_disk(self, entry: Entry, defect: str, secrets: Mapping[str, str]) -> Refusal:
        """Deletes the disk if that is safe. The Refusal says what has become of it."""
        disk = f"The driver's volume {entry.handle}"
        verdict = await self.judge(entry, entry.request.reclaim_policy)
        if not verdict.deletes:
            return Refusal(
                f"{disk} gets no PV, because {defect}. It is kept, because {verdict.because}.",
                "If it is the claim's former disk, create the claim again as it was. Otherwise check the driver's log.",
            )
        try:
            user = await self.delete(entry, secrets)
        except CallFailed as failure:
            return Refusal(f"{disk} is of no use: {defect}. Its {str(failure).rstrip('.')}.", "Check the driver's log.")
        if user:
            return Refusal(
                f"{disk} gets no PV, because {defect}. The PV {user} refers to it, so it is left alone.",
                "Check that the driver makes a new volume for each name.",
            )
        return Refusal(f"{disk} was deleted again, because {defect}.", "Check the driver's log.")

    def _only_we_led(self, oldest: Entry) -> bool | None:
        election = self._journal.election
        if election is None or oldest.appeared_late:
            return None
        our_earlier_terms = range(election.unbroken_since, election.term)
        return reclaim.only_we_led(oldest.record, our_earlier_terms, election.lease_created)

    async def _with_traces(self, evidence: DiskEvidence, entry: Entry) -> DiskEvidence:
        def may_be_of_our_disk(volume: Volume) -> bool:
            # Another node's disk can have the same id as ours, so a wish to keep that one counts for both.
            return self._informers.reaches(volume) or volume.spec.reclaim_policy != "Delete"

        client, request = self._context.client, entry.request
        event = await traces.succeeded_event(client, request.claim)
        if event and self._informers.own_node:
            event = None  # It does not say which node served the claim.
        if event:
            return evidence._replace(succeeded_event=True)
        evidence = evidence._replace(succeeded_event=event)
        tries = 1 if reclaim.decide(evidence).deletes else _HISTORY_TRIES_BEFORE_KEEPING
        try:
            since = entry.volumes_version
            history = await traces.volume_in_history(client, request.name, since, may_be_of_our_disk, tries)
        except traces.HistoryLost:
            # An entry that was stored without a version comes from a release that wrote PVs without a mark.
            predates_marks = entry.recovered and not entry.record.volumes_version
            return evidence._replace(marked=evidence.marked or predates_marks)
        return evidence._replace(volume_in_history=history)
