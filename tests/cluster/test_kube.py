"""The client, the cache and the event recorder by themselves, on the real API server."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from provisioner.devcluster import objects
from provisioner.kube.api.resources import NODES
from provisioner.kube.api.types import Node, Reference
from provisioner.kube.client import Client
from provisioner.kube.config import from_files
from provisioner.kube.events import Recorder
from provisioner.kube.informer import Informer
from tests.harness import eventually


async def soon(check):
    return await asyncio.to_thread(eventually, check)


def node(name, **labels):
    return objects.named("Node", name) | {"metadata": {"name": name, "labels": labels}}


def about(name, namespace=objects.APPS):
    return Reference("v1", "PersistentVolumeClaim", namespace, name, f"uid-{name}")


@pytest.fixture
async def running(proxy):
    """running(build, **client_options) builds a part around a client that goes through the proxy, and runs it."""
    tasks = []
    async with AsyncExitStack() as stack:

        async def start(build, **options):
            part = build(await stack.enter_async_context(Client(from_files([proxy.kubeconfig]), fence=None, **options)))
            tasks.append(asyncio.create_task(part.run()))
            return part

        yield start
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def labels_of_nodes(client):
    return Informer(client, NODES, Node, lambda found: found.metadata.labels)


async def test_a_cache_pages_through_a_list_and_reports_only_changes_of_what_it_keeps(api, running):
    api.create_all(node(f"n{number}", rack="1") for number in range(5))
    cache, changes = await running(labels_of_nodes, page_size=2), []
    await cache.synced.wait()
    assert cache.items == {f"n{number}": {"rack": "1"} for number in range(5)}

    cache.listeners.append(lambda *change: changes.append(change))
    api.patch("Node", "n0", {"spec": {"unschedulable": True}})
    api.patch("Node", "n1", {"metadata": {"labels": {"rack": "2"}}})
    api.delete("Node", "n2")
    await soon(lambda: len(changes) >= 2)
    assert changes == [("n1", {"rack": "1"}, {"rack": "2"}), ("n2", {"rack": "1"}, None)]


async def test_a_relist_reports_what_was_deleted_or_made_again_while_disconnected(api, proxy, running):
    api.create_all(node(name, rack="1") for name in ("gone", "reborn", "same"))
    cache, changes = await running(labels_of_nodes), []
    await asyncio.to_thread(proxy.silence, "nodes")
    cache.listeners.append(lambda *change: changes.append(change))
    api.delete("Node", "gone")
    api.delete("Node", "reborn")
    api.create(node("reborn", rack="1"))
    proxy.expire("nodes")
    await soon(lambda: len(changes) >= 3)
    assert changes == [("gone", {"rack": "1"}, None), ("reborn", {"rack": "1"}, None), ("reborn", None, {"rack": "1"})]


async def test_every_event_of_a_burst_is_stored_once_though_answers_are_lost(api, proxy, running):
    proxy.drop("create", "events", after=True, times=1, when=lambda call: '"name":"c7"' in call.body)
    proxy.refuse("create", "events", 429, times=3)
    recorder = await running(lambda client: Recorder(client, "test"))
    recorder.normal(about("lost", "no-such-namespace"), "Provisioning", "Refused for good")
    for number in range(100):
        recorder.normal(about(f"c{number}"), "Provisioning", "Asking")
    await recorder.flush()
    stored = [event["involvedObject"]["name"] for event in api.list("Event", objects.APPS)]
    assert sorted(stored) == sorted(f"c{number}" for number in range(100))


async def test_a_first_warning_goes_before_the_normal_events_that_wait(proxy, running):
    recorder = await running(lambda client: Recorder(client, "test"), qps=5, burst=1)
    for number in range(50):
        recorder.normal(about(f"c{number}"), "Provisioning", "Asking")
    recorder.warning(about("stuck"), "ProvisioningFailed", "No room")
    assert "No room" in (await soon(lambda: proxy.seen("create", "events")))[0].body


async def test_a_repeat_raises_the_count_and_outlives_the_events_expiry(api, running):
    recorder = await running(lambda client: Recorder(client, "test"))

    async def repeat():
        recorder.warning(about("stuck"), "ProvisioningFailed", "No room")
        await recorder.flush()
        [event] = api.list("Event", objects.APPS)
        return event

    assert [(await repeat())["count"] for _ in range(2)] == [1, 2]
    api.delete("Event", (await repeat())["metadata"]["name"], objects.APPS)
    assert (await repeat())["count"] == 4
