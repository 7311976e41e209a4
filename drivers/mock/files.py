"""The files in the mock's volumes: a folder for each volume under --data-dir, bind-mounted where it is published."""

import errno
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from grpc import StatusCode

from ..spec import Status


class VolumeFiles:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir

    def mount(self, volume_id: str, target: Path, *, readonly: bool) -> None:
        """Does nothing if the volume is mounted there already."""
        folder = self._folder(volume_id)
        folder.mkdir(parents=True, exist_ok=True)
        target.mkdir(exist_ok=True)
        if not target.samefile(folder):
            _run("mount", "--no-mtab", "-o", "bind,ro" if readonly else "bind", str(folder), str(target))

    def unmount(self, target: Path) -> None:
        """Only an empty folder is ever removed, so a failure to unmount cannot cost the volume its files."""
        try:
            target.rmdir()
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            _run("umount", "--no-mtab", str(target))
            target.rmdir()

    def copy(self, source_id: str, target_id: str) -> None:
        """Each is a volume or a snapshot. One that was never published has no folder. Owners are kept."""
        if self._folder(source_id).exists():
            _run("cp", "-a", str(self._folder(source_id)), str(self._folder(target_id)))

    def delete(self, volume_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder(volume_id))

    def _folder(self, volume_id: str) -> Path:
        # An id is the caller's text. Escaped, it cannot name a path outside the folder.
        return self._data_dir.absolute() / quote(volume_id, safe="").replace(".", "%2E")


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Status(
            StatusCode.INTERNAL, f"{result.stderr.strip()} With --data-dir, the driver needs a privileged container."
        )
