import asyncio
import tracemalloc
from contextlib import asynccontextmanager

from provisioner.kube import events as module
from provisioner.kube.api.types import Reference
from provisioner.kube.events import MAX_MESSAGES, Recorder
from tests.unit.kube.virtual_time import now, on_virtual_time

SCALE = 10


class Events:
    """Stands in for the client. Each write takes 10 ms."""

    def __init__(self):
        self.stored = {}
        self.writes = []

    async def create(self, resource, shape, body, namespace):
        self.stored[body["metadata"]["name"]] = body
        await self.patch(resource, body["metadata"]["name"], {}, namespace)

    async def patch(self, resource, name, body, namespace):
        self.stored[name] |= body
        self.writes.append((now(), self.stored[name]["type"]))
        await asyncio.sleep(0.01)

    def counts(self):
        return [event["count"] for event in self.stored.values()]


@asynccontextmanager
async def recording():
    events = Events()
    recorder = Recorder(events, "test")
    task = asyncio.create_task(recorder.run())
    yield recorder, events
    task.cancel()
    await asyncio.wait([task])


def about(name):
    return Reference("v1", "PersistentVolumeClaim", "apps", name, f"uid-{name}")


@on_virtual_time
async def test_the_count_of_quick_repeats_is_written_though_no_more_follow():
    async with recording() as (recorder, events):
        for _ in range(4):
            recorder.warning(about("a"), "ProvisioningFailed", "No room")
            await asyncio.sleep(0.005)
        await asyncio.sleep(11)
    assert events.counts() == [4] and len(events.writes) == 2


@on_virtual_time
async def test_an_hour_of_errors_with_request_ids_costs_few_events_and_keeps_the_count_and_the_last_message():
    async with recording() as (recorder, events):
        for number in range(3600):
            recorder.warning(about("a"), "ProvisioningFailed", f"Throttled, request id {number}")
            await asyncio.sleep(1)
        recorder.warning(about("a"), "ClassNotFound", "Another reason")
        await recorder.flush()
    assert events.counts() == [*[1] * (MAX_MESSAGES - 1), 3600 - (MAX_MESSAGES - 1), 1]
    assert len(events.writes) < 25
    assert list(events.stored.values())[-2]["message"].endswith("request id 3599")


@on_virtual_time
async def test_thousands_of_failing_objects_each_keep_their_warning():
    async with recording() as (recorder, events):
        for _ in range(2):
            for number in range(5000):
                recorder.warning(about(f"c{number}"), "ProvisioningFailed", "No room")
            await recorder.flush()
    assert events.counts() == [2] * 5000


@on_virtual_time
async def test_normal_events_wait_while_work_goes_on_but_not_for_ever_and_a_warning_does_not():
    async with recording() as (recorder, events):
        for number in range(120):
            recorder.normal(about(f"c{number}"), "Provisioning", "Asking")
            if number == 50:
                recorder.warning(about("stuck"), "ProvisioningFailed", "No room")
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
    (warned_at, first), (followed_at, second) = events.writes[:2]
    assert (first, second) == ("Warning", "Normal")
    assert warned_at <= 5.2 and followed_at == 10 and len(events.writes) == 121


class Sink:
    """Stands in for a client that is held to 50 requests a second, and keeps nothing but the number of Warnings."""

    warnings = 0

    async def create(self, resource, shape, body, namespace):
        self.warnings += body["type"] == "Warning"
        await self.patch()

    async def patch(self, *_):
        await asyncio.sleep(8 / 50)


@on_virtual_time
async def test_25000_claims_with_five_long_errors_each_stay_within_the_bound_and_each_gets_one_warning(monkeypatch):
    # A tenth of the claims and of the bounds, to be quick.
    for bound in ("MAX_WAITING_BYTES", "MAX_SERIES", "_CROWDED_SERIES", "_MAX_OBJECTS_WITH_NORMAL_EVENTS"):
        monkeypatch.setattr(module, bound, getattr(module, bound) // SCALE)
    monkeypatch.setattr(module.log, "disabled", True)
    claims = [about(f"claim-{number}") for number in range(25_000 // SCALE)]
    sink = Sink()
    recorder = Recorder(sink, "test")
    task = asyncio.create_task(recorder.run())
    tracemalloc.start()
    for attempt in range(6):
        for claim in claims:
            if not attempt:
                recorder.normal(claim, "Provisioning", f"Asking for {claim.name}")
            recorder.warning(claim, "ProvisioningFailed", f"{claim.name} {attempt % 5} " + "long " * 400)
            await asyncio.sleep(1 / 500)
        await asyncio.sleep(300 / SCALE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    task.cancel()
    await asyncio.wait([task])
    assert peak < (15 << 20) / SCALE
    assert sink.warnings == len(claims)
