"""What becomes of an older entry, and what the operator is told, with the real sidecar on the simulation's clock."""

import asyncio
from collections import Counter

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, DRIVER_ZONE, SELECTED_NODE
from tests.simulation import leases, other_sidecar, owners
from tests.simulation.channel import Health
from tests.simulation.controllers import CLAIMS, VOLUMES, policy_of, volume_name
from tests.simulation.plots.steps import HOUR, answer_again, crash_when, unanswered_claim
from tests.simulation.rest import Watch
from tests.simulation.scenarios import (
    fail_deletions,
    messages,
    metric,
    provisioned,
    record_calls,
    refuse_writes,
    script,
    simulated,
)
from tests.simulation.world import Mode

CREATE, DELETE = "CreateVolume", "DeleteVolume"


def recoveries():
    outcomes = ("written", "already_written", "cleaned_up", "retained")
    return Counter({each: metric("csi_provisioner_journal_recoveries_total", outcome=each) for each in outcomes})


async def crash_in_a_call(world, class_name="good", mode=Mode.SINGLE):
    """Returns a claim on the node a-1, whose disk is made. No sidecar runs."""
    world.deploy(mode)
    claim = await unanswered_claim(world, class_name, node="a-1")
    world.kill_all()
    answer_again(world)
    return claim


async def restart(world, seconds=10):
    """Returns the calls that the first back end gets meanwhile, and the recoveries that are counted."""
    before, calls = recoveries(), record_calls(world.backends[0])
    world.start()
    await asyncio.sleep(seconds)
    return calls, recoveries() - before


def move(world, claim, node):
    world.store.patch(CLAIMS, claim["metadata"]["name"], {"metadata": {"annotations": {SELECTED_NODE: node}}}, APPS)


def policies(world):
    return [policy_of(volume) for volume in world.store.all(VOLUMES)]


def give_the_disk_another_volume(world, claim, policy="Retain"):
    rescued = world.store.create(CLAIMS, objects.claim("rescued", "good"), APPS)
    other_sidecar.write_volume(world, rescued, *world.disks_of(claim), policy)
    return rescued


# The claim waits


@simulated
async def test_a_waiting_claim_gets_the_disk_of_the_stored_request_though_it_has_moved(world):
    world.set_locked_class()
    claim = await crash_in_a_call(world, "locked")
    move(world, claim, "b-1")
    requests, _ = script(world.backends[0])
    served = provisioned("locked")
    assert await restart(world) == ([CREATE], {"written": 1})
    assert requests[0].accessibility_requirements.preferred[0].segments == {DRIVER_ZONE: "a"}
    assert policies(world) == ["Delete"] and provisioned("locked") == served + 1
    assert "(disk-1) has its PV now" in messages(world, "VolumeRecovered", claim)[0]


@simulated
async def test_an_entry_whose_volume_exists_just_ends(world):
    world.deploy(Mode.SINGLE)
    crash_when(world, VOLUMES, lambda _: True)
    await world.bound_claim()
    served = provisioned("good")
    assert await restart(world) == ([], {"already_written": 1})
    assert not world.judge.stored_entries() and provisioned("good") == served


@pytest.mark.parametrize(("claim_waits", "counted"), [(True, 1), (False, 0)])
@simulated
async def test_a_volume_whose_write_was_not_answered_counts_as_provisioned_only_for_a_claim(
    world, claim_waits, counted
):
    def lose_the_reply():
        world.odds.reply_lost = 1
        asyncio.get_running_loop().call_later(0.1, setattr, world.odds, "reply_lost", 0)

    world.set_class("kept", policy="Retain")
    world.deploy(Mode.SINGLE)
    claim = await unanswered_claim(world, "kept")
    served = provisioned("kept")
    world.before_write[VOLUMES] = lose_the_reply
    if not claim_waits:
        world.delete_claim(claim)
    answer_again(world)
    await asyncio.sleep(20)
    assert policies(world) == ["Retain"] and not world.judge.stored_entries()
    assert provisioned("kept") == served + counted and not messages(world, "VolumeRecovered")


@pytest.mark.parametrize(("zone", "counted"), [("a", {"written": 1}), ("b", {})])
@simulated
async def test_an_entry_is_believed_only_within_the_places_that_the_class_allows(world, zone, counted):
    world.set_class("pinned", immediate=True, allowed=[{DRIVER_ZONE: ["a"]}])
    world.deploy(Mode.SINGLE)
    world.break_pool(None, "UNAVAILABLE")
    claim = world.create_claim("pinned")
    await asyncio.sleep(1)
    world.kill_all()
    world.mend_pools()
    leases.edit(world, '"a"]', f'"{zone}"]')
    assert await restart(world) == ([CREATE], counted)
    assert world.disks_of(claim)[0].places == [{DRIVER_ZONE: "a"}]


@simulated
async def test_a_node_believes_its_entry_of_a_class_that_allows_only_some_places(world):
    world.set_class("pinned", allowed=[{DRIVER_ZONE: ["a"]}])
    await crash_in_a_call(world, "pinned", Mode.PER_NODE)
    assert await restart(world) == ([CREATE], {"written": 1})


@pytest.mark.parametrize(("policy", "pool"), [("Delete", "second"), ("Retain", "first")])
@simulated
async def test_the_disk_of_a_replaced_class_makes_way_unless_it_is_retained(world, policy, pool):
    world.set_class("changing", policy=policy, pool="first")
    claim = await crash_in_a_call(world, "changing")
    world.set_class("changing", policy=policy, pool="second")
    await restart(world)
    assert world.disks_of(claim)[0].parameters == {"pool": pool}
    assert policies(world) == (["Delete"] if policy == "Delete" else [])


@simulated
async def test_a_waiting_claim_without_its_class_gets_no_call(world):
    await crash_in_a_call(world)
    world.store.delete("storageclasses", "good")
    assert await restart(world) == ([], {})
    assert messages(world, "ClassNotFound")


@pytest.mark.parametrize(("restarts", "served"), [(False, True), (True, False)])
@simulated
async def test_an_older_request_is_repeated_if_no_new_one_can_be_built_but_not_on_a_leases_word(
    world, restarts, served
):
    world.set_class("changing")
    world.deploy(Mode.SINGLE)
    _, steps = script(world.backends[0], (True, "INTERNAL"))
    claim = world.create_claim("changing")
    await asyncio.sleep(1.5)
    steps.clear()
    if restarts:
        world.kill_all()
        world.start()
    world.set_class("changing", **{"csi.storage.k8s.io/unknown": "parameter"})
    await asyncio.sleep(10)
    assert bool(world.volume_of(claim)) == served and world.disks_of(claim)


@simulated
async def test_an_older_request_gets_no_turn_while_the_new_one_merely_fails(world):
    world.set_class("changing", pool="first")
    world.deploy(Mode.SINGLE)
    requests, _ = script(world.backends[0], (False, "INTERNAL"))
    world.create_claim("changing")
    await asyncio.sleep(1.5)
    world.set_class("changing", pool="second")
    await asyncio.sleep(10)
    pools = [request.parameters["pool"] for request in requests]
    assert pools.count("first") == 1 and pools.count("second") > 1


@pytest.mark.parametrize(("status", "parked"), [(422, 1), (503, 0)])
@simulated
async def test_only_a_lasting_refusal_of_the_volume_parks_its_entry(world, status, parked):
    refuse_writes(world, VOLUMES, status)
    world.deploy(Mode.SINGLE)
    world.create_claim()
    await asyncio.sleep(0.1)
    await world.within(5, lambda: messages(world, "ProvisioningFailed"), "test", "no Warning")
    assert metric("csi_provisioner_journal_entries", state="parked") == parked


@simulated
async def test_a_claim_that_moves_while_its_call_waits_is_served_at_once_and_without_a_warning(world):
    world.deploy(Mode.SINGLE)
    await asyncio.sleep(1)
    world.pods[0].set_driver(Health.DEAD)
    claim = world.create_claim(node="a-1")
    await asyncio.sleep(1)
    move(world, claim, "b-1")
    world.pods[0].set_driver(Health.WELL)
    await world.expect_served(claim, 3)
    assert world.disks_of(claim)[0].places == [{DRIVER_ZONE: "b"}] and not messages(world, "ProvisioningFailed")


@simulated
async def test_a_claim_whose_entry_another_sidecar_has_ended_gets_no_second_volume_from_a_late_cache(world):
    world.deploy(Mode.SINGLE)
    claim = await unanswered_claim(world)
    world.late_watches |= {CLAIMS, VOLUMES}
    other_sidecar.serve(world, claim)
    await world.expect_bound(claim)
    owners.remove_volume(world, claim)
    [page] = leases.pages(world)
    ended = {key: None for key in page["metadata"]["annotations"] if "/entry." in key}
    world.store.patch("leases", page["metadata"]["name"], {"metadata": {"annotations": ended}}, CSI)
    await asyncio.sleep(70)
    answer_again(world)
    await asyncio.sleep(70)
    assert not world.volume_of(claim) and not messages(world, "VolumeAbandoned")


@simulated
async def test_a_claim_whose_volume_only_the_api_server_shows_gets_no_second_call(world):
    def serve_it_after_the_list():
        world.before_read[VOLUMES] = lambda: other_sidecar.serve(world, claim)

    claim = await crash_in_a_call(world)
    world.late_watches.update([CLAIMS, VOLUMES])
    world.before_read[VOLUMES] = serve_it_after_the_list
    assert await restart(world) == ([], {"already_written": 1})


@pytest.mark.parametrize("goes_first", ["claim", "volume"])
@simulated
async def test_a_strangers_volume_of_the_same_name_stops_the_calls_until_it_or_the_claim_goes(world, goes_first):
    def take_the_name():
        spec = {"nfs": {"server": "files", "path": "/"}, "persistentVolumeReclaimPolicy": "Retain"}
        world.store.create(VOLUMES, objects.named("PersistentVolume", volume_name(claim), spec=spec))

    world.store.watchers[VOLUMES].clear()  # The judge and the PV controller know only PVs of claims.
    world.store.watchers[CLAIMS].remove(world.controllers._claim_changed)
    world.judge.about_to_delete = lambda *_: None
    world.deploy(Mode.ELECTED)
    world.before_write[VOLUMES] = take_the_name
    calls, claim = record_calls(world.backends[0]), world.create_claim()
    await asyncio.sleep(20)
    assert calls == [CREATE] and "is for another disk" in messages(world, "ProvisioningFailed", claim)[-1]
    if goes_first == "claim":
        world.delete_claim(claim)
    else:
        world.store.delete(VOLUMES, volume_name(claim))
    await asyncio.sleep(40)
    assert calls == [CREATE, DELETE if goes_first == "claim" else CREATE] and not world.judge.stored_entries()


@simulated
async def test_an_entry_whose_secret_is_gone_is_parked(world):
    world.set_locked_class()
    await crash_in_a_call(world, "locked")
    world.store.delete("secrets", "storage-login", CSI)
    assert await restart(world, 5) == ([], {})
    assert metric("csi_provisioner_journal_entries", state="parked") == 1


@simulated
async def test_a_repeat_that_fails_is_reported_on_the_claim(world):
    claim = await crash_in_a_call(world)
    world.break_pool(None, "PERMISSION_DENIED")
    await restart(world, 0.5)
    assert "PERMISSION_DENIED" in messages(world, "ProvisioningFailed", claim)[-1]


@simulated
async def test_a_restore_is_confirmed_against_its_snapshot_though_other_nodes_have_gone(world):
    world.deploy(Mode.SINGLE)
    await unanswered_claim(world, node="a-1", source=world.create_snapshot())
    world.kill_all()
    answer_again(world)
    world.store.delete("nodes", "b-1")
    assert await restart(world) == ([CREATE], {"written": 1})


@simulated
async def test_an_older_request_gets_no_turn_when_the_new_ones_disk_is_refused(world):
    world.set_class("changing", policy="Retain", pool="broken")
    world.deploy(Mode.SINGLE)
    world.break_pool("broken", "INTERNAL")
    world.backends[0].short_pools.add("short")
    world.create_claim("changing")
    await asyncio.sleep(0.5)
    world.set_class("changing", policy="Retain", pool="short")
    requests, _ = script(world.backends[0])
    await asyncio.sleep(10)
    assert {request.parameters["pool"] for request in requests} == {"short"}


@simulated
async def test_a_volume_that_two_entries_ask_for_is_counted_once(world):
    world.deploy(Mode.SINGLE)
    world.break_pool(None, "INTERNAL")
    claim = world.create_claim(node="a-1")
    await asyncio.sleep(0.5)
    crash_when(world, VOLUMES, lambda _: True)
    world.mend_pools()
    move(world, claim, "b-1")
    await world.expect_bound(claim)
    assert len(world.judge.stored_entries()) == 2
    assert await restart(world) == ([], {"already_written": 1})


@pytest.mark.parametrize("claim_waits", [True, False])
@simulated
async def test_the_retries_of_a_failing_call_do_not_ask_for_its_volume_again(world, claim_waits):
    world.deploy(Mode.SINGLE)
    claim = await unanswered_claim(world)
    if not claim_waits:
        world.delete_claim(claim)
    await asyncio.sleep(10)
    calls = record_calls(world.backends[0])
    world.before_read[VOLUMES] = lambda: None
    await asyncio.sleep(30)
    assert calls and VOLUMES in world.before_read


@simulated
async def test_an_entry_rests_while_only_a_late_cache_says_that_its_claim_does_not_wait(world):
    def hand_the_claim_to(provisioner):
        patch = {"metadata": {"annotations": {objects.PROVISIONER: provisioner}}}
        world.store.patch(CLAIMS, claim["metadata"]["name"], patch, APPS)

    claim = await crash_in_a_call(world)
    hand_the_claim_to("another.example.com")
    world.late_watches.add(CLAIMS)
    world.before_read["leases"] = lambda: hand_the_claim_to(world.driver.name)
    assert await restart(world) == ([], {})


# The claim is gone


@simulated
async def test_a_released_volume_is_left_to_its_policy(world):
    world.deploy(Mode.SINGLE)
    crash_when(world, VOLUMES, lambda _: True)
    claim = await world.bound_claim()
    world.delete_claim(claim)
    assert await restart(world) == ([DELETE], {"already_written": 1})


@simulated
async def test_the_disk_of_a_deleted_claim_is_deleted_without_a_volume(world):
    world.set_locked_class()
    claim = await crash_in_a_call(world, "locked")
    world.delete_claim(claim)
    assert await restart(world) == ([CREATE, DELETE], {"cleaned_up": 1})
    assert not world.disks_of(claim) and not world.store.history[VOLUMES] and not world.judge.stored_entries()


@simulated
async def test_the_disk_of_a_retain_class_gets_a_released_volume_and_no_warning(world):
    world.set_class("kept", policy="Retain")
    world.delete_claim(await crash_in_a_call(world, "kept"))
    assert await restart(world) == ([CREATE], {"written": 1})
    assert policies(world) == ["Retain"] and not messages(world, "VolumeRetained")


async def forget_all_evidence(world, claim):
    world.judge.may_retain.add(volume_name(claim))
    world.store.compact()
    await asyncio.sleep(2 * HOUR)


@simulated
async def test_without_evidence_the_disk_is_kept_and_both_the_volume_and_the_claim_are_told(world):
    claim = await crash_in_a_call(world)
    world.delete_claim(claim)
    await forget_all_evidence(world, claim)
    assert await restart(world) == ([CREATE], {"retained": 1})
    assert policies(world) == ["Retain"]
    on_the_volume, on_the_claim = messages(world, "VolumeRetained")
    assert on_the_volume == on_the_claim and f"{volume_name(claim)} (disk-1)" in on_the_claim


@simulated
async def test_a_disk_to_keep_whose_class_is_gone_is_named_in_a_warning(world):
    world.set_class("kept", policy="Retain", pool="odd")
    claim = await crash_in_a_call(world, "kept")
    world.delete_claim(claim)
    world.store.delete("storageclasses", "kept")
    assert await restart(world) == ([], {})
    assert "no class confirms its request" in messages(world, "VolumeAbandoned", claim)[0]


@simulated
async def test_a_run_that_built_the_request_itself_needs_no_class_to_keep_the_disk(world):
    world.set_class("kept", policy="Retain", pool="odd")
    world.deploy(Mode.SINGLE)
    claim = await unanswered_claim(world, "kept")
    world.delete_claim(claim)
    world.store.delete("storageclasses", "kept")
    answer_again(world)
    await asyncio.sleep(10)
    assert policies(world) == ["Retain"]


@pytest.mark.parametrize("policy", ["Delete", "Retain"])
@simulated
async def test_a_disk_that_has_got_a_volume_of_another_name_is_left_to_that(world, policy):
    world.set_class("either", policy=policy)
    claim = await crash_in_a_call(world, "either")
    world.delete_claim(claim)
    rescued = give_the_disk_another_volume(world, claim)
    assert await restart(world) == ([CREATE], {"already_written": 1})
    assert volume_name(rescued) in messages(world, "VolumeRecovered", claim)[0]
    assert len(policies(world)) == 1 and not world.judge.stored_entries()


@pytest.mark.parametrize(("mode", "kept"), [(Mode.ELECTED, False), (Mode.SINGLE, True)])
@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_where_no_trace_can_be_read_only_the_leaders_lease_is_evidence(world, mode, kept, restarts):
    world.forbidden.add("events")
    world.deploy(mode)
    claim = await unanswered_claim(world)
    world.judge.may_retain.add(volume_name(claim))
    world.delete_claim(claim)
    world.store.compact()
    answer_again(world)
    if restarts:
        world.kill_all()
        world.start()
    await asyncio.sleep(100)
    assert (bool(world.disks_of(claim)), policies(world)) == (kept, ["Retain"] * kept)


@pytest.mark.parametrize(("mode", "hours"), [(Mode.SINGLE, 0), (Mode.ELECTED, 2)], ids=["its event", "its term"])
@simulated
async def test_a_disk_is_kept_if_another_program_has_left_a_sign(world, mode, hours):
    claim = await crash_in_a_call(world, mode=mode)
    other_sidecar.take_the_lease(world)
    other_sidecar.serve(world, claim)
    await owners.keep_by_hand(world, claim)
    world.store.compact()
    await asyncio.sleep(hours * HOUR)
    assert await restart(world, 100) == ([CREATE], {"retained": 1})


@simulated
async def test_the_event_of_a_program_that_took_no_lease_outweighs_the_leaders_lease(world):
    claim = await crash_in_a_call(world, mode=Mode.ELECTED)
    other_sidecar.serve(world, claim)
    await owners.keep_by_hand(world, claim)
    world.store.compact()
    assert await restart(world, 100) == ([CREATE], {"retained": 1})


@simulated
async def test_an_entry_is_as_young_as_the_last_try_that_found_its_claim_waiting(world):
    world.deploy(Mode.SINGLE, "--retry-interval-max=10m")
    _, steps = script(world.backends[0], (True, "INTERNAL"))
    claim = world.create_claim()
    await asyncio.sleep(1.1 * HOUR)
    world.store.compact()
    steps.clear()
    world.delete_claim(claim)
    await asyncio.sleep(30)
    assert not world.disks_of(claim) and not policies(world)


@simulated
async def test_the_capacity_is_asked_for_again_once_a_disk_without_a_volume_is_deleted(world):
    world.deploy(Mode.SINGLE, "--enable-capacity", "--capacity-ownerref-level=-1", "--capacity-poll-interval=1h")
    claim = await unanswered_claim(world)
    calls = record_calls(world.backends[0])
    world.delete_claim(claim)
    answer_again(world)
    await asyncio.sleep(20)
    assert "GetCapacity" in calls[calls.index(DELETE) :]


@pytest.mark.parametrize("mode", [Mode.SINGLE, Mode.PER_NODE])
@simulated
async def test_a_young_entry_without_an_event_is_evidence_enough(world, mode):
    world.delete_claim(await crash_in_a_call(world, mode=mode))
    world.store.compact()
    assert await restart(world) == ([CREATE, DELETE], {"cleaned_up": 1})


@pytest.mark.parametrize(("history_is_kept", "outcome"), [(True, "cleaned_up"), (False, "retained")])
@simulated
async def test_a_marked_entrys_disk_goes_only_if_the_history_shows_no_volume(world, history_is_kept, outcome):
    world.deploy(Mode.ELECTED)
    claim = world.create_claim()
    crash_when(world, "leases", lambda change: world.disks_of(claim) and leases.is_page(change.new))
    await asyncio.sleep(5)
    world.delete_claim(claim)
    if not history_is_kept:
        world.store.compact()
    assert (await restart(world, 100))[1] == {outcome: 1}


@simulated
async def test_a_volume_in_the_history_keeps_the_disk_though_no_event_tells_of_it(world):
    claim = await crash_in_a_call(world)
    other_sidecar.write_volume(world, claim, *world.disks_of(claim), "Delete")
    await owners.keep_by_hand(world, claim)
    assert await restart(world) == ([CREATE], {"retained": 1})


@simulated
async def test_a_leader_keeps_a_disk_whose_volume_it_may_have_written_itself(world):
    world.deploy(Mode.ELECTED)
    refuse_writes(world, VOLUMES, 503)
    claim = world.create_claim()
    await asyncio.sleep(5)
    world.delete_claim(claim)
    world.store.compact()
    world.store.admission.clear()
    await asyncio.sleep(20)
    assert policies(world) == ["Retain"]


@pytest.mark.parametrize(("unused", "outcome"), [(True, "cleaned_up"), (False, "retained")])
@simulated
async def test_a_verdict_outlasts_its_evidence_and_a_restart(world, unused, outcome):
    world.deploy(Mode.SINGLE)
    claim = await unanswered_claim(world)
    world.judge.may_retain.add(volume_name(claim))
    world.delete_claim(claim)
    if not unused:
        world.forbidden.add("events")
        world.store.compact()
    await asyncio.sleep(40)
    world.kill_all()
    world.forbidden.clear()
    answer_again(world)
    if unused:
        await forget_all_evidence(world, claim)
    assert (await restart(world))[1] == {outcome: 1}


@simulated
async def test_the_mark_of_an_older_entry_keeps_the_disk_of_a_newer_one(world):
    world.deploy(Mode.ELECTED)
    refuse_writes(world, VOLUMES, 503)
    claim = world.create_claim()
    await asyncio.sleep(3)
    world.break_pool(None, "UNAVAILABLE")
    world.set_class("good")
    await asyncio.sleep(10)
    assert len(world.judge.stored_entries()) == 2
    world.delete_claim(claim)
    world.store.compact()
    world.store.admission.clear()
    world.mend_pools()
    await asyncio.sleep(20)
    assert policies(world) == ["Retain"]


@pytest.mark.parametrize(("hours", "tries", "outcome"), [(0, 1, "cleaned_up"), (2, 5, "retained")])
@simulated
async def test_a_history_that_lags_is_waited_for_only_if_the_disk_would_be_kept(
    world, monkeypatch, hours, tries, outcome
):
    claim = await crash_in_a_call(world)
    world.judge.may_retain.add(volume_name(claim))
    world.delete_claim(claim)
    await asyncio.sleep(hours * HOUR)
    watches = []
    monkeypatch.setattr(Watch, "_send_bookmark", lambda watch: watches.append(watch))
    assert (await restart(world, 30))[1] == {outcome: 1} and len(watches) == tries


# Faulty disks


def claim_with_a_short_disk(world, policy="Delete"):
    world.set_class("short", policy=policy, pool="short")
    world.deploy(Mode.SINGLE)
    world.backends[0].short_pools.add("short")
    return world.create_claim("short")


async def first_warning(world):
    await world.within(10, lambda: messages(world, "ProvisioningFailed"), "test", "no Warning")
    return messages(world, "ProvisioningFailed")[0]


@pytest.mark.parametrize(("policy", "words"), [("Delete", "disk-1 was deleted again"), ("Retain", "It is kept")])
@simulated
async def test_a_disk_that_is_too_small_gets_no_volume_and_its_fate_is_told(world, policy, words):
    claim_with_a_short_disk(world, policy)
    assert words in await first_warning(world) and not policies(world)


@simulated
async def test_a_claim_that_waits_is_evidence_enough_to_delete_its_faulty_disk(world):
    world.forbidden.add("events")
    claim_with_a_short_disk(world)
    world.before_write["leases"] = lambda: asyncio.get_running_loop().call_later(0.05, world.store.compact)
    assert "was deleted again" in await first_warning(world)


@simulated
async def test_a_claim_that_only_a_late_cache_shows_waiting_is_no_such_evidence(world):
    claim = claim_with_a_short_disk(world)
    world.backends[0].mute_pools.add("short")
    await asyncio.sleep(1.5)
    world.late_watches |= {CLAIMS, VOLUMES}
    other_sidecar.serve(world, claim)
    await owners.keep_by_hand(world, claim)
    answer_again(world)
    await asyncio.sleep(40)
    assert any("It is kept" in each for each in messages(world, "ProvisioningFailed"))


@simulated
async def test_a_disk_that_is_too_small_stays_if_a_released_volume_names_it(world):
    claim = claim_with_a_short_disk(world)
    world.backends[0].mute_pools.add("short")
    await asyncio.sleep(1.5)
    rescued = give_the_disk_another_volume(world, claim)
    world.delete_claim(rescued)
    await asyncio.sleep(3)
    answer_again(world)
    await asyncio.sleep(10)
    assert any(f"The PV {volume_name(rescued)} refers to it" in each for each in messages(world, "ProvisioningFailed"))


@simulated
async def test_a_disk_whose_deletion_has_begun_is_not_asked_for_again_until_it_is_gone(world):
    claim = claim_with_a_short_disk(world)
    fail_deletions(world.backends[0])
    calls = record_calls(world.backends[0])
    assert "is of no use" in await first_warning(world)
    await asyncio.sleep(10)
    assert calls[0] == CREATE and set(calls[1:]) == {DELETE} and len(calls) > 2

    del world.backends[0].receive
    world.backends[0].short_pools.clear()
    await world.expect_served(claim, 40)
    assert world.disks_of(claim)[0].id == "disk-2"


# A claim moves on to another node


async def claim_that_moved(world, *, policy="Delete", id_is_name=True):
    """The node a-1 has made a disk, and has crashed. The claim is then moved to b-1."""
    world.set_class("either", policy=policy)
    world.deploy(Mode.PER_NODE)
    for backend in world.backends:
        backend.id_is_name = id_is_name
    claim = await unanswered_claim(world, "either", node="a-1")
    world.kill_all()
    answer_again(world)
    move(world, claim, "b-1")
    return claim


def start_only_the_second_node(world):
    world.add_pod(world.pods.pop())


@simulated
async def test_a_node_sends_no_call_while_another_node_is_about_to_serve_the_claim(world):
    await claim_that_moved(world, id_is_name=False)
    world.backends[1].broken_pools[None] = "ABORTED"
    assert await restart(world) == ([], {})


@simulated
async def test_a_node_deletes_its_disk_beside_one_with_another_id_and_needs_no_other_evidence(world):
    claim = await claim_that_moved(world, id_is_name=False)
    await forget_all_evidence(world, claim)
    assert await restart(world, 20) == ([CREATE, DELETE], {"cleaned_up": 1})
    assert [disk.id for disk in world.disks_of(claim)] == ["b-1"]


@simulated
async def test_a_nodes_retained_disk_gets_a_volume_beside_the_claims(world):
    await claim_that_moved(world, policy="Retain", id_is_name=False)
    assert (await restart(world, 20))[1] == {"written": 1}
    assert policies(world) == ["Retain", "Retain"]


@pytest.mark.parametrize("history_is_kept", [True, False])
@simulated
async def test_a_node_deletes_its_disk_of_the_same_id_once_the_other_nodes_volume_is_deleted(world, history_is_kept):
    claim = await claim_that_moved(world)
    assert await restart(world, 20) == ([], {})
    if not history_is_kept:
        world.store.compact()
    world.delete_claim(claim)
    await asyncio.sleep(70)
    assert not world.disks_of(claim) and not world.judge.stored_entries()


@simulated
async def test_a_node_keeps_its_disk_of_the_same_id_if_the_other_nodes_volume_was_retained(world):
    claim = await claim_that_moved(world)
    await restart(world, 20)
    owners.set_retain(world, claim)
    await asyncio.sleep(70)
    world.delete_claim(claim)
    world.store.delete(VOLUMES, volume_name(claim))
    await asyncio.sleep(70)
    assert len(world.disks_of(claim)) == 2 and policies(world) == ["Retain"]


@pytest.mark.parametrize(("policy", "outcome"), [("Delete", "cleaned_up"), ("Retain", "retained")])
@simulated
async def test_another_nodes_volume_in_the_history_counts_only_if_it_was_retained(world, policy, outcome):
    claim = await claim_that_moved(world)
    world.judge.may_retain.add(volume_name(claim))
    start_only_the_second_node(world)
    await world.expect_bound(claim)
    if policy == "Retain":
        await owners.keep_with_retain(world, claim)
    world.delete_claim(claim)
    await asyncio.sleep(20)
    world.kill_all()
    assert (await restart(world))[1] == {outcome: 1}


async def served_by_the_second_node(world):
    """Its disk has an id of its own, and the first node has not run since its call."""
    claim = await claim_that_moved(world, id_is_name=False)
    start_only_the_second_node(world)
    await world.expect_bound(claim)
    await asyncio.sleep(2)
    world.kill_all()
    return claim


@simulated
async def test_a_node_waits_while_the_claim_is_bound_to_a_volume_that_is_away(world):
    owners.remove_volume(world, await served_by_the_second_node(world))
    assert await restart(world) == ([], {})
    assert world.judge.stored_entries()


@pytest.mark.parametrize(("is_the_claims", "outcome"), [(True, "cleaned_up"), (False, "retained")])
@simulated
async def test_another_nodes_volume_is_evidence_only_if_it_is_the_claims(world, is_the_claims, outcome):
    claim = await served_by_the_second_node(world)
    if not is_the_claims:
        world.store.patch(VOLUMES, volume_name(claim), {"spec": {"claimRef": {"uid": "another"}}})
    await forget_all_evidence(world, claim)
    assert (await restart(world))[1] == {outcome: 1}


@simulated
async def test_a_node_keeps_a_disk_that_turns_out_to_have_the_other_ones_id(world):
    claim = await served_by_the_second_node(world)
    ours, theirs = world.disks_of(claim)
    world.backends[0].disks[ours.name] = ours._replace(id=theirs.id)
    assert await restart(world) == ([CREATE], {})
