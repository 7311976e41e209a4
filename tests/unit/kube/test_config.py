import asyncio
import base64
import json
import os
import ssl
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import yaml

from provisioner.devcluster.certificates import Authority
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.kube.credentials import CredentialError, ExecPlugin
from provisioner.kube.proxy import proxy_for
from provisioner.kube.tls import ClientTls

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


def plugin(script, **settings):
    env = [{"name": "GIVEN", "value": "1"}, {"name": "EMPTY"}]
    return {"exec": {"command": sys.executable, "args": ["-Sc", script], "env": env, **settings}}


def giving(status, **settings):
    """A plugin that prints the status which this Python expression makes."""
    kind = "'apiVersion': 'client.authentication.k8s.io/v1', 'kind': 'ExecCredential'"
    return plugin(f"import json, os; print(json.dumps({{{kind}, 'status': {status}}}))", **settings)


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
async def test_a_kubeconfig_as_people_save_it_reads_like_a_clean_one(load, content):
    found = load(content)
    assert (found.server, await found.credentials.authorization(), found.namespace) == (SERVER, "Bearer s3cret", "csi")
    assert "s3cret" not in repr(found)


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
        (PLAIN + '    as: "a\\r\\nImpersonate-Group: admins"\n', "line break"),
        (PLAIN.replace("token: s3cret", "token: [s3cret]"), "wrong type"),
        (PLAIN.replace("token: s3cret", "exec: s3cret"), "wrong type"),
        (PLAIN.replace("    server:", "    proxy-url: socks5://me:s3cret@proxy\n    server:"), "SOCKS"),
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
    assert (found.credentials.tls.context.verify_mode == ssl.CERT_REQUIRED) is verified


def test_an_authority_may_be_inline_or_beside_the_file(load, tmp_path):
    path = Authority(tmp_path).certificate
    inline = base64.encodebytes(path.read_bytes()).decode()
    for cluster in ({"certificate-authority": path.name}, {"certificate-authority-data": inline}):
        assert len(load(cluster=cluster).credentials.tls.context.get_ca_certs()) == 1


def test_an_inline_key_needs_no_temporary_folder_and_leaves_no_file(load, tmp_path, monkeypatch):
    pair = Authority(tmp_path).server()
    inline = [base64.b64encode(path.read_bytes()).decode() for path in (pair.certificate, pair.key)]
    memory = tmp_path / "shm"
    memory.mkdir()
    monkeypatch.setattr("provisioner.kube.tls._SHARED_MEMORY", str(memory))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    for _ in range(2):  # The package remembers the files that it wrote the first time.
        load(user={"client-certificate-data": inline[0], "client-key-data": inline[1]}).credentials.tls.reload()
    assert os.listdir(memory) == []


async def test_a_password_and_impersonation_become_headers(load, tmp_path):
    found = load(user={"username": "a", "password": "b", "as": "c", "as-uid": "7", "as-groups": ["x", "y"]})
    assert await found.credentials.authorization() == "Basic YTpi"
    groups = [("Impersonate-Group", "x"), ("Impersonate-Group", "y")]
    assert found.impersonation == (("Impersonate-User", "c"), ("Impersonate-Uid", "7"), *groups)
    assert config.for_command(str(tmp_path / "config"), as_user="d").impersonation == (("Impersonate-User", "d"),)


@pytest.mark.parametrize(
    "user", [{"token": "s3cret"}, {"username": "a", "password": "b"}, plugin("raise SystemExit(3)")]
)
async def test_a_server_without_tls_gets_no_credentials(load, tmp_path, user):
    assert await load(user=user, cluster={"server": "http://api:8080"}).credentials.authorization() == ""
    load(user=user)
    assert await config.from_files([tmp_path / "config"], master="http://api").credentials.authorization() == ""


async def test_the_variable_overrides_the_sidecars_flag_but_not_a_commands_and_its_first_file_wins(
    tmp_path, monkeypatch
):
    for name in ("flag", "first", "second"):
        (tmp_path / name).write_text(PLAIN.replace("s3cret", name).replace("work", name).replace("csi", name))
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / name) for name in ("absent", "first", "second")))
    found = config.for_sidecar(str(tmp_path / "flag"), "other.example.com")
    assert (found.namespace, found.server) == ("first", "https://other.example.com")
    assert await found.credentials.authorization() == "Bearer first"
    assert await config.for_command(str(tmp_path / "flag")).credentials.authorization() == "Bearer flag"


def test_a_pod_without_its_account_is_told_so(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="this is not a pod"):
        config.in_cluster(tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    with pytest.raises(UsageError, match="automountServiceAccountToken"):
        config.in_cluster(tmp_path)


def test_the_sidecars_modules_do_not_import_the_kubernetes_package():
    script = "import sys, provisioner.cli.sidecar.start, provisioner.sidecar.run; print('kubernetes' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


async def test_a_token_file_is_read_again_after_a_refusal_and_a_bad_read_keeps_the_last_token(load, tmp_path):
    file = tmp_path / "token"
    file.write_text("one\n", "utf-8-sig")
    credentials = load(user={"token": "", "tokenFile": "token"}).credentials
    await credentials.authorization()
    for content, refused, wanted in (("two", "older", "one"), ("two", "one", "two"), ("", "two", "two")):
        file.write_text(content)
        credentials.rejected(f"Bearer {refused}")
        assert await credentials.authorization() == f"Bearer {wanted}"


async def test_a_plugin_runs_again_only_when_its_token_expires_or_is_refused(load):
    def credentials(expiry):
        status = f"{{'token': os.environ['GIVEN'] + os.urandom(8).hex(), 'expirationTimestamp': {expiry!r}}}"
        return load(user=giving(status)).credentials

    expired, lasting, endless = map(credentials, ("2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z", None))
    first = {each: await each.authorization() for each in (expired, lasting, endless)}
    await asyncio.sleep(1.1)  # Even an expired token is used for a second.
    assert [await each.authorization() == first[each] for each in first] == [False, True, True]
    lasting.rejected(first[lasting])
    assert await lasting.authorization() != first[lasting]


async def test_a_plugin_is_told_about_the_cluster(load, tmp_path):
    authority = Authority(tmp_path).certificate
    cluster = {"tls-server-name": "inner", "proxy-url": "http://proxy:3128", "certificate-authority": authority.name}
    cluster["extensions"] = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}]
    user = giving("{'token': os.environ['KUBERNETES_EXEC_INFO']}", provideClusterInfo=True)
    header = await load(user=user, cluster=cluster).credentials.authorization()
    told = json.loads(header.removeprefix("Bearer "))["spec"]["cluster"]
    assert (told["tls-server-name"], told["proxy-url"]) == ("inner", "http://proxy:3128")
    assert told["config"] == {"audience": "us"}
    assert base64.b64decode(told["certificate-authority-data"]) == authority.read_bytes()


@pytest.mark.parametrize(
    ("user", "text"),
    [
        (plugin("print('s3cret')"), "failed to decode"),
        (giving("{'other': 's3cret'}"), "neither a usable token"),
        (plugin("raise SystemExit('log in first')"), "returned 1. log in first"),
        ({"exec": {"command": "./absent", "installHint": "Install it"}}, "cannot run .* Install it"),
    ],
)
async def test_a_failing_plugin_is_an_error_that_never_quotes_its_output(load, user, text):
    with pytest.raises(CredentialError, match=text) as raised:
        await load(user=user).credentials.authorization()
    assert "s3cret" not in str(raised.value)


async def test_a_plugin_that_fails_on_a_terminal_shows_its_own_message(load, monkeypatch, capfd):
    with open(os.devnull) as nothing, monkeypatch.context() as terminal:
        terminal.setattr(sys, "stdin", nothing)
        terminal.setattr(sys, "stdout", SimpleNamespace(isatty=lambda: True))
        with pytest.raises(CredentialError, match="failed; its own message is above"):
            await load(user=plugin("raise SystemExit('log in first')")).credentials.authorization()
    assert "log in first" in capfd.readouterr().err


async def test_requests_that_wait_for_a_plugin_share_its_failure_and_a_later_one_runs_it_again(monkeypatch):
    runs, clock = [], SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("provisioner.kube.credentials.time", clock)

    def run():
        runs.append(1)
        raise CredentialError("log in first")

    credentials = ExecPlugin(ClientTls(verify=False), "login", run)
    errors = await asyncio.gather(*(credentials.authorization() for _ in range(20)), return_exceptions=True)
    assert ({str(error) for error in errors}, len(runs)) == ({"log in first"}, 1)
    clock.monotonic = lambda: 10
    with pytest.raises(CredentialError):
        await credentials.authorization()
    assert len(runs) == 2


async def test_a_slow_plugin_fails_the_request_and_is_not_started_twice():
    runs, finish = [], threading.Event()

    def run():
        runs.append(1)
        finish.wait()
        return {"token": "late"}

    credentials = ExecPlugin(ClientTls(verify=False), "slow", run, timeout=0.3)
    with pytest.raises(CredentialError, match="has not ended"):
        await credentials.authorization()
    finish.set()
    assert (await credentials.authorization(), runs) == ("Bearer late", [1])


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("https://10.96.0.1:443", "", True),
        ("https://10.96.0.1:443", "other, 10.96.0.0/12", False),
        ("https://10.96.0.1", "10.96.0.1:443", False),
        ("https://10.96.0.1", "10.96.0.1:6443,0.1,10.0.0.0/16", True),
        ("https://[fd00::1]:443", "fd00::/8", False),
        ("https://[fd00::1]:443", "[fd00::1]:443", False),
        ("https://api.example.com", "EXAMPLE.com", False),
        ("https://api.example.com", "*.example.com:443", False),
        ("https://example.com", ".example.com,ample.com", True),
        ("https://api.example.com", "*", False),
        ("https://localhost:6443", "", False),
        ("https://127.0.0.1:6443", "", False),
        ("http://api.example.com", "", False),
    ],
)
def test_the_environments_proxy_is_used_as_client_go_uses_it(monkeypatch, server, no_proxy, proxied):
    for name in ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", "proxy:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(server) == ("http://proxy:3128" if proxied else None)
    assert proxy_for(server, "http://own") == "http://own"
