"""Keeps one CSIStorageCapacity for each class and segment, so that the scheduler avoids nodes without room."""

import asyncio
import logging
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from prometheus_client import Gauge

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError
from provisioner.kube.api.resources import CAPACITIES
from provisioner.kube.api.storage import Capacity
from provisioner.kube.api.types import StorageClass
from provisioner.kube.client import WATCH_SILENCE_SECONDS, Client, Json
from provisioner.kube.errors import Conflict, NotFound
from provisioner.kube.fairness import Priority
from provisioner.kube.informer import Informer
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.capacity import objects
from provisioner.sidecar.capacity.objects import CapacityRecord, Sizes, Target
from provisioner.sidecar.capacity.owner import wait_for_owner
from provisioner.sidecar.capacity.segments import SegmentIndex, node_segments
from provisioner.sidecar.capacity.write_cache import WriteCache
from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import Segment, describe

log = logging.getLogger(__name__)

_GOAL = Gauge("csistoragecapacities_desired_goal", "Capacity objects that should exist.")
_CURRENT = Gauge("csistoragecapacities_desired_current", "Capacity objects that should exist, and do.")
_OBSOLETE = Gauge("csistoragecapacities_obsolete", "Capacity objects whose class or segment is gone.")

_SETTLE_SECONDS = 0.25  # The least time between two looks at all nodes.
_FEW_SEGMENTS = 16  # A volume that more segments can reach must not hold up the refresh of one that few can.


class CapacityOptions(Struct, frozen=True):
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
        self._client = client
        self._driver = driver
        self._index = index
        self._options = options
        self._clock = asyncio.get_running_loop().time
        self._all_classes = classes
        self._labels = objects.labels_for(driver.identity.name, options.node_name)
        selector = {"labelSelector": ",".join(f"{key}={value}" for key, value in self._labels.items())}
        self._cache = Informer(client, CAPACITIES, Capacity, objects.record_of, options.namespace, selector)
        self._write_cache = WriteCache()
        self._queue: WorkQueue[Target] = WorkQueue(
            "csistoragecapacity",
            self._reconcile,
            options.threads,
            options.first_delay,
            options.longest_delay,
            group_of=lambda target: target.class_name,
        )
        self._owner: Json | None = None
        self._classes: dict[str, StorageClass] = {}
        self._segments = SegmentIndex()
        self._outdated = asyncio.Event()  # The two above no longer follow from the cluster.
        self._reported: set[tuple[str, str]] = set()
        classes.listeners.append(lambda *_: self._outdated.set())
        self._cache.listeners.append(self._object_changed)
        driver.return_listeners.append(self._queue.end_backoffs)
        _GOAL.set_function(lambda: len(self._classes) * len(self._segments.all))
        _CURRENT.set_function(lambda: sum(map(self._wanted, list(self._write_cache.targets))))
        _OBSOLETE.set_function(lambda: sum(len(self._write_cache.of(target)) for target in self._obsolete()))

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
        reaching = list(dict.fromkeys(found for volume in segments for found in self._segments.reaching(volume)))
        class_names = [class_name] if class_name in self._classes else []
        if reaching:
            class_names += [name for name in self._classes if name != class_name]
        else:
            reaching = list(self._segments.all)
        priority = Priority.BULK if len(reaching) > _FEW_SEGMENTS else Priority.FIRST_TRY
        self._enqueue(_targets(class_names, reaching), priority)

    def _enqueue(self, targets: Iterable[Target], priority: Priority) -> None:
        for target in targets:
            self._queue.add(target, priority)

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
                self._write_cache.expire(self._clock() - 2 * WATCH_SILENCE_SECONDS, watched)
            self._enqueue([*_targets(self._classes, self._segments.all), *self._obsolete()], Priority.ROUTINE)

    def _plan(self) -> None:
        """Works out which objects should exist, and queues the difference. Pods wait for the missing ones."""
        self._outdated.clear()
        classes = {name: sc for name, sc in sorted(self._all_classes.items.items()) if self._publishes(sc)}
        segments = node_segments(self._index)
        changed = [name for name, sc in classes.items() if sc != self._classes.get(name)]
        fresh = [*_targets(changed, sorted(segments)), *_targets(classes, sorted(segments - self._segments.all))]
        self._classes = classes
        if segments != self._segments.all:
            self._segments = SegmentIndex(segments)
        for target in fresh:
            self._queue.add(target, Priority.ROUTINE if self._write_cache.of(target) else Priority.BULK)
        self._enqueue(self._obsolete(), Priority.BULK)

    def _publishes(self, sc: StorageClass) -> bool:
        """The scheduler looks up no capacity for a class that names an in-tree plugin."""
        return sc.provisioner == self._driver.identity.name and (sc.waits_for_pod or self._options.for_immediate)

    def _wanted(self, target: Target) -> bool:
        return target.class_name in self._classes and target.segment in self._segments.all

    def _obsolete(self) -> list[Target]:
        return [target for target in list(self._write_cache.targets) if not self._wanted(target)]

    def _object_changed(self, _: str, old: CapacityRecord | None, new: CapacityRecord | None) -> None:
        if new:
            self._write_cache.saw(new)
        elif old:
            self._write_cache.forget(old.target, old.name)
        record = new or old
        if record and self._cache.synced.is_set():
            wanted = 1 if self._wanted(record.target) else 0
            if len(self._write_cache.of(record.target)) != wanted:
                self._queue.add(record.target, Priority.BULK)

    async def _reconcile(self, target: Target) -> Requeue | None:
        ours = self._owner and self._owner["uid"]
        records = sorted(self._write_cache.of(target), key=lambda record: (record.controller != ours, record.name))
        for spare in records[1:] if self._wanted(target) else records:
            await self._client.delete(CAPACITIES, spare.name, self._options.namespace)
            self._write_cache.forget(target, spare.name)
        if not self._wanted(target):
            return None
        try:
            sizes = await self._ask(target)
        except CallFailed as failure:
            self._report(target, failure)
            return Requeue()
        return await self._store(target, sizes) if self._wanted(target) else None

    async def _ask(self, target: Target) -> Sizes:
        """As with the Go sidecar, the driver gets all the class's parameters and no volume capabilities."""
        request = pb.GetCapacityRequest(
            parameters=self._classes[target.class_name].parameters,
            accessible_topology=pb.Topology(segments=dict(target.segment or ())),
        )
        reply = await self._driver.call("GetCapacity", request, pb.GetCapacityResponse)
        # The API refuses a negative size, which would leave the last figure standing for an overdrawn pool.
        largest = max(reply.maximum_volume_size.value, 0) if reply.HasField("maximum_volume_size") else None
        return Sizes(max(reply.available_capacity, 0), largest)

    async def _store(self, target: Target, sizes: Sizes) -> Requeue | None:
        known = next(iter(self._write_cache.of(target)), None)
        if known is None:
            new = objects.new_object(target, sizes, self._labels, self._owner)
            stored = await self._client.create(CAPACITIES, Capacity, new, self._options.namespace)
        elif changed := objects.changed_object(known, sizes, self._owner):
            try:
                stored = await self._client.update(CAPACITIES, Capacity, changed)
            except (NotFound, Conflict):
                return Requeue()  # Someone else changed it, and the watch is about to say how.
        else:
            return None
        if record := objects.record_of(stored):
            self._write_cache.wrote(record, known, self._clock())
        log.debug("Class %s has %s bytes in %s", target.class_name, sizes.capacity, _where(target))
        return None

    def _report(self, target: Target, failure: CallFailed) -> None:
        """One warning for each class and status in each poll interval, however many segments fail."""
        kind = target.class_name, failure.code
        level = logging.DEBUG if kind in self._reported else logging.WARNING
        self._reported.add(kind)
        advice = ". If the driver cannot tell, remove --enable-capacity" if failure.code == "UNIMPLEMENTED" else ""
        subject = f"class {target.class_name} in {_where(target)}"
        log.log(level, "Cannot refresh the capacity of %s: %s%s", subject, failure, advice)


def _targets(class_names: Iterable[str], segments: Collection[Segment]) -> list[Target]:
    return [Target(name, segment) for name in class_names for segment in segments]


def _where(target: Target) -> str:
    return describe(target.segment or ()) or "the whole cluster"


def _check(options: CapacityOptions) -> None:
    if not options.namespace:
        raise UsageError("--enable-capacity needs the variable NAMESPACE. Set it from the pod's metadata.namespace.")
    if options.owner_level >= 0 and not options.pod_name:
        raise UsageError(
            "--enable-capacity needs the variable POD_NAME to find the owner of its objects. "
            "Set it from the pod's metadata.name, or give --capacity-ownerref-level=-1."
        )
