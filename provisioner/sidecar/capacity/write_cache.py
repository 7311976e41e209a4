"""The objects that exist: what the watch has shown, and our own writes that it has not shown yet."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from provisioner.sidecar.capacity.objects import Record, Slot


@dataclass
class _Unseen:
    slot: Slot
    since: float
    replaced: set[str] = field(default_factory=set)  # Versions that we wrote over, and that the watch may yet bring.


class WriteCache:
    """Without our own writes, a lagging watch would make us create an object twice, or skip a needed update."""

    def __init__(self) -> None:
        self.slots: dict[Slot, tuple[Record, ...]] = {}
        self._unseen: dict[str, _Unseen] = {}

    def of(self, slot: Slot) -> tuple[Record, ...]:
        return self.slots.get(slot, ())

    def saw(self, record: Record) -> None:
        """The watch shows this version."""
        unseen = self._unseen.get(record.name)
        if not (unseen and record.version in unseen.replaced):
            self._put(record)

    def wrote(self, record: Record, over: Record | None, now: float) -> None:
        """Our create, or our update of `over`, stored this. The watch may have been quicker than the reply."""
        if over != next((known for known in self.of(record.slot) if known.name == record.name), None):
            return
        unseen = self._unseen.get(record.name) or _Unseen(record.slot, now)
        if over and over.version != record.version:
            unseen.replaced.add(over.version)
        self._put(record)
        self._unseen[record.name] = unseen

    def forget(self, slot: Slot, name: str) -> None:
        self._unseen.pop(name, None)
        if rest := tuple(known for known in self.of(slot) if known.name != name):
            self.slots[slot] = rest
        else:
            self.slots.pop(slot, None)

    def expire(self, before: float, watched: Mapping[str, Record]) -> None:
        """Goes back to the watch's word for old writes: an object made and deleted between two lists has no event."""
        for name, unseen in list(self._unseen.items()):
            if unseen.since < before:
                self.forget(unseen.slot, name)
                if name in watched:
                    self._put(watched[name])

    def _put(self, record: Record) -> None:
        self.forget(record.slot, record.name)
        self.slots[record.slot] = (*self.of(record.slot), record)
