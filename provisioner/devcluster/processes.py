"""Child processes, and a folder for them, that never outlive this process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from provisioner.devcluster.waiting import TimedOut, eventually

# A Unix socket's path holds about 100 bytes, and macOS's temporary folder takes half of that.
_LONGEST_TEMPORARY_FOLDER = 40


class StartError(Exception):
    """A child ended, or did not become ready. The message ends with its log."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def accepts(address: int | Path) -> bool:
    """Whether something listens on this loopback port or Unix socket."""
    family, target = (
        (socket.AF_INET, ("127.0.0.1", address)) if isinstance(address, int) else (socket.AF_UNIX, str(address))
    )
    with socket.socket(family) as probe:
        return probe.connect_ex(target) == 0


class Workspace:
    """A private temporary folder with a short path, and a process group. Both go on `close`, or when this process dies.

    The group is not the terminal's, so Ctrl-C reaches only this process, which decides what happens next.
    """

    def __init__(self, child_class: "type[Child] | None" = None) -> None:
        self._child_class = child_class or Child
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="csi-", dir=parent))
        self.children: list[Child] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def child(
        self,
        name: str,
        command: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        ready: Callable[[], object] | None = None,
    ) -> "Child":
        """A process that is not started yet. `env` is its whole environment; `start` waits until `ready()` is true."""
        log = self.folder / f"{name}-{len(self.children)}.log"
        self.children.append(self._child_class(name, command, env, ready, log, self._reaper.pid))
        return self.children[-1]

    def close(self) -> None:
        for child in reversed(self.children):
            child.kill()
        if self._reaper.returncode is None:
            self._reaper.communicate()  # Its output closes when the folder is gone.


class Child:
    """One program, which can be started and ended any number of times. All its runs write to the same log."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        env: Mapping[str, str] | None,
        ready: Callable[[], object] | None,
        log_file: Path,
        group: int,
    ) -> None:
        self.name = name
        self.command = list(command)
        self.env = env
        self.log_file = log_file
        self._ready = ready
        self._group = group
        self._process: subprocess.Popen[bytes] | None = None
        log_file.touch()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def log_tail(self, lines: int = 30) -> str:
        return "\n".join(self.log.splitlines()[-lines:])

    def start(self, timeout: float = 90) -> Self:
        """Start it, unless it is running."""
        if self.running:
            return self
        try:
            self._process = self._launch()
        except OSError as error:
            raise StartError(f"{self.name} cannot be run: {error}") from None
        if self._ready:
            self.wait_until(self._ready, timeout)
        return self

    def wait_until(self, condition: Callable[[], object], timeout: float = 90) -> None:
        """Wait for something that this process should bring about, but no longer than it lives."""
        try:
            eventually(lambda: not self.running or condition(), timeout)
        except TimedOut:
            raise StartError(f"{self.name} was not ready after {timeout:g} s:\n{self.log_tail()}") from None
        if not self.running:
            raise StartError(f"{self.name} ended with status {self.wait()}:\n{self.log_tail()}")

    def signal(self, number: int) -> None:
        self._started().send_signal(number)

    def wait(self, timeout: float = 30) -> int:
        """Its exit status, once it has ended."""
        return self._started().wait(timeout)

    def stop(self, timeout: float = 30) -> int:
        """Send SIGTERM, and return the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self) -> Self:
        """As after a crash: SIGKILL, then start."""
        self.kill()
        return self.start()

    def _launch(self) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self.log_file.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._group,
            )

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError(f"{self.name} was never started")
        return self._process


def python_command(entry_point: str) -> list[str]:
    """The command that runs `module:function` on this interpreter, as a console script would, whatever PATH holds."""
    module, function = entry_point.split(":")
    return [sys.executable, "-P", "-c", f"import sys; from {module} import {function}; sys.exit({function}())"]


def environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
