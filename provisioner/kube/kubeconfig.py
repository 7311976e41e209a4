"""Kubeconfigs, through the `kubernetes` package.

The package loads the certificates, the token or the password, and runs exec plugins. This module covers the places
where it differs from kubectl:

- It reads one UTF-8 document from each file, lets the last file's current-context win, and takes a misspelt user for
  none. So it is handed the one context that we have chosen, as a dict, which it also cannot write back.
- It writes inline keys to temporary files. It gets a private folder, which is gone when loading ends.
- It reads a token file once, and only logs a failed exec plugin. Our credentials renew both, and raise.
- It ignores impersonation, and its OIDC refresh may skip TLS verification. We send the one and refuse the other.
"""

import base64
import json
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_kube_config_from_dict
from kubernetes.config.exec_provider import ExecProvider
from kubernetes.config.kube_config import ConfigNode

from provisioner.errors import UsageError
from provisioner.kube.credentials import CredentialError, Credentials, ExecPlugin, TokenFile, bearer
from provisioner.kube.tls import ClientTls, Pem, private_folder

Section = dict[str, Any]
MAX_BYTES = 16 << 20
_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _NamedSection(msgspec.Struct):
    name: str
    cluster: Section | None = None
    user: Section | None = None
    context: Section | None = None


class _Document(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_NamedSection] | None = None
    users: list[_NamedSection] | None = None
    contexts: list[_NamedSection] | None = None


class _TypedFields(msgspec.Struct, rename="kebab"):
    """What we read ourselves from a context, its cluster and its user."""

    namespace: str = ""
    server: str = ""
    tls_server_name: str = ""
    proxy_url: str = ""
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


@dataclass(frozen=True, repr=False)
class Chosen:
    """One context. The paths in `cluster` and `user` are absolute, and `source` names the files for messages."""

    source: str
    cluster: Section
    user: Section
    namespace: str
    server: str
    tls_server_name: str
    proxy_url: str
    impersonation: tuple[tuple[str, str], ...]


def choose(paths: list[Path], context_name: str | None) -> Chosen:
    documents = [(path, document) for path in paths for document in _read(path)]
    source = f"kubeconfig {', '.join(map(str, paths))}"

    def find(kind: str, name: object) -> Section:
        entries = [(path, entry) for path, document in documents for entry in getattr(document, f"{kind}s") or ()]
        for path, entry in entries:
            if entry.name == name:
                return _resolved(getattr(entry, kind) or {}, path.absolute().parent)
        names = ", ".join(sorted({entry.name for _, entry in entries})) or "none"
        raise UsageError(f"The {source} has no {kind} named {name!r}. It has: {names}.")

    current = (document.current_context for _, document in documents if document.current_context)
    context_name = context_name or next(current, None)
    if not context_name:
        raise UsageError(f"The {source} has no current-context. Choose one with kubectl config use-context.")
    context = find("context", context_name)
    cluster = find("cluster", context.get("cluster", ""))
    user = find("user", context["user"]) if "user" in context else {}
    try:
        fields = msgspec.convert(user | context | cluster, _TypedFields)
    except msgspec.ValidationError as error:
        raise UsageError(f"The {source} is not valid: {error}.") from None
    return Chosen(
        source,
        cluster,
        user,
        namespace=fields.namespace,
        server=fields.server,
        tls_server_name=fields.tls_server_name,
        proxy_url=fields.proxy_url,
        impersonation=_impersonation(fields),
    )


def credentials(chosen: Chosen, server: str) -> Credentials:
    """As with kubectl, a server that is reached without TLS gets no credentials."""
    if not server.startswith("https://"):
        return Credentials(ClientTls())
    try:
        return _load(chosen.cluster | {"server": server}, chosen.user)
    except ssl.SSLError:
        raise UsageError(
            f"The {chosen.source} holds a certificate or key that is not valid, unencrypted PEM."
        ) from None
    except (ConfigException, OSError, ValueError) as error:
        raise UsageError(f"The {chosen.source} cannot be used: {error}.") from None
    except (TypeError, AttributeError, LookupError):
        raise UsageError(
            f"The {chosen.source} is not valid: its user or cluster has a field of the wrong type."
        ) from None


def _load(cluster: Section, user: Section) -> Credentials:
    if "auth-provider" in user:
        raise ValueError("auth-provider is not supported; use an exec plugin, a token or a client certificate")
    fixed_user = {name: value for name, value in user.items() if name not in ("exec", "tokenFile")}
    if "username" in user:
        fixed_user.setdefault("password", "")
    one_context = {
        "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
        "clusters": [{"name": "chosen", "cluster": cluster}],
        "users": [{"name": "chosen", "user": fixed_user}],
    }
    loaded = Configuration()
    with private_folder() as folder:
        load_kube_config_from_dict(one_context, "chosen", loaded, persist_config=False, temp_file_path=folder)
        files = (loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file)
        verify = not _is_true(cluster.get("insecure-skip-tls-verify"))
        tls = ClientTls(*(_path_or_content(file, Path(folder)) for file in files), verify=verify)
    authorization = bearer(user["token"]) if "token" in user else loaded.api_key.get("BearerToken", "")
    if "tokenFile" in user:
        return TokenFile(tls, Path(user["tokenFile"]), authorization)
    if "exec" in user and "token" not in user:
        return _exec_plugin(user["exec"], cluster, tls)
    return Credentials(tls, authorization)


def _path_or_content(file: str | None, temporary_folder: Path) -> Pem:
    """A file of the user's stays a path, so that it can be read again. A temporary one is read before it goes."""
    if not file:
        return b""
    path = Path(file)
    return path.read_bytes() if path.parent == temporary_folder else path


def _exec_plugin(settings: Section, cluster: Section, tls: ClientTls) -> ExecPlugin:
    settings = {"apiVersion": "client.authentication.k8s.io/v1"} | settings
    settings["provideClusterInfo"] = _is_true(settings.get("provideClusterInfo"))
    settings["env"] = [{"name": each["name"], "value": each.get("value") or ""} for each in settings.get("env") or ()]
    # A plugin is given the CA itself, even where the kubeconfig names a file.
    cluster_info = {name: value for name, value in cluster.items() if name != "certificate-authority"}
    cluster_info["certificate-authority-data"] = base64.b64encode(tls.authority).decode()
    for switch in cluster_info.keys() & {"insecure-skip-tls-verify", "disable-compression"}:
        cluster_info[switch] = _is_true(cluster_info[switch])
    provider = ExecProvider(ConfigNode("exec", settings), None, ConfigNode("cluster", cluster_info))
    command = settings["command"]

    def run() -> dict[str, Any]:
        try:
            status: dict[str, Any] = provider.run()
        except OSError as error:
            hint = f". {settings['installHint']}" if settings.get("installHint") else ""
            raise CredentialError(f"cannot run the credential plugin {command}: {error.strerror}{hint}") from None
        except ConfigException as error:
            raise CredentialError(f"the credential plugin {command} failed: {error}") from None
        except AttributeError:
            # The library trips while it quotes a failed plugin's standard error, if that went to the terminal.
            raise CredentialError(f"the credential plugin {command} failed; its own message is above") from None
        except (TypeError, ValueError, LookupError):
            raise CredentialError(f"the credential plugin {command} printed no ExecCredential") from None
        return status

    return ExecPlugin(tls, command, run)


def _impersonation(fields: _TypedFields) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", fields.as_user), ("Impersonate-Uid", fields.as_uid)]
    headers += [("Impersonate-Group", group) for group in fields.as_groups]
    for key, values in fields.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return tuple((name, value) for name, value in headers if value)


def _resolved(section: Section, folder: Path) -> Section:
    """Without its empty fields, and with its paths taken from the folder of the file that holds it."""
    section = {name: value for name, value in section.items() if value not in (None, "")}
    for name in section.keys() & _FILE_FIELDS:
        section[name] = str(folder / str(section[name]))
    plugin = section.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        section["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return section


def _is_true(switch: object) -> bool:
    return str(switch).lower() in ("true", "yes", "on", "y")


def _read(path: Path) -> list[_Document]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        documents = _parse(raw.decode(json.detect_encoding(raw), "replace"))
        return [msgspec.convert(document, _Document) for document in documents if document]
    except OSError as error:
        raise UsageError(f"Cannot read the kubeconfig {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"The kubeconfig {path} is not valid: {error}.") from None


class _TextLoader(yaml.SafeLoader):
    """As for kubectl, a name such as 2024 or `no` is text."""


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _parse(text: str) -> list[Any]:
    try:
        return [json.loads(text)]  # JSON may be indented with tabs, which YAML refuses.
    except json.JSONDecodeError:
        return _parse_yaml(text)


def _parse_yaml(text: str) -> list[Any]:
    try:
        return list(yaml.load_all(text, _TextLoader))
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        raise ValueError(f"bad syntax on line {error.problem_mark.line + 1 if error.problem_mark else 1}") from None
    except yaml.YAMLError:
        raise ValueError("it is neither YAML nor JSON") from None
