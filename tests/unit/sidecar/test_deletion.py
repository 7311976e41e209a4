"""What happens to released PVs over minutes, with the real sidecar on the simulation's clock."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI
from provisioner.kube.transport import Reply
from provisioner.volumes.pv import DELETION_SECRET, FINALIZER
from tests.simulation import other_sidecar, owners
from tests.simulation.channel import Health
from tests.simulation.controllers import CLAIMS, VOLUMES, volume_name
from tests.simulation.history import play
from tests.simulation.network import Network
from tests.simulation.scenarios import fail_deletions, messages, metric, record_calls, refuse_writes, simulated
from tests.simulation.world import Mode, World


def waiting(reason):
    return REGISTRY.get_sample_value("csi_provisioner_volumes_waiting", {"reason": reason})


def counted(name, class_name):
    return REGISTRY.get_sample_value(f"controller_persistentvolume_{name}_total", {"class": class_name}) or 0


def warnings(world):
    return [event for event in world.events if "VolumeFailedDelete" in event]


async def released_volume(world, *, attached=False):
    world.deploy(Mode.SINGLE)
    claim = world.create_claim()
    await world.expect_served(claim, 5)
    if attached:
        world.attach(claim)
    await asyncio.sleep(5)
    world.delete_claim(claim)
    return claim


def test_a_stale_attachment_is_named_in_a_warning_and_counted_after_three_minutes(caplog):
    async def plot(world):
        failures = counted("delete_failed", "good")
        claim = await released_volume(world, attached=True)
        await asyncio.sleep(170)
        assert waiting("attached") == 1
        assert not warnings(world) and counted("delete_failed", "good") == failures

        await asyncio.sleep(90)
        [warning] = warnings(world)
        assert f"VolumeAttachment {volume_name(claim)}" in warning and "VolumeAttachment" in caplog.text
        assert counted("delete_failed", "good") == failures + 2
        age = REGISTRY.get_sample_value("csi_provisioner_volumes_waiting_oldest_age_seconds", {"reason": "attached"})
        assert 255 < age < 260

        world.store.delete("volumeattachments", volume_name(claim))
        await asyncio.sleep(3)
        assert not world.volume_of(claim) and waiting("attached") == 0

    assert play(plot) is None


def test_without_permission_for_attachments_volumes_are_made_but_not_deleted():
    async def plot(world):
        world.forbidden.add("volumeattachments")
        await released_volume(world)
        await asyncio.sleep(60)
        assert "No permission to list volumeattachments" in warnings(world)[0]
        assert world.backends[0].disks and waiting("api_error") == 1

        world.forbidden.clear()
        await world.settle()
        assert not world.backends[0].disks

    assert play(plot) is None


def test_a_class_name_that_only_a_volume_has_is_no_metric_label():
    async def plot(world):
        deleted = counted("delete", "")
        claim = await released_volume(world)
        world.store.patch(VOLUMES, volume_name(claim), {"spec": {"storageClassName": "made-up"}})
        await world.settle()
        assert counted("delete", "made-up") == 0 and counted("delete", "") == deleted + 1

    assert play(plot) is None


async def served_claim(world, class_name="good"):
    """Its entry has left the journal by the time it is returned."""
    world.deploy(Mode.SINGLE)
    claim = await world.bound_claim(class_name)
    await asyncio.sleep(2)
    return claim


def patch_volume(world, claim, **patch):
    world.store.patch(VOLUMES, volume_name(claim), patch)


def release(world, claim):
    world.delete_claim(claim)
    world.store.set_phase(VOLUMES, volume_name(claim), "Released")


def finalizers(world, claim):
    return world.volume_of(claim)["metadata"].get("finalizers", [])


@simulated
async def test_a_deletion_is_counted_and_timed_under_its_class(world):
    seconds = "controller_persistentvolume_delete_duration_seconds_sum"
    claim = await served_claim(world)
    deleted, spent = counted("delete", "good"), metric(seconds, **{"class": "good"})
    release(world, claim)
    await asyncio.sleep(0.001)
    assert waiting("queued") == 1
    await asyncio.sleep(2)
    assert not world.volume_of(claim) and not world.backends[0].disks and waiting("queued") == 0
    assert counted("delete", "good") == deleted + 1
    assert 0 < metric(seconds, **{"class": "good"}) - spent < 2


@simulated
async def test_the_finalizer_follows_the_policy_and_leaves_other_finalizers_alone(world):
    claim = await served_claim(world)
    patch_volume(world, claim, metadata={"finalizers": ["example.com/theirs", FINALIZER]})
    for policy, expected in (("Retain", {"example.com/theirs"}), ("Delete", {"example.com/theirs", FINALIZER})):
        patch_volume(world, claim, spec={"persistentVolumeReclaimPolicy": policy})
        await asyncio.sleep(1)
        assert set(finalizers(world, claim)) == expected


@simulated
async def test_a_late_cache_does_not_take_the_finalizer_off_a_volume_that_is_to_be_deleted_again(world):
    claim = await served_claim(world)
    world.before_write[VOLUMES] = lambda: patch_volume(world, claim, spec={"persistentVolumeReclaimPolicy": "Delete"})
    owners.set_retain(world, claim)
    await asyncio.sleep(0.0001)
    world.late_watches.add(VOLUMES)
    await asyncio.sleep(5)
    assert not world.before_write and finalizers(world, claim) == [FINALIZER]


@simulated
async def test_a_disk_stays_while_its_entry_cannot_be_removed(world):
    world.deploy(Mode.SINGLE)
    world.before_write[VOLUMES] = lambda: refuse_writes(world, "leases", 503)
    claim = await world.bound_claim()
    release(world, claim)
    await asyncio.sleep(15)
    assert world.backends[0].disks and waiting("journal") == 1
    assert "removed from the journal" in messages(world, "VolumeFailedDelete")[0]
    world.store.admission.clear()
    await world.settle()


@pytest.mark.parametrize(("policy", "goes"), [("Delete", True), ("Retain", False)])
@simulated
async def test_where_pages_are_refused_a_disk_is_deleted_but_a_kept_volume_holds_its_finalizer(world, policy, goes):
    world.deploy(Mode.SINGLE)
    world.before_write[VOLUMES] = lambda: refuse_writes(world, "leases", 403)
    claim = await world.bound_claim()
    patch_volume(world, claim, spec={"persistentVolumeReclaimPolicy": policy})
    release(world, claim)
    await asyncio.sleep(40)
    assert not world.volume_of(claim) if goes else finalizers(world, claim) == [FINALIZER]


@simulated
async def test_a_failing_driver_is_asked_with_a_back_off_that_changes_to_the_volume_do_not_shorten(world):
    claim = await served_claim(world)
    requests = fail_deletions(world.backends[0])
    release(world, claim)
    await asyncio.sleep(20)
    world.store.delete(VOLUMES, volume_name(claim))
    await asyncio.sleep(5)
    assert len(requests) == 5 and waiting("driver_error") == 1
    assert "scripted" in messages(world, "VolumeFailedDelete")[0]


@simulated
async def test_a_disk_is_deleted_once_though_its_volume_cannot_be_removed_at_first(world):
    claim = await served_claim(world)
    calls = record_calls(world.backends[0])
    release(world, claim)
    while not calls:
        await asyncio.sleep(0.001)
    world.forbidden.add(VOLUMES)
    await asyncio.sleep(5)
    assert world.volume_of(claim) and waiting("api_error") == 1
    world.forbidden.clear()
    await asyncio.sleep(10)
    assert not world.volume_of(claim) and calls == ["DeleteVolume"]


def write_second_volume(world, claim):
    rescued = world.store.create(CLAIMS, objects.claim("rescued", "good"), APPS)
    other_sidecar.write_volume(world, rescued, *world.disks_of(claim), "Retain")
    return volume_name(rescued)


@pytest.mark.parametrize("watch_is_late", [False, True])
@simulated
async def test_a_disk_that_another_volume_names_is_refused(world, watch_is_late):
    claim = await served_claim(world)
    release(world, claim)
    await asyncio.sleep(0.0001)
    if watch_is_late:
        world.late_watches.add(VOLUMES)
    other = write_second_volume(world, claim)
    await asyncio.sleep(10)
    assert waiting("refused") == 1 and other in messages(world, "VolumeFailedDelete")[0]


@simulated
async def test_a_detach_is_announced_once_and_its_volume_goes_at_once(world):
    claim = await released_volume(world, attached=True)
    await asyncio.sleep(200)
    assert len(messages(world, "WaitingForDetach")) == 1
    assert len([event for event in world.events if "as soon as it is detached" in event]) == 1
    world.store.delete("volumeattachments", volume_name(claim))
    await asyncio.sleep(2)
    assert not world.volume_of(claim)


@simulated
async def test_a_volume_goes_after_a_detach_that_the_watch_has_never_shown(world):
    claim = await served_claim(world)
    world.late_watches.add("volumeattachments")
    world.attach(claim)
    release(world, claim)
    await asyncio.sleep(2)
    assert waiting("attached") == 1
    world.store.delete("volumeattachments", volume_name(claim))
    await asyncio.sleep(5)
    assert not world.volume_of(claim)


@simulated
async def test_a_detach_makes_earlier_evidence_count_for_nothing(world):
    """The deletion of another volume has just listed the attachments, when that one was still there."""
    claim = await released_volume(world, attached=True)
    other = await world.bound_claim()
    await asyncio.sleep(2)
    release(world, other)
    await asyncio.sleep(2)
    world.store.delete("volumeattachments", volume_name(claim))
    calls = record_calls(world.backends[0])
    await asyncio.sleep(0.5)
    assert calls == ["DeleteVolume"]


@pytest.mark.parametrize("news", ["Retain", "attachment"])
@simulated
async def test_the_decision_is_made_again_after_a_wait_for_the_driver(world, news):
    claim = await served_claim(world)
    world.pods[0].set_driver(Health.DEAD)
    release(world, claim)
    await asyncio.sleep(3)
    world.late_watches |= {VOLUMES, "volumeattachments"}
    if news == "Retain":
        owners.set_retain(world, claim)
    else:
        world.attach(claim)
    world.pods[0].set_driver(Health.WELL)
    await asyncio.sleep(10)
    assert world.disks_of(claim) and world.volume_of(claim) and not warnings(world)


@pytest.mark.parametrize("reads", ["secrets", "storageclasses"])
@simulated
async def test_the_decision_is_made_again_after_the_secret_or_the_class_is_read(world, reads):
    world.set_locked_class()
    claim = await served_claim(world, "locked" if reads == "secrets" else "good")
    if reads == "storageclasses":
        patch_volume(world, claim, metadata={"annotations": {f"{DELETION_SECRET}name": None}})
        world.store.delete("storageclasses", "good")
    world.before_read[reads] = lambda: owners.set_retain(world, claim)
    release(world, claim)
    await asyncio.sleep(5)
    assert not world.before_read and world.disks_of(claim) and world.volume_of(claim)


def without_annotations(world, claim):
    patch_volume(world, claim, metadata={"annotations": {f"{DELETION_SECRET}name": None}})


def with_an_empty_annotation(world, claim):
    patch_volume(world, claim, metadata={"annotations": {f"{DELETION_SECRET}namespace": ""}})


def without_its_class(world, _):
    world.store.delete("storageclasses", "locked")


def without_a_secret_in_its_class(world, _):
    world.set_class("locked")


def without_its_secret(world, _):
    world.store.delete("secrets", "storage-login", CSI)


def without_permission_for_classes(world, _):
    world.forbidden.add("storageclasses")


@pytest.mark.parametrize(
    ("changes", "has_secret"),
    [
        ([without_its_class], True),
        ([without_annotations], True),
        ([with_an_empty_annotation], False),
        ([without_its_secret], False),
        ([without_annotations, without_its_class], False),
        ([without_annotations, without_its_class, without_permission_for_classes], False),
        ([without_annotations, without_a_secret_in_its_class], False),
    ],
)
@simulated
async def test_the_secret_comes_from_the_volume_or_else_its_class_and_its_lack_stops_nothing(
    world, caplog, changes, has_secret
):
    world.set_locked_class()
    claim = await served_claim(world, "locked")
    for change in changes:
        change(world, claim)
    requests = fail_deletions(world.backends[0])
    release(world, claim)
    await asyncio.sleep(0.5)
    assert [bool(request.secrets) for request in requests] == [has_secret]
    assert ("without secrets" in caplog.text) == (without_its_secret in changes)


@pytest.mark.parametrize("moment", ["first look", "second look"])
@simulated
async def test_a_volume_that_was_retained_for_a_moment_is_deleted_though_the_watch_shows_no_change(world, moment):
    def set_policy(policy):
        world.late_watches.add(VOLUMES)
        patch_volume(world, claim, spec={"persistentVolumeReclaimPolicy": policy})

    world.set_locked_class()
    claim = await served_claim(world, "locked")
    world.before_read[VOLUMES if moment == "first look" else "secrets"] = lambda: set_policy("Retain")
    release(world, claim)
    await asyncio.sleep(5)
    assert world.disks_of(claim)
    set_policy("Delete")
    await asyncio.sleep(20)
    assert not world.disks_of(claim)


@simulated
async def test_a_volume_that_somebody_removes_at_the_last_moment_keeps_its_disk(world):
    def remove():
        world.late_watches.add(VOLUMES)
        owners.remove_volume(world, claim)

    claim = await served_claim(world)
    world.before_read[VOLUMES] = remove
    release(world, claim)
    await asyncio.sleep(5)
    assert world.disks_of(claim) and not world.volume_of(claim)


@simulated
async def test_a_deleted_volume_is_not_looked_at_again_however_late_the_watch_is(world):
    claim = await served_claim(world)
    world.before_read[VOLUMES] = lambda: world.late_watches.add(VOLUMES)
    release(world, claim)
    while world.volume_of(claim):
        await asyncio.sleep(0.05)
    world.before_read[VOLUMES] = lambda: None
    await asyncio.sleep(10)
    assert VOLUMES in world.before_read


@simulated
async def test_the_end_of_another_drivers_attachment_concerns_no_volume(world):
    claim = await served_claim(world)
    world.attach({"metadata": {"uid": "of-another-driver"}})
    await asyncio.sleep(1)
    world.store.delete("volumeattachments", "pvc-of-another-driver")
    await asyncio.sleep(1)
    assert world.disks_of(claim)


@simulated
async def test_the_deletion_of_a_csi_volume_is_not_counted_as_migrated(world, monkeypatch):
    claim = await served_claim(world)
    options, usual = [], Driver.call

    def call(*args, **kwargs):
        options.append(kwargs)
        return usual(*args, **kwargs)

    monkeypatch.setattr(Driver, "call", call)
    release(world, claim)
    await asyncio.sleep(2)
    assert options == [{"migrated": False}]


def while_the_volume_is_read(monkeypatch, happening, *, after_the_answer=False):
    """The next read of one PV takes a second, and `happening` comes at its start. Returns what is yet to happen."""
    exchange, left = Network.exchange, [happening]

    async def slow(network, request, authorization):
        if not (left and request.method == "GET" and f"/{VOLUMES}/" in request.target):
            return await exchange(network, request, authorization)
        reply = await exchange(network, request, authorization) if after_the_answer else None
        left.pop()()
        await asyncio.sleep(1)
        return reply or await exchange(network, request, authorization)

    monkeypatch.setattr(Network, "exchange", slow)
    return left


@pytest.mark.parametrize("news", [write_second_volume, World.attach])
@simulated
async def test_what_the_watches_bring_during_the_last_read_still_saves_the_disk(world, monkeypatch, news):
    claim = await served_claim(world)
    left = while_the_volume_is_read(monkeypatch, lambda: news(world, claim))
    release(world, claim)
    await asyncio.sleep(5)
    assert not left and world.disks_of(claim) and world.volume_of(claim)


def replace_volume(world, claim):
    """Another released PV takes the name, and the watch does not show it."""
    world.late_watches.add(VOLUMES)
    new = world.volume_of(claim)
    patch_volume(world, claim, metadata={"finalizers": None})
    world.store.delete(VOLUMES, volume_name(claim))
    world.store.tables[VOLUMES]["", volume_name(claim)] = new | {"metadata": new["metadata"] | {"uid": "another"}}


@simulated
async def test_a_decision_about_one_volume_does_not_hold_for_another_of_its_name(world, monkeypatch):
    claim = await served_claim(world)
    left = while_the_volume_is_read(monkeypatch, lambda: replace_volume(world, claim))
    calls = record_calls(world.backends[0])
    release(world, claim)
    await asyncio.sleep(5)
    assert not left and not calls


@simulated
async def test_evidence_about_one_disk_does_not_hold_for_another(world, monkeypatch):
    def point_elsewhere():
        world.late_watches.add(VOLUMES)
        patch_volume(world, claim, spec={"csi": {"volumeHandle": "another"}})

    claim = await served_claim(world)
    left = while_the_volume_is_read(monkeypatch, point_elsewhere)
    calls = record_calls(world.backends[0])
    release(world, claim)
    await asyncio.sleep(5)
    assert not left and not calls


@simulated
async def test_a_volume_that_takes_the_name_during_the_call_is_left_alone(world):
    claim = await served_claim(world)
    calls = record_calls(world.backends[0])
    release(world, claim)
    while not calls:
        await asyncio.sleep(0.001)
    replace_volume(world, claim)
    await asyncio.sleep(5)
    assert finalizers(world, claim) == [FINALIZER] and "deletionTimestamp" not in world.volume_of(claim)["metadata"]


@simulated
async def test_each_try_needs_evidence_that_is_newer_than_the_last_try(world):
    claim = await served_claim(world)
    requests = fail_deletions(world.backends[0])
    release(world, claim)
    await asyncio.sleep(0.5)
    world.late_watches.add("volumeattachments")
    world.attach(claim)
    await asyncio.sleep(5)
    assert len(requests) == 1 and waiting("attached") == 1


@simulated
async def test_the_secret_is_taken_out_of_the_drivers_error(world):
    def quote_the_secret(method, request):
        reply = asyncio.get_running_loop().create_future()
        reply.set_result(CallFailed(method, "INTERNAL", f"wrong password {request.secrets['password']}"))
        return reply

    world.set_locked_class()
    claim = await served_claim(world, "locked")
    world.backends[0].receive = quote_the_secret
    release(world, claim)
    await asyncio.sleep(2)
    assert "wrong password [secret]" in messages(world, "VolumeFailedDelete")[0]


@pytest.mark.parametrize("reads", ["secrets", "storageclasses"])
@simulated
async def test_a_read_that_may_succeed_later_does_not_lead_to_a_call_without_the_secret(world, monkeypatch, reads):
    async def fail_the_read(network, request, authorization):
        return Reply(503, b"{}") if f"/{reads}/" in request.target else await exchange(network, request, authorization)

    world.set_locked_class()
    claim = await served_claim(world, "locked")
    if reads == "storageclasses":
        without_annotations(world, claim)
        without_its_class(world, claim)
    exchange = Network.exchange
    monkeypatch.setattr(Network, "exchange", fail_the_read)
    calls = record_calls(world.backends[0])
    release(world, claim)
    await asyncio.sleep(2)
    assert not calls and waiting("api_error") == 1


@simulated
async def test_a_volume_that_is_retained_between_two_tries_loses_its_finalizer_and_stops_waiting(world):
    claim = await served_claim(world)
    requests = fail_deletions(world.backends[0])
    release(world, claim)
    await asyncio.sleep(20)
    owners.set_retain(world, claim)
    await asyncio.sleep(1)
    assert requests and not finalizers(world, claim) and waiting("driver_error") == 0


@simulated
async def test_a_volume_that_goes_during_a_failing_call_does_not_count_as_waiting(world):
    def remove_and_fail(method, _):
        owners.remove_volume(world, claim)
        return asyncio.ensure_future(asyncio.sleep(1, CallFailed(method, "INTERNAL", "scripted")))

    claim = await served_claim(world)
    world.backends[0].receive = remove_and_fail
    release(world, claim)
    await asyncio.sleep(5)
    assert warnings(world) and waiting("driver_error") == 0


@simulated
async def test_a_volume_that_could_not_be_protected_is_deleted_as_soon_as_it_is_released(world):
    claim = await served_claim(world)
    patch_volume(world, claim, metadata={"finalizers": None})
    refuse_writes(world, VOLUMES, 403)
    await asyncio.sleep(20)
    assert waiting("queued") == 0
    world.store.admission.clear()
    release(world, claim)
    await asyncio.sleep(3)
    assert not world.volume_of(claim) and not world.backends[0].disks


@simulated
async def test_a_volume_that_goes_during_the_wait_for_the_driver_keeps_its_disk(world):
    claim = await served_claim(world)
    world.pods[0].set_driver(Health.DEAD)
    release(world, claim)
    await asyncio.sleep(3)
    owners.remove_volume(world, claim)
    world.pods[0].set_driver(Health.WELL)
    await asyncio.sleep(5)
    assert world.disks_of(claim)


@simulated
async def test_a_volume_that_goes_during_the_call_is_no_failure(world):
    claim = await served_claim(world)
    calls = record_calls(world.backends[0])
    release(world, claim)
    while not calls:
        await asyncio.sleep(0.001)
    owners.remove_volume(world, claim)
    await asyncio.sleep(5)
    assert not world.disks_of(claim) and not warnings(world)


@simulated
async def test_a_released_volume_that_names_no_claim_is_deleted_without_the_secret_of_its_class(world):
    world.set_locked_class()
    claim = await served_claim(world, "locked")
    without_annotations(world, claim)
    requests = fail_deletions(world.backends[0])
    release(world, claim)
    patch_volume(world, claim, spec={"claimRef": None})
    await asyncio.sleep(0.5)
    assert [bool(request.secrets) for request in requests] == [False]


@simulated
async def test_a_volume_without_a_handle_is_refused_and_the_driver_is_not_called(world):
    claim = await served_claim(world)
    calls = record_calls(world.backends[0])
    patch_volume(world, claim, spec={"csi": {"driver": "other.example.com"}})
    release(world, claim)
    await asyncio.sleep(2)
    assert not calls and "names no disk" in messages(world, "VolumeFailedDelete")[0]


@simulated
async def test_the_wait_for_a_detach_does_not_poll(world):
    await released_volume(world, attached=True)
    await asyncio.sleep(5)
    tries = metric("workqueue_adds_total", name="volumes")
    await asyncio.sleep(170)
    assert waiting("attached") == 1 and metric("workqueue_adds_total", name="volumes") == tries
