"""The verdict on one PV: whose it is, where its disk is, and what follows."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api.types import PROVISIONED_BY, Volume
from provisioner.kube.informer import Informer
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.place import Place, place_of, with_in_tree_keys
from provisioner.labelling.providers import Disk, Provider, checked_disks
from provisioner.labelling.webhook.csi_disks import CsiDisks
from provisioner.labelling.webhook.mutation import Mutation, choose, mutate
from provisioner.topology.affinity import describe_affinity
from provisioner.topology.intree import Plugin
from provisioner.topology.policy import Policy
from provisioner.volumes.disks import handle_of
from provisioner.volumes.drivers import driver_behind, plugin_of


class Admission:
    """Where two know one driver, a socket wins over a provider. `informers` are those that feed `indexes`."""

    def __init__(
        self,
        sockets: Sequence[CsiDisks],
        providers: Sequence[Provider],
        indexes: Indexes,
        informers: Sequence[Informer[Any, Any]],
        policy: Policy,
    ) -> None:
        self._sockets = sockets
        self._indexes = indexes
        self._informers = informers
        self._policy = policy
        self._providers: list[Provider] = [*sockets, *providers]

    def drivers(self) -> set[str] | None:
        """Those that it serves, or None until every socket has told its name."""
        names = {provider.driver for provider in self._providers}
        return None if "" in names else names

    def ready(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers)

    async def review(self, volume: Volume, seconds: float) -> Mutation:
        """Returns, or raises Refusal, within `seconds`."""
        driver, plugin = driver_behind(volume), plugin_of(volume.spec)
        if not driver or PROVISIONED_BY in volume.metadata.annotations:
            return Mutation()
        provider = next((each for each in self._providers if each.driver == driver), None)
        if provider is None:
            if silent := [socket.address for socket in self._sockets if not socket.driver]:
                raise _down(driver, f"the CSI driver at {silent[0]} has not answered since the webhook started")
            return Mutation()
        handle = handle_of(volume, driver)
        if not handle:
            return Mutation()  # The API server's own validation says it better.
        try:
            async with asyncio.timeout(seconds):
                for informer in self._informers:
                    await informer.synced.wait()
                place = await self._locate(provider, volume, handle, plugin)
        except TimeoutError:
            for informer in self._informers:
                if not informer.synced.is_set():
                    remedy = str(informer.trouble or "Try again.")
                    raise Refusal("The webhook has not read the nodes yet.", remedy) from None
            raise _down(driver, f"it did not answer within {seconds:g} s") from None
        return mutate(volume, place, self._indexes.of(driver))

    async def _locate(self, provider: Provider, volume: Volume, handle: str, plugin: Plugin | None) -> Place:
        driver = provider.driver
        policy = with_in_tree_keys(self._policy, driver) if plugin else self._policy

        async def places(name: str) -> list[Place]:
            return [
                place_of(disk, self._indexes.of(driver), policy, time.time()) for disk in await _find(provider, name)
            ]

        if found := await places(handle):
            return choose(volume, handle, found)
        # The zone label of a GCE PV is part of its handle, so a wrong label looks like a missing disk.
        bare = plugin and plugin.handle(replace(volume, metadata=replace(volume.metadata, labels={})))
        if bare and bare != handle and (elsewhere := await places(bare)):
            where = "; ".join(describe_affinity(place.affinity) for place in elsewhere)
            raise Refusal(
                f"Its zone label contradicts the place of its disk: {handle} does not exist, but that name is found "
                f"in {where}.",
                "Correct the label.",
            )
        raise Refusal(
            f"The disk {handle[:300]} does not exist: it was not found among those of {driver}.",
            "Check the id, and that the webhook looks in the disk's account and region.",
        )


async def _find(provider: Provider, handle: str) -> Sequence[Disk]:
    try:
        answer = await provider.find(handle)
    except Exception as error:  # Other people's code, and their clouds' errors.
        raise _down(provider.driver, str(error)[:500] or type(error).__name__) from None
    return checked_disks(answer, provider.driver)


def _down(driver: str, cause: str) -> Refusal:
    return Refusal(
        f"The provider for {driver} is down or unavailable, so the place of the disk is unknown: {cause.rstrip('.')}.",
        "Try again when it is back.",
    )
