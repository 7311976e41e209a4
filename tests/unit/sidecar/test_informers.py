import asyncio

import msgspec

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER
from provisioner.sidecar.informers import Informers
from provisioner.volumes.options import RequestOptions
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import on_virtual_time


@on_virtual_time
async def test_what_is_kept_of_other_drivers_claims_is_small_and_ours_are_whole():
    store = Store(lambda: "2026-01-01T00:00:00Z")
    large = {"annotations": {"example.com/blob": "x" * 100_000}, "labels": {f"l{n}": "x" for n in range(1000)}}
    source = {"kind": "PersistentVolumeClaim", "name": "origin"}
    for claim in (
        objects.claim("plain", "theirs", driver="other.example.com", metadata=large),
        objects.claim("clone", "theirs", driver="other.example.com", metadata=large, dataSource=source),
        objects.claim("odd", "theirs", driver="x" * 100_000, dataSource=source),
        objects.claim("ours", "fast", driver=DRIVER, metadata=large),
    ):
        store.create("persistentvolumeclaims", claim, APPS)

    informers = Informers(client_of(StoreTransport(store)), RequestOptions(DRIVER, frozenset(), topology=False), None)
    running = asyncio.create_task(informers.run())
    await informers.synced()
    running.cancel()
    await asyncio.wait([running])

    kept = {claim.metadata.name: claim for claim in informers.claims.items.values()}
    assert kept.keys() == {"clone", "odd", "ours"}
    assert len(msgspec.json.encode([kept["clone"], kept["odd"]])) < 2000
    assert kept["clone"].handed_to("other.example.com") and kept["clone"].spec.data_source.name == "origin"
    assert len(kept["ours"].metadata.annotations["example.com/blob"]) == 100_000


@on_virtual_time
async def test_a_name_that_no_class_can_have_is_not_asked_for():
    informers = Informers(None, RequestOptions(DRIVER, frozenset(), topology=False), None)
    for name in ("", "..", "fast/status", "100%", "c" * 254):
        assert await informers.class_named(name) is None
