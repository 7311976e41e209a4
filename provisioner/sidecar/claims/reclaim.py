"""The one decision whether a disk without a PV is deleted or kept. Pure.

A disk that has no PV may still hold data: its claim may have been served, by an earlier run or by a sidecar that keeps
no journal, and the owner may then have removed the claim and the PV in order to keep the disk. So a disk is kept unless
something shows that this cannot have happened.
"""

from typing import NamedTuple

from provisioner.sidecar.journal.format import Record

EVENT_SECONDS = 3600  # How long an API server keeps an Event by default.
CLOCK_SKEW_SECONDS = 60


class DiskEvidence(NamedTuple):
    """What is known of a disk. None means that it could not be found out, and every default is the cautious one."""

    reclaim_policy: str = "Retain"  # Its class's.
    claim_never_bound: bool = False  # The claim exists and has never been bound.
    kept_before: bool = False  # An earlier look found a reason to keep it, or its entry came from a backup.
    seen_unused: bool = False  # An earlier look found that the claim went without ever having had it.
    being_deleted: bool = False  # DeleteVolume has been sent for it.
    made_in_this_term: bool = False  # This process asked for it as the elected leader, and has led ever since.
    marked: bool = True  # This program may have written its PV.
    claim_has_other_disk: bool = False
    volume_in_history: bool | None = None  # Whether the API server has had its PV since the claim last waited.
    succeeded_event: bool | None = None  # Whether the claim has a ProvisioningSucceeded event.
    only_we_led: bool | None = None
    seconds_since_claim_waited: float = float("inf")


class Verdict(NamedTuple):
    policy: str
    because: str = ""  # For Retain: completes "The disk is kept, because".

    @property
    def deletes(self) -> bool:
        return self.policy == "Delete"


DELETE = Verdict("Delete")


def decide(evidence: DiskEvidence) -> Verdict:
    return decide_without_traces(evidence) or _decide_by_traces(evidence)


def decide_without_traces(evidence: DiskEvidence) -> Verdict | None:
    """None if the verdict depends on the history and the events, which are costly to read."""
    if evidence.reclaim_policy != "Delete":
        return Verdict("Retain", "its class does not have the policy Delete")
    if evidence.claim_never_bound:
        return DELETE
    if evidence.kept_before:
        return Verdict("Retain", "it may have been in use, or its journal entry was restored from a backup")
    if evidence.seen_unused or evidence.being_deleted:
        return DELETE
    if not evidence.marked and (evidence.made_in_this_term or evidence.claim_has_other_disk):
        return DELETE
    return None


def _decide_by_traces(evidence: DiskEvidence) -> Verdict:
    if evidence.volume_in_history or evidence.succeeded_event:
        return Verdict("Retain", "it has had a PV, which somebody may have removed in order to keep the data")
    if evidence.volume_in_history is False:
        return DELETE
    if evidence.marked:
        return Verdict("Retain", "it may have had a PV, which somebody may have removed in order to keep the data")
    if evidence.only_we_led:
        return DELETE
    event_would_remain = -CLOCK_SKEW_SECONDS <= evidence.seconds_since_claim_waited <= EVENT_SECONDS
    if evidence.only_we_led is None and evidence.succeeded_event is False and event_would_remain:
        return DELETE
    return Verdict("Retain", "another sidecar may have served its claim")


def only_we_led(record: Record, our_terms: range, lease_created: float) -> bool | None:
    """Whether the leader's Lease shows that no other program has led since the entry was written.

    `our_terms` is the Lease's latest unbroken run of this program's terms.
    """
    if record.term is None:
        return None
    if record.term not in our_terms:
        return False
    # A Lease that was deleted and made again counts its terms from 0, and knows nothing of the time before.
    return True if lease_created <= record.created + CLOCK_SKEW_SECONDS else None
