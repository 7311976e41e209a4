"""One page of the journal: what its Lease holds, what it should hold, and what is in doubt between the two. Pure."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct, field

from provisioner.sidecar.journal.format import ENTRY, PAGE_UID, TABLE, Content, size_of

_TIMESTAMP_SECONDS = 1  # An entry is made a moment before the page that is created for it.


class OutsideChanges(NamedTuple):
    """The keys that somebody else has added to a page, and the entries that somebody else has removed."""

    added: list[str]
    removed: list[str]


class Page(Struct, eq=False):
    """A key that is stored with the text that is wanted has one and the same object in `stored` and in `wanted`."""

    name: str
    lease: dict[str, Any] | None = None  # As it was last read or written, but for what is in `stored`.
    stored: dict[str, Content] = field(default_factory=dict)
    wanted: dict[str, Content] = field(default_factory=dict)
    in_doubt: set[str] = field(default_factory=set)  # Added or removed by a write whose outcome is not known.
    changing: set[str] = field(default_factory=set)  # Given another text by such a write.
    size: int = 0  # Of what is wanted.
    stale_bytes: int = 0  # Removed or replaced since the last write began.

    @property
    def version(self) -> str:
        return self.lease["metadata"]["resourceVersion"] if self.lease else ""

    @property
    def version_before_marks(self) -> str:
        """The version of a page that release 0.1.0 wrote last. Its entries' PVs kept their finalizers until then."""
        return "" if self.lease is None or PAGE_UID in self.lease["metadata"].get("annotations", {}) else self.version

    @property
    def in_use(self) -> bool:
        return self.lease is not None or bool(self.wanted)

    @property
    def differs(self) -> bool:
        return bool(self.in_doubt or self.changing) or self.wanted != self.stored

    def holds(self, key: str) -> bool:
        """Whether the key is stored for certain, and is to stay."""
        return key in self.stored and key in self.wanted and key not in self.in_doubt

    def is_current(self, key: str) -> bool:
        """Whether the key is stored for certain, with the text that it should have."""
        return self.holds(key) and key not in self.changing and self.stored[key] == self.wanted[key]

    def was_restored(self, entry_created: float) -> bool:
        """Whether an entry of this age can only have come from a backup, which gives the Lease a new UID.

        Stored pages of release 0.1.0 do not name their own UID. There an entry must not be older than its page, which
        errs towards a restore for entries that were moved.
        """
        metadata = self.lease["metadata"] if self.lease else {}
        if uid := metadata.get("annotations", {}).get(PAGE_UID):
            return bool(uid != metadata["uid"])
        return entry_created + _TIMESTAMP_SECONDS < datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()

    def may_hold(self, key: str) -> bool:
        return key in self.wanted or key in self.stored or key in self.in_doubt

    def put(self, key: str, content: Content) -> None:
        text = str(content)
        if key in self.stored and str(self.stored[key]) == text:
            self.stored[key] = content
        self.remove(key)
        self.wanted[key] = content
        self.size += size_of(key, text)

    def remove(self, key: str) -> None:
        if key in self.wanted:
            size = size_of(key, self.wanted.pop(key))
            self.size -= size
            self.stale_bytes += size

    def drop_additions(self) -> None:
        """Forgets what waits to be added, so that it can be put on another page."""
        for key in self.wanted.keys() - self.stored.keys():
            self.remove(key)

    def begin_write(self) -> dict[str, str]:
        """Returns what the write is to store."""
        self.in_doubt |= self.wanted.keys() ^ self.stored.keys()
        self.changing |= {key for key, content in self.wanted.items() if self.stored.get(key, content) != content}
        self.stale_bytes = 0
        return {key: str(content) for key, content in self.wanted.items()}

    def end_write(self, lease: dict[str, Any]) -> None:
        """Only what the answer shows is stored: an admission policy may have changed the write."""
        self._take_as_stored(lease)

    def merge(self, lease: dict[str, Any] | None) -> OutsideChanges:
        """Takes in the Lease as it was just read.

        An entry that is missing from its Lease was removed on purpose, and stays removed. A missing table is written
        again, and so is everything on a Lease that was deleted as a whole: neither says that an entry should end.
        """
        metadata = lease["metadata"] if lease else {}
        if metadata.get("resourceVersion", "") == self.version:
            return OutsideChanges([], [])
        found = journal_annotations(metadata.get("annotations", {}))
        added = [key for key in found if not self.may_hold(key)]
        removed = []
        if self.lease and metadata.get("uid") == self.lease["metadata"].get("uid"):
            removed = [key for key in self.stored if key.startswith(ENTRY) and key not in found and self.holds(key)]
        for key in added:
            self.put(key, found[key])
        for key in removed:
            self.remove(key)
        # The version has changed, so no earlier write of ours can still be carried out.
        self._take_as_stored(lease)
        return OutsideChanges(added, removed)

    def _take_as_stored(self, lease: dict[str, Any] | None) -> None:
        annotations = lease["metadata"].get("annotations", {}) if lease else {}
        found = journal_annotations(annotations)
        self.stored = {key: content for key, content in self.wanted.items() if found.get(key) == str(content)}
        self.stored |= {key: text for key, text in found.items() if key not in self.stored}
        others = {key: text for key, text in annotations.items() if key not in found}
        self.lease = lease and lease | {"metadata": lease["metadata"] | {"annotations": others}}
        self.in_doubt = set()
        self.changing = set()


def journal_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in annotations.items() if key.startswith((ENTRY, TABLE))}
