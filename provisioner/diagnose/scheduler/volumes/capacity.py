"""Where CSIStorageCapacity objects say that there is room."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Coverage, NodeSet
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.kube.api.quantity import size_of
from provisioner.kube.api.types import StorageClass


class Demand(NamedTuple):
    """The bytes of the largest volume, and of all volumes together. The scheduler looks only at the first."""

    largest: int
    total: int = 0


@dataclass
class _Pool:
    nodes: NodeSet
    largest: int
    free: int | None  # None if the driver gives only a maximum volume size.

    def meets(self, demand: Demand) -> bool:
        return self.largest >= demand.largest and (self.free is None or self.free >= demand.total)


class Capacities:
    def __init__(self, state: ClusterState, nodes: Nodes) -> None:
        self._state = state
        self._nodes = nodes
        self._answers: dict[str, dict[Demand, Coverage]] = defaultdict(dict)  # By class.
        self._shared: dict[str, NodeSet] = {}

    def counts_for(self, storage_class: StorageClass) -> bool:
        driver = self._state.drivers.get(storage_class.provisioner)
        return bool(driver and driver.spec.storage_capacity) and "CSIStorageCapacity" not in self._state.unread

    def is_published(self, class_name: str) -> bool:
        return bool(self._pools[class_name])

    def with_room(self, class_name: str, demand: Demand) -> NodeSet:
        """The nodes for which one object has that much room."""
        answers = self._answers[class_name]
        if demand not in answers:
            roomy = (pool.nodes for pool in self._pools[class_name] if pool.meets(demand))
            answers[demand] = Coverage(roomy, self._nodes.none)
        return answers[demand].nodes

    def with_several_pools(self, class_name: str) -> NodeSet:
        if class_name not in self._shared:
            once = twice = self._nodes.none
            for pool in self._pools[class_name]:
                twice |= once & pool.nodes
                once |= pool.nodes
            self._shared[class_name] = twice
        return self._shared[class_name]

    def use(self, class_name: str, node: str, size: int) -> None:
        """Takes a new volume's size off the node's pool, as the sidecar does when it publishes what is left."""
        pool = next((one for one in self._pools_by_node[class_name, node] if one.largest >= size), None)
        if pool is None or pool.free is None:
            return
        answers = self._answers[class_name]
        met_before = [demand for demand in answers if pool.meets(demand)]
        pool.free = max(pool.free - size, 0)
        pool.largest = min(pool.largest, pool.free)
        for demand in met_before:
            if not pool.meets(demand):
                answers[demand].remove(pool.nodes)

    @cached_property
    def _pools(self) -> dict[str, list[_Pool]]:
        pools = defaultdict(list)
        for one in self._state.capacities.values():
            free = None if one.capacity is None else size_of(one.capacity)
            pools[one.storage_class_name].append(_Pool(self._nodes.matching(one.node_topology), one.largest, free))
        return pools

    @cached_property
    def _pools_by_node(self) -> dict[tuple[str, str], list[_Pool]]:
        found = defaultdict(list)
        for class_name, pools in self._pools.items():
            for pool in pools:
                for node in pool.nodes:
                    found[class_name, node].append(pool)
        return found
