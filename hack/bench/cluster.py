"""A control plane whose population only grows, and from which each measurement's own objects are swept."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from hack.bench import population
from hack.bench.load import JSON, Api, at_full_speed
from hack.bench.progress import say
from provisioner.devcluster import objects, permissions
from provisioner.devcluster.objects import APPS, CSI
from provisioner.devcluster.plane import ControlPlane

USER = "sidecar"
NODES = "/api/v1/nodes"
VOLUMES = "/api/v1/persistentvolumes"
CLAIMS = f"/api/v1/namespaces/{APPS}/persistentvolumeclaims"
_RESIDENT_CLAIMS = f"/api/v1/namespaces/{population.RESIDENTS}/persistentvolumeclaims"
_STORAGE = "/apis/storage.k8s.io/v1"
_LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{CSI}/leases"
_BYTES_PUT = "etcd_debugging_mvcc_total_put_size_in_bytes"
_TELL_EVERY = 2500


class Size(NamedTuple):
    nodes: int
    volumes: int = 0

    def __str__(self) -> str:
        return f"{self.nodes:,} nodes" + (f", {self.volumes:,} bound volumes" if self.volumes else "")


class Meta(Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    namespace: str = ""
    finalizers: tuple[str, ...] = ()


class Stored(Struct):
    metadata: Meta


class _VolumeSpec(Struct, rename="camel"):
    claim_ref: Meta


class Volume(Stored):
    spec: _VolumeSpec


class _Volumes(Struct):
    items: list[Volume]


class Cluster:
    def __init__(self, plane: ControlPlane, api: Api) -> None:
        self.plane, self.api = plane, api
        self.size = Size(0)

    async def grow(self, size: Size) -> None:
        await _add("nodes", self._add_node, self.size.nodes, size.nodes)
        await _add("bound volumes", lambda n: self._add_volume(n, n // 2 % size.nodes), self.size.volumes, size.volumes)
        self.size = size

    async def sweep(self) -> None:
        """Removes the claims, PVs and journal of earlier measurements. Events stay: no sidecar reads them."""

        async def remove(volume: Meta) -> None:
            if volume.finalizers:
                await self.api.merge(f"{VOLUMES}/{volume.name}", {"metadata": {"finalizers": None}})
            await self.api.send("DELETE", f"{VOLUMES}/{volume.name}")

        volumes = (await self.api.read(VOLUMES, _Volumes)).items
        await at_full_speed(remove, (pv.metadata for pv in volumes if pv.spec.claim_ref.namespace == APPS))
        for collection in (CLAIMS, _LEASES):
            await self.api.send("DELETE", collection)

    async def bytes_written(self) -> float:
        """All that was ever put into etcd, keys and values, by etcd's own count."""
        async with aiohttp.request("GET", f"{self.plane.etcd_url}/metrics", raise_for_status=True) as reply:
            families = text_string_to_metric_families(await reply.text())
        return next(family.samples[0].value for family in families if family.name == _BYTES_PUT)

    async def _add_node(self, number: int) -> None:
        await self.api.send("POST", NODES, population.node(number))
        await self.api.send("POST", f"{_STORAGE}/csinodes", population.csi_node(number))

    async def _add_volume(self, number: int, node: int) -> None:
        reply = await self.api.send("POST", _RESIDENT_CLAIMS, population.bound_claim(number, node), accept=JSON)
        claim = msgspec.json.decode(reply, type=Stored).metadata
        volume = population.bound_volume(number, node, claim.name, claim.uid)
        await self.api.send("POST", VOLUMES, volume)
        await self.api.merge(f"{VOLUMES}/{volume['metadata']['name']}/status", {"status": {"phase": "Bound"}})
        await self.api.merge(f"{_RESIDENT_CLAIMS}/{claim.name}/status", {"status": {"phase": "Bound"}})
        await self.api.send("POST", f"{_STORAGE}/volumeattachments", population.attachment(number, node))


async def _add(what: str, action: Callable[[int], Awaitable[None]], have: int, want: int) -> None:
    for start in range(have, want, _TELL_EVERY):
        stop = min(start + _TELL_EVERY, want)
        await at_full_speed(action, range(start, stop))
        say(f"Loaded {stop:,} of {want:,} {what}")


@asynccontextmanager
async def new_cluster() -> AsyncIterator[Cluster]:
    say("Starting etcd and the API server")
    with ControlPlane({USER: ()}, audit=USER) as plane:
        residents = objects.named("Namespace", population.RESIDENTS)
        plane.api.create_all([residents, *permissions.stock(USER), *population.classes()])
        async with Api(plane) as api:
            yield Cluster(plane, api)
