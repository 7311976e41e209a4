"""Who may lead, and where the journal then is, against the API server in memory."""

import asyncio
import time

import pytest

from provisioner.cli.sidecar import flags
from provisioner.csi.connection import Driver
from provisioner.devcluster.objects import CSI, DRIVER
from provisioner.kube.api.names import lease_name
from provisioner.kube.clock import Clock
from provisioner.sidecar.candidate import Candidate
from provisioner.sidecar.leadership import Leadership
from tests.simulation.history import play
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.scenarios import simulated
from tests.simulation.store import Refused
from tests.unit.csi.scripted_channel import ScriptedChannel


async def replica(world, name, *arguments):
    channel = ScriptedChannel()
    driver = Driver("socket", channel=channel)
    await driver.connect()
    channel.supervising = asyncio.create_task(driver.supervise())
    client = client_of(StoreTransport(world.store))
    clock = Clock(time.monotonic, time.time)
    return Leadership(client, flags.parse(list(arguments)), CSI, Candidate(name, name), driver, clock), channel


def holder(world):
    return world.store.get("leases", lease_name(DRIVER), CSI)["spec"]["holderIdentity"]


def test_a_leader_outlasts_a_restart_of_its_driver_and_releases_the_lease_when_it_stays_away():
    async def plot(world):
        leader, channel = await replica(world, "first")
        await leader.acquire()
        holding = asyncio.create_task(leader.hold())
        channel.stop()
        await asyncio.sleep(10)
        channel.start()
        await asyncio.sleep(100)
        assert leader.election.leading and not holding.done()
        channel.stop()
        await asyncio.wait_for(holding, 16)
        await leader.step_down()
        assert holder(world) == ""

    assert play(plot) is None


def test_a_standby_takes_a_free_lease_only_when_its_driver_is_back():
    async def plot(world):
        standby, channel = await replica(world, "second")
        channel.stop()
        await asyncio.sleep(1)
        acquiring = asyncio.create_task(standby.acquire())
        await asyncio.sleep(100)
        assert not world.store.all("leases")
        channel.start()
        await asyncio.wait_for(acquiring, 6)
        assert holder(world) == "second"

    assert play(plot) is None


def test_the_journal_is_beside_the_lease_only_where_its_own_namespace_refuses_leases():
    def admit(plural, _, new):
        if new["metadata"].get("namespace") == "closed":
            raise Refused(403, "no Leases here")

    async def plot(world):
        world.store.admission.append(admit)
        leadership, _ = await replica(world, "only")
        assert [await leadership.check_access(namespace) for namespace in ("open", "closed")] == ["open", CSI]
        assert not leadership.trouble and not world.store.all("leases")

    assert play(plot) is None


def refuse_leases(world, statuses):
    """By namespace, for as long as it is in the dict."""

    def admit(plural, _, new):
        if status := statuses.get(new["metadata"].get("namespace")):
            raise Refused(status, "no Leases here")

    world.store.admission.append(admit)
    return statuses


@pytest.mark.parametrize(
    ("refused", "status", "journal", "advises"),
    [(CSI, 403, "own", True), (CSI, 403, CSI, False), (CSI, 503, "own", False), ("own", 503, "own", False)],
)
@simulated
async def test_a_replica_waits_for_access_says_why_and_does_not_move_the_journal_for_a_passing_failure(
    world, refused, status, journal, advises
):
    statuses = refuse_leases(world, {refused: status})
    leadership, _ = await replica(world, "only")
    checking = asyncio.create_task(leadership.check_access(journal))
    await asyncio.sleep(20)
    assert "no Leases here" in leadership.trouble
    assert ("--leader-election-namespace=own" in leadership.trouble) == advises
    statuses.clear()
    assert await checking == journal and not leadership.trouble


@simulated
async def test_a_leader_steps_down_though_the_release_and_its_event_are_refused(world):
    leadership, _ = await replica(world, "only", "--feature-gates=ReleaseLeaderElectionOnExit=true")
    await leadership.acquire()
    refuse_leases(world, {CSI: 503})
    await leadership.step_down()
    assert holder(world) == "only" and not leadership.election.leading


@simulated
async def test_the_election_runs_by_the_flags(world):
    times = ("lease-duration=30s", "renew-deadline=20s", "retry-period=3s")
    leadership, _ = await replica(world, "only", *(f"--leader-election-{each}" for each in times))
    config = leadership.election.config
    assert (config.duration, config.renew_deadline, config.retry_period, config.instance) == (30, 20, 3, "only")


@simulated
async def test_a_leader_whose_time_is_up_does_not_touch_the_lease(world):
    leadership, _ = await replica(world, "only", "--feature-gates=ReleaseLeaderElectionOnExit=true")
    await leadership.acquire()
    await asyncio.sleep(15)
    await leadership.step_down()
    assert holder(world) == "only"
