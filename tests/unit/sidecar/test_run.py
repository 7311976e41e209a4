"""The life of one process: what it connects to what, in which order it starts, and how it stops."""

import asyncio
import json
from functools import partial
from types import SimpleNamespace

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.devcluster.objects import CSI, DRIVER
from provisioner.errors import UsageError
from provisioner.kube.api.names import lease_name
from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.election import LeadershipLost
from provisioner.kube.events import Recorder
from provisioner.sidecar import endpoint, process, wiring
from provisioner.sidecar.claims.source_finalizers import SourceFinalizerController
from provisioner.sidecar.dry_run import watching
from tests.simulation import channel
from tests.simulation.backend import Backend
from tests.simulation.channel import Channel, Health, Pod
from tests.simulation.leases import pages
from tests.simulation.network import Network
from tests.simulation.process import Process
from tests.simulation.scenarios import fail_deletions, messages, metric, record_calls, script, simulated
from tests.simulation.store import Refused
from tests.simulation.world import AZURE
from tests.unit.kube.virtual_time import now

ELECTED = "--leader-election"
RELEASING = "--feature-gates=ReleaseLeaderElectionOnExit=true"
CAPACITY = ("--enable-capacity", "--capacity-ownerref-level=-1", "--capacity-poll-interval=1h")


def start(world, *arguments, zone=None):
    """No kubelet starts it again."""
    world.backends = world.backends or [Backend(world, zone)]
    name = f"pod-{len(world.processes)}"
    world.processes[name] = Process(world, name, Pod(name, world.backends[0], arguments))
    return world.processes[name]


async def working(world, *arguments, **options):
    sidecar = start(world, *arguments, **options)
    await asyncio.sleep(2)
    return sidecar


def lease(world):
    return world.store.get("leases", lease_name(DRIVER), CSI)


def give_lease_away(world):
    world.store.patch("leases", lease_name(DRIVER), {"spec": {"holderIdentity": "another"}}, CSI)


@pytest.fixture
def parts(monkeypatch):
    """What `wiring` has made for the latest process, by the name of the function."""
    made = SimpleNamespace()

    def keep(name, make, *arguments):
        setattr(made, name, make(*arguments))
        return getattr(made, name)

    for name in ("open_clients", "open_driver", "journal_options", "node_election"):
        monkeypatch.setattr(wiring, name, partial(keep, name, getattr(wiring, name)))
    return made


@pytest.fixture
def routes(monkeypatch):
    """What the endpoint of the latest process serves."""
    served = {}

    async def serve(_, given):
        served.update(given)

    monkeypatch.setattr(process, "Process", partial(process.Process, listener="a socket"))
    monkeypatch.setattr(endpoint, "serve", serve)
    return served


@pytest.fixture
def _no_access_reviews(monkeypatch):
    """A dry run asks for them, and the API server in memory has none."""
    monkeypatch.setattr(watching, "check_permissions", lambda *_: asyncio.sleep(0))


def write_with(parts, writer):
    if writer == "driver":
        return parts.open_driver.call("DeleteVolume", pb.DeleteVolumeRequest(), pb.DeleteVolumeResponse)
    return getattr(parts.open_clients, writer).delete(VOLUMES, "any")


@pytest.mark.parametrize("writer", ["driver", "main", "events", "journal", "capacity"])
@simulated
async def test_a_leader_whose_time_is_up_sends_nothing_even_before_its_timers_have_fired(world, parts, writer):
    await working(world, ELECTED)
    await write_with(parts, writer)
    asyncio.get_running_loop().skip(60)
    assert not parts.open_clients.election.fence
    with pytest.raises(LeadershipLost):
        write_with(parts, writer).send(None)


@pytest.mark.parametrize("writer", ["driver", "election", "main", "events", "journal", "capacity"])
@pytest.mark.usefixtures("_no_access_reviews")
@simulated
async def test_a_dry_run_cannot_write(world, parts, writer):
    await working(world, "--dry-run")
    with pytest.raises(RuntimeError, match="read-only"):
        await write_with(parts, writer)


@pytest.mark.usefixtures("_no_access_reviews")
@simulated
async def test_a_dry_run_takes_no_lease_makes_no_disk_and_becomes_ready(world, routes):
    world.create_claim()
    sidecar = await working(world, "--dry-run", ELECTED)
    assert not world.store.all("leases") and not world.backends[0].disks
    assert routes["/readyz"]() == (200, b"ok")
    await sidecar.stop()
    assert sidecar.task.result() == 0


@simulated
async def test_a_leader_that_finds_another_holder_exits_with_1_and_leaves_the_lease_alone(world):
    sidecar = await working(world, ELECTED, RELEASING)
    give_lease_away(world)
    assert await asyncio.wait_for(sidecar.task, 25) == 1
    assert lease(world)["spec"]["holderIdentity"] == "another"


@pytest.mark.parametrize("releases", [True, False])
@simulated
async def test_a_leader_that_is_stopped_releases_the_lease_only_if_it_was_told_to(world, releases):
    sidecar = await working(world, ELECTED, RELEASING.replace("true", str(releases).lower()))
    assert metric("leader_election_master_status", name=lease_name(DRIVER)) == 1
    await sidecar.stop()
    assert sidecar.task.result() == 0
    assert lease(world)["spec"]["holderIdentity"] == ("" if releases else sidecar.name)
    assert messages(world, "LeaderElection") == ["pod-0 became leader", "pod-0 stopped leading"]


@simulated
async def test_a_leader_whose_driver_stays_away_releases_the_lease_though_it_would_not_on_a_signal(world):
    sidecar = await working(world, ELECTED, RELEASING.replace("true", "false"))
    sidecar.pod.set_driver(Health.DEAD)
    assert await asyncio.wait_for(sidecar.task, 62) == 1
    assert lease(world)["spec"]["holderIdentity"] == ""


@simulated
async def test_a_leader_stops_in_time_though_the_api_server_answers_nothing(world, monkeypatch):
    sidecar = await working(world, ELECTED, RELEASING)
    monkeypatch.setattr(Network, "exchange", lambda *_: asyncio.sleep(1000))
    world.create_claim()
    await asyncio.sleep(1)
    await asyncio.wait_for(sidecar.stop(), 29)
    assert sidecar.task.result() == 0


@simulated
async def test_the_flags_of_the_election_reach_the_lease_and_the_pages(world):
    await working(world, ELECTED, "--leader-election-labels=team:storage")
    await world.bound_claim()
    assert lease(world)["spec"]["leaseDurationSeconds"] == 60
    assert {each["metadata"]["labels"]["team"] for each in (lease(world), pages(world)[0])} == {"storage"}


@simulated
async def test_a_standby_is_ready_does_no_work_and_stops_at_once(world, routes):
    leader = await working(world, ELECTED)
    leader.kill()
    standby = await working(world, ELECTED)
    world.create_claim()
    await asyncio.sleep(5)
    assert not world.backends[0].disks and metric("leader_election_master_status", name=lease_name(DRIVER)) == 0
    assert routes["/readyz"]() == routes["/healthz/leader-election"]() == (200, b"ok")
    await asyncio.wait_for(standby.stop(), 0.1)
    assert standby.task.result() == 0 and lease(world)["spec"]["holderIdentity"] == leader.name


@simulated
async def test_a_signal_lets_the_call_in_flight_end_with_its_volume_its_event_and_an_empty_journal(world):
    sidecar = await working(world)
    calls = record_calls(world.backends[0])
    claim = world.create_claim()
    while not calls:
        await asyncio.sleep(0.001)
    stopping = asyncio.create_task(sidecar.stop())
    await asyncio.sleep(0.001)
    world.create_claim()
    await stopping
    assert world.volume_of(claim) and calls == ["CreateVolume"]
    assert messages(world, "ProvisioningSucceeded", claim)
    assert claim["metadata"]["uid"] not in json.dumps(pages(world))


@simulated
async def test_a_signal_does_not_wait_for_ever_for_a_call_that_hangs(world):
    sidecar = await working(world, "--timeout=10m")
    world.break_pool(None, "hang")
    world.create_claim()
    await asyncio.sleep(1)
    await asyncio.wait_for(sidecar.stop(), 25)
    assert sidecar.task.result() == 0


@simulated
async def test_every_connection_is_closed_at_the_end(world, monkeypatch):
    closed = []

    async def close(connection):
        closed.append(type(connection))

    monkeypatch.setattr(Network, "close", close)
    monkeypatch.setattr(Channel, "close", close)
    await (await working(world)).stop()
    assert closed == [Channel, *[Network] * len(wiring.Clients._fields)]


@simulated
async def test_readiness_follows_the_api_server_the_right_to_the_lease_and_the_driver(world, routes):
    world.forbidden.add("leases")
    sidecar = start(world, ELECTED)
    sidecar.cut_off = True
    await asyncio.sleep(1)
    status, reasons = routes["/readyz"]()
    assert status == 503 and b"has not been reached" in reasons

    sidecar.cut_off = False
    await asyncio.sleep(5)
    status, reasons = routes["/readyz"]()
    assert status == 503 and reasons.startswith(b"No permission to get leases")

    world.forbidden.clear()
    await asyncio.sleep(20)
    assert routes["/readyz"]() == (200, b"ok") and metric("csi_provisioner_driver_connected") == 1

    sidecar.pod.set_driver(Health.DEAD)
    await asyncio.sleep(1)
    status, reasons = routes["/readyz"]()
    assert status == 503 and reasons.startswith(b"No driver is ready")
    assert routes["/healthz"]() == (200, b"ok") and b"csi_provisioner_driver_connected 0" in routes["/metrics"]()[1]


@pytest.mark.parametrize(("arguments", "status"), [((ELECTED,), 500), ((), 200)])
@simulated
async def test_only_a_leader_that_has_stopped_renewing_fails_its_liveness_probe(world, routes, arguments, status):
    await working(world, *arguments)
    assert routes["/healthz/leader-election"]()[0] == 200
    asyncio.get_running_loop().skip(60)
    assert routes["/healthz/leader-election"]()[0] == status


@simulated
async def test_a_value_map_for_a_key_without_a_label_ends_the_process(world):
    with pytest.raises(UsageError, match="mapped to no label"):
        await asyncio.wait_for(start(world, "--topology-value-map=example.com/rack:1=one").task, 1)


@pytest.mark.parametrize("plural", ["persistentvolumes", "storageclasses", "nodes", "csinodes"])
@simulated
async def test_nothing_is_made_until_every_cache_has_synced(world, plural):
    world.unlistable.add(plural)
    claim = world.create_claim()
    await working(world)
    assert not world.backends[0].disks and not world.events
    world.unlistable.clear()
    await world.expect_served(claim, 10)


@simulated
async def test_a_waiting_claim_is_told_once_which_permission_keeps_the_sidecar_from_starting(world):
    world.forbidden.add("csinodes")
    claim = world.create_claim()
    start(world)
    await asyncio.sleep(100)
    [message] = messages(world, "ProvisioningFailed", claim)
    assert "no permission to list csinodes.storage.k8s.io. Grant" in message and len(world.events) == 1


@simulated
async def test_the_journal_moves_beside_the_lease_where_its_own_namespace_refuses_leases(world, monkeypatch):
    def admit(plural, _, new):
        if new["metadata"].get("namespace") == "closed":
            raise Refused(403, "no Leases here")

    usual = process.Process
    monkeypatch.setattr(process, "Process", lambda **given: usual(**given | {"journal_namespace": "closed"}))
    world.store.admission.append(admit)
    await working(world, ELECTED)
    await world.bound_claim()
    assert {page["metadata"]["namespace"] for page in pages(world)} == {CSI}


@pytest.mark.parametrize(("journal", "disks"), [("required", 0), ("best-effort", 1)])
@simulated
async def test_only_a_required_journal_holds_claims_back_where_leases_are_forbidden(world, journal, disks):
    world.forbidden.add("leases")
    world.create_claim()
    start(world, f"--journal={journal}")
    await asyncio.sleep(20)
    assert len(world.backends[0].disks) == disks


@simulated
async def test_the_drivers_return_ends_the_back_off_of_claims_and_of_deletions(world):
    sidecar = await working(world)
    old = await world.bound_claim()
    fail_deletions(world.backends[0])
    script(world.backends[0], (False, "UNAVAILABLE"))
    world.delete_claim(old)
    new = world.create_claim()
    await asyncio.sleep(80)
    sidecar.pod.set_driver(Health.DEAD)
    await asyncio.sleep(1)
    del world.backends[0].receive
    sidecar.pod.set_driver(Health.WELL)
    await asyncio.sleep(5)
    assert world.volume_of(new) and not world.volume_of(old)


@simulated
async def test_calls_to_the_driver_are_counted(world):
    labels = {"driver_name": DRIVER, "method_name": "/csi.v1.Controller/CreateVolume", "grpc_status_code": "OK"}
    before = metric("csi_sidecar_operations_seconds_count", **labels)
    await working(world)
    await world.bound_claim()
    assert metric("csi_sidecar_operations_seconds_count", **labels) == before + 1


@simulated
async def test_capacity_is_published_for_each_zone_and_follows_nodes_and_volumes(world):
    await working(world, *CAPACITY)
    assert len(world.store.all("csistoragecapacities")) == 2
    world.add_zones(1)
    await asyncio.sleep(2)
    assert len(world.store.all("csistoragecapacities")) == 3

    calls = record_calls(world.backends[0])
    world.delete_claim(await world.bound_claim())
    await asyncio.sleep(10)
    assert calls == ["CreateVolume", "GetCapacity", "DeleteVolume", "GetCapacity"]


@simulated
async def test_a_node_has_its_own_journal_and_capacity_and_serves_only_its_own_claims(world, parts):
    await working(world, "--node-deployment", *CAPACITY, zone="a")
    [capacity] = world.store.all("csistoragecapacities")
    assert capacity["nodeTopology"] == {"matchLabels": {world.driver.zone_key: "a"}}
    assert capacity["metadata"]["labels"]["csi.storage.k8s.io/managed-by"].endswith("-a-1")
    assert parts.journal_options.node == "a-1" and parts.journal_options.identity.endswith(f"-{DRIVER}-a-1")

    theirs = world.create_claim(node="b-1")
    await world.bound_claim(node="a-1")
    assert not world.disks_of(theirs) and not messages(world, "ProvisioningFailed")


@pytest.mark.parametrize("bids", [True, False])
@simulated
async def test_a_node_bids_for_immediate_claims_unless_that_is_switched_off(world, parts, bids):
    await working(world, "--node-deployment", f"--node-deployment-immediate-binding={str(bids).lower()}", zone="a")
    assert bool(parts.node_election) == bids


@simulated
async def test_a_node_asks_where_it_is_until_the_driver_answers_or_says_that_it_cannot(world):
    codes = ["UNAVAILABLE", "INTERNAL", "UNIMPLEMENTED"]

    async def call(method, *_):
        raise CallFailed(method, codes.pop(0), "scripted")

    with pytest.raises(UsageError, match="Node service"):
        await wiring.own_node(SimpleNamespace(call=call), "a-1")
    assert not codes and now() > 0


@simulated
async def test_a_central_sidecar_that_knows_its_node_keeps_the_journal_of_the_whole_cluster(world, parts):
    await working(world, zone="a")
    options = parts.journal_options
    assert not options.node and options.identity.endswith(f"-{DRIVER}") and parts.node_election is None


@simulated
async def test_a_node_refreshes_an_idle_journal_less_often(world, parts):
    (await working(world, zone="a")).kill()
    usual = parts.journal_options.timing.idle_refresh
    await working(world, "--node-deployment", zone="a")
    assert parts.journal_options.timing.idle_refresh > usual


@pytest.mark.parametrize("per_node", [True, False])
@simulated
async def test_without_the_topology_capability_only_a_nodes_capacity_has_a_place(world, monkeypatch, per_node):
    monkeypatch.setattr(channel, "SERVICES", ["CONTROLLER_SERVICE"])
    await working(world, *CAPACITY, f"--node-deployment={str(per_node).lower()}", zone="a")
    [capacity] = world.store.all("csistoragecapacities")
    assert bool(capacity["nodeTopology"].get("matchLabels")) == per_node


@simulated
async def test_volumes_that_name_a_vendors_key_are_counted(world):
    world.use_driver(AZURE)
    await working(world)
    name = world.volume_of(await world.bound_claim())["metadata"]["name"]
    assert metric("csi_provisioner_volumes_with_vendor_keys") == 0
    term = {"matchExpressions": [{"key": AZURE.zone_key, "operator": "In", "values": ["a"]}]}
    world.store.patch(VOLUMES.plural, name, {"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}})
    await asyncio.sleep(1)
    assert metric("csi_provisioner_volumes_with_vendor_keys") == 1


@simulated
async def test_the_sweep_for_forgotten_finalizers_is_started(world, monkeypatch):
    started = asyncio.Event()

    async def sweep(_):
        started.set()

    monkeypatch.setattr(SourceFinalizerController, "sweep_forever", sweep)
    await working(world)
    assert started.is_set()


@simulated
async def test_events_that_cannot_be_sent_do_not_spoil_the_exit(world, monkeypatch):
    monkeypatch.setattr(Recorder, "flush", lambda _: asyncio.sleep(1000))
    sidecar = await working(world)
    await asyncio.wait_for(sidecar.stop(), 5)
    assert sidecar.task.result() == 0
