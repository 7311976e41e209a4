"""The tests do what a user would: they run kubectl."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, retry_if_result, stop_after_delay, wait_fixed

from provisioner.devcluster import programs

ROOT = Path(__file__).parents[2]
CSI = "csi-provisioner"
SECONDS = 90


def until(check):
    """What `check` returns, once that is true and it raises no AssertionError."""
    unmet = retry_if_result(lambda result: not result) | retry_if_exception_type(AssertionError)
    return Retrying(retry=unmet, stop=stop_after_delay(SECONDS), wait=wait_fixed(0.5), reraise=True)(check)


class Cluster:
    def __init__(self, kubeconfig, image):
        self._kubectl = [programs.kubectl(), f"--kubeconfig={kubeconfig}"]
        self._own = [sys.executable, "-m", "provisioner", f"--kubeconfig={kubeconfig}"]
        self.image = image

    def own_command(self, *arguments):
        result = subprocess.run([*self._own, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run(self, *arguments, namespace=None, stdin=None):
        scope = [f"--namespace={namespace}"] if namespace else []
        result = subprocess.run([*self._kubectl, *scope, *arguments], input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, f"kubectl {' '.join(arguments)}: {result.stderr}"
        return result.stdout

    def get(self, *arguments, namespace=None):
        """One object, or the items of a list."""
        found = json.loads(self.run("get", *arguments, "--output=json", namespace=namespace))
        return found.get("items", found)

    def names(self, *arguments, namespace=None):
        return [each["metadata"]["name"] for each in self.get(*arguments, namespace=namespace)]

    @cached_property
    def nodes(self):
        def has_lasting_taint(node):
            return any(not taint["key"].startswith("node.kubernetes.io/") for taint in node["spec"].get("taints", ()))

        return [node["metadata"]["name"] for node in self.get("nodes") if not has_lasting_taint(node)]

    def shell(self, pod, script, *, container="main", namespace=None):
        return self.run("exec", pod, f"--container={container}", "--", "sh", "-ec", script, namespace=namespace)

    def pods(self, app, namespace=CSI):
        """Those that are not being deleted."""
        pods = self.get("pods", f"--selector=app.kubernetes.io/name={app}", namespace=namespace)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def wait_for_rollout(self, workload, namespace=CSI):
        self.run("rollout", "status", workload, f"--timeout={SECONDS}s", namespace=namespace)

    @contextmanager
    def installed(self, folder):
        """Apply a kustomization with nothing changed but the image's name, and remove it again."""
        manifests = self.run("kustomize", str(ROOT / folder))
        manifests = re.sub(r"image: csi-provisioner:\S+", f"image: {self.image}", manifests)
        self.run("apply", "--filename=-", stdin=manifests)
        try:
            yield
        finally:
            try:
                self.delete_workloads()
            finally:
                self.run("delete", "--filename=-", f"--timeout={SECONDS}s", stdin=manifests)

    def wait_for_node_drivers(self):
        self.wait_for_rollout("daemonset/csi-mock-node")
        until(lambda: all(self.get("csinode", node)["spec"]["drivers"] for node in self.nodes))

    def start_example(self, name, replicas):
        """Return the pods' names."""
        manifests = (ROOT / f"deploy/examples/{name}.yaml").read_text()
        self.run("apply", "--filename=-", stdin=re.sub(r"replicas: \d+", f"replicas: {replicas}", manifests))
        return [f"{name}-{number}" for number in range(replicas)]

    def wait_for_starts(self, pods, count):
        """Each start of an example's pod adds a line to a file in its volume, and prints the file."""
        for pod in pods:
            until(lambda pod=pod: len(self.run("logs", pod).splitlines()) == count)

    def delete_pods(self, pods):
        """Returns only when the kubelet has let them go, which it does after it has unmounted their volumes."""
        self.run("delete", "pods", *pods, f"--timeout={SECONDS}s")

    def node_of(self, pod):
        return self.get("pod", pod)["spec"]["nodeName"]

    def volume_of(self, pod):
        return self.get("pv", self.get("pvc", f"data-{pod}")["spec"]["volumeName"])

    def delete_workloads(self):
        self.run("delete", "statefulsets,pods,pvc", "--all", f"--timeout={SECONDS}s", namespace="default")
        until(lambda: not self.names("pv"))
        self.run("delete", "storageclass", "--ignore-not-found", "local", "zonal", "regional", "zone-and-rack", "now")


def affinity(volume):
    terms = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    return [
        {each["key"]: each["values"] for each in term["matchExpressions"] if each["operator"] == "In"} for term in terms
    ]


def container_status(pod, name):
    return next(each for each in pod["status"]["containerStatuses"] if each["name"] == name)
