"""The webhook needs no certificate set-up, and takes yours if you have one."""

import base64
import shutil
import socket
import ssl

import pytest

from provisioner.devcluster.processes import accepts, free_port
from tests.harness import COMMAND, eventually
from tests.harness.labelling import CONFIGURATION, WEBHOOK, Webhook, build, refusal, volume

BUNDLE = "/webhooks/0/clientConfig/caBundle"


@pytest.fixture
def webhook(cluster, workspace):
    made = Webhook(cluster, workspace)
    yield made
    assert made.forbidden() == []


def served(port, tls=None, host="127.0.0.1"):
    """The certificate on this port. With `tls`, it must also be trusted."""
    if tls is None:
        return ssl.get_server_certificate(("127.0.0.1", port), timeout=20)
    with tls.wrap_socket(socket.create_connection(("127.0.0.1", port), 20), server_hostname=host) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))


def stored(api):
    secret = api.get("Secret", WEBHOOK, WEBHOOK) or {}
    return base64.b64decode(secret.get("data", {}).get("tls.crt", "")).decode()


def test_replicas_share_one_certificate_and_mend_the_bundle_and_the_secret(api, webhook, driver):
    address, other = f"--csi-address={driver.socket}", free_port()
    replicas = [webhook.start(address), webhook.replica(address, port=other)]
    first = stored(api)
    [shipped] = [obj for obj in build("webhook") if obj["kind"] == CONFIGURATION]
    service = "{name}.{namespace}.svc".format(**shipped["webhooks"][0]["clientConfig"]["service"])
    assert served(webhook.port, webhook.tls()) == served(other, webhook.tls(), service) == first

    bundle = webhook.bundle()
    api.patch(CONFIGURATION, WEBHOOK, [{"op": "remove", "path": BUNDLE}])
    eventually(lambda: webhook.bundle() == bundle)
    assert stored(api) == first

    api.patch("Secret", WEBHOOK, {"stringData": {"tls.key": "damaged"}}, WEBHOOK)
    second = eventually(lambda: stored(api) != first and stored(api))
    api.delete("Secret", WEBHOOK, WEBHOOK)
    eventually(lambda: stored(api) not in ("", first, second))
    eventually(
        lambda: webhook.bundle().encode() == base64.b64decode(api.get("Secret", WEBHOOK, WEBHOOK)["data"]["ca.crt"])
    )
    webhook.point_at(other)
    assert served(other, webhook.tls())
    assert served(webhook.port, webhook.tls())
    webhook.wait_until_called()
    assert not any("PRIVATE KEY" in replica.log or "Traceback" in replica.log for replica in replicas)


def test_a_certificate_is_renewed_with_no_moment_in_which_it_is_not_trusted(api, webhook, driver):
    webhook.start(f"--csi-address={driver.socket}", "--certificate-lifetime=9s")
    first, bundle = served(webhook.port), webhook.bundle()

    def renewed():
        # A new connection each time, where the API server would keep its old one. Distrust raises SSLError.
        certificate = served(webhook.port, webhook.tls())
        if "does not exist" not in (text := refusal(api, volume("gone"))):
            pytest.fail(text)
        return certificate != first

    eventually(renewed)
    assert served(webhook.port) == stored(api)
    assert webhook.bundle() != bundle
    assert "does not exist" in refusal(api, volume("gone"))


def test_your_own_certificate_is_reloaded_and_a_broken_one_is_not(cluster, api, webhook, driver, tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    first, second = cluster.authority.server(), cluster.authority.server()
    shutil.copy(first.certificate, certificate)
    shutil.copy(first.key, key)
    authority = cluster.authority.certificate.read_text()
    api.patch(
        CONFIGURATION, WEBHOOK, [{"op": "add", "path": BUNDLE, "value": base64.b64encode(authority.encode()).decode()}]
    )
    flags = [f"--csi-address={driver.socket}", f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"]
    running = webhook.start(*flags)

    shutil.copy(second.certificate, certificate)
    eventually(lambda: "Keeping the certificate in use" in running.log)
    assert served(webhook.port) == first.certificate.read_text()
    assert "are not a certificate and its key" in webhook.run(*flags, status=2)
    shutil.copy(second.key, key)
    eventually(lambda: served(webhook.port) == second.certificate.read_text())
    assert (webhook.bundle(), stored(api)) == (authority, "")


@pytest.mark.parametrize("installed", [True, False])
def test_a_kubeconfig_is_enough_to_find_a_home_for_the_secret(cluster, api, workspace, driver, installed):
    kubeconfig, port = cluster.kubeconfig(), free_port()
    if installed:
        Webhook(cluster, workspace)
        kubeconfig = cluster.kubeconfig({"token": cluster.service_account_token(WEBHOOK, WEBHOOK)})
    flags = [f"--kubeconfig={kubeconfig}", f"--csi-address={driver.socket}", f"--listen=127.0.0.1:{port}"]
    workspace.child("webhook", [*COMMAND, "webhook", *flags], ready=lambda: accepts(port)).start()
    secret = api.get("Secret", WEBHOOK, WEBHOOK if installed else "apps")
    assert served(port, ssl.create_default_context(cadata=base64.b64decode(secret["data"]["ca.crt"]).decode()))
