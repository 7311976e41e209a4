"""Deletion's reports, which take minutes to appear, on the simulation's clock."""

import asyncio

from prometheus_client import REGISTRY

from tests.simulation.controllers import VOLUMES, volume_name
from tests.simulation.history import play
from tests.simulation.world import Mode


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
