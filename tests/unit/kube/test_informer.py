"""The informer's copy through lists, watches and their failures, against the API server in memory."""

import asyncio
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from provisioner.kube.api.resources import CLAIMS
from provisioner.kube.api.types import Object
from provisioner.kube.client import PAGE_SIZE
from provisioner.kube.errors import api_error
from provisioner.kube.informer import Informer
from tests.simulation.rest import StoreTransport, address_of, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import now, on_virtual_time


class Server(StoreTransport):
    """Each watch that is opened fails with the next of `watch_failures`, if there is one."""

    def __init__(self):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self.lists = []
        self.opened = []  # The time and the version of each watch.
        self.watch_failures = []
        self.fails_second_pages = False

    async def exchange(self, request, authorization):
        self.lists.append(address_of(request.target).query)
        if self.fails_second_pages and "continue" in self.lists[-1]:
            raise ConnectionError("the server closed the connection")
        return await super().exchange(request, authorization)

    def stream(self, request, authorization):
        self.opened.append((now(), address_of(request.target).query["resourceVersion"]))
        if self.watch_failures:
            raise api_error("watch", CLAIMS, self.watch_failures.pop(0), "scripted")
        return super().stream(request, authorization)

    def add(self, name, colour="red"):
        self.store.create(CLAIMS.plural, {"metadata": {"name": name, "labels": {"colour": colour}}}, "apps")

    def label(self, name, **labels):
        self.store.patch(CLAIMS.plural, name, {"metadata": {"labels": labels}}, "apps")

    def remove(self, name):
        self.store.delete(CLAIMS.plural, name, "apps")

    def end_watch(self, *failures):
        self.watch_failures += failures
        self.watches[0].close()

    def pauses(self):
        return [later - earlier for (earlier, _), (later, _) in pairwise(self.opened)]


def colour_of(found):
    """Grey objects are of no interest, and one without a colour is a fault."""
    colour = found.metadata.labels["colour"]
    return None if colour == "grey" else colour


@asynccontextmanager
async def watching(**options):
    """The red object `a` has been listed. The list gets what the listeners are told from then on."""
    server, changes = Server(), []
    server.add("a")
    informer = Informer(client_of(server), CLAIMS, Object, colour_of, **options)
    task = asyncio.create_task(informer.run())
    await asyncio.sleep(2)
    assert informer.synced.is_set() and informer.items == {"apps/a": "red"}
    informer.listeners.append(lambda *change: changes.append(change))
    try:
        yield server, informer, changes
    finally:
        task.cancel()
        await asyncio.wait([task])


@on_virtual_time
async def test_listeners_hear_only_of_changes_to_what_is_kept():
    async with watching() as (server, informer, changes):
        server.label("a", size="large")
        server.label("a", colour="blue")
        server.label("a", colour="grey")
        server.add("b")
        server.remove("b")
        await asyncio.sleep(1)
    assert changes == [
        ("apps/a", "red", "blue"),
        ("apps/a", "blue", None),
        ("apps/b", None, "red"),
        ("apps/b", "red", None),
    ]
    assert not informer.items


@on_virtual_time
async def test_a_new_list_shows_what_the_watch_missed_and_a_new_uid_as_a_deletion_and_an_addition():
    async with watching() as (server, _, changes):
        server.add("gone")
        server.add("same")
        server.add("changed")
        await asyncio.sleep(1)
        changes.clear()
        server.end_watch()
        server.remove("gone")
        server.remove("a")
        server.add("a")
        server.add("dull", "grey")
        server.label("changed", colour="blue")
        server.store.compact()
        await asyncio.sleep(2)
    assert changes == [
        ("apps/gone", "red", None),
        ("apps/changed", "red", "blue"),
        ("apps/a", "red", None),
        ("apps/a", None, "red"),
    ]
    assert not any("resourceVersion" in query for query in server.lists)


@on_virtual_time
async def test_a_watch_goes_on_at_once_from_the_last_change_or_bookmark(caplog):
    async with watching() as (server, _, changes):
        server.add("b")
        server.store.create("nodes", {"metadata": {"name": "elsewhere"}})
        server.watches[0]._send_bookmark()
        await asyncio.sleep(1)
        server.end_watch()
        await asyncio.sleep(1)
    assert server.opened[1] == (3, str(server.store.version)) and len(server.lists) == len(changes) == 1
    assert not caplog.text


@pytest.mark.parametrize(("status", "lists"), [(0, 1), (401, 1), (429, 1), (503, 1), (403, 2), (410, 2), (504, 2)])
@on_virtual_time
async def test_a_failed_watch_is_trouble_and_leads_to_a_list_only_if_its_version_is_in_doubt(status, lists):
    async with watching() as (server, informer, _):
        server.end_watch(status)
        await asyncio.sleep(0.1)
        assert informer.trouble.status == status
        await asyncio.sleep(2)
        assert not informer.trouble and len(server.lists) == lists


@pytest.mark.parametrize(("status", "longest"), [(0, 5), (503, 30)])
@on_virtual_time
async def test_failures_are_retried_with_a_back_off_that_a_healthy_watch_resets(status, longest):
    async with watching() as (server, _, _):
        server.end_watch(*[status] * 8)
        await asyncio.sleep(200)
        pauses = server.pauses()[1:]
        assert 0.5 < pauses[0] < 1 and longest * 0.7 < max(pauses) <= longest + 0.001
        server.end_watch(status)
        await asyncio.sleep(1)
        assert server.watches and server.pauses()[-1] < 1


@on_virtual_time
async def test_a_server_that_ends_each_watch_at_once_is_not_flooded():
    async with watching() as (server, _, _):
        for _ in range(100):
            if server.watches:
                server.end_watch()
            await asyncio.sleep(0.05)
    assert len(server.opened) < 7


@on_virtual_time
async def test_a_list_changes_nothing_until_its_last_page_and_the_copy_is_not_whole_while_it_is_applied():
    async with watching() as (server, informer, changes):
        server.fails_second_pages = True
        server.end_watch(410)
        for number in range(PAGE_SIZE):
            server.add(str(number))
        await asyncio.sleep(1)
        assert informer.trouble and not changes and informer.whole.is_set()

        server.fails_second_pages = False
        begun = asyncio.Event()
        informer.listeners.append(lambda *_: begun.set())
        await begun.wait()
        assert not informer.whole.is_set() and len(informer.items) <= PAGE_SIZE
        await informer.whole.wait()
        assert len(informer.items) == PAGE_SIZE + 1


@on_virtual_time
async def test_one_bad_object_or_listener_stops_no_other(caplog):
    async with watching() as (server, informer, changes):
        informer.listeners.insert(0, lambda *_: 1 / 0)
        server.store.create(CLAIMS.plural, {"metadata": {"name": "colourless"}}, "apps")
        server.add("b")
        await asyncio.sleep(1)
    assert changes == [("apps/b", None, "red")]
    assert "Skipping PersistentVolumeClaim colourless" in caplog.text and "Cannot follow" in caplog.text


@pytest.mark.parametrize("may_start_stale", [False, True])
@on_virtual_time
async def test_only_the_first_list_may_be_stale_and_only_where_that_is_allowed(may_start_stale):
    async with watching(may_start_stale=may_start_stale) as (server, _, _):
        server.end_watch(410)
        await asyncio.sleep(10)
    assert ["resourceVersion" in query for query in server.lists] == [may_start_stale, False]
