"""Real etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from provisioner.devcluster import objects, programs
from provisioner.devcluster.certificates import Authority
from provisioner.devcluster.client import ClusterClient, RequestFailed
from provisioner.devcluster.objects import Object
from provisioner.devcluster.processes import Child, Workspace, accepts, environment_without, free_port

CONTROLLERS = (
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "statefulset-controller",
)
# Each of these waits for a kubelet or a controller that may not run here. While the protection controllers do run,
# they add their finalizers themselves.
_ADMISSION_OFF = ("ServiceAccount", "TaintNodesByCondition", "StorageObjectInUseProtection")
_QPS = 2000


class AuditedRequest(NamedTuple):
    """One line of the audit log."""

    verb: str
    resource: str
    name: str
    status: int
    uri: str


class ControlPlane:
    """Entering starts etcd and the API server; `controller_manager` and `scheduler` wait for their `start()`.

    `users` maps names to groups: each gets a static token, and no permission but what RBAC gives it. `admin` always
    exists. With `audit`, that user's requests and those of service accounts are recorded for `requests()`.
    There are no kubelets: see `objects`.
    """

    def __init__(
        self,
        users: Mapping[str, Sequence[str]] | None = None,
        audit: str | None = None,
        controllers: Sequence[str] = CONTROLLERS,
    ) -> None:
        self._users = {"admin": ["system:masters"], **(users or {})}
        self._audit = audit
        self._controllers = controllers
        self.tokens = {user: secrets.token_hex(16) for user in self._users}

    def __enter__(self) -> Self:
        self._programs = programs.control_plane()
        with ExitStack() as stack:
            self.workspace = stack.enter_context(Workspace())
            self.folder = self.workspace.folder
            self.authority = Authority(self.folder)
            self.etcd_url = self._start_etcd()
            self.port = free_port()
            self.url = f"https://127.0.0.1:{self.port}"
            self.api = self.client(self.tokens["admin"])
            stack.callback(self.api.close)
            self.apiserver = self._apiserver(self.etcd_url).start()
            self.controller_manager = self._controller_manager()
            self.scheduler = self._scheduler()
            self.api.create_all(objects.named("Namespace", name) for name in (objects.APPS, objects.CSI))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def client(self, token: str) -> ClusterClient:
        return ClusterClient(self.port, self.authority.certificate, token, objects.APPS)

    def kubeconfig(
        self, user: str | Object = "admin", *, server: str | None = None, namespace: str = objects.APPS
    ) -> Path:
        """A new kubeconfig file, for a static user by name or for any `user` section, such as `{"token": …}`."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.authority.certificate)}
        credentials = {"token": self.tokens[user]} if isinstance(user, str) else user
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": credentials}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": namespace}}],
        }
        return self._write(f"kubeconfig-{secrets.token_hex(3)}", config)

    def certificate_user(self, name: str, groups: Sequence[str] = ()) -> Object:
        """A kubeconfig's `user` section with a new client certificate."""
        pair = self.authority.client(name, groups)
        return {"client-certificate": str(pair.certificate), "client-key": str(pair.key)}

    def service_account_token(self, name: str, namespace: str) -> str:
        path = self.api.path("ServiceAccount", name, namespace) + "/token"
        reply = self.api.request("POST", path, {"spec": {"expirationSeconds": 24 * 3600}})
        return str(reply["status"]["token"])

    def requests(self) -> list[AuditedRequest]:
        """What the audited users have asked since `forget_requests`. A watch counts when it starts."""
        *complete_lines, _ = (self.folder / "audit.log").read_text().split("\n")
        found = []
        for entry in map(json.loads, complete_lines):
            if entry["stage"] == ("ResponseStarted" if entry["verb"] == "watch" else "ResponseComplete"):
                target, status = entry.get("objectRef", {}), entry.get("responseStatus", {}).get("code", 0)
                resource = "/".join(target[part] for part in ("resource", "subresource") if part in target)
                found.append(
                    AuditedRequest(entry["verb"], resource, target.get("name", ""), status, entry["requestURI"])
                )
        return found

    def forget_requests(self) -> None:
        (self.folder / "audit.log").write_text("")

    def _start_etcd(self) -> str:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        command = [
            str(self._programs / "etcd"),
            "--data-dir=etcd",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            "--listen-peer-urls=http://127.0.0.1:0",
            "--unsafe-no-fsync",
        ]
        # etcd takes settings from its environment, and older releases start on Arm only when told to.
        env = environment_without("ETCD_") | {"ETCD_UNSUPPORTED_ARCH": "arm64"}
        self.workspace.child("etcd", command, env, lambda: accepts(port)).start()
        return url

    def _apiserver(self, etcd_url: str) -> Child:
        serving, signing = self.authority.server(), self.authority.client("service-accounts")
        lines = [f'{self.tokens[user]},{user},{user},"{",".join(groups)}"\n' for user, groups in self._users.items()]
        (self.folder / "tokens.csv").write_text("".join(lines))
        flags = [
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--client-ca-file={self.authority.certificate}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",  # For the manifests of node drivers. No kubelet runs them here.
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={signing.certificate}",
            f"--service-account-signing-key-file={signing.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--delete-collection-workers=8",
            f"--disable-admission-plugins={','.join(_ADMISSION_OFF)}",
            "--feature-gates=CrossNamespaceVolumeDataSource=true",
        ]
        if programs.kubernetes_is_before(34):
            flags += ["--feature-gates=VolumeAttributesClass=true", "--runtime-config=storage.k8s.io/v1beta1=true"]
        if self._audit:
            audited = ({"users": [self._audit]}, {"userGroups": ["system:serviceaccounts"]})
            rules = [{"level": "Metadata", "omitStages": ["RequestReceived"], **whom} for whom in audited]
            policy = self._write("audit.json", {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
            # The server appends only to a file that it finds; that is what lets `forget_requests` empty it.
            self.forget_requests()
            flags += [f"--audit-policy-file={policy}", "--audit-log-path=audit.log", "--audit-log-maxsize=4000"]
        return self.workspace.child("kube-apiserver", [self._programs / "kube-apiserver", *flags], ready=self._ready)

    def _ready(self) -> bool:
        try:
            return bool(self.api.request("GET", "/readyz"))
        except RequestFailed:
            return False

    def _controller_manager(self) -> Child:
        flags = [
            f"--kubeconfig={self.kubeconfig()}",
            f"--controllers={','.join(self._controllers)}",
            "--pvclaimbinder-sync-period=1s",
            f"--kube-api-qps={_QPS}",
            f"--kube-api-burst={_QPS}",
            f"--flex-volume-plugin-dir={self.folder / 'flex'}",
            "--leader-elect=false",
        ]
        return self._component("kube-controller-manager", flags)

    def _scheduler(self) -> Child:
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig()), "qps": _QPS, "burst": _QPS},
            "leaderElection": {"leaderElect": False},
            "podMaxBackoffSeconds": 1,
        }
        return self._component("kube-scheduler", [f"--config={self._write('scheduler.json', config)}"])

    def _component(self, program: str, flags: list[str]) -> Child:
        """These catch up with whatever exists, so nothing needs to wait for their start."""
        command = [str(self._programs / program), *flags, "--secure-port=0"]
        return self.workspace.child(program, command, environment_without("KUBERNETES_", "KUBECONFIG"))

    def _write(self, name: str, content: Object) -> Path:
        file = self.folder / name
        file.write_text(json.dumps(content, indent=2))
        return file
