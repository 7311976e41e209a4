"""Builds and applies what is in deploy/, and plays the kubelet for its pods."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

from provisioner.devcluster import programs
from provisioner.devcluster.processes import accepts, free_port, python_command
from tests.harness.sidecar import SIDECAR

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
WHEELS = Path(sys.prefix) / "wheels"  # What `make release` downloads, so that no test needs the network.
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def build(folder):
    """The objects of a kustomization, by its path under deploy/. A warning counts as a failure."""
    run = subprocess.run([programs.kustomize(), "build", DEPLOY / folder], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    return list(yaml.safe_load_all(run.stdout))


def install(api, folder):
    """The stored objects, by kind and name."""
    return {(obj["kind"], obj["metadata"]["name"]): api.apply(obj) for obj in build(folder)}


class Pod:
    """Runs a workload's containers as processes, under its service account and with its arguments and environment.

    Unlike in a container, /csi and /registration are a temporary folder, and port 8080 is a free one on loopback.
    """

    def __init__(self, cluster, workspace, workload, name, node="a-node"):
        self._workspace = workspace
        self.spec = workload["spec"]["template"]["spec"]
        self.port = free_port()
        self.folder = workspace.folder / name
        self.folder.mkdir()
        self.socket = self.folder / "csi.sock"
        namespace = workload["metadata"]["namespace"]
        self._fields = {"metadata.name": name, "metadata.namespace": namespace, "spec.nodeName": node}
        self._credentials = {}
        if account := self.spec.get("serviceAccountName"):
            token = cluster.service_account_token(account, namespace)
            self._credentials["KUBECONFIG"] = str(cluster.kubeconfig({"token": token}))

    def container(self, name):
        return next(each for each in self.spec["containers"] if each["name"] == name)

    def start(self, name):
        container = self.container(name)
        assert container["image"].startswith("csi-provisioner:")
        assert "/csi" in [mount["mountPath"] for mount in container["volumeMounts"]]
        env = {
            each["name"]: self._fields[each["valueFrom"]["fieldRef"]["fieldPath"]] for each in container.get("env", ())
        }
        args = [
            re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], arg)
            .replace("/csi/", f"{self.folder}/")
            .replace("=/registration", f"={self.folder}")
            .replace("=:8080", f"=127.0.0.1:{self.port}")
            for arg in container["args"]
        ]
        if "command" in container:
            [script] = container["command"]
            command, listens_on = python_command(SCRIPTS[script]) + args, self.socket
        else:
            command, listens_on = SIDECAR + args, self.port
        return self._workspace.child(
            name, command, os.environ | env | self._credentials, lambda: accepts(listens_on)
        ).start()
