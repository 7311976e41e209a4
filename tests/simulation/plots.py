"""The kinds of history. A seed picks a plot, and then every choice within it.

`chaos` mixes all faults at random and checks safety. Each other plot sets up one lasting kind of trouble, and also
checks that healthy work is done within a bound while that trouble goes on.
"""

import asyncio
import time

from provisioner import metrics
from provisioner.devcluster.objects import CSI
from tests.simulation import faults
from tests.simulation.backend import TIMEOUT
from tests.simulation.chaos import chaos
from tests.simulation.controllers import volume_name
from tests.simulation.faults import Violation, trace
from tests.simulation.store import Refused
from tests.simulation.world import NODES, ZONES, Mode

HOUR = 3600
# The wait for one call that hangs, and then the claim's own requests and call.
SERVED_SECONDS = TIMEOUT + 5
BROKEN = ("ABORTED", "UNAVAILABLE", "INTERNAL", "hang")


async def _deploy_and_wait(world, *arguments, modes=(Mode.SINGLE, Mode.ELECTED)):
    world.deploy(world.rng.choice(modes), *arguments)
    await asyncio.sleep(10)


def _broken_class(world, how=None, **parameters):
    world.set_class("broken", pool="broken", **parameters)
    world.break_pool("broken", how or world.rng.choice(BROKEN))


def _limit_pages(world, refuses, status=None):
    """`refuses` is given a page that is about to be written, and whether it is new."""
    status = status or world.rng.choice((403, 422))

    def judge(plural, old, new):
        if plural == "leases" and "-journal-" in new["metadata"]["name"] and refuses(new, old is None):
            raise Refused(status, "refused by the cluster's policy")

    world.store.admission.append(judge)


def _pages(world):
    return [lease for lease in world.store.all("leases") if "-journal-" in lease["metadata"]["name"]]


async def _crash_and_delete(world, claims):
    world.kill_all()
    for claim in claims:
        world.delete_claim(claim)
    for backend in world.backends:
        backend.mute_pools.clear()
    world.start()
    await world.settle()


async def broken_class(world):
    """One class's back end is down, and its large entries fill the only page that a quota allows."""
    _limit_pages(world, lambda page, is_new: is_new and _pages(world))
    await _deploy_and_wait(world, f"--worker-threads={world.rng.choice((2, 100))}")
    _broken_class(world, padding="x" * 40_000)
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
    _limit_pages(world, lambda page, is_new: not (is_new and only_updates))
    await _deploy_and_wait(world, modes=list(Mode))
    for _ in range(2):
        claim = world.create_claim()
        await world.expect_served(claim, SERVED_SECONDS)
        world.delete_claim(claim)
        await world.within(60, lambda claim=claim: not world.volume_of(claim), faults.STARVATION, "a PV did not go")


async def pages_need_a_label(world):
    _limit_pages(world, lambda page, is_new: "team" not in page["metadata"]["labels"])
    await _deploy_and_wait(world, "--leader-election-labels=team:storage")
    world.set_class("mute", pool="mute")
    world.backends[0].mute_pools.add("mute")
    claim = world.create_claim("mute")
    await asyncio.sleep(world.rng.uniform(1, 30))
    await _crash_and_delete(world, [claim])


async def quota_and_crash(world):
    """A crash may leak only if the sidecar says that its journal is not durable."""
    _limit_pages(world, lambda page, is_new: is_new and _pages(world))
    await _deploy_and_wait(world, modes=[Mode.SINGLE])
    world.set_class("mute", pool="mute", padding="x" * 60_000)
    world.backends[0].mute_pools.add("mute")
    claims = [world.create_claim("mute") for _ in range(world.rng.randint(2, 5))]
    await asyncio.sleep(world.rng.uniform(1, 30))
    [durable] = metrics.JOURNAL_DURABLE.collect()[0].samples
    if not durable.value:
        world.judge.may_leak.update(map(volume_name, claims))
    await _crash_and_delete(world, claims)


async def empty_pages_are_deleted(world):
    """With many zones, the entries on other pages share a list of segments that is on a page without entries."""
    world.add_zones(12)
    await _deploy_and_wait(world)
    world.set_class("mute", pool="mute", padding="x" * 20_000)
    world.backends[0].mute_pools.add("mute")
    claims = [world.create_claim("mute") for _ in range(2)]
    await asyncio.sleep(world.rng.uniform(5, 60))
    for page in _pages(world):
        if not any("/entry." in key for key in page["metadata"]["annotations"]):
            trace.info("An operator deletes the page %s", page["metadata"]["name"])
            world.store.delete("leases", page["metadata"]["name"], CSI)
    await asyncio.sleep(40)
    await _crash_and_delete(world, claims)


async def class_is_corrected(world):
    await _deploy_and_wait(world, modes=list(Mode))
    _broken_class(world, world.rng.choice(("ABORTED", "UNAVAILABLE", "INTERNAL", "INVALID_ARGUMENT")))
    claim = world.create_claim("broken")
    await asyncio.sleep(world.rng.uniform(1, 60))
    world.set_class("broken", pool="working")
    await world.expect_served(claim, SERVED_SECONDS)
    await world.settle()


async def claim_changes_nodes(world):
    """A node makes the disk without saying so, and is then full. The claim gets a disk of that name elsewhere."""
    await _deploy_and_wait(world, modes=[Mode.PER_NODE])
    first = world.backends[0]
    world.set_class("local", pool="local")
    first.mute_pools.add("local")
    claim = world.create_claim("local", node=NODES[0])
    await asyncio.sleep(world.rng.uniform(1.5, 10))
    first.broken_pools["local"] = "RESOURCE_EXHAUSTED"
    await world.expect_served(claim, HOUR)
    first.mute_pools.clear()
    world.mend_pools()
    await world.pause()
    world.delete_claim(claim)
    await world.settle()


async def error_after_making_the_disk(world):
    await _deploy_and_wait(world, modes=list(Mode))
    world.odds.call_fails_late = 1
    claim = world.create_claim()
    await asyncio.sleep(world.rng.uniform(0.5, 5))
    world.delete_claim(claim)
    await world.pause()
    await world.settle()


async def crash_after_deletion(world):
    """Pages cannot be written for a while, so the entry outlasts the claim. The sidecar dies as the PV goes."""
    await _deploy_and_wait(world, modes=list(Mode))
    claim = world.create_claim()
    await asyncio.sleep(0.1)
    failing_until = time.monotonic() + world.rng.uniform(5, 20)
    _limit_pages(world, lambda *_: time.monotonic() < failing_until, status=503)
    await world.expect_served(claim, SERVED_SECONDS)
    world.delete_claim(claim)
    while world.volume_of(claim):
        await asyncio.sleep(0.1)
    await _crash_and_delete(world, [])


async def restart_while_attached(world):
    """A released volume is still attached, and the new run cannot list VolumeAttachments at first."""
    await _deploy_and_wait(world, modes=[Mode.SINGLE, Mode.PER_NODE])
    claim = world.create_claim()
    await world.expect_served(claim, SERVED_SECONDS)
    world.attach(claim)
    world.kill_all()
    world.delete_claim(claim)
    world.forbidden.add("volumeattachments")
    world.start()
    await world.expect_served(world.create_claim(), SERVED_SECONDS)
    await asyncio.sleep(5)
    world.forbidden.clear()
    await world.pause()
    world.store.delete("volumeattachments", volume_name(claim))
    await world.settle()


async def long_outage(world):
    """Claims come and go while their back end is down. Hours later it is back, and so is the sidecar."""
    mode = world.rng.choice(list(Mode))
    await _deploy_and_wait(world, modes=[mode])
    _broken_class(world, "UNAVAILABLE")
    claims = [world.create_claim("broken") for _ in range(2)]
    await asyncio.sleep(world.rng.uniform(1, 10))
    for claim in claims:
        world.delete_claim(claim)
    if mode is not Mode.ELECTED:  # Without a leader's Lease, the evidence is that the sidecar saw the claims go.
        await asyncio.sleep(60)
    world.kill_all()
    await asyncio.sleep(world.rng.uniform(2, 48) * HOUR)
    world.mend_pools()
    world.start()
    await world.settle()


async def steady_arrivals(world):
    """Each disk is there only at the second call, and claims come faster than first calls end."""
    await _deploy_and_wait(world, "--worker-threads=2")
    world.set_class("slow", pool="slow")
    world.backends[0].slow_pools.add("slow")
    claims = []
    for _ in range(12):
        claims.append(world.create_claim("slow"))
        await asyncio.sleep(world.rng.uniform(1, 3))
    await world.expect_served(claims[0], 1)
    await world.expect_served(claims[1], SERVED_SECONDS)


async def mass_deletion(world):
    """At one request in two seconds, deletions, first tries and retries all go forward."""
    await _deploy_and_wait(world, "--kube-api-qps=0.5", "--kube-api-burst=20")
    old = [world.create_claim() for _ in range(12)]
    await asyncio.sleep(10)
    for claim in old:
        world.delete_claim(claim)
    await asyncio.sleep(3)
    world.set_class("slow", pool="slow")
    world.backends[0].slow_pools.add("slow")
    await world.expect_served(world.create_claim("slow"), TIMEOUT + 12)
    if not any(map(world.volume_of, old)):
        raise Violation(faults.EXCEPTION, "the deletions ended too early to have been in the way")
    await world.settle()


async def capacity_hangs(world):
    """GetCapacity hangs for one class, in so many zones that a retry is always due."""
    world.add_zones(8)
    await _deploy_and_wait(world, "--enable-capacity", "--capacity-ownerref-level=-1")
    _broken_class(world, "hang")
    await asyncio.sleep(world.rng.uniform(10, 200))
    world.set_class("new")

    def published():
        return (
            sum(obj["storageClassName"] == "new" for obj in world.store.all("csistoragecapacities")) == len(ZONES) + 8
        )

    await world.within(6 * TIMEOUT, published, faults.STARVATION, "a healthy class did not get its capacity objects")


async def cost_beside_stuck_claims(world):
    """Each write of a page sends all of it to etcd, so stuck entries must get out of the way of new ones."""
    await _deploy_and_wait(world, modes=[Mode.SINGLE])
    _broken_class(world, "UNAVAILABLE", padding="x" * 15_000)
    for _ in range(4):
        world.create_claim("broken")
    await asyncio.sleep(world.rng.uniform(10, 20))
    written = []
    world.store.watchers["leases"].append(lambda change: written.append(len(str(change.new))))
    for _ in range(3):
        await world.expect_served(world.create_claim(), SERVED_SECONDS)
    if sum(written) > 3 * 15_000:
        raise Violation(faults.COST, f"three claims wrote {sum(written)} bytes of pages")


LASTING_TROUBLE = (
    broken_class,
    pages_are_refused,
    pages_need_a_label,
    quota_and_crash,
    empty_pages_are_deleted,
    class_is_corrected,
    claim_changes_nodes,
    error_after_making_the_disk,
    crash_after_deletion,
    restart_while_attached,
    long_outage,
    steady_arrivals,
    mass_deletion,
    capacity_hangs,
    cost_beside_stuck_claims,
)


def plot_of(seed):
    """Seven seeds in eight are chaos. The other plots take turns."""
    turn, rest = divmod(seed, 8)
    return chaos if rest else LASTING_TROUBLE[turn % len(LASTING_TROUBLE)]
