import json

import pytest

from provisioner.errors import UsageError
from provisioner.repair.upgrade.backups import Backup, Backups, locked_for_writing
from tests.harness import run_cli
from tests.harness.labelling import volume

LONGEST_NAME = "a" * 253
BACKUP = Backup("1b4e28ba-2fa1-11d2-883f-0016d3cca427", volume(LONGEST_NAME, "old"), volume(LONGEST_NAME, "new"))


def test_a_later_run_finds_only_what_was_begun_and_not_ended(tmp_path):
    backups = Backups(tmp_path, "cluster")
    backups.save(BACKUP)
    assert Backups(tmp_path, "cluster").unfinished == {}
    backups.begin(BACKUP)
    assert Backups(tmp_path, "cluster").unfinished == {LONGEST_NAME: BACKUP}
    with pytest.raises(UsageError, match="in another cluster"):
        Backups(tmp_path, "other")
    backups.end(LONGEST_NAME)
    assert Backups(tmp_path, "other").unfinished == {}
    saved = {path.name: json.loads(path.read_text()) for path in backups.folder_of(BACKUP).iterdir()}
    assert saved == {"old.json": BACKUP.old, "new.json": BACKUP.new}


@pytest.mark.parametrize("content", ["", "[]", "{}", json.dumps(volume("other"))])
def test_a_damaged_backup_is_named_and_never_used(tmp_path, content):
    backups = Backups(tmp_path, "cluster")
    backups.begin(BACKUP)
    (backups.folder_of(BACKUP) / "new.json").write_text(content)
    with pytest.raises(UsageError, match=f"{BACKUP.old_uid} cannot be read"):
        Backups(tmp_path, "cluster")


def test_the_folder_must_be_writable_and_serves_one_run_at_a_time(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write to the backup folder"), locked_for_writing(tmp_path / "file/x"):
        pass
    folder = tmp_path / "new/folder"
    with locked_for_writing(folder), pytest.raises(UsageError, match="Another run"), locked_for_writing(folder):
        pass


def test_converting_is_refused_without_a_folder(tmp_path):
    done = run_cli("upgrade-volumes", "--vendor-keys", "--apply", f"--kubeconfig={tmp_path}/none")
    assert (done.returncode, "Add --backup-dir" in done.stderr) == (2, True)
