"""The mock's disks and snapshots, in memory and optionally in a file."""

import os
import threading
from collections import Counter
from pathlib import Path
from typing import TypeVar

import msgspec
from grpc import StatusCode

from provisioner.errors import UsageError

from ..spec import GIB, Status

T = TypeVar("T")
Segment = dict[str, str]


class Disk(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    size: int = GIB
    segments: list[Segment] = []
    pools: list[str] = []
    parameters: dict[str, str] = {}
    mutable_parameters: dict[str, str] = {}
    source_snapshot: str = ""
    source_volume: str = ""
    # Node id to how it is attached there: see `usage`.
    attachments: dict[str, str] = {}


class Snapshot(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    source_volume: str
    size: int = GIB
    created: int = 0


class Mount(msgspec.Struct, frozen=True):
    volume: str
    usage: str


class _State(msgspec.Struct, forbid_unknown_fields=True):
    """Unknown fields are refused, or someone else's JSON file would pass as empty and be overwritten."""

    disks: dict[str, Disk] = {}
    snapshots: dict[str, Snapshot] = {}
    mounts: dict[str, Mount] = {}


class Store:
    """Callers hold `lock`. A change is in the file before it is answered, and undone if it cannot be written."""

    def __init__(self, path: Path | None) -> None:
        self.lock = threading.RLock()
        self._path = Path(path) if path else None
        self._state = _load(self._path) if self._path else _State()
        self.disks, self.snapshots, self.mounts = self._state.disks, self._state.snapshots, self._state.mounts
        self.disks_by_name: dict[str, Disk] = {}
        self.used: Counter[str] = Counter()
        for disk in self.disks.values():
            self._index(disk)
        try:
            self._save()
        except OSError as error:
            raise UsageError(f"Cannot write the state file {path}: {error.strerror}. Check --state-file.") from None

    def disk(self, volume_id: str) -> Disk:
        if volume_id not in self.disks:
            raise Status(StatusCode.NOT_FOUND, f"There is no volume {volume_id!r}.")
        return self.disks[volume_id]

    def set_disk(self, volume_id: str, disk: Disk | None) -> None:
        if old := self._commit(self.disks, volume_id, disk):
            self.disks_by_name.pop(old.name, None)
            self.used.subtract(dict.fromkeys(old.pools, old.size))
        if disk:
            self._index(disk)

    def set_snapshot(self, snapshot_id: str, snapshot: Snapshot | None) -> None:
        self._commit(self.snapshots, snapshot_id, snapshot)

    def set_mount(self, target: str, mount: Mount | None) -> None:
        self._commit(self.mounts, target, mount)

    def _index(self, disk: Disk) -> None:
        self.disks_by_name[disk.name] = disk
        self.used.update(dict.fromkeys(disk.pools, disk.size))

    def _commit(self, table: dict[str, T], key: str, value: T | None) -> T | None:
        old = _replace(table, key, value)
        try:
            self._save()
        except OSError as error:
            _replace(table, key, old)
            raise Status(StatusCode.INTERNAL, f"Cannot write the state file {self._path}: {error.strerror}.") from None
        return old

    def _save(self) -> None:
        if self._path:
            draft = self._path.with_name(self._path.name + ".new")
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(self._state))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)


def _replace(table: dict[str, T], key: str, value: T | None) -> T | None:
    old = table.get(key)
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
    return old


def _load(path: Path) -> _State:
    try:
        if not path.exists():
            return _State()
        if not path.is_file():
            raise UsageError(f"The state file {path} is not a regular file. Give --state-file another path.")
        return msgspec.json.decode(path.read_text("utf-8-sig").strip() or "{}", type=_State)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"Cannot read the state file {path}: {error}. Repair it, or name another file.") from None
