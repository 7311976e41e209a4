import json

import pytest

from provisioner.errors import UsageError
from provisioner.repair.upgrade import backups
from tests.harness.labelling import volume

LONGEST_NAME = "a" * 253
BACKUP = backups.Backup("1b4e28ba-2fa1-11d2", volume(LONGEST_NAME, "old"), volume(LONGEST_NAME, "new"))


def leave_unfinished(folder):
    backups.save(folder, BACKUP)
    (BACKUP.folder_in(folder) / "unfinished").write_text("cluster")


def test_an_unfinished_conversion_is_found_only_in_its_own_cluster(tmp_path):
    leave_unfinished(tmp_path)
    assert backups.read_unfinished(tmp_path, "cluster") == [BACKUP]
    with pytest.raises(UsageError, match="in another cluster"):
        backups.read_unfinished(tmp_path, "other")
    backups.mark_finished(tmp_path, BACKUP)
    saved = {path.name: json.loads(path.read_text()) for path in BACKUP.folder_in(tmp_path).iterdir()}
    assert saved == {"old.json": BACKUP.old, "new.json": BACKUP.new}


@pytest.mark.parametrize("content", ["", "[]", "{}", json.dumps(volume("other"))])
def test_a_damaged_backup_is_named_and_never_used(tmp_path, content):
    leave_unfinished(tmp_path)
    (BACKUP.folder_in(tmp_path) / "new.json").write_text(content)
    with pytest.raises(UsageError, match=f"{BACKUP.old_uid} cannot be read"):
        backups.read_unfinished(tmp_path, "cluster")


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write to the backup folder"):
        backups.prepare_folder(tmp_path / "file/x")
