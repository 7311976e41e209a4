"""`csi-provisioner` as a child process."""

import http.client
import os
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from provisioner.devcluster.objects import CSI
from provisioner.devcluster.processes import free_port, python_command
from provisioner.devcluster.waiting import eventually
from tests.harness.permissions import USER

COMMAND = python_command("provisioner.cli.main:main")
SIDECAR = [os.environ["TEST_SIDECAR"]] if "TEST_SIDECAR" in os.environ else COMMAND


def _environment(changes):
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def run_cli(*args, stdin="", env=None, timeout=120):
    command, env = [*COMMAND, *map(str, args)], _environment(env or {})
    return subprocess.run(command, input=stdin, env=env, timeout=timeout, capture_output=True, text=True)


class Sidecar:
    """It also has the attributes of `processes.Child`: log, running, pid, kill, stop, restart, signal, wait."""

    def __init__(self, cluster, workspace, socket, kubeconfig, args, env):
        self.port = free_port()
        command = [*SIDECAR, f"--csi-address={socket}", "--retry-interval-start=100ms"]
        if not any(arg.startswith("--metrics-address") for arg in args):
            command.append(f"--http-endpoint=127.0.0.1:{self.port}")
        command.append(f"--kubeconfig={kubeconfig or cluster.kubeconfig(USER)}")
        env = _environment({"POD_NAMESPACE": CSI, "NAMESPACE": CSI, **env})
        self._child = workspace.child("sidecar", [*command, *args], env).start()

    def __getattr__(self, name):
        return getattr(self._child, name)

    def wait_for_log(self, text, timeout=30):
        eventually(lambda: text in self.log, timeout, f"{text!r} in the sidecar's log")

    def http(self, path):
        """Status and body from its HTTP endpoint; (0, "") while that is not open."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        except ConnectionError:
            return 0, ""
        finally:
            connection.close()

    def metric(self, name, /, **labels):
        """The sum of the samples with this name and at least these labels."""
        samples = [s for family in text_string_to_metric_families(self.http("/metrics")[1]) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
