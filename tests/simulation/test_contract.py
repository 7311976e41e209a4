"""What the sidecar relies on an API server for. Each test runs on the simulation's store and on the real server."""

import asyncio
from contextlib import aclosing

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI
from provisioner.kube.api.resources import EVENTS, LEASES, VOLUMES
from provisioner.kube.api.types import Reference
from provisioner.kube.client import JSON_PATCH, STRATEGIC_PATCH, Client, Json
from provisioner.kube.config import from_files
from provisioner.kube.errors import Conflict, Invalid, NotFound
from provisioner.sidecar.claims import traces
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import MAX_ANNOTATION_BYTES, Store

OURS = "example.com/ours"
VOLUME_SPEC = {
    "capacity": {"storage": "1Gi"},
    "accessModes": ["ReadWriteOnce"],
    "csi": {"driver": objects.DRIVER, "volumeHandle": "disk"},
}
THEIRS = "example.com/theirs"
OTHER_UID = "00000000-0000-4000-8000-000000000000"


@pytest.fixture(params=["in-memory", "real"])
def connect(request):
    if request.param == "real":
        config = from_files([request.getfixturevalue("cluster").kubeconfig("admin")])
        return lambda: Client(config, fence=None)
    return lambda: client_of(StoreTransport(Store(lambda: "2026-01-01T00:00:00Z")))


@pytest.fixture
async def client(connect):
    async with connect() as connected:
        yield connected


def changed(obj, **metadata):
    return obj | {"metadata": obj["metadata"] | metadata}


def version(obj):
    return obj["metadata"]["resourceVersion"]


async def create_lease(client, name, namespace=CSI, **metadata):
    return await client.create(LEASES, Json, {"metadata": {"name": name, **metadata}, "spec": {}}, namespace)


async def test_writes_are_guarded_by_names_versions_and_uids(client):
    first = await create_lease(client, "page")
    with pytest.raises(Conflict):
        await create_lease(client, "page")
    assert version(await client.update(LEASES, Json, first)) == version(first)

    second = await client.update(LEASES, Json, changed(first, annotations={"a": "1"}))
    assert version(second) != version(first) and second["metadata"]["uid"] == first["metadata"]["uid"]
    with pytest.raises(Conflict):
        await client.update(LEASES, Json, changed(first, annotations={"a": "2"}))
    with pytest.raises(Invalid):
        await client.update(LEASES, Json, changed(second, annotations={"a": "x" * MAX_ANNOTATION_BYTES}))
    with pytest.raises(Conflict):
        await client.delete(LEASES, "page", CSI, uid=OTHER_UID)

    await client.delete(LEASES, "page", CSI, uid=first["metadata"]["uid"])
    assert await client.get(LEASES, Json, "page", CSI) is None
    with pytest.raises(NotFound):
        await client.patch(LEASES, "page", {}, CSI)
    with pytest.raises(Conflict):  # An update would create a Lease, but for its UID.
        await client.update(LEASES, Json, second)
    assert (await create_lease(client, "page"))["metadata"]["uid"] != first["metadata"]["uid"]


async def test_finalizers_keep_a_volume_and_patches_change_only_what_they_name(client):
    body = {"metadata": {"name": "pv", "finalizers": [THEIRS]}, "spec": VOLUME_SPEC, "status": {"phase": "Bound"}}
    made = await client.create(VOLUMES, Json, body)
    assert made["status"]["phase"] == "Pending"
    uid = made["metadata"]["uid"]

    async def finalizers():
        found = await client.get(VOLUMES, Json, "pv")
        return found["metadata"]["finalizers"]

    async def patch_metadata(**metadata):
        await client.patch(VOLUMES, "pv", {"metadata": metadata}, kind=STRATEGIC_PATCH)

    with pytest.raises(Invalid):
        await patch_metadata(uid=OTHER_UID, finalizers=[OURS])
    await patch_metadata(uid=uid, finalizers=[OURS])
    assert {OURS, THEIRS} <= set(await finalizers())

    await client.delete(VOLUMES, "pv", uid=uid)
    assert (await client.get(VOLUMES, Json, "pv"))["metadata"]["deletionTimestamp"]
    with pytest.raises(Invalid):
        await patch_metadata(uid=uid, finalizers=["example.com/late"])
    path = f"/metadata/finalizers/{(await finalizers()).index(THEIRS)}"
    remove = {"op": "remove", "path": path}
    with pytest.raises(Invalid):
        await client.patch(VOLUMES, "pv", [{"op": "test", "path": path, "value": OURS}, remove], kind=JSON_PATCH)
    await client.patch(VOLUMES, "pv", [{"op": "test", "path": path, "value": THEIRS}, remove], kind=JSON_PATCH)
    assert OURS in await finalizers() and THEIRS not in await finalizers()

    await patch_metadata(**{"$deleteFromPrimitiveList/finalizers": await finalizers()})
    assert await client.get(VOLUMES, Json, "pv") is None


async def test_the_pages_of_a_list_show_one_moment(client):
    for name in ("a", "b", "c"):
        await create_lease(client, name)
    names, versions = [], set()
    async for leases, listed_at in client.pages(LEASES, Json, CSI, {"limit": "2"}):
        names.append([lease["metadata"]["name"] for lease in leases])
        versions.add(listed_at)
        await create_lease(client, f"late-{len(names)}")
    assert names == [["a", "b"], ["c"]] and len(versions) == 1


async def test_events_are_found_by_their_objects_uid_and_their_reason(client):
    for name, uid, reason in [("wanted", "1", "Done"), ("other-object", "2", "Done"), ("other-reason", "1", "Failed")]:
        about = {"kind": "PersistentVolumeClaim", "namespace": APPS, "name": "data", "uid": uid}
        event = {"metadata": {"name": name}, "involvedObject": about, "reason": reason}
        await client.create(EVENTS, Json, event, APPS)
    query = {"fieldSelector": "involvedObject.uid=1,reason=Done"}
    [(listed, _)] = [page async for page in client.pages(EVENTS, Json, APPS, query)]
    assert [event["metadata"]["name"] for event in listed] == ["wanted"]


async def test_the_history_of_volumes_shows_whether_one_has_existed(client):
    async def has_existed(name, since):
        return await traces.volume_in_history(client, name, since, lambda _: True, tries=3)

    [(_, before)] = [page async for page in client.pages(VOLUMES, Json)]
    await client.create(VOLUMES, Json, {"metadata": {"name": "pv", "finalizers": [THEIRS]}, "spec": VOLUME_SPEC})
    await client.delete(VOLUMES, "pv")
    await client.patch(VOLUMES, "pv", {"metadata": {"finalizers": None}})
    answers = asyncio.gather(has_existed("pv", before), has_existed("other", before))
    while not answers.done():  # An old etcd lets the API server's cache reach the present only with a write.
        await client.create(VOLUMES, Json, {"metadata": {"generateName": "later-"}, "spec": VOLUME_SPEC})
        await asyncio.wait([answers], timeout=0.5)
    assert answers.result() == [True, False]


async def test_a_claim_has_no_event_until_one_is_sent(client):
    claim = Reference("v1", "PersistentVolumeClaim", APPS, "data", "1")
    assert await traces.succeeded_event(client, claim) is False
    event = {"metadata": {"name": "done"}, "involvedObject": claim, "reason": "ProvisioningSucceeded"}
    await client.create(EVENTS, Json, event, APPS)
    assert await traces.succeeded_event(client, claim) is True


async def test_a_watch_from_a_lists_version_shows_each_later_change_of_what_is_selected(client):
    query = {"labelSelector": "team=storage"}
    old = await create_lease(client, "old", labels={"team": "storage"})
    await create_lease(client, "unlabelled")
    await create_lease(client, "elsewhere", APPS, labels={"team": "storage"})
    [(listed, listed_at)] = [page async for page in client.pages(LEASES, Json, CSI, query)]
    assert [lease["metadata"]["name"] for lease in listed] == ["old"]

    await create_lease(client, "new", labels={"team": "storage"})
    await client.patch(LEASES, "new", {"metadata": {"annotations": {"a": "1"}}}, CSI)
    await client.patch(LEASES, "unlabelled", {"metadata": {"annotations": {"a": "1"}}}, CSI)
    await client.update(LEASES, Json, changed(old, labels={}))
    await client.delete(LEASES, "new", CSI)
    seen = []
    async with asyncio.timeout(30), aclosing(client.watch(LEASES, Json, listed_at, CSI, query)) as watch:
        while len(seen) < 4:
            seen += [change for change in await anext(watch) if change.type != "BOOKMARK"]

    names = [(change.type, change.object["metadata"]["name"]) for change in seen]
    assert names == [("ADDED", "new"), ("MODIFIED", "new"), ("DELETED", "old"), ("DELETED", "new")]
    versions = [int(version(change.object)) for change in seen]
    assert versions == sorted(set(versions))
