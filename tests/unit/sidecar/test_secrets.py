import pytest

from provisioner.errors import Refusal
from provisioner.kube.errors import ServerError
from provisioner.kube.transport import Reply
from provisioner.sidecar.secrets import read_secret
from provisioner.volumes.volume_request import SecretRef
from tests.simulation.rest import client_of
from tests.unit.kube.scripted_transport import ScriptedTransport

LOGIN = SecretRef("csi", "login")


def server(status, body=b"{}"):
    return client_of(ScriptedTransport(Reply(status, body)))


async def test_a_secret_is_decoded_and_may_be_empty_or_have_empty_values():
    assert await read_secret(server(200, b'{"data": {"user": "bWU=", "pin": null}}'), LOGIN) == {
        "user": "me",
        "pin": "",
    }
    assert await read_secret(server(200), LOGIN) == {}


@pytest.mark.parametrize(
    ("status", "body", "error", "text"),
    [
        (404, b"{}", Refusal, "does not exist"),
        (403, b"{}", Refusal, "cannot be read"),
        (200, b'{"data": {"key": "/w=="}}', Refusal, "not UTF-8"),
        (503, b"{}", ServerError, "503"),
    ],
)
async def test_only_what_a_person_must_mend_is_a_refusal(status, body, error, text):
    with pytest.raises(error, match=text):
        await read_secret(server(status, body), LOGIN)
