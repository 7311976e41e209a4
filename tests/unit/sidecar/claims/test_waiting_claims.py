"""What brings a claim that waits to its next try, what must not, and what its owner is told meanwhile."""

import asyncio

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, DRIVER_ZONE, SELECTED_NODE
from provisioner.sidecar.claims.failures import ClaimReason
from tests.simulation import leases, other_sidecar, owners
from tests.simulation.channel import Health
from tests.simulation.controllers import CLAIMS, VOLUMES, selected_node, volume_name
from tests.simulation.scenarios import messages, metric, record_calls, script, simulated
from tests.simulation.world import Mode


def reasons():
    return [reason.value for reason in ClaimReason if metric("csi_provisioner_claims_waiting", reason=reason.value)]


def live(world, claim):
    return world.store.get(CLAIMS, claim["metadata"]["name"], APPS)


def select(world, claim, node):
    world.store.patch(CLAIMS, claim["metadata"]["name"], {"metadata": {"annotations": {SELECTED_NODE: node}}}, APPS)


def create(world, class_name="good", **fields):
    """A claim that no scheduler looks after."""
    world.store.watchers[CLAIMS].remove(world.controllers._claim_changed)
    return world.store.create(CLAIMS, objects.claim("data", class_name, driver=DRIVER, **fields), APPS)


@simulated
async def test_a_claim_without_its_class_is_told_so_and_is_served_when_the_class_comes(world):
    world.deploy(Mode.SINGLE)
    claim = create(world, "late", node="a-1")
    await asyncio.sleep(100)
    assert "'late' does not exist" in messages(world, "ClassNotFound", claim)[0] and reasons() == ["class_missing"]
    world.set_class("late")
    await world.expect_served(claim, 2)


@pytest.mark.parametrize(
    ("fields", "told"),
    [({}, 0), ({"node": "a-1", "dataSourceRef": {"apiGroup": "example.com", "kind": "Image", "name": "base"}}, 1)],
)
@simulated
async def test_a_claim_that_waits_for_its_pod_or_its_populator_gets_no_call_and_is_not_counted(world, fields, told):
    world.deploy(Mode.SINGLE)
    calls, claim = record_calls(world.backends[0]), create(world, **fields)
    await asyncio.sleep(5)
    assert not calls and not reasons() and not messages(world, "ProvisioningFailed")
    assert len(messages(world, "Provisioning", claim)) == told


@simulated
async def test_a_claim_is_counted_as_in_progress_during_its_call(world):
    world.deploy(Mode.SINGLE)
    world.break_pool(None, "hang")
    world.create_claim()
    await asyncio.sleep(5)
    assert reasons() == ["in_progress"]


@simulated
async def test_a_required_journal_that_is_refused_holds_the_call_back_and_is_given_as_the_reason(world):
    leases.limit_pages(world, lambda *_: True, 403)
    world.deploy(Mode.SINGLE, "--journal=required")
    calls, claim = record_calls(world.backends[0]), world.create_claim()
    await asyncio.sleep(5)
    assert not calls and reasons() == ["journal"]
    assert "create and update Leases" in messages(world, "ProvisioningFailed", claim)[0]


@simulated
async def test_a_call_without_a_stored_entry_is_counted_and_warned_of(world):
    leases.limit_pages(world, lambda *_: True, 403)
    world.deploy(Mode.SINGLE)
    before = metric("csi_provisioner_journal_unprotected_calls_total")
    await world.bound_claim()
    assert metric("csi_provisioner_journal_unprotected_calls_total") == before + 1
    assert messages(world, "JournalUnavailable") and metric("csi_provisioner_journal_durable") == 0


@pytest.mark.parametrize("first_has_volume", [True, False])
@simulated
async def test_a_claim_is_refused_a_volume_name_that_another_claim_has(world, first_has_volume):
    world.store.watchers[VOLUMES].clear()  # The judge and the PV controller know only the usual names.
    world.deploy(Mode.SINGLE, "--volume-name-uuid-length=1")
    requests, _ = script(world.backends[0], *([] if first_has_volume else [(True, "ABORTED")]))
    world.create_claim(size="2Gi")
    await asyncio.sleep(5)
    second = world.create_claim()
    await asyncio.sleep(5)
    assert "is taken by a PV or claim other" in messages(world, "ProvisioningFailed", second)[0]
    assert {request.capacity_range.required_bytes for request in requests} == {2 << 30}


@simulated
async def test_an_invalid_request_waits_the_longest_delay_unless_its_claim_changes(world):
    def failures():
        return metric("controller_persistentvolumeclaim_provision_failed_total", **{"class": "good", "source": ""})

    world.deploy(Mode.SINGLE)
    requests, steps = script(world.backends[0], (False, "INVALID_ARGUMENT"))
    before, claim = failures(), world.create_claim(name="data")
    await asyncio.sleep(70)
    assert len(requests) == failures() - before == 2
    assert "Correct the class or the claim" in messages(world, "ProvisioningFailed", claim)[0]
    steps.clear()
    world.store.patch(CLAIMS, "data", {"metadata": {"labels": {"mended": "yes"}}}, APPS)
    await world.expect_served(claim, 2)


@pytest.mark.parametrize(("code", "node"), [("RESOURCE_EXHAUSTED", None), ("INTERNAL", "a-1"), ("NOT_FOUND", "a-1")])
@simulated
async def test_only_a_lack_of_room_gives_a_claim_back_and_the_claim_keeps_its_reason(world, code, node):
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, code))
    claim = create(world, node="a-1")
    await asyncio.sleep(5)
    assert selected_node(live(world, claim)) == node and reasons() == ["driver_error"]


@pytest.mark.parametrize("change", ["moved", "bound", "created again"])
@simulated
async def test_a_claim_that_has_changed_behind_a_late_cache_is_not_given_back(world, change):
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, "RESOURCE_EXHAUSTED"))
    claim = create(world, node="a-1")
    await asyncio.sleep(0.5)
    world.late_watches.add(CLAIMS)
    if change == "moved":
        select(world, claim, "b-1")
    elif change == "bound":
        world.store.patch(CLAIMS, "data", {"spec": {"volumeName": "other"}}, APPS)
    else:
        world.delete_claim(claim)
        world.create_claim(name="data", node="a-1")
    await asyncio.sleep(5)
    assert messages(world, "ProvisioningFailed", claim) and selected_node(live(world, claim))


@pytest.mark.parametrize("immediate", [False, True])
@simulated
async def test_a_claim_that_waits_for_a_node_is_served_as_soon_as_that_has_the_driver(world, immediate):
    world.remove_nodes()
    world.add_nodes(objects.zonal_nodes(["c"], driver="other.example.com"))
    world.set_class("any", immediate=immediate)
    world.deploy(Mode.SINGLE, "--topology-node-grace=1h")
    claim = create(world, "any", node=None if immediate else "c-1")
    await asyncio.sleep(70)
    assert reasons() == ["topology"]
    _, registration = objects.zonal_nodes(["c"])
    world.store.patch("csinodes", "c-1", {"spec": registration["spec"]})
    await world.expect_served(claim, 2)


@simulated
async def test_each_node_that_is_selected_gets_its_own_time_to_turn_up(world):
    world.deploy(Mode.SINGLE)
    claim = create(world, node="c-1")
    await asyncio.sleep(4)
    select(world, claim, "d-1")
    await asyncio.sleep(4)
    assert selected_node(live(world, claim)) == "d-1"
    await asyncio.sleep(2)
    assert not selected_node(live(world, claim))


@pytest.mark.parametrize("change", ["deleted", "moved"])
@simulated
async def test_a_claim_that_changes_while_it_waits_for_a_slot_gets_no_stale_call(world, change):
    world.set_class("stuck", pool="stuck")
    world.deploy(Mode.SINGLE, "--worker-threads=1")
    world.break_pool("stuck", "hang")
    requests, _ = script(world.backends[0])
    world.create_claim("stuck")
    await asyncio.sleep(2)
    claim = world.create_claim(node="a-1")
    await asyncio.sleep(2)
    assert volume_name(claim) in world.judge.stored_entries()
    if change == "deleted":
        world.delete_claim(claim)
    else:
        select(world, claim, "b-1")
    await asyncio.sleep(40)
    places = [each.accessibility_requirements.preferred[0] for each in requests if each.name == volume_name(claim)]
    assert [place.segments[DRIVER_ZONE] for place in places] == ([] if change == "deleted" else ["b"])
    assert volume_name(claim) not in world.judge.stored_entries()


@simulated
async def test_a_claim_that_goes_while_the_driver_is_away_gets_no_call(world):
    world.deploy(Mode.SINGLE)
    await asyncio.sleep(2)
    world.pods[0].set_driver(Health.DEAD)
    await asyncio.sleep(1)
    calls, claim = record_calls(world.backends[0]), world.create_claim()
    await asyncio.sleep(1)
    assert world.judge.stored_entries()
    world.delete_claim(claim)
    await asyncio.sleep(1)
    world.pods[0].set_driver(Health.WELL)
    await asyncio.sleep(15)
    assert not calls and not world.judge.stored_entries()


@simulated
async def test_the_disk_of_a_claim_that_goes_in_a_long_back_off_is_deleted_at_once(world):
    world.deploy(Mode.SINGLE)
    _, steps = script(world.backends[0], (True, "INTERNAL"))
    claim = world.create_claim()
    await asyncio.sleep(75)
    steps.clear()
    world.delete_claim(claim)
    await asyncio.sleep(6)
    assert not world.disks_of(claim)


@simulated
async def test_a_failure_to_clean_up_is_reported_on_the_claim_that_is_gone_and_is_not_counted_as_waiting(world):
    world.deploy(Mode.SINGLE)
    _, steps = script(world.backends[0], (True, "INTERNAL"))
    claim = world.create_claim()
    await asyncio.sleep(1.5)
    world.delete_claim(claim)
    steps[:] = [(False, "PERMISSION_DENIED")]
    await asyncio.sleep(10)
    assert "PERMISSION_DENIED" in messages(world, "ProvisioningFailed", claim)[-1] and not reasons()


@pytest.mark.parametrize("is_bound", [False, True])
@simulated
async def test_a_claim_whose_volume_goes_is_served_again_only_if_it_was_never_bound(world, is_bound):
    world.store.watchers[VOLUMES].clear()  # The test binds the claim, or leaves it.
    world.deploy(Mode.SINGLE)
    claim = world.create_claim(name="data")
    await asyncio.sleep(5)
    assert world.volume_of(claim) and not world.judge.stored_entries()
    world.kill_all()
    world.start()
    await asyncio.sleep(5)
    calls = record_calls(world.backends[0])
    world.late_watches.add(CLAIMS)
    if is_bound:
        world.store.patch(CLAIMS, "data", {"spec": {"volumeName": volume_name(claim)}}, APPS)
    owners.remove_volume(world, claim)
    await asyncio.sleep(5)
    assert bool(calls) == bool(world.volume_of(claim)) != is_bound


@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_an_entry_in_a_long_back_off_ends_as_soon_as_its_volume_appears(world, restarts):
    world.store.watchers[VOLUMES].clear()  # The claim does not change.
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (True, "UNAVAILABLE"))
    claim = world.create_claim()
    if restarts:
        await asyncio.sleep(3)
        world.kill_all()
        world.start()
    await asyncio.sleep(75)
    other_sidecar.write_volume(world, claim, *world.disks_of(claim), "Delete")
    await asyncio.sleep(3)
    assert not world.judge.stored_entries() and not reasons()


@simulated
async def test_a_lack_of_room_that_grpc_itself_reports_gives_no_claim_back(world):
    async def reply_is_too_large():
        return CallFailed("CreateVolume", "RESOURCE_EXHAUSTED", "Received message larger than max", answered=False)

    world.deploy(Mode.SINGLE)
    world.backends[0].receive = lambda *_: reply_is_too_large()
    claim = create(world, node="a-1")
    await asyncio.sleep(5)
    assert messages(world, "ProvisioningFailed", claim) and selected_node(live(world, claim)) == "a-1"


@simulated
async def test_without_topology_no_other_node_has_more_room_so_no_claim_is_given_back(world):
    world.deploy(Mode.SINGLE, "--feature-gates=Topology=false")
    script(world.backends[0], (False, "RESOURCE_EXHAUSTED"))
    claim = create(world, node="a-1")
    await asyncio.sleep(5)
    assert messages(world, "ProvisioningFailed", claim) and selected_node(live(world, claim)) == "a-1"


@pytest.mark.parametrize("steps", [[], [(False, "RESOURCE_EXHAUSTED")]])
@simulated
async def test_the_capacity_of_a_zone_is_asked_for_again_after_a_new_disk_or_a_lack_of_room(world, steps):
    world.deploy(Mode.SINGLE, "--enable-capacity", "--capacity-ownerref-level=-1", "--capacity-poll-interval=1h")
    await asyncio.sleep(10)
    script(world.backends[0], *steps)
    requests = set_capacity(world.backends[0], available_capacity=1)
    create(world, node="a-1")
    await asyncio.sleep(10)
    assert {request.accessible_topology.segments[DRIVER_ZONE] for request in requests} == {"a"}


@simulated
async def test_a_failing_claim_whose_class_goes_to_another_provisioner_is_no_longer_counted(world):
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, "NOT_FOUND"))
    world.create_claim()
    await asyncio.sleep(1.5)
    assert reasons() == ["driver_error"]
    world.store.delete("storageclasses", "good")
    world.store.create("storageclasses", objects.storage_class("good", "other.example.com"))
    await asyncio.sleep(5)
    assert not reasons()


@simulated
async def test_a_burst_of_claims_shares_its_writes_of_the_journal(world):
    world.deploy(Mode.SINGLE)
    world.break_pool(None, "hang")
    await asyncio.sleep(1)
    before = metric("csi_provisioner_journal_writes_total")
    for _ in range(40):
        world.create_claim()
    await asyncio.sleep(2)
    assert len(world.judge.stored_entries()) == 40
    assert 0 < metric("csi_provisioner_journal_writes_total") - before <= 3


# In per-node mode, the nodes compete for a claim that binds immediately.


def set_capacity(backend, **reply):
    """Returns the list of the requests for it."""
    requests, receive = [], backend.receive

    def answering(method, request):
        if method != "GetCapacity":
            return receive(method, request)
        requests.append(request)
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(pb.GetCapacityResponse(**reply))
        return answer

    backend.receive = answering
    return requests


@pytest.mark.parametrize(
    "reply", [{"available_capacity": 1}, {"available_capacity": 1 << 40, "maximum_volume_size": {"value": 1}}]
)
@simulated
async def test_a_node_takes_a_claim_only_once_it_has_room(world, reply):
    world.set_class("now", immediate=True, tier="gold")
    world.deploy(Mode.PER_NODE)
    requests, _ = [set_capacity(backend, **reply) for backend in world.backends]
    claim = world.create_claim("now")
    await asyncio.sleep(60)
    assert not selected_node(live(world, claim)) and reasons() == ["node_election"]
    assert requests[0].accessible_topology.segments == {DRIVER_ZONE: "a"} and len(requests) < 6
    assert requests[0].parameters == {"tier": "gold"} and requests[0].volume_capabilities
    set_capacity(world.backends[1], available_capacity=1 << 30)
    await world.expect_served(claim, 130)
    assert selected_node(live(world, claim)) == "b-1"


@pytest.mark.parametrize("change", ["taken", "bound", "created again"])
@simulated
async def test_a_node_does_not_take_a_claim_that_has_changed_behind_a_late_cache(world, change):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE)
    calls, claim = record_calls(world.backends[0]), world.create_claim("now", "data")
    await asyncio.sleep(0.5)
    world.late_watches.add(CLAIMS)
    if change == "taken":
        select(world, claim, "c-1")
    elif change == "bound":
        world.store.patch(CLAIMS, "data", {"spec": {"volumeName": "other"}}, APPS)
    else:
        world.delete_claim(claim)
        world.create_claim("now", "data")
    changed = live(world, claim)
    await asyncio.sleep(25)
    assert "GetCapacity" in calls and live(world, claim) == changed


@pytest.mark.parametrize("trouble", ["UNIMPLEMENTED", "selector"])
@simulated
async def test_a_node_that_cannot_tell_its_room_takes_the_claim_so_that_a_failure_is_reported(world, trouble):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE)
    world.break_pool(None, "UNIMPLEMENTED")
    claim = create(world, "now", **({"selector": {"matchLabels": {"a": "b"}}} if trouble == "selector" else {}))
    await asyncio.sleep(25)
    assert selected_node(live(world, claim)) and trouble in messages(world, "ProvisioningFailed", claim)[0]


@pytest.mark.parametrize("health", [Health.DEAD, Health.FROZEN])
@simulated
async def test_a_node_whose_driver_has_just_gone_takes_no_claim(world, health):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE)
    claim = world.create_claim("now")
    await asyncio.sleep(0.5)
    for pod in world.pods:
        pod.set_driver(health)
    await asyncio.sleep(60)
    assert not selected_node(live(world, claim))
    world.pods[1].set_driver(Health.WELL)
    await world.expect_served(claim, 130)


@simulated
async def test_a_node_whose_driver_freezes_as_it_is_asked_for_room_takes_no_claim(world):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE, "--node-deployment-base-delay=100ms")
    await asyncio.sleep(1)
    for pod in world.pods:
        pod.set_driver(Health.FROZEN)
    claim = world.create_claim("now")
    await asyncio.sleep(40)
    assert not selected_node(live(world, claim))


@simulated
async def test_changes_of_a_claim_do_not_cut_a_nodes_random_delay_short(world):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE, "--node-deployment-base-delay=10h", "--node-deployment-max-delay=10h")
    claim = world.create_claim("now", "data")
    for number in range(3):
        await asyncio.sleep(1)
        world.store.patch(CLAIMS, "data", {"metadata": {"labels": {"change": str(number)}}}, APPS)
    assert not selected_node(live(world, claim)) and reasons() == ["node_election"]
