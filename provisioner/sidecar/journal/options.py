"""Whose journal it is, and its limits and times. docs/sidecar.md names those that an operator meets."""

from collections.abc import Mapping

from msgspec import Struct, field

_HOUR = 3600


class Timing(Struct, frozen=True):
    """In seconds."""

    removal: float = 1  # A removal waits this long for a write that carries it along,
    costly_removal: float = 30  # or this long if most of its page would be written again unchanged.
    lingering: float = 2  # An entry that is older may be moved off the first page.
    unused_table: float = 60
    maintenance: float = 1
    refresh: float = 30  # Between two lists of the pages.
    idle_refresh: float = 30  # The same, while the journal is empty.
    refusal: float = 10  # An API server that is starting refuses everyone until it has read its RBAC rules.
    failure: float = 30  # Writes that fail for this long, while reads work, count as refused.
    first_read: float = 10  # Claims wait this long for pages that cannot be read while all else can.
    copy: float = 6 * _HOUR  # How long a source waits for a running copy whose claim is gone.
    failed_copy: float = 600  # The same for a copy that has ended in a final error.
    lifetime: float = 7 * 24 * _HOUR  # How long an entry outlives its claim.


class Limits(Struct, frozen=True):
    pages: int = 40
    page_bytes: int = 240_000  # All of an object's annotations together may have 256 KiB.
    first_page_bytes: int = 100_000
    orphan_bytes: int = 4_000_000  # For parked entries whose claims are gone.
    calls_before_stalling: int = 10
    tries_before_dormant: int = 10  # Counted from when the claim went, while the driver answers with final errors.


class JournalOptions(Struct, frozen=True):
    namespace: str
    driver: str
    identity: str
    node: str = ""  # In per-node mode, each node has a journal of its own.
    labels: Mapping[str, str] = field(default_factory=dict)  # Every page carries these beside its own.
    required: bool = False  # Whether a claim waits if its entry cannot be stored.
    timing: Timing = Timing()
    limits: Limits = Limits()
