"""What the client sends for each verb, and when it sends it again."""

import asyncio
import json

import pytest

from provisioner.kube.api.resources import LEASES
from provisioner.kube.api.types import Object, Volume
from provisioner.kube.client import JSON_PATCH, Client, Json
from provisioner.kube.config import Config
from provisioner.kube.errors import (
    Conflict,
    Expired,
    Forbidden,
    NoAnswer,
    NotFound,
    ServerError,
    TooManyRequests,
    Unauthorized,
    Untrusted,
)
from provisioner.kube.transport import Reply, TooLarge, UntrustedServer
from tests.simulation.rest import address_of
from tests.unit.kube.scripted_transport import ScriptedTransport
from tests.unit.kube.virtual_time import on_virtual_time

LEASE = {"metadata": {"name": "a", "namespace": "b"}}
OK = Reply(200, json.dumps(LEASE).encode())
WRITES = {
    "create": lambda client, **options: client.create(LEASES, Json, LEASE, "b", **options),
    "update": lambda client, **options: client.update(LEASES, Json, LEASE, **options),
    "delete": lambda client, **options: client.delete(LEASES, "a", "b", **options),
    "patch": lambda client, **options: client.patch(LEASES, "a", {}, "b", **options),
}


class RotatedToken:
    token = "old"

    async def authorization(self):
        return self.token

    def rejected(self, _):
        self.token = "new"


def scripted(*replies, **options):
    transport = ScriptedTransport(*replies)
    return Client(Config("https://simulated.invalid", RotatedToken()), transport=transport, **options), transport


def refusal(status, retry_after=""):
    return Reply(status, b'{"message": "scripted"}', retry_after)


def page(name, token=""):
    metadata = {"resourceVersion": "7", "continue": token}
    return Reply(200, json.dumps({"metadata": metadata, "items": [{"metadata": {"name": name}}]}).encode())


def queries(transport):
    return [address_of(request.target).query for request in transport.requests]


@pytest.mark.parametrize("verb", WRITES)
@on_virtual_time
async def test_the_fence_is_passed_after_the_wait_for_the_rate_limit_and_stops_only_writes(verb):
    def fence():
        if asyncio.get_running_loop().time() > 0.5:
            raise PermissionError

    client, transport = scripted(OK, qps=1, fence=fence)
    await WRITES[verb](client)
    with pytest.raises(PermissionError):
        await WRITES[verb](client)
    assert await client.get(LEASES, Json, "a", "b") == LEASE and transport.times == [0, 2]


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize("verb", ["create", "update", "delete"])
@on_virtual_time
async def test_the_server_is_told_of_a_dry_run(verb, dry_run):
    client, transport = scripted(OK)
    await WRITES[verb](client, dry_run=dry_run)
    [request] = transport.requests
    assert ("All" in request.target + request.body.decode()) == dry_run and "/namespaces/b/" in request.target


@on_virtual_time
async def test_a_deletion_has_its_preconditions_and_a_patch_its_kind():
    client, transport = scripted(OK)
    await WRITES["delete"](client, uid="1")
    await WRITES["patch"](client, kind=JSON_PATCH)
    deletion, patch = transport.requests
    assert json.loads(deletion.body)["preconditions"] == {"uid": "1"} and patch.content_type == JSON_PATCH


@on_virtual_time
async def test_only_a_missing_object_reads_as_none_or_counts_as_deleted():
    client, transport = scripted(refusal(404))
    assert await client.get(LEASES, Json, "") is None and not transport.requests
    assert await client.get(LEASES, Json, "a", "b") is None
    await WRITES["delete"](client)
    with pytest.raises(NotFound):
        await WRITES["patch"](client)
    client, _ = scripted(refusal(403))
    with pytest.raises(Forbidden):
        await client.get(LEASES, Json, "a", "b")
    with pytest.raises(Forbidden):
        await WRITES["delete"](client)


@pytest.mark.parametrize(
    ("replies", "changes", "methods", "written"),
    [
        ([OK], True, "GET PUT", True),
        ([OK], False, "GET", False),
        ([OK, refusal(409), OK], True, "GET PUT GET PUT", True),
        ([OK, refusal(404)], True, "GET PUT GET", False),
    ],
)
@on_virtual_time
async def test_an_edit_writes_only_a_change_and_reads_again_after_a_conflict(replies, changes, methods, written):
    client, transport = scripted(*replies)
    assert await client.edit(LEASES, "a", "b", lambda _: changes) == written
    assert [request.method for request in transport.requests] == methods.split()


@on_virtual_time
async def test_an_edit_gives_up_with_the_conflict():
    client, _ = scripted(*[OK, refusal(409)] * 5)
    with pytest.raises(Conflict):
        await client.edit(LEASES, "a", "b", lambda _: True)


@on_virtual_time
async def test_a_rejected_token_is_read_again_for_a_request_and_for_the_next_watch():
    client, transport = scripted(refusal(401), OK)
    await WRITES["create"](client)
    assert transport.tokens == ["old", "new"]
    client, transport = scripted(refusal(401))
    for _ in range(2):
        with pytest.raises(Unauthorized):
            await anext(client.watch(LEASES, Object, "7"))
    assert transport.tokens == ["old", "new"]


@pytest.mark.parametrize(
    ("reply", "error", "times"),
    [
        (refusal(429), TooManyRequests, [0, 1, 2, 3, 4]),
        (refusal(429, "3600"), TooManyRequests, [0, 60, 120, 180, 240]),
        (refusal(503, "2"), ServerError, [0, 2, 4, 6, 8]),
        (refusal(503), ServerError, [0]),
        (refusal(403, "2"), Forbidden, [0]),
    ],
)
@on_virtual_time
async def test_a_write_is_repeated_a_few_times_when_and_as_late_as_the_server_asks(reply, error, times):
    client, transport = scripted(reply)
    with pytest.raises(error):
        await WRITES["create"](client)
    assert transport.times == times


@on_virtual_time
async def test_later_and_smaller_pages_keep_the_selector_and_drop_the_version():
    selector = {"labelSelector": "a=b"}
    query = selector | {"resourceVersion": "7", "resourceVersionMatch": "Exact", "limit": "8"}
    client, transport = scripted(page("a", "next"), page("b"))
    assert [found.metadata.name for found in await client.list_all(LEASES, Object, "b", query)] == ["a", "b"]
    assert queries(transport) == [query, selector | {"continue": "next", "limit": "8"}]

    client, transport = scripted(TooLarge(), TooLarge(), page("a"))
    await client.list_all(LEASES, Object, "b", query)
    assert queries(transport) == [query, selector | {"limit": "2"}, selector | {"limit": "1"}]
    assert [bool(request.most_bytes) for request in transport.requests] == [True, True, False]


@on_virtual_time
async def test_a_list_whose_token_expires_starts_again_but_not_for_ever():
    client, _ = scripted(page("stale", "next"), refusal(410), page("fresh"))
    assert [found.metadata.name for found in await client.list_all(LEASES, Object)] == ["fresh"]
    client, _ = scripted(refusal(410))
    with pytest.raises(Expired):
        await client.list_all(LEASES, Object)


@pytest.mark.parametrize(("shape", "only_metadata"), [(Object, True), (Volume, False)])
@on_virtual_time
async def test_lists_and_watches_ask_only_for_what_is_wanted(shape, only_metadata):
    client, transport = scripted(refusal(403))
    for verb in (client.pages(LEASES, shape, "b", {"a": "1"}), client.watch(LEASES, shape, "7", "b", {"a": "1"})):
        with pytest.raises(Forbidden):
            await anext(verb)
        request = transport.requests[-1]
        assert ("PartialObjectMetadata" in request.accept) == only_metadata
        assert address_of(request.target).namespace == "b" and queries(transport)[-1]["a"] == "1"


@on_virtual_time
async def test_a_ping_fails_with_the_server_and_the_client_closes_its_transport():
    client, transport = scripted(refusal(503))
    async with client:
        with pytest.raises(ServerError):
            await client.ping()
    assert transport.closed


@pytest.mark.parametrize(("cause", "error"), [(ConnectionError, NoAnswer), (UntrustedServer, Untrusted)])
@on_virtual_time
async def test_a_failure_of_the_network_is_told_from_an_untrusted_server_and_is_not_repeated(cause, error):
    client, transport = scripted(cause())
    with pytest.raises(NoAnswer) as raised:
        await client.list_all(LEASES, Object)
    assert raised.type is error and len(transport.requests) == 1


@on_virtual_time
async def test_a_list_may_have_null_for_its_items():
    client, _ = scripted(Reply(200, b'{"metadata": {"resourceVersion": "7"}, "items": null}'))
    assert [each async for each in client.pages(LEASES, Object)] == [([], "7")]
