import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER
from provisioner.kube.api.names import is_dns_subdomain
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM
from tests.simulation.controllers import CLAIMS
from tests.simulation.rest import StoreTransport, address_of, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import on_virtual_time


@on_virtual_time
async def test_what_is_kept_of_other_drivers_claims_is_small_and_ours_keep_what_the_driver_is_passed():
    store = Store(lambda: "2026-01-01T00:00:00Z")
    blobs = dict.fromkeys(("example.com/blob", "other.com/blob"), "x" * 100_000)
    large = {"annotations": blobs, "labels": {f"l{n}": "x" for n in range(1000)}}
    source = {"kind": "PersistentVolumeClaim", "name": "origin"}
    for claim in (
        objects.claim("plain", "theirs", driver="other.example.com", metadata=large),
        objects.claim("clone", "theirs", driver="other.example.com", metadata=large, dataSource=source),
        objects.claim("odd", "theirs", driver="x" * 100_000, dataSource=source),
        objects.claim("ours", "fast", driver=DRIVER, metadata=large),
    ):
        store.create("persistentvolumeclaims", claim, APPS)

    options = RequestOptions(DRIVER, frozenset(), topology=False, annotation_prefixes=("example.com/",))
    informers = Informers(client_of(StoreTransport(store)), options, None)
    running = asyncio.create_task(informers.run())
    await informers.synced()
    running.cancel()
    await asyncio.wait([running])

    kept = {claim.metadata.name: claim for claim in informers.claims.items.values()}
    assert kept.keys() == {"clone", "odd", "ours"}
    assert len(msgspec.json.encode([kept["clone"], kept["odd"]])) < 2000
    assert kept["clone"].handed_to("other.example.com") and kept["clone"].spec.data_source.name == "origin"
    assert len(kept["ours"].metadata.annotations["example.com/blob"]) == 100_000
    assert len(kept["ours"].metadata.labels) == 1000
    cut_short = kept["ours"].metadata.annotations["other.com/blob"]
    assert len(cut_short) < 300 and not is_dns_subdomain(cut_short)


@on_virtual_time
async def test_a_name_that_no_class_can_have_is_not_asked_for():
    informers = Informers(None, RequestOptions(DRIVER, frozenset(), topology=False), None)
    for name in ("", "..", "fast/status", "100%", "c" * 254):
        assert await informers.class_named(name) is None


@asynccontextmanager
async def following(own_node=None, capabilities=(), topology=False):
    store = Store(lambda: "2026-01-01T00:00:00Z")
    options = RequestOptions(DRIVER, frozenset(capabilities), topology=topology)
    informers = Informers(client_of(StoreTransport(store)), options, own_node)
    running = asyncio.create_task(informers.run())
    try:
        yield store, informers
    finally:
        running.cancel()
        await asyncio.wait([running])


@on_virtual_time
async def test_a_claim_is_pending_until_it_is_bound_or_gone_and_a_node_has_only_its_own():
    async with following(OwnNode("a", {"zone": "a"})) as (store, informers):
        for name, node in (("bound", "a"), ("gone", "a"), ("waiting", "a"), ("elsewhere", "b")):
            store.create(CLAIMS, objects.claim(name, "fast", node=node, driver=DRIVER), APPS)
        await asyncio.sleep(1)
        assert len(informers.pending) == 3
        store.patch(CLAIMS, "bound", {"spec": {"volumeName": "pv"}}, APPS)
        store.delete(CLAIMS, "gone", APPS)
        await asyncio.sleep(1)
        assert [claim.metadata.name for claim in informers.pending.values()] == ["waiting"]
        assert informers.index.nodes["a"].labels == {"zone": "a"} and informers.index.keys_of("a") == ("zone",)


@on_virtual_time
async def test_a_bound_claim_is_kept_only_while_it_is_a_source_and_is_never_pending():
    source = {"kind": "PersistentVolumeClaim", "name": "origin"}
    protected = {"finalizers": [FINALIZERS[CLAIM]]}
    async with following() as (store, informers):
        store.create(CLAIMS, objects.claim("origin", "fast", driver=DRIVER, volumeName="1", metadata=protected), APPS)
        store.create(CLAIMS, objects.claim("copy", "fast", driver=DRIVER, volumeName="2", dataSource=source), APPS)
        await asyncio.sleep(1)
        assert list(informers.claims.items) == ["apps/origin"] and not informers.pending


@on_virtual_time
async def test_a_write_that_changes_nothing_we_use_is_no_news():
    async with following() as (store, informers):
        store.create(CLAIMS, objects.claim("ours", "fast", driver=DRIVER), APPS)
        store.create("storageclasses", objects.storage_class("fast"))
        await asyncio.sleep(1)
        news = []
        for cache in informers.caches:
            cache.listeners.append(lambda *change: news.append(change))
        store.patch(CLAIMS, "ours", {"unknown": 1}, APPS)
        store.patch("storageclasses", "fast", {"metadata": {"labels": {"a": "b"}}})
        await asyncio.sleep(1)
        assert not news and informers.pending


@on_virtual_time
async def test_only_our_classes_are_kept_but_any_can_be_read():
    async with following() as (store, informers):
        ours = store.create("storageclasses", objects.storage_class("ours"))
        store.create("storageclasses", objects.storage_class("theirs", "other.example.com"))
        await asyncio.sleep(1)
        assert list(informers.classes.items) == ["ours"] and [
            informers.class_label(name) for name in ("ours", "theirs")
        ] == ["ours", ""]
        assert (await informers.class_named("theirs")).provisioner == "other.example.com"
        store.delete("storageclasses", "ours")
        assert (await informers.class_named("ours")).metadata.uid == ours["metadata"]["uid"]


@pytest.mark.parametrize("topology", [True, False])
@on_virtual_time
async def test_nodes_and_their_registrations_are_followed_only_for_a_driver_with_topology(topology):
    async with following(topology=topology) as (store, informers):
        told = []
        informers.node_listeners.append(lambda *change: told.append(change))
        informers.index.groups(())
        for obj in objects.zonal_nodes("a"):
            store.create(f"{obj['kind'].lower()}s", obj)
            await asyncio.sleep(1)
        assert told == [("a-1", True)] * 2 * topology
        assert informers.index.key_sets() == [(objects.DRIVER_ZONE,)] * topology


@pytest.mark.parametrize("attaches", [True, False])
@on_virtual_time
async def test_attachments_are_followed_only_for_a_driver_that_attaches(attaches):
    async with following(capabilities=["PUBLISH_UNPUBLISH_VOLUME"] * attaches) as (_, informers):
        assert informers.attachments_known != attaches
        await asyncio.sleep(1)
        assert informers.attachments_known and informers.attachments.synced.is_set() == attaches


@on_virtual_time
async def test_the_caches_on_which_recovery_and_deletion_rest_start_from_current_lists(monkeypatch):
    is_current = {}
    exchange = StoreTransport.exchange

    async def noting(transport, request, authorization):
        address = address_of(request.target)
        is_current[address.plural] = "resourceVersion" not in address.query
        return await exchange(transport, request, authorization)

    monkeypatch.setattr(StoreTransport, "exchange", noting)
    async with following(capabilities=["PUBLISH_UNPUBLISH_VOLUME"], topology=True) as (_, informers):
        await informers.attachments.synced.wait()
    assert len(is_current) == 6
    assert {plural for plural, current in is_current.items() if not current} == {"nodes", "csinodes"}
