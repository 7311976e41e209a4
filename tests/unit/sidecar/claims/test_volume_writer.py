"""What must hold between the driver's reply and the PV, and what becomes of a PV that is in the way."""

import asyncio

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, DRIVER_ZONE
from provisioner.sidecar.journal.format import ENTRY, read_entries
from tests.simulation import leases, other_sidecar
from tests.simulation.controllers import CLAIMS, VOLUMES, policy_of, volume_name
from tests.simulation.plots.steps import answer_again, unanswered_claim
from tests.simulation.scenarios import messages, metric, provisioned, record_calls, simulated
from tests.simulation.world import Mode


def stored_records(world):
    pages = (page["metadata"].get("annotations", {}) for page in leases.pages(world))
    return [record for page in pages for _, record in read_entries(page)]


def answer_with(world, **fields):
    def receive(_method, _request):
        reply = asyncio.get_running_loop().create_future()
        reply.set_result(pb.CreateVolumeResponse(volume=pb.Volume(**fields)))
        return reply

    world.backends[0].receive = receive


def once_the_disk_is_made(world, action):
    made = world.judge.made

    def act(backend, disk):
        made(backend, disk)
        action()

    world.judge.made = act


def mark_for_deletion(world, claim):
    patch = {"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}}
    world.store.patch(CLAIMS, claim["metadata"]["name"], patch, APPS)
    world.delete_claim(claim)


@pytest.mark.parametrize("claim_waits", [True, False])
@simulated
async def test_the_mark_is_stored_before_the_volume_is_sent(world, claim_waits):
    world.set_class("kept", policy="Retain")
    world.deploy(Mode.SINGLE)
    claim, stored = await unanswered_claim(world, "kept"), []
    world.before_write[VOLUMES] = lambda: stored.extend(stored_records(world))
    if not claim_waits:
        world.delete_claim(claim)
    answer_again(world)
    await world.expect_served(claim, 10)
    assert [record.marked for record in stored] == [True]


@simulated
async def test_a_claim_that_goes_during_the_call_gets_neither_a_mark_nor_a_volume(world):
    world.deploy(Mode.SINGLE, "--timeout=1m")
    calls, stored = record_calls(world.backends[0]), []
    world.store.watchers["leases"].append(lambda _: stored.extend(stored_records(world)))
    world.backends[0].slow_pools.add(None)
    claim = world.create_claim()
    await asyncio.sleep(5)
    world.delete_claim(claim)
    await asyncio.sleep(30)
    assert calls[-1] == "DeleteVolume" and not world.store.history[VOLUMES]
    assert stored and not any(record.marked for record in stored)


@simulated
async def test_a_claim_that_goes_while_the_mark_is_stored_gets_no_volume(world):
    def delete_the_claim():
        world.delete_claim(claim)
        world.odds.request_slow = 1
        asyncio.get_running_loop().call_soon(setattr, world.odds, "request_slow", 0)

    world.deploy(Mode.SINGLE)
    calls = record_calls(world.backends[0])
    once_the_disk_is_made(world, lambda: world.before_write.update(leases=delete_the_claim))
    claim = world.create_claim()
    await asyncio.sleep(40)
    assert calls == ["CreateVolume", "DeleteVolume"] and not world.store.history[VOLUMES]


@simulated
async def test_a_served_claim_is_counted_and_timed_once_and_waits_no_longer_though_the_caches_are_late(world):
    def timed():
        labels = {"class": "good", "source": ""}
        return metric("controller_persistentvolumeclaim_provision_duration_seconds_count", **labels)

    world.deploy(Mode.SINGLE)
    calls, before = record_calls(world.backends[0]), (provisioned("good"), timed())
    once_the_disk_is_made(world, lambda: world.late_watches.update([CLAIMS, VOLUMES]))
    await world.bound_claim()
    assert metric("csi_provisioner_claims_waiting", reason="in_progress") == 0
    world.set_class("good")  # Each claim of the class is looked at again.
    await asyncio.sleep(5)
    assert calls == ["CreateVolume"] and not world.judge.stored_entries()
    assert (provisioned("good"), timed()) == (before[0] + 1, before[1] + 1)


@simulated
async def test_a_reply_without_a_volume_id_gets_no_volume(world):
    world.deploy(Mode.SINGLE)
    answer_with(world)
    claim = world.create_claim()
    await asyncio.sleep(3)
    assert "has no volume id" in messages(world, "ProvisioningFailed", claim)[0] and not world.volume_of(claim)


@simulated
async def test_a_claim_does_not_get_the_disk_that_another_claim_uses(world):
    world.deploy(Mode.SINGLE)
    await world.bound_claim()
    answer_with(world, volume_id="disk-1")
    claim = world.create_claim()
    await asyncio.sleep(6)
    assert "already uses" in messages(world, "ProvisioningFailed", claim)[0]
    assert not world.volume_of(claim) and not world.judge.stored_entries()


@simulated
async def test_a_claim_that_is_created_again_may_get_its_retained_disk_back(world):
    world.set_class("reusing", policy="Retain", pool="reusing")
    world.deploy(Mode.SINGLE, "--extra-create-metadata")
    world.backends[0].reusing_pools.add("reusing")
    world.delete_claim(await world.bound_claim("reusing", name="data", node="a-1"))
    await asyncio.sleep(5)
    await world.expect_served(world.create_claim("reusing", "data", "a-1"), 5)
    assert len(world.backends[0].disks) == 1


@simulated
async def test_a_disk_that_the_selected_node_cannot_reach_gets_its_volume_and_a_warning(world):
    world.deploy(Mode.SINGLE)
    world.judge.made = lambda *_: None  # The driver is meant to choose the wrong place.
    world.backends[0]._places_for = lambda _: [{DRIVER_ZONE: "b"}]
    claim = await world.bound_claim(node="a-1")
    assert "the selected node a-1 cannot reach" in messages(world, "VolumeUnreachable", claim)[0]


@simulated
async def test_a_kept_disks_volume_is_not_reserved_for_a_claim_that_is_still_there(world):
    world.set_class("kept", policy="Retain")
    world.deploy(Mode.SINGLE)
    claim, sent = await unanswered_claim(world, "kept"), []
    world.store.admission.append(lambda plural, _, new: sent.append(new) if plural == VOLUMES else None)
    mark_for_deletion(world, claim)
    answer_again(world)
    await world.expect_served(claim, 10)
    assert policy_of(sent[0]) == "Retain" and sent[0]["spec"]["claimRef"]["uid"] != claim["metadata"]["uid"]


@pytest.mark.parametrize("is_staying", [True, False])
@simulated
async def test_a_volume_of_the_same_disk_that_is_there_first_counts_unless_it_is_being_deleted(world, is_staying):
    def write_it_first():
        other_sidecar.write_volume(world, claim, *world.disks_of(claim), "Delete")
        if not is_staying:
            world.store.patch(VOLUMES, volume_name(claim), {"metadata": {"finalizers": ["example.com/other"]}})
            world.store.delete(VOLUMES, volume_name(claim))

    world.deploy(Mode.SINGLE)
    await asyncio.sleep(1)
    world.late_watches.update([VOLUMES])
    world.before_write[VOLUMES] = write_it_first
    claim = world.create_claim()
    await asyncio.sleep(5)
    assert bool(messages(world, "ProvisioningSucceeded")) == is_staying
    assert bool(messages(world, "ProvisioningFailed")) != is_staying
    assert "has no PV yet" not in str(messages(world, "ProvisioningFailed")) and not world.judge.stored_entries()


@simulated
async def test_a_volume_of_another_disk_that_is_there_first_does_not_end_the_entry(world):
    def write_it_first():
        [disk] = world.disks_of(claim)
        other = world.backends[0].disks["other"] = disk._replace(id="other", name="other")
        other_sidecar.write_volume(world, claim, other, "Delete")

    world.deploy(Mode.SINGLE)
    world.before_write[VOLUMES] = write_it_first
    claim = world.create_claim()
    await asyncio.sleep(30)
    assert not messages(world, "ProvisioningSucceeded")
    assert list(world.backends[0].disks) == ["other"] and not world.judge.stored_entries()


@simulated
async def test_a_disk_is_kept_if_a_volume_was_in_the_way_and_went_before_it_could_be_read(world):
    def write_it_first():
        other_sidecar.write_volume(world, claim, *world.disks_of(claim), "Retain")
        world.judge.retained.add(volume_name(claim))
        world.before_read[VOLUMES] = remove_it

    def remove_it():
        world.store.delete(VOLUMES, volume_name(claim))
        world.delete_claim(claim)

    world.deploy(Mode.ELECTED)
    await asyncio.sleep(5)
    world.before_write[VOLUMES] = write_it_first
    claim = world.create_claim()
    await asyncio.sleep(20)
    assert world.disks_of(claim) and policy_of(world.volume_of(claim)) == "Retain"


@simulated
async def test_a_volume_of_another_name_that_is_reserved_for_a_claim_does_not_count_as_its_own(world):
    claim = world.create_claim()
    spec = {"claimRef": {"namespace": APPS, **claim["metadata"]}, "persistentVolumeReclaimPolicy": "Delete"}
    spec["csi"] = {"driver": world.driver.name, "volumeHandle": "unfit"}
    world.store.watchers[VOLUMES].clear()  # Kubernetes finds it unfit, and binds nothing.
    world.store.create(VOLUMES, objects.named("PersistentVolume", "reserved", spec=spec))
    world.deploy(Mode.SINGLE)
    await world.expect_served(claim, 5)


@simulated
async def test_a_volume_that_somebody_else_writes_during_the_call_is_no_failure(world):
    def write_it_first():
        other_sidecar.write_volume(world, claim, *world.disks_of(claim), "Delete")

    def answer_late(method, request):
        return asyncio.ensure_future(after_a_second(receive(method, request)))

    async def after_a_second(reply):
        return await asyncio.sleep(1, await reply)

    world.deploy(Mode.SINGLE)
    receive, world.backends[0].receive = world.backends[0].receive, answer_late
    once_the_disk_is_made(world, write_it_first)
    claim = world.create_claim()
    await asyncio.sleep(10)
    assert world.is_bound(claim) and not messages(world, "ProvisioningFailed") and not world.judge.stored_entries()


@simulated
async def test_another_nodes_volume_that_is_there_first_is_not_ours_though_its_disk_has_the_same_id(world):
    def serve_it_on_the_other_node():
        [disk] = world.disks_of(claim)
        other = world.backends[1].disks[disk.name] = disk._replace(places=[{DRIVER_ZONE: "b"}])
        other_sidecar.write_volume(world, claim, other, "Delete")

    world.deploy(Mode.PER_NODE)
    world.before_write[VOLUMES] = serve_it_on_the_other_node
    claim = world.create_claim(node="a-1")
    await asyncio.sleep(10)
    assert not messages(world, "ProvisioningSucceeded") and world.judge.stored_entries() == [volume_name(claim)]


@simulated
async def test_an_entry_that_is_removed_by_hand_during_the_call_is_stored_again_before_the_volume(world):
    world.deploy(Mode.SINGLE, "--timeout=1m")
    world.backends[0].slow_pools.add(None)
    await asyncio.sleep(25)
    claim, stored = world.create_claim(), []
    await asyncio.sleep(1)
    [page] = [page["metadata"] for page in leases.pages(world)]
    gone = dict.fromkeys(key for key in page["annotations"] if key.startswith(ENTRY))
    world.store.patch("leases", page["name"], {"metadata": {"annotations": gone}}, CSI)
    world.before_write[VOLUMES] = lambda: stored.extend(stored_records(world))
    await world.expect_served(claim, 20)
    assert [record.marked for record in stored] == [True]
