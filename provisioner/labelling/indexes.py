"""The cluster's nodes as each driver sees them, for commands that meet more than one driver."""

from provisioner.kube.api.resources import CSI_NODES, NODES
from provisioner.kube.api.types import CSINode, Node
from provisioner.kube.client import Client
from provisioner.kube.informer import Informer
from provisioner.topology.index import NodeFacts, NodeIndex, node_facts, registration
from provisioner.topology.segments import ZONE


class Indexes:
    """It is filled once by `read`, or kept current by `informers`, whose listeners are the two setters."""

    def __init__(self) -> None:
        self._nodes: dict[str, NodeFacts] = {}
        self._csi_nodes: dict[str, CSINode] = {}
        self._by_driver: dict[str, NodeIndex] = {}

    async def read(self, client: Client) -> None:
        for node in await client.list_all(NODES, Node):
            self.set_node(node.metadata.name, None, node_facts(node))
        for csi_node in await client.list_all(CSI_NODES, CSINode):
            self.set_csi_node(csi_node.metadata.name, None, csi_node)

    def informers(self, client: Client) -> list[Informer[Node, NodeFacts] | Informer[CSINode, CSINode]]:
        nodes = Informer(client, NODES, Node, node_facts)
        csi_nodes = Informer(client, CSI_NODES, CSINode, lambda found: CSINode(spec=found.spec))
        nodes.listeners.append(self.set_node)
        csi_nodes.listeners.append(self.set_csi_node)
        return [nodes, csi_nodes]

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
