"""The folder of --backup-dir: each converted PV as it was and as it becomes.

NAME_UID/old.json     The PV before, ready for `kubectl create -f`.
NAME_UID/new.json     The PV after.
NAME_UID/unfinished   Release 0.1.0 wrote the cluster's id here while the PV might be missing. See `earlier_release`.
"""

import json
from pathlib import Path
from typing import NamedTuple

from provisioner.errors import Refusal, UsageError
from provisioner.repair.replace.manifests import Manifest

_UNFINISHED = "unfinished"
_NAME_LENGTH = 200  # A PV's name may have 253 characters, and a folder's only 255.


class Backup(NamedTuple):
    old_uid: str
    old: Manifest
    new: Manifest

    @property
    def name(self) -> str:
        return str(self.new["metadata"]["name"])

    def folder_in(self, parent: Path) -> Path:
        return parent / f"{self.name[:_NAME_LENGTH]}_{self.old_uid}"


def prepare_folder(parent: Path) -> None:
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{_cannot_write(parent, error)} Give another --backup-dir.") from None


def save(parent: Path, backup: Backup) -> None:
    folder = backup.folder_in(parent)
    try:
        folder.mkdir(mode=0o700, exist_ok=True)  # Mount options can hold passwords.
        (folder / "old.json").write_text(json.dumps(backup.old, indent=2) + "\n")
        (folder / "new.json").write_text(json.dumps(backup.new, indent=2) + "\n")
    except OSError as error:
        raise Refusal(_cannot_write(parent, error), "Mend that, and run this again.") from None


def has_unfinished(parent: Path) -> bool:
    return any(parent.glob(f"*/{_UNFINISHED}"))


def read_unfinished(parent: Path, cluster_id: str) -> list[Backup]:
    return [_read(marker.parent, cluster_id) for marker in sorted(parent.glob(f"*/{_UNFINISHED}"))]


def mark_finished(parent: Path, backup: Backup) -> None:
    try:
        (backup.folder_in(parent) / _UNFINISHED).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{_cannot_write(parent, error)} Mend that, and run this again.") from None


def _cannot_write(parent: Path, error: OSError) -> str:
    return f"Cannot write to the backup folder {parent}: {error.strerror}."


def _read(folder: Path, cluster_id: str) -> Backup:
    try:
        begun_in = (folder / _UNFINISHED).read_text().strip()
        old = json.loads((folder / "old.json").read_bytes())
        new = json.loads((folder / "new.json").read_bytes())
        backup = Backup(folder.name.rpartition("_")[2], old, new)
        if backup.folder_in(folder.parent) != folder:
            raise ValueError("new.json is the manifest of another PV")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"The unfinished conversion in {folder} cannot be read: {error}. If its PV is missing, set the reclaim "
            f"policy in old.json or new.json to Retain, and create the PV from it. Then remove `{_UNFINISHED}` there."
        ) from None
    if begun_in != cluster_id:
        raise UsageError(
            f"{folder} holds an unfinished conversion in another cluster. Run this against that cluster first, "
            "and give each cluster its own --backup-dir."
        )
    return backup
