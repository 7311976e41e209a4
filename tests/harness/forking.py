"""Starts our programs by forking a server that has imported them already.

Importing is most of what a short run costs, and the tests make hundreds. A fork is still a process of its own, with its
own environment, signals and exit status. It cannot show a fault in the order of imports or in the interpreter's exit,
so `run_cli`, the demo, the sidecar in a pod and every restart use a new interpreter.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from provisioner.devcluster.processes import Child, python_command

_CLI = "provisioner.cli.main:main"
_ENTRY_POINTS = (_CLI, "csi_provisioner_drivers.snapshotter:main")
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        __name__,
        *("provisioner.cli.main", "provisioner.cli.sidecar.start", "provisioner.kube.kubeconfig"),
        *("provisioner.csi.channel", "provisioner.sidecar.process", "provisioner.sidecar.run", "uvloop"),
        *(f"provisioner.cli.commands.{name}" for name in ("move", "upgrade_volumes", "webhook", "label_nodes")),
    ]
)


class ForkedChild(Child):
    """Any other program than ours starts as usual."""

    def _launch(self):
        env = dict(os.environ if self.env is None else self.env)
        # A restart must also get a new seed for hashes, or the order of a set would seem to survive it.
        if self._process is None and _interpreter_settings(env) == _interpreter_settings(os.environ):
            for entry_point in _ENTRY_POINTS:
                start = python_command(entry_point)
                if self.command[: len(start)] == start:
                    args, log = self.command[len(start) :], self.log_file
                    return _Fork(entry_point, args, env, log.parent, log, log, self._group)
        return super()._launch()


def _interpreter_settings(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON")}


def run_forked(*args, timeout=120):
    """Runs `csi-provisioner` to its end, with no input."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        fork = _Fork(_CLI, args, dict(os.environ), Path.cwd(), out, err, os.getpgrp())
        try:
            status = fork.wait(timeout)
        finally:
            fork.kill()
        return subprocess.CompletedProcess(args, status, out.read_text(), err.read_text())


class _Fork:
    """As much of `subprocess.Popen` as a `Child` uses."""

    def __init__(self, entry_point, args, *surroundings):
        self._args = [str(arg) for arg in args]
        self._process = _SERVER.Process(target=_become, args=(entry_point, self._args, *surroundings))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # The server has reaped it, and is about to say so.
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(entry_point, args, env, folder, out, err, group):
    """This runs in the fork."""
    gc.freeze()  # Or a collection would copy every page that it shares with the server.
    os.setpgid(0, group)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for file, stream in ((out, sys.stdout), (err, sys.stderr)):
        with open(file, "ab") as opened:
            os.dup2(opened.fileno(), stream.fileno())
    sys.argv = ["-c", *args]
    sys.exit(resolve_name(entry_point)())
