"""Keeps one CSIStorageCapacity for each class and segment, so that the scheduler avoids places without room."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import Gauge

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.api.resources import CAPACITIES
from provisioner.kube.api.types import StorageClass
from provisioner.kube.client import WATCH_SILENCE_SECONDS, Client, Json
from provisioner.kube.errors import ApiError
from provisioner.kube.fairness import Priority
from provisioner.kube.informer import Informer
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.capacity import objects
from provisioner.sidecar.capacity.objects import Capacity, Record, Room, Slot
from provisioner.sidecar.capacity.owner import wait_for_owner
from provisioner.sidecar.capacity.places import Places, node_segments
from provisioner.sidecar.capacity.write_cache import WriteCache
from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import Segment, describe

log = logging.getLogger(__name__)

_GOAL = Gauge("csistoragecapacities_desired_goal", "Capacity objects that should exist.")
_CURRENT = Gauge("csistoragecapacities_desired_current", "Capacity objects that should exist, and do.")
_OBSOLETE = Gauge("csistoragecapacities_obsolete", "Capacity objects whose class or segment is gone.")

_SETTLE_SECONDS = 0.25  # The least time between two looks at all nodes.
_FEW_PLACES = 16  # A volume that more segments can reach must not hold up the refresh of one that few can.


@dataclass(frozen=True)
class CapacityOptions:
    """`node_name` is empty unless the sidecar serves one node. Durations are seconds."""

    namespace: str
    pod_name: str
    node_name: str
    owner_level: int
    threads: int
    poll_interval: float
    for_immediate: bool
    first_delay: float
    longest_delay: float


class Publisher:
    """`index` is None for a driver without topology. Raises UsageError if the options cannot work."""

    def __init__(
        self,
        client: Client,
        driver: Driver,
        classes: Informer[StorageClass, StorageClass],
        index: NodeIndex | None,
        options: CapacityOptions,
    ) -> None:
        _check(options)
        self._client, self._driver, self._index, self._options = client, driver, index, options
        self._all_classes = classes
        self._labels = objects.labels_for(driver.identity.name, options.node_name)
        selector = {"labelSelector": ",".join(f"{key}={value}" for key, value in self._labels.items())}
        self._cache = Informer(client, CAPACITIES, Capacity, objects.record_of, options.namespace, selector)
        self._write_cache = WriteCache()
        self._queue: WorkQueue[Slot] = WorkQueue(
            "csistoragecapacity",
            self._reconcile,
            options.threads,
            options.first_delay,
            options.longest_delay,
            group_of=lambda slot: slot.class_name,
        )
        self._owner: Json | None = None
        self._classes: dict[str, StorageClass] = {}
        self._places = Places()
        self._outdated = asyncio.Event()  # The two above no longer follow from the cluster.
        self._reported: set[tuple[str, str]] = set()
        classes.listeners.append(lambda *_: self._outdated.set())
        self._cache.listeners.append(self._object_changed)
        _GOAL.set_function(lambda: len(self._classes) * len(self._places.all))
        _CURRENT.set_function(lambda: sum(map(self._wanted, list(self._write_cache.slots))))
        _OBSOLETE.set_function(lambda: sum(len(self._write_cache.of(slot)) for slot in self._obsolete()))

    async def run(self) -> None:
        """Works until cancelled. The caches of classes and nodes must have synced, or good objects look obsolete."""
        options = self._options
        self._owner = await wait_for_owner(
            self._client,
            options.namespace,
            options.pod_name,
            options.owner_level,
            options.first_delay,
            options.longest_delay,
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cache.run())
            await self._cache.synced.wait()
            self._plan()
            tasks.create_task(self._follow())
            tasks.create_task(self._poll())
            tasks.create_task(self._queue.run())

    def nodes_changed(self) -> None:
        self._outdated.set()

    def refresh(self, class_name: str, segments: Sequence[Segment]) -> None:
        """A volume was made, deleted or refused there. Other classes may draw on the same pool, so they follow."""
        places = list(dict.fromkeys(place for volume in segments for place in self._places.reaching(volume)))
        own = [class_name] if class_name in self._classes else []
        if places:
            names: Iterable[str] = dict.fromkeys([*own, *self._classes])
        else:
            names, places = own, list(self._places.all)
        self._enqueue(_slots(names, places), Priority.BULK if len(places) > _FEW_PLACES else Priority.FIRST_TRY)

    def _enqueue(self, slots: Iterable[Slot], priority: Priority) -> None:
        for slot in slots:
            self._queue.add(slot, priority)

    async def _follow(self) -> None:
        while True:
            await self._outdated.wait()
            self._plan()
            await asyncio.sleep(_SETTLE_SECONDS)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._options.poll_interval)
            self._reported.clear()
            if not self._cache.trouble:
                watched = {record.name: record for record in self._cache.items.values()}
                self._write_cache.expire(time.monotonic() - 2 * WATCH_SILENCE_SECONDS, watched)
            self._enqueue([*_slots(self._classes, self._places.all), *self._obsolete()], Priority.ROUTINE)

    def _plan(self) -> None:
        """Works out which objects should exist, and queues the difference. Pods wait for the missing ones."""
        self._outdated.clear()
        classes = {name: sc for name, sc in sorted(self._all_classes.items.items()) if self._publishes(sc)}
        segments = node_segments(self._index)
        changed = [name for name, sc in classes.items() if sc != self._classes.get(name)]
        fresh = [*_slots(changed, sorted(segments)), *_slots(classes, sorted(segments - self._places.all))]
        self._classes = classes
        if segments != self._places.all:
            self._places = Places(segments)
        for slot in fresh:
            self._queue.add(slot, Priority.ROUTINE if self._write_cache.of(slot) else Priority.BULK)
        self._enqueue(self._obsolete(), Priority.BULK)

    def _publishes(self, sc: StorageClass) -> bool:
        """The scheduler looks up no capacity for a class that names an in-tree plugin."""
        return sc.provisioner == self._driver.identity.name and (sc.waits_for_pod or self._options.for_immediate)

    def _wanted(self, slot: Slot) -> bool:
        return slot.class_name in self._classes and slot.place in self._places.all

    def _obsolete(self) -> list[Slot]:
        return [slot for slot in list(self._write_cache.slots) if not self._wanted(slot)]

    def _object_changed(self, _: str, old: Record | None, new: Record | None) -> None:
        if new:
            self._write_cache.saw(new)
        elif old:
            self._write_cache.forget(old.slot, old.name)
        record = new or old
        if (
            record
            and self._cache.synced.is_set()
            and len(self._write_cache.of(record.slot)) != self._wanted(record.slot)
        ):
            self._queue.add(record.slot, Priority.BULK)

    async def _reconcile(self, slot: Slot) -> Requeue | None:
        ours = self._owner and self._owner["uid"]
        records = sorted(self._write_cache.of(slot), key=lambda record: (record.controller != ours, record.name))
        for spare in records[1:] if self._wanted(slot) else records:
            await self._client.delete(CAPACITIES, spare.name, self._options.namespace)
            self._write_cache.forget(slot, spare.name)
        if not self._wanted(slot):
            return None
        try:
            room = await self._ask(slot)
        except CallFailed as failure:
            self._report(slot, failure)
            return Requeue()
        return await self._store(slot, room) if self._wanted(slot) else None

    async def _ask(self, slot: Slot) -> Room:
        """As with the Go sidecar, the driver gets all the class's parameters and no volume capabilities."""
        request = pb.GetCapacityRequest(
            parameters=self._classes[slot.class_name].parameters,
            accessible_topology=pb.Topology(segments=dict(slot.place or ())),
        )
        reply = await self._driver.call("GetCapacity", request, pb.GetCapacityResponse)
        # The API refuses a negative size, which would leave the last figure standing for an overdrawn pool.
        largest = max(reply.maximum_volume_size.value, 0) if reply.HasField("maximum_volume_size") else None
        return Room(max(reply.available_capacity, 0), largest)

    async def _store(self, slot: Slot, room: Room) -> Requeue | None:
        known = next(iter(self._write_cache.of(slot)), None)
        if known is None:
            new = objects.new_object(slot, room, self._labels, self._owner)
            stored = await self._client.create(CAPACITIES, Capacity, new, self._options.namespace)
        elif changed := objects.changed_object(known, room, self._owner):
            try:
                stored = await self._client.update(CAPACITIES, Capacity, changed)
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
                return Requeue()  # Someone else changed it, and the watch is about to say how.
        else:
            return None
        if record := objects.record_of(stored):
            self._write_cache.wrote(record, known, time.monotonic())
        log.debug("Class %s has %s bytes in %s", slot.class_name, room.capacity, _where(slot))
        return None

    def _report(self, slot: Slot, failure: CallFailed) -> None:
        """One warning for each class and status in each poll interval, however many segments fail."""
        kind = slot.class_name, failure.code
        level = logging.DEBUG if kind in self._reported else logging.WARNING
        self._reported.add(kind)
        advice = ". If the driver cannot tell, remove --enable-capacity" if failure.code == "UNIMPLEMENTED" else ""
        log.log(level, "Cannot refresh the capacity of class %s in %s: %s%s", kind[0], _where(slot), failure, advice)


def _slots(class_names: Iterable[str], places: Collection[Segment]) -> list[Slot]:
    return [Slot(name, place) for name in class_names for place in places]


def _where(slot: Slot) -> str:
    return describe(slot.place or ()) or "the whole cluster"


def _check(options: CapacityOptions) -> None:
    if not options.namespace:
        raise UsageError("--enable-capacity needs the variable NAMESPACE. Set it from the pod's metadata.namespace.")
    if options.owner_level >= 0 and not options.pod_name:
        raise UsageError(
            "--enable-capacity needs the variable POD_NAME to find the owner of its objects. "
            "Set it from the pod's metadata.name, or give --capacity-ownerref-level=-1."
        )
