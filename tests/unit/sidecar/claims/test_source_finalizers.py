"""When a snapshot or a claim that is being copied has the sidecar's finalizer, and when it loses it."""

import asyncio

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT
from tests.simulation.controllers import CLAIMS, SNAPSHOTS, VOLUMES, volume_name
from tests.simulation.scenarios import messages, record_calls, refuse_writes, script, simulated
from tests.simulation.world import Mode

each_kind = pytest.mark.parametrize("kind", [SNAPSHOT, CLAIM])


async def new_source(world, kind):
    return world.create_snapshot() if kind == SNAPSHOT else await world.bound_claim(node="a-1")


def plural_of(source):
    return f"{source['kind'].lower()}s"


def finalizers(world, source):
    return world.store.get(plural_of(source), source["metadata"]["name"], APPS)["metadata"].get("finalizers", [])


def set_finalizers(world, source, *names):
    world.store.patch(plural_of(source), source["metadata"]["name"], {"metadata": {"finalizers": list(names)}}, APPS)


def finalizers_at_each_call(world, source):
    seen, receive = [], world.backends[0].receive

    def recording(method, request):
        seen.append(finalizers(world, source))
        return receive(method, request)

    world.backends[0].receive = recording
    return seen


@each_kind
@pytest.mark.parametrize("first_try_fails", [False, True])
@simulated
async def test_a_source_is_protected_from_before_the_call_until_its_copy_has_a_volume(world, kind, first_try_fails):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    set_finalizers(world, source, "example.com/other")
    seen = finalizers_at_each_call(world, source)
    if first_try_fails:
        world.forbidden.add("volumesnapshotcontents" if kind == SNAPSHOT else VOLUMES)
    copy = world.create_claim(source=source)
    await asyncio.sleep(5)
    assert bool(messages(world, "ProvisioningFailed", copy)) == first_try_fails
    world.forbidden.clear()
    world.late_watches.add(CLAIMS)
    await world.expect_served(copy, 10)
    world.late_watches.clear()
    await asyncio.sleep(5)
    assert seen == [["example.com/other", FINALIZERS[kind]]]
    assert finalizers(world, source) == ["example.com/other"]


@each_kind
@simulated
async def test_a_source_stays_protected_until_the_last_of_its_waiting_copies_goes(world, kind):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    script(world.backends[0], (False, "INVALID_ARGUMENT"))
    copies = [world.create_claim(source=source) for _ in range(2)]
    for copy in copies:
        await asyncio.sleep(5)
        assert finalizers(world, source) == [FINALIZERS[kind]] and not world.judge.stored_entries()
        world.delete_claim(copy)
    await asyncio.sleep(1)
    assert not finalizers(world, source)


@each_kind
@simulated
async def test_a_copy_that_is_being_deleted_holds_its_source_no_longer(world, kind):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    script(world.backends[0], (False, "INVALID_ARGUMENT"))
    copy = world.create_claim(source=source)
    set_finalizers(world, copy, "kubernetes.io/pvc-protection")
    await asyncio.sleep(5)
    assert finalizers(world, source)
    world.delete_claim(copy)
    await asyncio.sleep(1)
    assert not finalizers(world, source)


@each_kind
@simulated
async def test_a_source_outlasts_its_deleted_copy_and_a_restart_while_the_call_is_open(world, kind):
    world.deploy(Mode.SINGLE, "--retry-interval-max=2s")
    source = await new_source(world, kind)
    _, steps = script(world.backends[0], (True, "ABORTED"))
    copy = world.create_claim(source=source)
    await asyncio.sleep(3)
    world.delete_claim(copy)
    await asyncio.sleep(3)
    world.kill_all()
    world.start()
    await asyncio.sleep(5)
    assert finalizers(world, source) == [FINALIZERS[kind]]
    steps.clear()
    await asyncio.sleep(15)
    assert not finalizers(world, source) and not world.disks_of(copy)


@each_kind
@simulated
async def test_a_finalizer_that_a_crash_has_left_is_taken_off_though_another_source_is_being_copied(world, kind):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    script(world.backends[0], (False, "ABORTED"))
    world.create_claim(source=world.create_snapshot())
    await asyncio.sleep(2)
    world.kill_all()
    set_finalizers(world, source, FINALIZERS[kind])
    world.start()
    await asyncio.sleep(5)
    assert not finalizers(world, source)


@pytest.mark.parametrize(
    ("change", "is_released"),
    [
        ({"spec": {"driver": "other.example.com"}}, False),
        ({"metadata": {"labels": {"snapshot.storage.kubernetes.io/managed-by": "c-1"}}}, False),
        ({"metadata": {"labels": {"snapshot.storage.kubernetes.io/managed-by": "a-1"}}}, True),
        ({}, True),
        (None, True),
    ],
)
@simulated
async def test_a_snapshot_is_released_by_its_own_driver_and_node_or_by_any_once_its_content_is_gone(
    world, change, is_released
):
    snapshot = world.create_snapshot()
    set_finalizers(world, snapshot, FINALIZERS[SNAPSHOT])
    if change is None:
        world.store.delete("volumesnapshotcontents", snapshot["metadata"]["name"])
    else:
        world.store.patch("volumesnapshotcontents", snapshot["metadata"]["name"], change)
    world.deploy(Mode.PER_NODE)
    await asyncio.sleep(5)
    assert bool(finalizers(world, snapshot)) != is_released


@pytest.mark.parametrize(("phase", "is_released"), [("Bound", False), ("Lost", True)])
@simulated
async def test_another_drivers_claim_is_released_only_once_it_has_lost_its_volume(world, phase, is_released):
    source = world.store.create(CLAIMS, objects.claim("theirs", "other", volumeName="their-volume"), APPS)
    world.store.set_phase(CLAIMS, "theirs", phase, APPS)
    set_finalizers(world, source, FINALIZERS[CLAIM])
    world.deploy(Mode.SINGLE)
    await asyncio.sleep(5)
    assert bool(finalizers(world, source)) != is_released


@each_kind
@pytest.mark.parametrize("others", [[], ["example.com/other"]])
@simulated
async def test_a_source_that_is_deleted_just_before_its_protection_is_not_copied(world, kind, others):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    set_finalizers(world, source, *others)
    calls = record_calls(world.backends[0])
    world.before_write[plural_of(source)] = lambda: world.delete_source(source)
    copy = world.create_claim(source=source)
    await asyncio.sleep(5)
    assert "CreateVolume" not in calls and messages(world, "ProvisioningFailed", copy)


@pytest.mark.parametrize(("others", "words"), [([], "has just been deleted"), (["example.com/x"], "is being deleted")])
@simulated
async def test_a_snapshot_that_is_deleted_just_after_it_was_read_is_not_restored(world, others, words):
    world.deploy(Mode.SINGLE)
    snapshot, calls = world.create_snapshot(), record_calls(world.backends[0])
    set_finalizers(world, snapshot, *others)
    world.before_read["volumesnapshotcontents"] = lambda: world.delete_source(snapshot)
    copy = world.create_claim(source=snapshot)
    await asyncio.sleep(5)
    assert not calls and f"{words}. Copy another." in messages(world, "ProvisioningFailed", copy)[0]


@pytest.mark.parametrize(("kind", "plural", "is_copied"), [(SNAPSHOT, SNAPSHOTS, True), (CLAIM, CLAIMS, False)])
@simulated
async def test_only_a_snapshot_is_copied_without_the_permission_to_protect_it(world, kind, plural, is_copied):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, kind)
    copy = world.create_claim(source=source)
    refuse_writes(world, plural, 403)
    await asyncio.sleep(5)
    assert bool(world.disks_of(copy)) == is_copied


@simulated
async def test_a_release_that_is_refused_is_tried_again(world):
    world.deploy(Mode.SINGLE)
    source = await new_source(world, CLAIM)
    set_finalizers(world, source, FINALIZERS[CLAIM])
    refuse_writes(world, CLAIMS, 403)
    await asyncio.sleep(2)
    assert finalizers(world, source)
    world.store.admission.clear()
    await asyncio.sleep(5)
    assert not finalizers(world, source)


@simulated
async def test_a_copy_that_begins_during_a_release_protects_its_source_again(world):
    def create_copy():
        source = {"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT, "name": snapshot["metadata"]["name"]}
        world.store.create(CLAIMS, objects.claim("copy", "good", node="a-1", driver=DRIVER, dataSource=source), APPS)
        world.odds.request_slow = 1
        asyncio.get_running_loop().call_soon(setattr, world.odds, "request_slow", 0)

    snapshot = world.create_snapshot()
    set_finalizers(world, snapshot, FINALIZERS[SNAPSHOT])
    world.before_write[SNAPSHOTS] = create_copy
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, "ABORTED"))
    await asyncio.sleep(25)
    assert world.judge.stored_entries() and finalizers(world, snapshot) == [FINALIZERS[SNAPSHOT]]


@each_kind
@simulated
async def test_a_source_that_is_protected_for_one_copy_serves_another_even_once_it_is_deleted(world, kind):
    world.set_class("stuck", pool="stuck")
    world.deploy(Mode.SINGLE)
    world.break_pool("stuck", "ABORTED")
    source = await new_source(world, kind)
    world.create_claim("stuck", source=source)
    await asyncio.sleep(2)
    world.delete_source(source)
    await world.bound_claim(source=source)
    await asyncio.sleep(2)
    assert finalizers(world, source) == [FINALIZERS[kind]]


@simulated
async def test_a_source_is_released_when_somebody_else_gives_its_copy_a_volume(world):
    world.store.watchers[VOLUMES].clear()  # The copy is not bound yet.
    world.deploy(Mode.SINGLE)
    script(world.backends[0], (False, "INVALID_ARGUMENT"))
    snapshot = world.create_snapshot()
    copy = world.create_claim(source=snapshot)
    await asyncio.sleep(5)
    assert finalizers(world, snapshot)
    spec = {"claimRef": copy["metadata"], "csi": {"driver": DRIVER, "volumeHandle": "theirs"}}
    world.store.create(VOLUMES, objects.named("PersistentVolume", volume_name(copy), spec=spec))
    await asyncio.sleep(1)
    assert not finalizers(world, snapshot)


@simulated
async def test_snapshots_are_swept_again_and_again(world):
    world.deploy(Mode.SINGLE, "--snapshot-orphan-sweep-interval=30s")
    await asyncio.sleep(5)
    snapshot = world.create_snapshot()
    set_finalizers(world, snapshot, FINALIZERS[SNAPSHOT])
    await asyncio.sleep(30)
    assert not finalizers(world, snapshot)
