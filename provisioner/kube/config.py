"""Finds the API server and our credentials, in a kubeconfig or in the pod."""

import base64
import json
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from provisioner.errors import UsageError
from provisioner.kube.credentials import Credentials, ExecPlugin, TokenFile, checked_token, load_certificate

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_KUBECONFIG_BYTES = 16 << 20


@dataclass(frozen=True)
class Config:
    server: str
    credentials: Credentials
    namespace: str = ""
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)


class _Section(msgspec.Struct, rename="kebab"):
    pass


class _Cluster(_Section):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool | str = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class _Exec(msgspec.Struct, rename="camel"):
    command: str
    api_version: str = "client.authentication.k8s.io/v1"
    args: list[str] | None = None
    env: list[dict[str, str]] | None = None
    provide_cluster_info: bool | str = False


class _User(_Section):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: _Exec | None = None
    username: str = ""
    password: str = ""
    auth_provider: object = None
    act_as: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []


class _Context(_Section):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Named(_Section):
    name: str
    cluster: _Cluster | None = None
    user: _User | None = None
    context: _Context | None = None


class _File(_Section):
    current_context: str | None = None
    clusters: list[_Named] | None = None
    users: list[_Named] | None = None
    contexts: list[_Named] | None = None


def for_sidecar(kubeconfig: str, master: str) -> Config:
    """The Go sidecar's order: KUBECONFIG, the flags, the pod."""
    if listed := os.environ.get("KUBECONFIG"):
        return from_files(_listed(listed), master=master)
    if kubeconfig:
        return from_files([Path(kubeconfig)], master=master)
    if master:
        return Config(_server(master), Credentials(ssl.create_default_context()))
    return in_cluster()


def for_command(kubeconfig: str | None = None, context: str | None = None) -> Config:
    """kubectl's order: the flag, KUBECONFIG, ~/.kube/config, the pod."""
    if kubeconfig:
        return from_files([Path(kubeconfig)], context)
    if listed := os.environ.get("KUBECONFIG"):
        return from_files(_listed(listed), context)
    home = Path(os.path.expanduser("~/.kube/config"))
    return from_files([home], context) if os.path.exists(home) else in_cluster()


def own_namespace(default: str = "default") -> str:
    if name := os.environ.get("POD_NAMESPACE") or os.environ.get("NAMESPACE"):
        return name
    try:
        return (SERVICE_ACCOUNT / "namespace").read_text().strip() or default
    except OSError:
        return default


def in_cluster(folder: Path = SERVICE_ACCOUNT) -> Config:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port:
        raise UsageError("No cluster to talk to: this is not a pod. Give --kubeconfig, or set KUBECONFIG.")
    try:
        token = (folder / "token").read_text().strip()
        tls = ssl.create_default_context(cadata=(folder / "ca.crt").read_text())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the pod's service account in {folder}: {error}. "
            "Set automountServiceAccountToken: true, or give --kubeconfig."
        ) from None
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Config(server, TokenFile(tls, token, path=folder / "token"), own_namespace())


def from_files(paths: list[Path], context: str | None = None, master: str = "") -> Config:
    """Of several files or documents, the first to define a name wins."""
    files = [(path, document) for path in paths for document in _read(path)]
    where = f"kubeconfig {', '.join(map(str, paths))}"

    def find(section: str, name: str) -> tuple[Path, _Named]:
        known = [(path.parent, entry) for path, file in files for entry in getattr(file, f"{section}s") or ()]
        for folder, entry in known:
            if entry.name == name:
                return folder, entry
        names = ", ".join(sorted({entry.name for _, entry in known})) or "none"
        raise UsageError(f"The {where} has no {section} named {name!r}. It has: {names}.")

    context = context or next((file.current_context for _, file in files if file.current_context), None)
    if not context:
        raise UsageError(f"The {where} has no current-context. Choose one with kubectl config use-context.")
    chosen = find("context", context)[1].context or _Context()
    cluster_folder, entry = find("cluster", chosen.cluster)
    cluster = entry.cluster or _Cluster()
    user_folder, entry = find("user", chosen.user) if chosen.user else (Path(), _Named(""))
    user = entry.user or _User()
    try:
        server = _server(master or cluster.server)
        authority = _pem(cluster.certificate_authority_data, cluster.certificate_authority, cluster_folder)
        credentials = _credentials(cluster, authority, user, user_folder)
        headers = _headers(user)
    except ssl.SSLError:
        raise UsageError(f"The {where} holds a certificate or key that is not valid, unencrypted PEM.") from None
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"The {where} cannot be used: {error}.") from None
    name, proxy = cluster.tls_server_name or None, cluster.proxy_url or None
    return Config(server, credentials, chosen.namespace, name, proxy, headers)


def _headers(user: _User) -> dict[str, str]:
    if user.as_groups:
        raise ValueError("as-groups is not supported; impersonate a user who has those groups")
    basic = user.username and "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    headers = {"Authorization": basic, "Impersonate-User": user.act_as, "Impersonate-Uid": user.as_uid}
    return {name: value for name, value in headers.items() if value}


def _listed(variable: str) -> list[Path]:
    paths = [Path(part) for part in variable.split(os.pathsep) if part]
    return [path for path in paths if os.path.exists(path)] or paths[:1]


def _read(path: Path) -> list[_File]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_KUBECONFIG_BYTES + 1)
        if len(raw) > MAX_KUBECONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_KUBECONFIG_BYTES >> 20} MiB")
        documents = _parse(raw.decode(json.detect_encoding(raw), "replace"))
        return [msgspec.convert(document, _File) for document in documents if document]
    except OSError as error:
        raise UsageError(f"Cannot read the kubeconfig {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"The kubeconfig {path} is not valid: {error}.") from None


def _without_nulls(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _parse(text: str) -> list[Any]:
    """As for kubectl, a null is a field left out, and a name such as 2024 or `no` is text."""
    try:
        return [json.loads(text, object_hook=_without_nulls)]
    except ValueError:
        import yaml  # A sidecar in a pod never needs it.

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            return _without_nulls(super().construct_mapping(node, deep))

    for tag in ("bool", "int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)
    try:
        return list(yaml.load_all(text, Loader))
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        raise ValueError(f"bad syntax on line {error.problem_mark.line + 1 if error.problem_mark else 1}") from None
    except yaml.YAMLError:
        raise ValueError("it is neither YAML nor JSON") from None


def _is_true(switch: bool | str) -> bool:
    return str(switch).lower() in ("true", "yes", "on", "y")


def _server(address: str) -> str:
    address = address.strip()
    url = address if "://" in address else f"https://{address}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url.rstrip("/")
    except ValueError:
        pass
    raise UsageError(f"The API server's address {address.rpartition('@')[2]!r} is not like https://host:6443.")


def _pem(data: str, file: str, folder: Path) -> bytes:
    return base64.b64decode(data) if data else (folder / file).read_bytes() if file else b""


def _credentials(cluster: _Cluster, authority: bytes, user: _User, folder: Path) -> Credentials:
    def new_tls() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, any certificate given is an anchor.
        if _is_true(cluster.insecure_skip_tls_verify):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif authority:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        return context

    tls = new_tls()
    if certificate := _pem(user.client_certificate_data, user.client_certificate, folder):
        load_certificate(tls, certificate, _pem(user.client_key_data, user.client_key, folder))
    if user.token_file:
        path = folder / user.token_file
        return TokenFile(tls, checked_token(user.token or path.read_text("utf-8-sig", "replace")), path=path)
    if user.exec and not user.token:
        plugin = user.exec
        spec: dict[str, object] = {"interactive": False}
        if _is_true(plugin.provide_cluster_info):
            encoded = base64.b64encode(authority).decode()
            spec["cluster"] = {"server": cluster.server, "certificate-authority-data": encoded}
        env = {variable["name"]: variable.get("value", "") for variable in plugin.env or ()}
        env["KUBERNETES_EXEC_INFO"] = json.dumps(
            {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        )
        command = str((folder / plugin.command).absolute()) if os.sep in plugin.command else plugin.command
        return ExecPlugin(tls, argv=[command, *(plugin.args or ())], env=env, new_tls=new_tls)
    if user.auth_provider:
        raise ValueError("auth-provider is not supported; use an exec plugin, a token or a client certificate")
    return Credentials(tls, checked_token(user.token))
