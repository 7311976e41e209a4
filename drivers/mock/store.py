"""The mock's disks and snapshots, in memory and optionally in a file."""

import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    """Callers are inside `locked`. A change is in the file before it is answered, and undone if it cannot be written.

    Processes that name the same file share its disks, as the replicas of a real driver share their back end.
    """

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        self._path = Path(path) if path else None
        self._file_content = b""
        self._adopt(_State())
        if self._path:
            try:
                with _folder_lock(self._path):
                    self._refresh(self._path)
                    self._save()
            except OSError as error:
                raise UsageError(f"Cannot use the state file {path}: {error.strerror}. Check --state-file.") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out, and take in what they have changed."""
        with self._lock, ExitStack() as stack:
            if self._path:
                stack.enter_context(_folder_lock(self._path))
                self._refresh(self._path)
            yield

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

    def _refresh(self, path: Path) -> None:
        if not path.exists():
            return
        if not path.is_file():
            raise UsageError(f"The state file {path} is not a regular file. Give --state-file another path.")
        content = path.read_bytes()
        if content != self._file_content:
            self._adopt(_decode(path, content))
            self._file_content = content

    def _adopt(self, state: _State) -> None:
        self._state = state
        self.disks = state.disks
        self.snapshots = state.snapshots
        self.mounts = state.mounts
        self.disks_by_name: dict[str, Disk] = {}
        self.used: Counter[str] = Counter()
        for disk in self.disks.values():
            self._index(disk)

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
            content = msgspec.json.encode(self._state)
            draft = self._path.with_name(self._path.name + ".new")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            self._file_content = content


def _replace(table: dict[str, T], key: str, value: T | None) -> T | None:
    old = table.get(key)
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
    return old


@contextmanager
def _folder_lock(file: Path) -> Iterator[None]:
    """The lock is on the file's folder, because the file itself is replaced at each change."""
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _decode(path: Path, content: bytes) -> _State:
    try:
        return msgspec.json.decode(content.decode("utf-8-sig").strip() or "{}", type=_State)
    except (ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"Cannot read the state file {path}: {error}. Repair it, or name another file.") from None
