"""The journal's pages are refused, deleted, edited or forged."""

import asyncio
import json

from provisioner import metrics
from provisioner.devcluster.objects import CSI
from tests.simulation import faults, leases, owners
from tests.simulation.controllers import exists, volume_name
from tests.simulation.faults import Violation, trace
from tests.simulation.leases import limit_pages, pages
from tests.simulation.plots.steps import (
    HOUR,
    SERVED_SECONDS,
    TAKEOVER_SECONDS,
    answer_again,
    break_class,
    crash_and_delete,
    deploy_and_wait,
    maybe_forget_history,
    unanswered_claim,
    until_gone,
)
from tests.simulation.world import Mode


async def broken_class(world):
    """One class's back end is down, and its large entries fill the only page that a quota allows."""
    limit_pages(world, lambda page, is_new: is_new and pages(world))
    await deploy_and_wait(world, f"--worker-threads={world.rng.choice((2, 100))}")
    break_class(world, padding="x" * 40_000)
    stuck = [world.create_claim("broken") for _ in range(7)]
    await asyncio.sleep(world.rng.uniform(0, 30))
    if world.happens(0.5):
        for claim in stuck:
            world.delete_claim(claim)
    await world.expect_served(world.create_claim(), SERVED_SECONDS)
    world.set_class("large", padding="y" * 40_000)
    await world.expect_served(world.create_claim("large"), SERVED_SECONDS)


async def pages_are_refused(world):
    only_updates = world.happens(0.5)
    limit_pages(world, lambda page, is_new: not (is_new and only_updates))
    await deploy_and_wait(world, modes=list(Mode))
    for _ in range(2):
        claim = world.create_claim()
        await world.expect_served(claim, SERVED_SECONDS)
        world.delete_claim(claim)
        await until_gone(world, claim)


async def pages_need_a_label(world):
    limit_pages(world, lambda page, is_new: "team" not in page["metadata"]["labels"])
    await deploy_and_wait(world, "--leader-election-labels=team:storage")
    world.set_class("mute", pool="mute")
    world.backends[0].mute_pools.add("mute")
    claim = world.create_claim("mute")
    await asyncio.sleep(world.rng.uniform(1, 30))
    await crash_and_delete(world, [claim])


async def quota_and_crash(world):
    """A crash may leak only if the sidecar says that its journal is not durable."""
    limit_pages(world, lambda page, is_new: is_new and pages(world))
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    world.set_class("mute", pool="mute", padding="x" * 60_000)
    world.backends[0].mute_pools.add("mute")
    claims = [world.create_claim("mute") for _ in range(world.rng.randint(2, 5))]
    await asyncio.sleep(world.rng.uniform(1, 30))
    [durable] = metrics.JOURNAL_DURABLE.collect()[0].samples
    if not durable.value:
        world.judge.may_leak.update(map(volume_name, claims))
    await crash_and_delete(world, claims)


async def empty_pages_are_deleted(world):
    """With many zones, the entries on other pages share a list of segments that is on a page without entries."""
    world.add_zones(12)
    await deploy_and_wait(world)
    world.set_class("mute", pool="mute", padding="x" * 20_000)
    world.backends[0].mute_pools.add("mute")
    claims = [world.create_claim("mute") for _ in range(2)]
    await asyncio.sleep(world.rng.uniform(5, 60))
    for page in pages(world):
        if not any("/entry." in key for key in page["metadata"]["annotations"]):
            trace.info("An operator deletes the page %s", page["metadata"]["name"])
            world.store.delete("leases", page["metadata"]["name"], CSI)
    await asyncio.sleep(40)
    await crash_and_delete(world, claims)


async def pages_cannot_be_listed(world):
    """One Lease in the namespace that the API server cannot decrypt makes each list fail."""
    world.unlistable.add("leases")
    await deploy_and_wait(world, modes=list(Mode))
    claim = world.create_claim()
    await world.expect_served(claim, 30 + SERVED_SECONDS)
    world.delete_claim(claim)
    await until_gone(world, claim)
    world.unlistable.clear()
    await world.settle()


async def entry_holds_nonsense(world):
    """The entry can be read, but no request can hold its size."""
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    claim = await unanswered_claim(world)
    world.kill_all()
    leases.edit(world, f'"size":{1 << 30}', f'"size":{1 << 70}')
    answer_again(world)
    if world.vary(False, True):
        world.delete_claim(claim)
        claim = world.create_claim()
    world.start()
    await world.expect_served(claim, SERVED_SECONDS)
    await asyncio.sleep(10)


async def _edit_after_a_crash(world, old, new):
    world.set_locked_class()
    world.set_secret("payroll-login")
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    claim = await unanswered_claim(world, "locked")
    world.kill_all()
    leases.edit(world, old, new)
    answer_again(world)
    if world.vary(False, True):
        world.delete_claim(claim)
    world.start()
    await world.expect_served(world.create_claim(), TAKEOVER_SECONDS)
    if exists(world.store, claim["metadata"]):
        await world.expect_served(claim, TAKEOVER_SECONDS)
    await asyncio.sleep(60)


async def entry_names_another_secret(world):
    await _edit_after_a_crash(world, "storage-login", "payroll-login")


async def entry_asks_for_another_volume(world):
    old, new = world.vary(("mount-login", "payroll-login"), ('"pool":"locked"', '"pool":"payroll"'))
    await _edit_after_a_crash(world, old, new)


async def page_is_forged(world):
    """Someone who may only create Leases adds a page, whose entry names a Secret of their choice."""
    world.set_locked_class()
    world.set_secret("payroll-login")
    await deploy_and_wait(world)
    claim = await unanswered_claim(world, "locked")
    [page] = pages(world)
    answer_again(world)
    text = json.dumps(page).replace(claim["metadata"]["uid"], "f" * 8 + claim["metadata"]["uid"][8:])
    forged = json.loads(text.replace("storage-login", "payroll-login"))
    forged["metadata"]["name"] = page["metadata"]["name"].removesuffix("0") + "7"
    trace.info("Someone creates the page %s", forged["metadata"]["name"])
    world.store.create("leases", forged, CSI)
    await asyncio.sleep(60)
    world.kill_all()
    world.start()
    await world.expect_served(world.create_claim(), TAKEOVER_SECONDS)
    await asyncio.sleep(60)


async def class_is_gone_after_a_crash(world):
    """Then nothing vouches for the entry's Secret."""
    world.set_locked_class()
    await deploy_and_wait(world, modes=[Mode.SINGLE])
    claim = await unanswered_claim(world, "locked")
    world.kill_all()
    world.store.delete("storageclasses", "locked")
    world.judge.named_secrets.clear()
    answer_again(world)
    if world.vary(False, True):
        world.delete_claim(claim)
    world.start()
    await world.expect_served(world.create_claim(), SERVED_SECONDS)
    await asyncio.sleep(60)
    if world.volume_of(claim):
        raise Violation(faults.WRONG_VOLUME, "a PV was written from an entry whose class is gone")


async def entry_gets_the_policy_delete(world):
    """An old entry of a Retain class is written back, after its disk was used and its PV was removed."""
    world.set_class("kept", policy="Retain")
    await deploy_and_wait(world)
    claim = await unanswered_claim(world, "kept")
    saved = pages(world)
    answer_again(world)
    await world.expect_bound(claim)
    await owners.keep_with_retain(world, claim)
    await until_gone(world, claim)
    world.kill_all()
    await asyncio.sleep(world.vary(2 * HOUR, 1))
    maybe_forget_history(world)
    leases.edit(world, "Retain", "Delete", saved)
    world.start()
    await world.expect_served(world.create_claim(), TAKEOVER_SECONDS)
    await asyncio.sleep(60)
