"""Pages that an earlier release wrote, or that come back from a backup."""

import asyncio
import json

import pytest

from provisioner.devcluster.objects import CSI
from provisioner.sidecar.journal.format import ENTRY, PAGE_UID
from tests.simulation import leases, owners
from tests.simulation.plots.steps import HOUR, answer_again, unanswered_claim
from tests.simulation.scenarios import simulated
from tests.simulation.world import Mode


def write_back(world, page, annotations):
    world.store.patch("leases", page["metadata"]["name"], {"metadata": {"annotations": annotations}}, CSI)


def strip_what_the_first_format_lacked(world):
    for page in leases.pages(world):
        entries = {key: json.loads(text) for key, text in page["metadata"]["annotations"].items() if ENTRY in key}
        for entry in entries.values():
            entry.pop("marked", None)
            del entry["volumesVersion"]
        write_back(world, page, {key: json.dumps(entry) for key, entry in entries.items()} | {PAGE_UID: None})


def forget_traces(world):
    world.store.compact()
    for event in world.store.all("events"):
        world.store.delete("events", event["metadata"]["name"], event["metadata"]["namespace"])


@pytest.mark.parametrize("history_is_lost", [False, True])
@simulated
async def test_an_entry_from_before_the_mark_deletes_its_disk_only_while_the_history_lasts(world, history_is_lost):
    world.deploy(Mode.ELECTED)
    claim = await unanswered_claim(world)
    world.kill_all()
    strip_what_the_first_format_lacked(world)
    world.delete_claim(claim)
    if history_is_lost:
        forget_traces(world)
        world.judge.may_retain.add(f"pvc-{claim['metadata']['uid']}")
    answer_again(world)
    world.start()
    await world.settle()
    assert bool(world.disks_of(claim)) is history_is_lost


@simulated
async def test_an_old_entry_that_is_written_back_under_a_running_leader_deletes_no_kept_disk(world):
    world.deploy(Mode.ELECTED)
    claim = await unanswered_claim(world)
    backup = leases.pages(world)
    answer_again(world)
    await world.expect_bound(claim)
    await owners.keep_with_retain(world, claim)
    await asyncio.sleep(2 * HOUR)
    world.kill_all()
    world.start()
    await asyncio.sleep(200)
    forget_traces(world)
    for page in backup:
        write_back(world, page, page["metadata"]["annotations"])
    await asyncio.sleep(300)
    assert world.disks_of(claim)
    assert world.volume_of(claim)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
