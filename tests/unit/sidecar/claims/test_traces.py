"""Each answer is True, False, or None where the API server cannot tell."""

import asyncio

import pytest

from provisioner.kube.api.types import Reference
from provisioner.kube.errors import ApiError
from provisioner.kube.transport import Reply
from provisioner.sidecar.claims import traces
from tests.simulation.rest import StoreTransport, Watch, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import now, on_virtual_time

VOLUMES = "persistentvolumes"
CLAIM = Reference("v1", "PersistentVolumeClaim", "apps", "data", "1")


class Server(StoreTransport):
    def __init__(self, **status_by_method):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self._status_by_method = status_by_method

    async def exchange(self, request, authorization):
        if status := self._status_by_method.get(request.method):
            return Reply(status, b'{"message": "no"}')
        return await super().exchange(request, authorization)

    def add_and_remove_volume(self, name):
        self.store.create(VOLUMES, {"metadata": {"name": name}, "spec": {}})
        self.store.delete(VOLUMES, name)

    async def has_had_volume(self, since="1", counts=lambda _: True, **options):
        try:
            return await traces.volume_in_history(client_of(self), "pv", since, counts, **options)
        finally:
            await asyncio.sleep(0.001)  # The loop closes the watch's generators a moment later.


@on_virtual_time
async def test_only_a_volume_of_that_name_which_counts_and_is_recent_enough_is_found():
    server = Server()
    server.add_and_remove_volume("other")
    assert await server.has_had_volume() is False
    server.add_and_remove_volume("pv")
    assert await server.has_had_volume() is True
    assert await server.has_had_volume(counts=lambda _: False) is False
    assert await server.has_had_volume(since=str(server.store.version)) is False


@pytest.mark.parametrize("since", ["", "not-a-number", "0", "1"], ids=["none", "odd", "any", "forgotten"])
@on_virtual_time
async def test_a_version_from_which_nothing_can_be_replayed_is_no_evidence(since):
    server = Server()
    server.add_and_remove_volume("pv")
    server.store.compact()
    with pytest.raises(traces.HistoryLost):
        await server.has_had_volume(since)


@on_virtual_time
async def test_a_version_from_after_a_restored_etcds_present_is_no_evidence():
    assert await Server().has_had_volume("1000") is None


@pytest.mark.parametrize("version", ["2", "not-a-number"])
@on_virtual_time
async def test_a_bookmark_that_has_not_reached_the_present_is_waited_for_only_so_often(version, monkeypatch):
    def send_old_bookmark(watch):
        watch._send("BOOKMARK", {"metadata": {"resourceVersion": version}})

    server = Server()
    server.add_and_remove_volume("other")
    monkeypatch.setattr(Watch, "_send_bookmark", send_old_bookmark)
    assert await server.has_had_volume() is None and round(now()) == 1
    assert await server.has_had_volume(tries=3) is None and round(now()) == 4

    asyncio.get_running_loop().call_later(1.5, monkeypatch.undo)
    assert await server.has_had_volume(tries=3) is False


@on_virtual_time
async def test_a_refusal_is_no_evidence_and_an_outage_is_raised():
    with pytest.raises(traces.HistoryLost):
        await Server(GET=403).has_had_volume()
    assert await traces.succeeded_event(client_of(Server(GET=403)), CLAIM) is None
    with pytest.raises(ApiError):
        await Server(GET=503).has_had_volume()
    with pytest.raises(ApiError):
        await traces.succeeded_event(client_of(Server(GET=503)), CLAIM)


@on_virtual_time
async def test_the_lack_of_an_event_counts_only_in_a_namespace_that_exists():
    assert await traces.succeeded_event(client_of(Server(POST=404)), CLAIM) is None
    server = Server()
    assert await traces.succeeded_event(client_of(server), CLAIM) is False
    assert not server.store.all("events")

    event = {"metadata": {"name": "done"}, "involvedObject": {"uid": "1"}, "reason": "ProvisioningSucceeded"}
    server.store.create("events", event, "apps")
    assert await traces.succeeded_event(client_of(server), CLAIM) is True
