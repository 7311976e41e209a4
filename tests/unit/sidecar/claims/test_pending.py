"""When the cache's word that a claim waits is believed, and when the API server is asked."""

import asyncio
import time
from types import SimpleNamespace

import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, SELECTED_NODE
from provisioner.kube.api.types import Claim
from provisioner.sidecar.claims.pending import PendingClaims
from provisioner.sidecar.informers import Informers, OwnNode
from tests.simulation.controllers import CLAIMS, VOLUMES, volume_name
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.scenarios import simulated
from tests.unit.volumes.samples import options


class LateCache:
    """It shows one claim waiting, whatever becomes of that claim."""

    def __init__(self, world, own_node=None):
        self.claim = world.create_claim(name="data", node="a-1")
        self.uid = self.claim["metadata"]["uid"]
        self.reference = msgspec.convert(self.claim, Claim).reference
        client = client_of(StoreTransport(world.store))
        self.informers = Informers(client, options(), own_node)
        self.informers.pending[self.uid] = msgspec.convert(self.claim, Claim)
        journal = SimpleNamespace(election=None)
        context = SimpleNamespace(client=client, informers=self.informers, journal=journal, options=options())
        self.pending = PendingClaims(context)

    def doubt_because_of(self, reason):
        if reason == "a volume":
            self.pending.doubt(self.uid)
        elif reason == "a pause":
            asyncio.get_running_loop().skip(11)
        else:
            self.informers.claims.trouble = "the watch fails"


def change(world, claim, how):
    if how == "bound":
        world.store.patch(CLAIMS, "data", {"spec": {"volumeName": "other"}}, APPS)
    elif how == "moved":
        world.store.patch(CLAIMS, "data", {"metadata": {"annotations": {SELECTED_NODE: "b-1"}}}, APPS)
    else:
        world.delete_claim(claim)
        if how == "created again":
            world.create_claim(name="data", node="a-1")


@pytest.mark.parametrize("reason", ["a volume", "a pause", "a failing watch"])
@pytest.mark.parametrize("how", ["bound", "deleted", "created again"])
@simulated
async def test_a_cache_in_doubt_is_checked_and_stays_in_doubt_once_it_was_wrong(world, reason, how):
    cache = LateCache(world)
    change(world, cache.claim, how)
    assert cache.pending.waits_by_trusted_cache(cache.uid) and await cache.pending.claim_to_serve(cache.uid)
    cache.doubt_because_of(reason)
    assert not cache.pending.waits_by_trusted_cache(cache.uid)
    assert not await cache.pending.claim_to_serve(cache.uid)
    cache.informers.claims.trouble = None
    await asyncio.sleep(200)
    assert not await cache.pending.claim_if_waiting(cache.uid)


@simulated
async def test_a_doubted_claim_is_served_only_if_the_api_server_has_no_volume_for_it(world):
    world.store.watchers[VOLUMES].clear()  # Nothing binds the claim.
    cache = LateCache(world)
    world.store.create(VOLUMES, objects.named("PersistentVolume", volume_name(cache.claim), spec={}))
    cache.pending.doubt(cache.uid)
    assert not await cache.pending.claim_to_serve(cache.uid)
    world.store.delete(VOLUMES, volume_name(cache.claim))
    assert await cache.pending.claim_to_serve(cache.uid)
    assert cache.pending.waits_by_trusted_cache(cache.uid)


@simulated
async def test_a_claim_whose_volume_is_in_the_cache_is_not_served_again(world):
    cache = LateCache(world)
    cache.informers.volumes_by_claim[cache.uid] = [volume_name(cache.claim)]
    assert not cache.pending.waits_by_trusted_cache(cache.uid) and not await cache.pending.claim_to_serve(cache.uid)


@simulated
async def test_a_pause_is_remembered_for_longer_than_a_dead_watch_lasts(world):
    cache = LateCache(world)
    cache.doubt_because_of("a pause")
    await asyncio.sleep(110)
    assert not cache.pending.waits_by_trusted_cache(cache.uid)
    await asyncio.sleep(20)
    assert cache.pending.waits_by_trusted_cache(cache.uid)


@simulated
async def test_a_suspension_that_only_the_wall_clock_shows_counts_as_a_pause(world):
    cache, wall_clock = LateCache(world), time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: wall_clock() + 3600)
        assert not cache.pending.waits_by_trusted_cache(cache.uid)


@pytest.mark.parametrize("how", ["bound", "deleted", "created again", "moved"])
@simulated
async def test_by_the_api_servers_word_only_the_same_unbound_claim_on_our_node_waits(world, how):
    cache = LateCache(world, OwnNode("a-1", {}))
    assert await cache.pending.waits_by_api_server(cache.reference)
    change(world, cache.claim, how)
    assert not await cache.pending.waits_by_api_server(cache.reference)
