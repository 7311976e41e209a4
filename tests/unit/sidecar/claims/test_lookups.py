import pytest

from provisioner.kube.transport import Reply
from provisioner.sidecar.claims.lookups import LiveLookups
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store


class Serving(StoreTransport):
    """An API server that has only one version of storage.k8s.io."""

    def __init__(self, version):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self._prefix = f"/apis/storage.k8s.io/{version}/"

    async def exchange(self, request, authorization):
        if not request.target.startswith(self._prefix):
            return Reply(404, b"404 page not found")
        return await super().exchange(request, authorization)


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_an_attributes_class_is_read_in_the_version_that_is_served(version):
    server = Serving(version)
    gold = {"metadata": {"name": "gold"}, "driverName": "driver", "parameters": {"iops": "4000"}}
    server.store.create("volumeattributesclasses", gold)
    lookups = LiveLookups(client_of(server))
    assert (await lookups.attributes_class("gold")).parameters == {"iops": "4000"}
    assert await lookups.attributes_class("silver") is None


async def test_a_nodes_labels_are_read_from_its_object():
    store = Store(lambda: "2026-01-01T00:00:00Z")
    store.create("nodes", {"metadata": {"name": "a-1", "labels": {"nvram": "true"}}})
    lookups = LiveLookups(client_of(StoreTransport(store)))
    assert await lookups.node_labels("a-1") == {"nvram": "true"}
    assert await lookups.node_labels("b-1") is None
