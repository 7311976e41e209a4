"""The cluster's nodes as each driver sees them, for commands that meet more than one driver."""

from provisioner.kube.api.types import CSINode
from provisioner.topology.index import NodeFacts, NodeIndex, registration
from provisioner.topology.segments import ZONE


class Indexes:
    """The setters have the shape of a cache's listeners."""

    def __init__(self) -> None:
        self._nodes: dict[str, NodeFacts] = {}
        self._csi_nodes: dict[str, CSINode] = {}
        self._by_driver: dict[str, NodeIndex] = {}

    def of(self, driver: str) -> NodeIndex:
        if driver not in self._by_driver:
            index = self._by_driver[driver] = NodeIndex(driver)
            for name, facts in self._nodes.items():
                index.set_node(name, facts)
            for name, csi_node in self._csi_nodes.items():
                index.set_registration(name, registration(csi_node, driver))
        return self._by_driver[driver]

    def zones(self, driver: str, key: str) -> set[str]:
        """The values that nodes have for this key of the driver, or else for the standard label."""
        return {zone for group in self.of(driver).groups((key, ZONE)) if (zone := group.values[0] or group.values[1])}

    def set_node(self, name: str, _: object, facts: NodeFacts | None) -> None:
        self._nodes.pop(name, None)
        if facts:
            self._nodes[name] = facts
        for index in self._by_driver.values():
            index.set_node(name, facts)

    def set_csi_node(self, name: str, _: object, csi_node: CSINode | None) -> None:
        self._csi_nodes.pop(name, None)
        if csi_node:
            self._csi_nodes[name] = csi_node
        for driver, index in self._by_driver.items():
            index.set_registration(name, registration(csi_node, driver) if csi_node else None)
