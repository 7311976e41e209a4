"""Some pods, counted by the topology domain that they are in."""

from collections.abc import Callable, Hashable

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.kube.api.pods import Pod


class DomainCounts:
    """Only pods on `eligible` nodes count, and only those nodes' domains."""

    def __init__(self, nodes: Nodes, key: str, eligible: NodeSet) -> None:
        self._nodes = nodes
        self._eligible = eligible & nodes.having(key)
        self.key = key
        self.counted = nodes.whole_domains(key, eligible)
        self.levels = Levels({0: self.counted})  # For each node, the number of pods in its domain.
        self._descriptions: dict[Hashable, str] = {}

    @property
    def occupied(self) -> NodeSet:
        """The nodes in whose domain there is a pod."""
        return self.counted - self.levels.sets.get(0, self._nodes.none)

    def start_with(self, pods_by_node: Levels) -> None:
        """Counts many pods at once, in a time that depends on the number of their domains."""
        if self._nodes.is_unique(self.key):
            self.levels = pods_by_node.within(self.counted)
            return
        left = pods_by_node.where(lambda count: count > 0, self._eligible)
        while left:
            domain = self._domain_of(left.first)
            total = sum(count * len(nodes & left & domain) for count, nodes in pods_by_node.sets.items())
            self.levels.move(domain, 0, total)
            left -= domain

    def update(self, pod: Pod, *, present: bool) -> None:
        if pod.spec.node_name in self._eligible:
            domain = self._domain_of(pod.spec.node_name)
            before = next(count for count, nodes in self.levels.sets.items() if not nodes.isdisjoint(domain))
            self.levels.move(domain, before, before + (1 if present else -1))
            self._descriptions.clear()

    def described(self, question: Hashable, describe: Callable[[], str]) -> str:
        """Naming pods takes a walk through all of them, which many stuck replicas share while the counts stand."""
        if question not in self._descriptions:
            self._descriptions[question] = describe()
        return self._descriptions[question]

    def _domain_of(self, node: str) -> NodeSet:
        return self._nodes.domains(self.key)[self._nodes.labels[node][self.key]]


class DomainPods(DomainCounts):
    """Counts on all nodes, and keeps the pods, so that an answer can name them."""

    def __init__(self, nodes: Nodes, key: str) -> None:
        super().__init__(nodes, key, nodes.all)
        self.pods: dict[str, list[Pod]] = {}  # By the domain's value. No list is empty.

    def update(self, pod: Pod, *, present: bool) -> None:
        super().update(pod, present=present)
        value = self._nodes.labels[pod.spec.node_name].get(self.key)
        if value is None:
            return
        if present:
            self.pods.setdefault(value, []).append(pod)
        elif len(self.pods[value]) == 1:
            del self.pods[value]
        else:
            self.pods[value].remove(pod)
