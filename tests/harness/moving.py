"""Runs move and rebind under the account of deploy/repair."""

import json
import os

from provisioner.devcluster.objects import APPS
from tests.harness import COMMAND, eventually
from tests.harness.forking import run_forked
from tests.harness.labelling import build

ACCOUNT = "csi-provisioner-repair"


class Repairs:
    def __init__(self, cluster, workspace):
        self._cluster, self._workspace, api = cluster, workspace, cluster.api
        for obj in build("repair"):
            api.apply(obj)
        self._user = {"token": cluster.service_account_token(ACCOUNT, ACCOUNT)}
        asked = {"verb": "list", "resource": "secrets", "namespace": ACCOUNT}
        spec = {"user": f"system:serviceaccount:{ACCOUNT}:{ACCOUNT}", "resourceAttributes": asked}
        review = {"kind": "SubjectAccessReview", "metadata": {}, "spec": spec}
        eventually(lambda: api.create(review)["status"]["allowed"])

    def run(self, *words, status=0):
        """The report's groups, and for a command that prints none, its message."""
        done = run_forked(*self._line(words), "-o", "json")
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)["groups"] if done.stdout else done.stderr

    def start(self, *words, proxy=None):
        return self._workspace.child(words[0], [*COMMAND, *self._line(words, proxy)], os.environ).start()

    def forbidden(self):
        return [each for each in self._cluster.requests() if each.status == 403]

    def _line(self, words, proxy=None):
        kubeconfig = self._cluster.kubeconfig(self._user, **({"server": proxy.url} if proxy else {}))
        return [*words, "-n", APPS, f"--kubeconfig={kubeconfig}"]
