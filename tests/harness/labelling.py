"""Runs webhook, upgrade-volumes and label-nodes as deploy/ ships them: same objects, same service account."""

import base64
import functools
import os
import ssl

from provisioner.devcluster import objects
from provisioner.devcluster.client import RequestFailed
from provisioner.devcluster.processes import accepts, free_port
from tests.harness import COMMAND, eventually, manifests
from tests.harness.forking import run_forked

WEBHOOK = "csi-provisioner-webhook"
CONFIGURATION = "MutatingWebhookConfiguration"
REGION = "topology.kubernetes.io/region"
BETA_ZONE, BETA_REGION = (f"failure-domain.beta.kubernetes.io/{level}" for level in ("zone", "region"))
HOST, RACK = "topology.kubernetes.io/physical-host", "topology.kubernetes.io/rack"

build = functools.cache(manifests.build)


def volume(name, handle=None, driver=objects.DRIVER, *, labels=None, annotations=None, terms=(), source=None, **spec):
    """A PV made by hand. Each of `terms` is {key: [values]}."""
    spec |= source or {"csi": {"driver": driver, "volumeHandle": handle or name}}
    if terms:
        listed = [[{"key": key, "operator": "In", "values": values} for key, values in term.items()] for term in terms]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": term} for term in listed]}}
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], **spec}
    metadata = {"labels": labels or {}, "annotations": annotations or {}}
    return objects.named("PersistentVolume", name, metadata=metadata, spec=spec)


def labels_of(obj):
    return obj["metadata"].get("labels", {})


def refusal(api, pv):
    try:
        api.create(pv)
    except RequestFailed as error:
        return str(error)
    raise AssertionError(f"{pv['metadata']['name']} was admitted")


def node_of(api, pod):
    return api.wait("Pod", pod, lambda each: each["spec"]["nodeName"])["spec"]["nodeName"]


class Shipped:
    """One subcommand, installed from its folder of deploy/, or from another `folder` that builds on that."""

    def __init__(self, cluster, command, folder=None):
        self.cluster, self.command, name = cluster, command, f"csi-provisioner-{command}"
        api = cluster.api
        stored = [api.apply(obj) for obj in build(folder or command)]
        [self.pod] = [obj["spec"]["template"]["spec"] for obj in stored if obj["kind"] in ("Deployment", "Job")]
        self.args = self.pod["containers"][0]["args"]
        self._user = {"token": cluster.service_account_token(name, name)}
        self.kubeconfig = cluster.kubeconfig(self._user, namespace=name)
        asked = {"resourceAttributes": {"verb": "list", "resource": "nodes"}}
        spec = {"user": f"system:serviceaccount:{name}:{self.pod['serviceAccountName']}", **asked}
        eventually(
            lambda: api.create({"kind": "SubjectAccessReview", "metadata": {}, "spec": spec})["status"]["allowed"]
        )

    def go_through(self, proxy):
        self.kubeconfig = self.cluster.kubeconfig(self._user, server=proxy.url)

    def run(self, *args, status=0):
        done = run_forked(self.command, f"--kubeconfig={self.kubeconfig}", *args)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done.stdout + done.stderr

    def child(self, workspace, *args, env=None, ready=None):
        command = [*COMMAND, self.command, f"--kubeconfig={self.kubeconfig}", *map(str, args)]
        return workspace.child(self.command, command, os.environ | (env or {}), ready).start()

    def writes(self):
        return [each for each in self.cluster.requests() if each.verb not in ("get", "list", "watch")]

    def forbidden(self):
        return [each for each in self.cluster.requests() if each.status == 403]


class Webhook(Shipped):
    """A Service leads nowhere without kube-proxy, so the configuration gets the URL of a local port instead."""

    def __init__(self, cluster, workspace):
        super().__init__(cluster, "webhook")
        self._workspace, self.port = workspace, free_port()
        self.point_at(self.port)

    def point_at(self, port):
        target = "/webhooks/0/clientConfig"
        kept = self.configuration()["clientConfig"]
        path = kept.pop("service", {}).get("path", "/mutate")
        change = [{"op": "replace", "path": target, "value": kept | {"url": f"https://127.0.0.1:{port}{path}"}}]
        self.cluster.api.patch(CONFIGURATION, WEBHOOK, change)

    def configuration(self):
        return self.cluster.api.get(CONFIGURATION, WEBHOOK)["webhooks"][0]

    def bundle(self):
        return base64.b64decode(self.configuration()["clientConfig"].get("caBundle", "")).decode()

    def tls(self):
        return ssl.create_default_context(cadata=self.bundle())

    def replica(self, *args, port=None, env=None):
        port = port or self.port
        return self.child(self._workspace, f"--listen=127.0.0.1:{port}", *args, env=env, ready=lambda: accepts(port))

    def start(self, *args, driver=objects.DRIVER, env=None):
        """Returns once the API server sends it this driver's PVs."""
        child = self.replica(*args, env=env)
        self.wait_until_called(driver)
        return child

    def wait_until_called(self, driver=objects.DRIVER):
        def refuses():
            text = refusal(self.cluster.api, volume("probe", "no-such-disk", driver))
            assert "does not exist" in text, text
            return True

        def check():
            try:
                return refuses()
            finally:
                self.cluster.api.delete("PersistentVolume", "probe")

        eventually(check)
