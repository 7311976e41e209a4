"""The backup folder: each converted PV as it was and as it becomes.

    NAME_UID/old.json     The PV before, ready for `kubectl create -f`.
    NAME_UID/new.json     The PV after.
    NAME_UID/unfinished   Exists from just before the old PV is deleted until the new one exists. It holds the cluster's
                          id, so that a run against another cluster cannot create the PV there.

While a PV does not exist, this folder is the only record of its disk, so every file is on disk before a call returns.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from provisioner.errors import Refusal, UsageError
from provisioner.repair.upgrade.manifests import Manifest

_UNFINISHED = "unfinished"
_NAME_LENGTH = 200  # A PV's name may have 253 characters, and a folder's only 255.


class Backup(NamedTuple):
    old_uid: str
    old: Manifest
    new: Manifest

    @property
    def name(self) -> str:
        return str(self.new["metadata"]["name"])


class Backups:
    """`unfinished` has, by name, the PVs that may have been deleted and not yet created again."""

    def __init__(self, folder: Path, cluster_id: str) -> None:
        self._folder = folder
        self._cluster_id = cluster_id
        backups = [self._read(marker.parent) for marker in sorted(folder.glob(f"*/{_UNFINISHED}"))]
        self.unfinished = {backup.name: backup for backup in backups}

    def folder_of(self, backup: Backup) -> Path:
        return self._folder / f"{backup.name[:_NAME_LENGTH]}_{backup.old_uid}"

    def save(self, backup: Backup) -> None:
        folder = self.folder_of(backup)
        with _refusing_os_errors(folder):
            folder.mkdir(exist_ok=True)
            _write(folder / "old.json", json.dumps(backup.old, indent=2) + "\n")
            _write(folder / "new.json", json.dumps(backup.new, indent=2) + "\n")
            _sync(self._folder)

    def begin(self, backup: Backup) -> None:
        """Saves the PV, and notes that it has to be created again if it is found missing."""
        self.save(backup)
        folder = self.folder_of(backup)
        with _refusing_os_errors(folder):
            _write(folder / _UNFINISHED, self._cluster_id)
        self.unfinished[backup.name] = backup

    def end(self, name: str) -> None:
        backup = self.unfinished.pop(name, None)
        if backup:
            folder = self.folder_of(backup)
            with _refusing_os_errors(folder):
                (folder / _UNFINISHED).unlink(missing_ok=True)
                _sync(folder)

    def _read(self, folder: Path) -> Backup:
        try:
            cluster_id = (folder / _UNFINISHED).read_text().strip()
            old = json.loads((folder / "old.json").read_bytes())
            new = json.loads((folder / "new.json").read_bytes())
            backup = Backup(folder.name.rpartition("_")[2], old, new)
            if self.folder_of(backup) != folder:
                raise ValueError("new.json is the manifest of another PV")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"The unfinished conversion in {folder} cannot be read: {error}. If its PV is missing, create it from "
                f"old.json or new.json. Then remove the file `{_UNFINISHED}` there."
            ) from None
        if cluster_id != self._cluster_id:
            raise UsageError(
                f"{folder} holds an unfinished conversion in another cluster. Run this against that cluster first, "
                "and give each cluster its own --backup-dir."
            )
        return backup


@contextmanager
def locked_for_writing(folder: Path) -> Iterator[None]:
    """Creates the folder if need be, proves that it can be written, and keeps other runs out of it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"probe")
                os.fsync(probe.fileno())
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is using the backup folder {folder}. Wait for it to end.") from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to the backup folder {folder}: {error.strerror}. Give another --backup-dir."
            ) from None
        yield


@contextmanager
def _refusing_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"Cannot write to the backup folder {folder.parent}: {error.strerror}.", "Mend that, and run this again."
        ) from None


def _write(path: Path, text: str) -> None:
    """After a crash the file has its old content or its new one."""
    if path.exists() and path.read_text() == text:
        return
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
