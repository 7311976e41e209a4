import base64
import json
import ssl
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from provisioner.devcluster.certificates import Authority
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.kube.credentials import CredentialError, load_certificate

PLAIN = """\
apiVersion: v1
kind: Config
current-context: work
contexts:
- {name: work, context: {cluster: main, user: me, namespace: csi}}
clusters:
- name: main
  cluster:
    server: https://api.example.com:6443/
users:
- name: me
  user:
    token: s3cret
"""
SERVER = "https://api.example.com:6443"


@pytest.fixture
def load(tmp_path):
    def load(content=PLAIN, user=None, cluster=None):
        if user is not None or cluster is not None:
            whole = yaml.safe_load(content)
            whole["users"][0]["user"] = user
            whole["clusters"][0]["cluster"] |= cluster or {}
            content = json.dumps(whole)
        (tmp_path / "config").write_bytes(content if isinstance(content, bytes) else content.encode())
        return config.from_files([tmp_path / "config"])

    return load


def plugin(script):
    return {"exec": {"command": sys.executable, "args": ["-Sc", script], "env": [{"name": "GIVEN", "value": "1"}]}}


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(PLAIN.encode("utf-16"), id="from PowerShell"),
        pytest.param(b"# caf\xe9\n" + PLAIN.encode(), id="a Latin-1 comment"),
        pytest.param(json.dumps(yaml.safe_load(PLAIN), indent="\t"), id="JSON with tabs"),
        pytest.param("---\n# nothing\n---\n" + PLAIN.replace("users:", "---\nusers:") + "---\n", id="documents"),
        pytest.param(PLAIN + "    client-key-data:\n    exec: null\npreferences:\n", id="nulls"),
        pytest.param(PLAIN.replace("work", "2024").replace("main", "no").replace(" me", " 1.10"), id="odd names"),
        pytest.param(PLAIN.replace("token: s3cret", "<<: {token: s3cret}"), id="a merge key"),
        pytest.param(PLAIN.replace("s3cret", "|\n      s3cret"), id="a block scalar"),
    ],
)
def test_a_kubeconfig_as_people_save_it_reads_like_a_clean_one(load, content):
    found = load(content)
    assert (found.server, found.credentials.token, found.namespace) == (SERVER, "s3cret", "csi")
    assert "s3cret" not in repr(found)


def test_a_client_certificate_loads_on_a_python_without_files_in_memory(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    pair, context = Authority(tmp_path).server(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    load_certificate(context, pair.certificate.read_bytes(), pair.key.read_bytes())
    with pytest.raises(ssl.SSLError):
        load_certificate(context, pair.certificate.read_bytes(), b"")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "no current-context"),
        ("just words", "not valid"),
        (PLAIN.replace("s3cret", '"s3cret'), "bad syntax on line"),
        (PLAIN.replace("s3cret", '"s3cret\\nmore"'), "line break"),
        (PLAIN.replace("user: me", "user: you"), "no user named 'you'. It has: me"),
        (PLAIN.replace("https://", "https://me:s3cret@"), "not like https://host:6443"),
        (PLAIN.replace("token: s3cret", "tokenFile: absent"), "absent"),
        (PLAIN.replace("token: s3cret", "client-certificate-data: czNjcmV0"), "not valid, unencrypted PEM"),
        (PLAIN.replace("token: s3cret", "auth-provider: {name: oidc}"), "use an exec plugin"),
        (PLAIN + "    as-groups: [admins]\n", "as-groups is not supported"),
        pytest.param("[" * 100_000, "not valid", id="deep"),
        pytest.param("#" * (17 << 20), "larger than 16 MiB", id="huge"),
    ],
)
def test_a_faulty_kubeconfig_is_named_and_never_quoted(load, content, text):
    with pytest.raises(UsageError, match=text) as raised:
        load(content)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(("word", "verified"), [("true", False), ("yes", False), ("false", True), ("no", True)])
def test_tls_is_verified_unless_the_file_says_otherwise(load, word, verified):
    found = load(PLAIN.replace("    server:", f"    insecure-skip-tls-verify: {word}\n    server:"))
    assert (found.credentials.tls.verify_mode == ssl.CERT_REQUIRED) is verified


def test_an_authority_may_be_inline_or_beside_the_file(load, tmp_path):
    path = Authority(tmp_path).certificate
    inline = base64.encodebytes(path.read_bytes()).decode()
    for cluster in ({"certificate-authority": path.name}, {"certificate-authority-data": inline}):
        assert len(load(cluster=cluster).credentials.tls.get_ca_certs()) == 1


def test_a_password_and_impersonation_become_headers(load):
    found = load(user={"username": "a", "password": "b", "as": "c", "as-uid": "7"})
    assert found.headers == {"Authorization": "Basic YTpi", "Impersonate-User": "c", "Impersonate-Uid": "7"}


def test_the_variable_overrides_the_sidecars_flag_but_not_a_commands_and_its_first_file_wins(tmp_path, monkeypatch):
    for name in ("flag", "first", "second"):
        (tmp_path / name).write_text(PLAIN.replace("s3cret", name))
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / name) for name in ("absent", "first", "second")))
    found = config.for_sidecar(str(tmp_path / "flag"), "other.example.com")
    assert (found.credentials.token, found.server) == ("first", "https://other.example.com")
    assert config.for_command(str(tmp_path / "flag")).credentials.token == "flag"


def test_a_pod_without_its_account_is_told_so(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="this is not a pod"):
        config.in_cluster(tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    with pytest.raises(UsageError, match="automountServiceAccountToken"):
        config.in_cluster(tmp_path)


async def test_a_token_file_is_read_again_after_a_refusal_and_a_bad_read_keeps_the_last_token(load, tmp_path):
    file = tmp_path / "token"
    file.write_text("one\n", "utf-8-sig")
    credentials = load(user={"tokenFile": "token"}).credentials
    await credentials.refresh()
    for content, refused, wanted in (("two", "older", "one"), ("two", "one", "two"), ("", "two", "two")):
        file.write_text(content)
        credentials.rejected(refused)
        await credentials.refresh()
        assert credentials.token == wanted


@pytest.mark.parametrize(("expiry", "runs"), [("2001-01-01T00:00:00Z", 2), ("2999-01-01T00:00:00Z", 1), (None, 1)])
async def test_a_plugin_runs_again_only_when_its_token_expires(load, monkeypatch, expiry, runs):
    status = f"{{'token': os.environ['GIVEN'] + os.urandom(8).hex(), 'expirationTimestamp': {expiry!r}}}"
    credentials = load(user=plugin(f"import json, os; print(json.dumps({{'status': {status}}}))")).credentials
    tokens = set()
    for moment in (1000, 2000):
        clock = SimpleNamespace(monotonic=lambda moment=moment: moment, time=time.time)
        monkeypatch.setattr("provisioner.kube.credentials.time", clock)
        await credentials.refresh()
        tokens.add(credentials.token)
    assert len(tokens) == runs


@pytest.mark.parametrize(
    ("user", "text"),
    [
        (plugin("print('s3cret')"), "printed no ExecCredential"),
        (plugin("raise SystemExit(3)"), "exited with status 3"),
        ({"exec": {"command": "./absent"}}, "cannot run"),
    ],
)
async def test_a_failing_plugin_is_named_and_never_quoted(load, user, text):
    with pytest.raises(CredentialError, match=text) as raised:
        await load(user=user).credentials.refresh()
    assert "s3cret" not in str(raised.value)
