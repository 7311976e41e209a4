"""Whether a recovered entry's disk is certain to be unused. Pure.

Between the entry's call and its recovery, a sidecar that keeps no journal may have served the claim. The claim's owner
may then have put data on the disk, and deleted the claim and the PV in a way that keeps it. Recovery must not delete
such a disk, so it uses the policy Retain unless something shows that this cannot have happened.
"""

from typing import NamedTuple

from provisioner.sidecar.journal.format import Record


class LeaseHistory(NamedTuple):
    """What the leader's Lease shows: this program alone has led from `first_term` to `term`."""

    first_term: int
    term: int
    lease_created: float  # Unix time.


def is_trusted(
    record: Record, age: float, leadership: LeaseHistory | None, trusted_seconds: float, *, acted_blind: bool
) -> bool:
    """`acted_blind` says that this run has let a PV go before it could read the journal."""
    if record.claim_gone:
        return True
    if acted_blind:
        return False
    if leadership is None:
        return age <= trusted_seconds
    if not leadership.first_term <= (record.term or 0) <= leadership.term:
        return False
    # A Lease that was deleted and made again counts its terms from 0, and knows nothing of the time before.
    lease_covers_entry = record.term is not None and leadership.lease_created <= record.created + trusted_seconds
    return lease_covers_entry or age <= trusted_seconds
