import secrets
import socket
import sys

import pytest

from provisioner.sidecar.candidate import candidate


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere every process is an instance of its own")
def test_an_instance_passes_to_the_next_process_only_when_the_first_has_ended(monkeypatch):
    monkeypatch.setenv("POD_NAME", "controller-0")
    lease = secrets.token_hex(8)
    with candidate(lease) as first, candidate(lease) as twin:
        assert first.identity == twin.identity == "controller-0"
        assert first.instance != twin.instance
    with candidate(lease) as restarted:
        assert restarted == first


def test_a_host_name_that_others_may_share_is_not_used_alone(monkeypatch):
    monkeypatch.delenv("POD_NAME", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with candidate("driver") as found:
        assert found.identity == f"{socket.gethostname()}_{found.instance}"
