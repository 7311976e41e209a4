"""The objects that exist: what the watch has shown, and our own writes that it has not shown yet."""

from collections.abc import Mapping

from msgspec import Struct, field

from provisioner.sidecar.capacity.objects import CapacityRecord, Target


class _Unseen(Struct):
    target: Target
    since: float
    replaced: set[str] = field(default_factory=set)  # Versions that we wrote over, and that the watch may yet bring.


class WriteCache:
    """Without our own writes, a lagging watch would make us create an object twice, or skip a needed update."""

    def __init__(self) -> None:
        self.targets: dict[Target, tuple[CapacityRecord, ...]] = {}
        self._unseen: dict[str, _Unseen] = {}

    def of(self, target: Target) -> tuple[CapacityRecord, ...]:
        return self.targets.get(target, ())

    def saw(self, record: CapacityRecord) -> None:
        """The watch shows this version."""
        unseen = self._unseen.get(record.name)
        if not (unseen and record.version in unseen.replaced):
            self._put(record)

    def wrote(self, record: CapacityRecord, over: CapacityRecord | None, now: float) -> None:
        """Our create, or our update of `over`, stored this. The watch may have been quicker than the reply."""
        if over != next((known for known in self.of(record.target) if known.name == record.name), None):
            return
        unseen = self._unseen.get(record.name) or _Unseen(record.target, now)
        if over and over.version != record.version:
            unseen.replaced.add(over.version)
        self._put(record)
        self._unseen[record.name] = unseen

    def forget(self, target: Target, name: str) -> None:
        self._unseen.pop(name, None)
        if rest := tuple(known for known in self.of(target) if known.name != name):
            self.targets[target] = rest
        else:
            self.targets.pop(target, None)

    def expire(self, before: float, watched: Mapping[str, CapacityRecord]) -> None:
        """Goes back to the watch's word for old writes: an object made and deleted between two lists has no event."""
        for name, unseen in list(self._unseen.items()):
            if unseen.since < before:
                self.forget(unseen.target, name)
                if name in watched:
                    self._put(watched[name])

    def _put(self, record: CapacityRecord) -> None:
        self.forget(record.target, record.name)
        self.targets[record.target] = (*self.of(record.target), record)
