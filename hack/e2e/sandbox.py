"""Runs a command in namespaces and cgroups of its own, so that it changes nothing outside and leaves nothing behind.

The command is PID 1 of its PID namespace. When it ends, the kernel kills every other process in there, and their mounts
and network devices go with them. Only the empty cgroups are left for us to remove. Sandboxes can be nested.
"""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from provisioner.errors import UsageError

from . import HERE

CGROUPS = Path("/sys/fs/cgroup")
CURRENT_NETWORK = Path("/proc/self/ns/net")
ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def own_cgroups() -> dict[str, Path]:
    """This process's folder in each cgroup v1 hierarchy, by the hierarchy's controllers. Empty with only cgroup v2."""
    folders = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers:
            folders[controllers] = CGROUPS / controllers.removeprefix("name=") / path.lstrip("/")
    return folders


@contextmanager
def sandbox(
    name: str, command: Sequence[str | Path], *, network: Path | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command in the given network namespace, or else in a new and empty one. Kill it on leaving."""
    cgroups = {controllers: parent / f"{name}-{os.getpid()}" for controllers, parent in own_cgroups().items()}

    def join_cgroups() -> None:
        for cgroup in cgroups.values():
            (cgroup / "cgroup.procs").write_text("0")

    wrappers = [
        *("setpriv", "--pdeathsig=KILL"),  # It ends with us even if we are killed.
        *(("nsenter", f"--net={network}") if network else ("unshare", "--net")),
        *("unshare", "--mount", "--pid", "--ipc", "--uts", "--cgroup", "--fork", "--kill-child", "--mount-proc"),
        *("sh", str(HERE / "mount-sys.sh"), " ".join(cgroups)),
    ]
    cleanup = ExitStack()
    try:
        for cgroup in cgroups.values():
            cgroup.mkdir()
            cleanup.callback(_remove_cgroup, cgroup)
            _inherit_cpuset(cgroup)
        # In a session of its own, Ctrl-C does not reach it: we decide in what order things end.
        process = subprocess.Popen(
            [*wrappers, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=join_cgroups,
            start_new_session=True,
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        yield process
    finally:
        # A second Ctrl-C waits until the cleanup is done.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        cleanup.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run(name: str, command: Sequence[str | Path], log_file: Path, *, network: Path | None = None) -> None:
    """Run one step to its end. If it fails, the error quotes the end of its log."""
    with log_file.open("wb") as log, sandbox(f"csi-e2e-{name}", command, network=network, log=log) as process:
        status = process.wait()
    if status:
        tail = "\n".join(log_file.read_text(errors="replace").splitlines()[-20:])
        raise UsageError(f"The step {name} failed with status {status}. {log_file} ends with:\n{tail}")


def in_node_root(root: Path, folder: Path, binds: dict[str, Path], script: str) -> list[str | Path]:
    """The command that runs one of our scripts on a throw-away overlay of `root`, with `folder`/var as its /var."""
    mounts = [part for inside, outside in {"/e2e": HERE, **binds}.items() for part in (outside, inside)]
    return ["sh", HERE / "enter-root.sh", root, folder, f"/e2e/{script}", *mounts]


def _inherit_cpuset(cgroup: Path) -> None:
    """A new cpuset has no CPUs and no memory nodes, and takes no process until it has both."""
    for setting in ("cpuset.cpus", "cpuset.mems"):
        if (cgroup / setting).exists():
            (cgroup / setting).write_text((cgroup.parent / setting).read_text())


@retry(retry=retry_if_exception_type(OSError), stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)
def _remove_cgroup(cgroup: Path) -> None:
    """A cgroup is busy until the last of its killed processes has gone."""
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)
