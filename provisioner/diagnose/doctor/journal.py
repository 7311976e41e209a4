"""Journal entries that are still open, stuck or unreadable."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose import remedies
from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.wording import counted
from provisioner.sidecar.journal import format as journal

STUCK_SECONDS = 300


class _Owner(NamedTuple):
    """Whose journal a page belongs to. `node` is empty except in per-node mode."""

    namespace: str
    driver: str
    node: str


def journal_findings(state: ClusterState) -> Iterator[Finding]:
    annotations: dict[_Owner, dict[str, str]] = defaultdict(dict)
    page_of: dict[tuple[_Owner, str], str] = {}
    for (namespace, name), lease in sorted(state.leases.items()):
        labels = lease.metadata.labels
        if journal.JOURNAL_LABEL in labels:
            owner = _Owner(namespace, labels.get(journal.DRIVER_LABEL, ""), labels.get(journal.NODE_LABEL, ""))
            annotations[owner] |= lease.metadata.annotations
            page_of |= {(owner, key): f"lease/{name}" for key in lease.metadata.annotations}
    for owner, stored in annotations.items():
        for key, record in journal.read_entries(stored):
            page = page_of[owner, key]
            where = f"the annotation {key} of {page} in namespace {owner.namespace}"
            if isinstance(record, journal.Unreadable):
                message = f"A journal entry cannot be read: {record}."
                yield Finding(check="journal", objects=[page], message=message, remedy=f"Look at {where}.")
            else:
                yield _open_entry(state, record, page, where)


def _open_entry(state: ClusterState, record: journal.Record, page: str, where: str) -> Finding:
    request = record.request
    age = max(state.now - record.created, 0)
    claim = state.claims.get((request.claim.namespace, request.claim.name))
    claim_is_gone = state.knows("PersistentVolumeClaim") and not (claim and claim.metadata.uid == request.claim.uid)
    has_volume = request.name in state.volumes
    is_stuck = age > STUCK_SECONDS or (claim_is_gone and not has_volume)

    since = counted(int(age // 60), "minute") if age >= 120 else counted(int(age), "second")
    message = (
        f"The journal entry for volume {request.name} of claim {request.claim.namespace}/{request.claim.name} is "
        f"{'stuck' if is_stuck else 'still open'} after {since}"
    )
    message += ", though its PV exists." if has_volume else ": the disk may exist, and has no PV."
    if claim_is_gone:
        message += " The claim is gone."
    if is_stuck:
        # The entry may be all that holds up the deletion of its PV's disk.
        giving_up = remedies.retain_first([state.volumes.get(request.name)], f"To give up, remove {where}.")
        remedy = f"The sidecar's log says why. {giving_up}"
        if not has_volume:
            remedy += " Any disk of that name then stays. It holds data if it had a PV that someone removed by hand."
        return Finding(check="journal", objects=[page], message=message, remedy=remedy)
    remedy = "Let it finish before going back to a sidecar without a journal."
    return Finding(check="journal", severity="warning", objects=[page], message=message, remedy=remedy)
