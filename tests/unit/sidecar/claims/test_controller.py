"""What happens to claims over minutes and days, with the real controller on the simulation's clock."""

import asyncio
import logging

import pytest
from prometheus_client import REGISTRY, generate_latest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, DRIVER, DRIVER_ZONE, SELECTED_NODE
from provisioner.kube.api.types import BETA_CLASS
from provisioner.topology.segments import ZONE
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM
from tests.simulation.controllers import CLAIMS, VOLUMES, selected_node, volume_name
from tests.simulation.scenarios import messages, metric, provisioned, script, simulated
from tests.simulation.store import Refused
from tests.simulation.world import Mode

HOUR = 3600


def finalizers(world, claim):
    return world.store.get(CLAIMS, claim["metadata"]["name"], APPS)["metadata"].get("finalizers", [])


@simulated
async def test_a_disk_that_was_answered_with_internal_is_deleted_after_its_claim(world):
    world.deploy(Mode.SINGLE)
    _, steps = script(world.backends[0], (True, "INTERNAL"))
    claim = world.create_claim()
    await asyncio.sleep(10)
    world.delete_claim(claim)
    await asyncio.sleep(HOUR / 2)
    assert world.backends[0].disks
    steps.clear()
    await world.settle()
    assert not world.backends[0].disks


@pytest.mark.parametrize("code", ["ABORTED", "INTERNAL"])
@simulated
async def test_a_deleted_claims_entry_is_abandoned_in_seven_days(world, code):
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, code))
    claim = world.create_claim()
    await asyncio.sleep(30)
    world.delete_claim(claim)
    world.kill_all()
    await asyncio.sleep(7 * 24 * HOUR - 600)
    world.start()
    await asyncio.sleep(500)
    assert world.judge.stored_entries()
    await asyncio.sleep(200)
    assert not world.judge.stored_entries()
    [message] = messages(world, "VolumeAbandoned")
    assert volume_name(claim) in message


@simulated
async def test_a_replaced_class_is_used_at_once_and_its_claim_counts_once(world):
    world.set_class("mended", pool="broken")
    world.deploy(Mode.SINGLE)
    world.break_pool("broken", "ABORTED")
    claim = world.create_claim("mended")
    await asyncio.sleep(5)
    before = provisioned("mended")
    world.set_class("mended", pool="working")
    await world.expect_served(claim, 2)
    await world.settle()
    assert [disk.parameters for disk in world.backends[0].disks.values()] == [{"pool": "working"}]
    assert provisioned("mended") == before + 1


@simulated
async def test_the_old_class_gets_its_way_if_its_call_did_make_the_disk(world):
    world.set_class("changing", pool="first")
    world.deploy(Mode.SINGLE)
    requests, steps = script(world.backends[0], (True, "UNAVAILABLE"))
    claim = world.create_claim("changing")
    await asyncio.sleep(1.5)
    steps.clear()
    world.set_class("changing", pool="second")
    await world.expect_served(claim, 5)
    assert [request.parameters["pool"] for request in requests] == ["first", "second", "first"]
    await world.settle()


@simulated
async def test_a_failing_claim_follows_the_nodes_and_does_not_fill_the_journal(world):
    world.deploy(Mode.SINGLE, "--retry-interval-max=2s")
    requests, _ = script(world.backends[0], (False, "INTERNAL"))
    world.create_claim()
    for number in range(8):
        await asyncio.sleep(5)
        for obj in objects.zonal_nodes([f"new-{number}"]):
            world.store.create(f"{obj['kind'].lower()}s", obj)
    assert len({len(request.accessibility_requirements.requisite) for request in requests}) == 8
    await asyncio.sleep(60)
    assert len(world.judge.stored_entries()) == 3
    assert not messages(world, "VolumeAbandoned")


@pytest.mark.parametrize("policy", ["Delete", "Retain"])
@simulated
async def test_a_node_that_lost_a_claim_deletes_its_disk_only_after_the_other_nodes_pv(world, policy):
    """The two disks have the same id. If the PV was retained, they could even be one, and so both are kept."""
    world.deploy(Mode.PER_NODE)
    first, second = world.backends
    requests, steps = script(first, (True, "UNAVAILABLE"), (False, "RESOURCE_EXHAUSTED"))
    claim = world.create_claim(node="a-1")
    await world.expect_served(claim, 300)
    steps.clear()
    name = volume_name(claim)
    world.store.patch(VOLUMES, name, {"spec": {"persistentVolumeReclaimPolicy": policy}})
    calls = len(requests)
    await asyncio.sleep(HOUR)
    assert first.disks.keys() == second.disks.keys() == {name}
    assert len(requests) == calls

    world.delete_claim(claim)
    if policy == "Retain":
        world.judge.retained.add(name)
        world.store.delete(VOLUMES, name)
    await world.settle()
    assert [len(first.disks), len(second.disks)] == ([1, 1] if policy == "Retain" else [0, 0])


@simulated
async def test_a_claim_that_is_bound_to_the_volumes_name_ends_its_entry_though_the_pv_is_away(world):
    world.deploy(Mode.SINGLE)
    requests, _ = script(world.backends[0], (True, "UNAVAILABLE"))
    claim = world.create_claim()
    await asyncio.sleep(1.5)
    world.kill_all()
    world.store.patch(CLAIMS, claim["metadata"]["name"], {"spec": {"volumeName": volume_name(claim)}}, APPS)
    assert world.judge.stored_entries()
    world.start()
    await asyncio.sleep(30)
    assert not world.judge.stored_entries()
    assert len(requests) == len(world.backends[0].disks) == 1


@simulated
async def test_a_disk_whose_pv_is_rejected_is_named_however_long_the_error_is(world):
    def reject(plural, *_):
        if plural == VOLUMES:
            raise Refused(422, "no " * 5000)

    world.store.admission.append(reject)
    world.deploy(Mode.SINGLE)
    claim = world.create_claim()
    await asyncio.sleep(30)
    assert f"Volume {volume_name(claim)} (disk-1) exists and has no PV" in messages(world, "ProvisioningFailed")[0]
    assert metric("csi_provisioner_claims_waiting", reason="api_error") == 1


@simulated
async def test_only_a_slow_or_failed_call_gets_a_provisioning_event(world):
    world.set_class("slow", pool="slow")
    world.set_class("broken", pool="broken")
    world.deploy(Mode.SINGLE, "--timeout=1m")
    world.backends[0].slow_pools.add("slow")
    world.break_pool("broken", "ABORTED")
    claims = [world.create_claim(name) for name in ("good", "slow", "broken")]
    await asyncio.sleep(60)
    assert [len(messages(world, "Provisioning", claim)) for claim in claims] == [0, 1, 1]
    assert [len(messages(world, "ProvisioningSucceeded", claim)) for claim in claims] == [1, 1, 0]


@simulated
async def test_waiting_claims_are_counted_by_reason_and_no_label_has_their_authors_text(world):
    world.set_class("broken", pool="broken")
    world.deploy(Mode.SINGLE)
    world.break_pool("broken", "ABORTED")
    await asyncio.sleep(1)
    world.forbidden.add("storageclasses")
    odd = {
        "metadata": {"annotations": {BETA_CLASS: "authors-text"}},
        "dataSource": {"kind": "authors-text", "name": "x"},
    }
    claims = [
        objects.claim("failing", "broken", node="a-1", driver=DRIVER),
        objects.claim("odd", "good", node="a-1", driver=DRIVER, **odd),
        objects.claim("picky", "good", node="a-1", driver=DRIVER, selector={"matchLabels": {"a": "b"}}),
        objects.claim("without-a-pod", "good", driver=DRIVER),
    ]
    claims = [world.store.create(CLAIMS, claim, APPS) for claim in claims]
    await asyncio.sleep(100)

    def waiting():
        [family] = [family for family in REGISTRY.collect() if family.name == "csi_provisioner_claims_waiting"]
        return {sample.labels["reason"]: sample.value for sample in family.samples if sample.value}

    assert waiting() == {"driver_error": 1, "api_error": 1, "refused": 1}
    assert 99 < metric("csi_provisioner_claims_waiting_oldest_age_seconds", reason="driver_error") <= 100
    assert b"authors-text" not in generate_latest()
    for claim in claims:
        world.delete_claim(claim)
    await asyncio.sleep(1)
    assert waiting() == {}


@simulated
async def test_a_zone_that_hangs_spares_the_others_on_nodes_that_have_only_the_drivers_label(world):
    for node in world.store.all("nodes"):
        world.store.patch("nodes", node["metadata"]["name"], {"metadata": {"labels": {ZONE: None}}})
    world.deploy(Mode.SINGLE, "--worker-threads=2")
    backend = world.backends[0]
    receive = backend.receive

    def hang_in_zone_a(method, request):
        zone = request.accessibility_requirements.preferred[0].segments[DRIVER_ZONE]
        return asyncio.Future() if zone == "a" else receive(method, request)

    backend.receive = hang_in_zone_a
    for _ in range(20):
        world.create_claim(node="a-1")
    await asyncio.sleep(5)
    await world.expect_served(world.create_claim(node="b-1"), 15)


@simulated
async def test_a_claim_is_given_back_from_a_node_without_the_driver_more_slowly_each_time(world):
    for obj in objects.zonal_nodes(["c"], driver="other.example.com"):
        world.store.create(f"{obj['kind'].lower()}s", obj)
    world.deploy(Mode.SINGLE, "--topology-node-grace=100s")
    clock, given_back = asyncio.get_running_loop().time, []

    def select_it_again(change):
        if change.old and change.new and not selected_node(change.new):
            given_back.append(round(clock()))
            patch = {"metadata": {"annotations": {SELECTED_NODE: "c-1"}}}
            asyncio.get_running_loop().call_later(0.1, world.store.patch, CLAIMS, "data", patch, APPS)

    world.store.watchers[CLAIMS][:] = [select_it_again]
    world.create_claim(name="data", node="c-1")
    await asyncio.sleep(300)
    assert given_back == pytest.approx([100, 110, 130, 170, 230, 290], abs=2)


@pytest.mark.parametrize(("code", "held_seconds"), [("ABORTED", 6 * HOUR - 100), ("INTERNAL", 100)])
@simulated
async def test_only_the_sources_own_node_releases_it_once_a_deleted_clone_is_overdue(world, code, held_seconds):
    world.deploy(Mode.PER_NODE)
    source = world.create_claim(name="source", node="a-1")
    await asyncio.sleep(5)
    world.store.set_phase(CLAIMS, "source", "Bound", APPS)
    script(world.backends[0], (False, code))
    clone = objects.claim("clone", "good", node="a-1", driver=DRIVER, dataSource={"kind": CLAIM, "name": "source"})
    clone = world.store.create(CLAIMS, clone, APPS)
    await asyncio.sleep(5)
    world.delete_claim(clone)
    await asyncio.sleep(held_seconds)
    assert finalizers(world, source) == [FINALIZERS[CLAIM]]

    await world.within(600, lambda: not finalizers(world, source), "source", "the source was not released")
    assert world.judge.stored_entries()


@simulated
async def test_an_immediate_clone_is_taken_only_by_the_node_of_its_source(world):
    world.set_class("now", immediate=True)
    world.deploy(Mode.PER_NODE)
    world.create_claim(name="source", node="b-1")
    await asyncio.sleep(5)
    world.store.set_phase(CLAIMS, "source", "Bound", APPS)
    script(world.backends[1], (False, "ABORTED"))
    for number in range(10):
        clone = objects.claim(f"clone-{number}", "now", driver=DRIVER, dataSource={"kind": CLAIM, "name": "source"})
        world.store.create(CLAIMS, clone, APPS)
    await asyncio.sleep(30)
    assert {selected_node(claim) for claim in world.store.all(CLAIMS)} == {"b-1"}


@simulated
async def test_the_log_has_the_claims_namespace_and_the_request_but_no_secret(world, caplog):
    caplog.set_level(logging.DEBUG, "provisioner")
    world.store.create("secrets", objects.named("Secret", "key", CSI, data={"password": "c2VzYW1l"}), CSI)
    secret = {
        "csi.storage.k8s.io/provisioner-secret-name": "key",
        "csi.storage.k8s.io/provisioner-secret-namespace": CSI,
    }
    world.set_class("locked", tier="gold", **secret)
    world.store.patch("storageclasses", "locked", {"mountOptions": ["pass=sesame"]})
    world.deploy(Mode.SINGLE)
    requests, _ = script(world.backends[0])
    claim = world.create_claim("locked", "data", "a-1")
    await asyncio.sleep(5)
    assert requests[0].secrets == {"password": "sesame"}
    assert f"Provisioned {volume_name(claim)} (disk-1) for claim apps/data" in caplog.text
    assert f'CreateVolume for claim apps/data: name: "{volume_name(claim)}"' in caplog.text
    assert "gold" in caplog.text
    assert DRIVER_ZONE in caplog.text
    assert "sesame" not in caplog.text
