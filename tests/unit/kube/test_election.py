"""The election's timing and its record of terms, on a virtual clock and against one Lease in memory."""

import asyncio
import copy
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from provisioner.kube.clock import Clock
from provisioner.kube.election import Election, ElectionConfig, LeadershipLost
from provisioner.kube.errors import Conflict
from tests.unit.kube.virtual_time import now, on_virtual_time

CONFIG = ElectionConfig("csi", "driver", "pod-0", instance="first")
NEVER = 10_000


class OneLease:
    """Each write takes the next of `delays`, or else `latency`, before it is stored."""

    def __init__(self):
        self.lease = None
        self.delays = []
        self.latency = 0

    async def get(self, *_):
        return copy.deepcopy(self.lease)

    async def create(self, resource, shape, body, namespace, dry_run):
        own = {"resourceVersion": 0, "uid": "1", "creationTimestamp": "2024-01-01T00:00:00Z"}
        self.lease = body | {"metadata": body["metadata"] | own}
        return await self.get()

    async def update(self, resource, shape, body, dry_run):
        await asyncio.sleep(self.delays.pop(0) if self.delays else self.latency)
        if body["metadata"]["resourceVersion"] != self.lease["metadata"]["resourceVersion"]:
            raise Conflict("update", resource, 409, "changed")
        self.lease = copy.deepcopy(body)
        self.change()
        return await self.get()

    def change(self, **spec):
        self.lease["spec"] |= spec
        self.lease["metadata"]["resourceVersion"] += 1


async def elected(server, **changes):
    election = Election(server, replace(CONFIG, **changes), Clock(now, now))
    await election.acquire()
    return election


@asynccontextmanager
async def holding(election):
    task = asyncio.create_task(election.hold())
    yield task
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    ("delays", "latency"),
    [([9.9, 9.9], 0), ([], 6.9), ([NEVER], 0)],
    ids=["a renewal that takes the whole deadline", "a server that stays slow", "a dead connection"],
)
@on_virtual_time
async def test_a_leader_outlasts(delays, latency):
    server = OneLease()
    election = await elected(server)
    server.delays = list(delays)
    server.latency = latency
    async with holding(election) as held:
        await asyncio.sleep(100)
        assert election.leading and not held.done()
    assert election.term == 0


@pytest.mark.parametrize("last_write", [0, 3, 8])
@on_virtual_time
async def test_a_leader_stops_a_margin_before_anyone_may_take_over_however_late_its_last_answer_came(last_write):
    server = OneLease()
    election = await elected(server)
    server.delays = [last_write]
    server.latency = NEVER
    await election.hold()
    sent = CONFIG.renew_period
    assert now() == sent + CONFIG.duration - 1
    with pytest.raises(LeadershipLost):
        election.guard()


@on_virtual_time
async def test_only_a_restart_takes_a_lease_of_its_own_name_at_once_and_each_process_has_its_own_term():
    server = OneLease()
    await elected(server)
    restarted = await elected(server)
    assert (now(), restarted.term, restarted.unbroken_since) == (0, 1, 0)
    namesake = await elected(server, instance="other")
    assert now() >= CONFIG.duration
    assert (namesake.term, namesake.unbroken_since) == (2, 0)


@on_virtual_time
async def test_a_go_sidecar_under_our_name_ends_our_lead_and_our_run_of_terms():
    server = OneLease()
    election = await elected(server)
    server.change(renewTime="2030-01-01T00:00:00.000000Z")  # It changes neither the holder nor the term.
    await election.hold()
    assert now() == CONFIG.renew_period
    successor = await elected(server)
    assert now() >= CONFIG.renew_period + CONFIG.duration
    assert (successor.term, successor.unbroken_since) == (1, 1)


@on_virtual_time
async def test_a_leader_that_asks_learns_of_a_successor_before_its_own_clock_shows_it():
    server = OneLease()
    election = await elected(server)
    await election.confirm()
    server.change(holderIdentity="go", leaseTransitions=1)
    with pytest.raises(LeadershipLost):
        await election.confirm()


@on_virtual_time
async def test_a_free_lease_is_not_taken_while_the_candidate_is_not_eligible():
    await Election(OneLease(), CONFIG, Clock(now, now)).acquire(eligible=lambda: now() >= 100)
    assert 100 <= now() <= 100 + CONFIG.retry_period
