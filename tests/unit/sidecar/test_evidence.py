"""A late watch must hide nothing from a deletion, and the proof of that must stay cheap."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from provisioner.devcluster.objects import DRIVER
from provisioner.kube.client import PAGE_SIZE
from provisioner.kube.errors import Forbidden
from provisioner.kube.transport import Reply
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.volumes.options import RequestOptions
from tests.simulation.rest import StoreTransport, address_of, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import now, on_virtual_time

VOLUMES, ATTACHMENTS = "persistentvolumes", "volumeattachments"
LIST_VOLUMES, NONCE, LIST_ATTACHMENTS = ("GET", VOLUMES), ("PATCH", VOLUMES), ("GET", ATTACHMENTS)


class Server(StoreTransport):
    def __init__(self):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self.requests = Counter()
        self.forbidden = set()
        self.hanging = set()
        self.watches_flow = asyncio.Event()
        self.watches_flow.set()

    async def exchange(self, request, authorization):
        kind = request.method, address_of(request.target).plural
        self.requests[kind] += 1
        await asyncio.sleep(65 if kind in self.hanging else 0.01)
        if kind in self.forbidden:
            return Reply(403, b'{"message": "the user cannot do this"}')
        return await super().exchange(request, authorization)

    async def lag(self, plural):
        await self.watches_flow.wait()

    def add_volume(self, name, handle, phase="Released", node=""):
        spec = {"csi": {"driver": DRIVER, "volumeHandle": handle}, "persistentVolumeReclaimPolicy": "Delete"}
        if node:
            term = {"matchExpressions": [{"key": "node", "operator": "In", "values": [node]}]}
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
        self.store.create(VOLUMES, {"metadata": {"name": name}, "spec": spec})
        self.store.set_phase(VOLUMES, name, phase)

    def attach(self, name):
        spec = {"nodeName": "a", "source": {"persistentVolumeName": name}}
        self.store.create(ATTACHMENTS, {"metadata": {"name": name}, "spec": spec})


@asynccontextmanager
async def watching(own_node=None, capabilities=("PUBLISH_UNPUBLISH_VOLUME",)):
    """The PV `old`, of the disk `disk`, is due for deletion."""
    server = Server()
    server.add_volume("old", "disk")
    informers = Informers(client_of(server), RequestOptions(DRIVER, frozenset(capabilities), topology=False), own_node)
    running = asyncio.create_task(informers.run())
    await asyncio.sleep(1)
    server.requests.clear()
    try:
        yield server, informers
    finally:
        running.cancel()
        await asyncio.wait([running])


async def blocker(informers, name="old", handle="disk", since=None):
    return await informers.evidence.deletion_blocker(name, handle, now() if since is None else since)


@on_virtual_time
async def test_a_lone_deletion_in_a_quiet_cluster_lists_no_pv_and_waits_for_no_timer():
    async with watching() as (server, informers):
        began = now()
        assert await blocker(informers) is None
        assert server.requests == {NONCE: 1, LIST_ATTACHMENTS: 1} and now() - began < 0.1


@on_virtual_time
async def test_attachments_are_not_listed_for_a_driver_that_attaches_nothing():
    async with watching(capabilities=()) as (server, informers):
        assert await blocker(informers) is None
        assert server.requests == {NONCE: 1}


@pytest.mark.parametrize("late_by", [1, 600])
@on_virtual_time
async def test_a_second_pv_is_seen_behind_a_late_watch(late_by):
    async with watching() as (server, informers):
        assert await blocker(informers) is None
        server.watches_flow.clear()
        asyncio.get_running_loop().call_later(late_by, server.watches_flow.set)
        server.add_volume("new", "disk", "Bound")
        assert "the PV new refers to it too" in (await blocker(informers)).cause
        assert server.requests[LIST_VOLUMES] == (late_by > 1)


@on_virtual_time
async def test_an_attachment_is_seen_behind_a_late_watch():
    async with watching() as (server, informers):
        server.watches_flow.clear()
        server.attach("old")
        assert (await blocker(informers)).node == "a"


@on_virtual_time
async def test_evidence_grows_old_while_a_deletion_waits_for_its_turn():
    async with watching() as (server, informers):
        due = now()
        assert await blocker(informers, since=due) is None
        server.watches_flow.clear()
        server.add_volume("new", "disk", "Bound")
        await asyncio.sleep(2)
        assert await blocker(informers, since=due)


@on_virtual_time
async def test_without_permission_to_patch_the_pvs_are_listed_and_without_a_list_nothing_is_shown():
    async with watching() as (server, informers):
        server.forbidden.add(NONCE)
        assert await blocker(informers) is None
        assert server.requests[LIST_VOLUMES] == 1

        server.forbidden.add(LIST_VOLUMES)
        await asyncio.sleep(1)
        with pytest.raises(Forbidden):
            await blocker(informers)


@on_virtual_time
async def test_a_write_that_hangs_does_not_hold_up_deletions_for_long():
    async with watching() as (server, informers):
        server.hanging.add(NONCE)
        began = now()
        assert await blocker(informers) is None
        assert server.requests[LIST_VOLUMES] == 1 and now() - began < 11


@pytest.mark.parametrize("seconds_apart", [0, 0.01, 0.1])
@on_virtual_time
async def test_many_deletions_share_their_evidence(seconds_apart):
    async with watching() as (server, informers):
        names = [f"pv-{number}" for number in range(300)]
        for name in names:
            server.add_volume(name, name)
        await asyncio.sleep(1)
        checks = []
        for name in names:
            checks.append(asyncio.create_task(blocker(informers, name, name, since=now() - 0.001)))
            await asyncio.sleep(seconds_apart)
        last_due = now()
        assert not any(await asyncio.gather(*checks))
        assert server.requests.total() < len(names) * 0.6 and not server.requests[LIST_VOLUMES]
        assert now() - last_due < 1.1


@on_virtual_time
async def test_a_node_deletes_by_its_own_pvs_but_cleans_up_by_those_of_all_nodes():
    async with watching(OwnNode("a", {"node": "a"})) as (server, informers):
        server.watches_flow.clear()
        server.add_volume("elsewhere", "disk", "Bound", node="b")
        assert await blocker(informers) is None
        assert informers.volume_index.volumes_of_disk("disk") == ["old"]
        assert (await informers.evidence.volumes_of_disk("disk")).keys() == {"old", "elsewhere"}


@on_virtual_time
async def test_a_change_that_does_not_carry_the_nonce_is_no_sign_that_the_watch_is_current():
    async with watching() as (server, informers):
        server.watches_flow.clear()
        server.add_volume("new", "disk", "Bound")
        asking = asyncio.create_task(blocker(informers))
        await asyncio.sleep(1)
        record = informers.volumes.items["old"]
        for listener in informers.volumes.listeners:
            listener("old", record, record)
        assert "the PV new" in (await asking).cause


@on_virtual_time
async def test_every_page_of_a_list_is_read_and_counts_against_the_rate():
    async with watching() as (server, informers):
        server.forbidden.add(NONCE)
        server.watches_flow.clear()
        for name in ("old", *map(str, range(2 * PAGE_SIZE - 2))):
            server.attach(name)
        began = now()
        for _ in range(15):
            assert (await blocker(informers, since=asyncio.get_running_loop().time())).node == "a"
        assert server.requests[LIST_ATTACHMENTS] == 30
        # A list pays for its pages before the next one, and 20 requests are the burst.
        assert now() - began == pytest.approx((29 - 20) / 2, abs=0.2)


@on_virtual_time
async def test_a_nonce_that_comes_with_a_new_list_counts_only_when_all_of_that_list_is_applied():
    async with watching(capabilities=()) as (server, informers):
        server.watches_flow.clear()
        for number in range(3 * PAGE_SIZE):
            server.add_volume(f"pv-{number}", f"disk-{number}", "Bound")
        server.add_volume("last", "disk", "Bound")
        asking = asyncio.create_task(blocker(informers))
        await asyncio.sleep(0.1)
        server.store.compact()
        for watch in server.watches:
            watch.close()
        server.watches_flow.set()
        assert "the PV last" in (await asking).cause
        assert server.requests[LIST_VOLUMES] == 4  # The pages of the informer's own list.


@on_virtual_time
async def test_what_the_cache_already_forbids_costs_no_request():
    async with watching() as (server, informers):
        server.attach("old")
        await asyncio.sleep(1)
        assert (await blocker(informers)).node == "a" and not server.requests


@on_virtual_time
async def test_an_answer_that_was_asked_for_before_the_question_does_not_count():
    async with watching() as (server, informers):
        server.watches_flow.clear()
        assert await informers.evidence.volumes_of_disk("other") == {}
        server.add_volume("new", "other")
        assert (await informers.evidence.volumes_of_disk("other")).keys() == {"new"}


@on_virtual_time
async def test_a_slow_list_shows_only_what_happened_before_it_began():
    async def answer_late(request, authorization):
        reply = await exchange(request, authorization)
        await asyncio.sleep(0.2)
        return reply

    async with watching() as (server, informers):
        exchange, server.exchange = server.exchange, answer_late
        server.watches_flow.clear()
        earlier = asyncio.create_task(informers.evidence.volumes_of_disk("other"))
        await asyncio.sleep(0.1)
        server.add_volume("new", "other")
        assert (await informers.evidence.volumes_of_disk("other")).keys() == {"new"} and await earlier == {}


@on_virtual_time
async def test_no_listener_is_left_behind_by_a_nonce():
    async with watching() as (_, informers):
        listeners = list(informers.volumes.listeners)
        await blocker(informers)
        assert informers.volumes.listeners == listeners


@on_virtual_time
async def test_evidence_from_before_a_pause_of_the_process_does_not_count():
    async with watching() as (server, informers):
        due = now()
        assert await blocker(informers, since=due) is None
        server.watches_flow.clear()
        server.add_volume("new", "disk", "Bound")
        asyncio.get_running_loop().skip(60)
        assert await blocker(informers, since=due)


@on_virtual_time
async def test_a_pv_that_goes_while_a_nonce_is_awaited_is_no_error(caplog):
    async with watching() as (server, informers):
        server.add_volume("other", "other")
        await asyncio.sleep(1)
        asyncio.get_running_loop().call_later(0.015, server.store.delete, VOLUMES, "other")
        assert await blocker(informers) is None and not caplog.text
