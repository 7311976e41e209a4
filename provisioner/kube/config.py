"""Finds the API server and our credentials, in a kubeconfig or in the pod."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from provisioner.errors import UsageError
from provisioner.kube.credentials import Credentials, TokenFile
from provisioner.kube.proxy import proxy_for
from provisioner.kube.tls import ClientTls

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Config:
    """`impersonation` holds headers as pairs, because a name may occur more than once."""

    server: str
    credentials: Credentials
    namespace: str = ""
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    impersonation: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        for name, value in self.impersonation:
            if not value.isprintable():
                raise UsageError(f"Cannot send {value!r} as {name}: it holds a line break or a control character.")


def for_sidecar(kubeconfig: str, master: str) -> Config:
    """The Go sidecar's order: KUBECONFIG, the flags, the pod."""
    if listed := os.environ.get("KUBECONFIG"):
        return from_files(_listed(listed), master=master)
    if kubeconfig:
        return from_files([Path(kubeconfig)], master=master)
    if master:
        server = _server_url(master)
        return Config(server, Credentials(ClientTls()), proxy=proxy_for(server))
    return in_cluster()


def for_command(kubeconfig: str | None = None, context: str | None = None, as_user: str | None = None) -> Config:
    """kubectl's order: the flag, KUBECONFIG, ~/.kube/config, the pod. `as_user` replaces the kubeconfig's `as`."""
    home = Path(os.path.expanduser("~/.kube/config"))
    if kubeconfig:
        config = from_files([Path(kubeconfig)], context)
    elif listed := os.environ.get("KUBECONFIG"):
        config = from_files(_listed(listed), context)
    elif os.path.exists(home):
        config = from_files([home], context)
    else:
        config = in_cluster()
    return replace(config, impersonation=(("Impersonate-User", as_user),)) if as_user else config


def own_namespace(default: str = "default") -> str:
    return os.environ.get("POD_NAMESPACE") or os.environ.get("NAMESPACE") or pod_namespace(default)


def pod_namespace(default: str = "default") -> str:
    """The namespace as the Go sidecars find it for their Lease: without looking at NAMESPACE."""
    if name := os.environ.get("POD_NAMESPACE"):
        return name
    try:
        return (SERVICE_ACCOUNT / "namespace").read_text().strip() or default
    except OSError:
        return default


def in_cluster(folder: Path = SERVICE_ACCOUNT) -> Config:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port:
        raise UsageError("No cluster to talk to: this is not a pod. Give --kubeconfig, or set KUBECONFIG.")
    try:
        credentials = TokenFile(ClientTls(folder / "ca.crt"), folder / "token")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the pod's service account in {folder}: {error}. "
            "Set automountServiceAccountToken: true, or give --kubeconfig."
        ) from None
    server = _server_url(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return Config(server, credentials, own_namespace(), proxy=proxy_for(server))


def from_files(paths: list[Path], context: str | None = None, master: str = "") -> Config:
    """Of several files or documents, the first to define a name wins."""
    # The `kubernetes` package takes long to import and much memory, and a sidecar in a pod does not need it.
    from provisioner.kube import kubeconfig

    chosen = kubeconfig.choose(paths, context)
    server = _server_url(master or chosen.server)
    return Config(
        server,
        kubeconfig.credentials(chosen, server),
        namespace=chosen.namespace,
        server_name=chosen.tls_server_name or None,
        proxy=proxy_for(server, chosen.proxy_url),
        impersonation=chosen.impersonation,
    )


def _listed(variable: str) -> list[Path]:
    paths = [Path(part) for part in variable.split(os.pathsep) if part]
    return [path for path in paths if os.path.exists(path)] or paths[:1]


def _server_url(address: str) -> str:
    address = address.strip()
    url = address if "://" in address else f"https://{address}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise UsageError(f"The API server's address {address.rpartition('@')[2]!r} is not like https://host:6443.")
